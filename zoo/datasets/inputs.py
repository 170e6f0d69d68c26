"""Resolving the input arguments of `segment` and `check` to cases."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from zoo.datasets.discovery import DatasetIndex, Paths, index_dataset, resolve_single_case
from zoo_core.cases import Case
from zoo_core.errors import CaseError

InputPaths = Paths | None


def collect_cases(
    inputs: InputPaths, files: Mapping[str, Any], brain_mask: Any, order: str | None
) -> list[Case]:
    """Return the cases of `index_inputs`."""
    return index_inputs(inputs, files, brain_mask, order).cases


def index_inputs(
    inputs: InputPaths, files: Mapping[str, Any], brain_mask: Any, order: str | None
) -> DatasetIndex:
    """Index either the directories and manifests in `inputs`, or the one case in `files`.

    Args:
        inputs: Paths, as for `find_cases`.
        files: A path, nibabel image or None for each sequence name.
        brain_mask: A path or nibabel image, or None. It requires a single case.
        order: The sequences of 4D or numbered files.

    Raises:
        CaseError: If the arguments conflict or name no case.
    """
    files = {name: file for name, file in files.items() if file is not None}
    if inputs and files:
        raise CaseError("Give either directories and CSVs, or --t1, --t1ce, --t2 and --flair.")
    if files:
        index = DatasetIndex([resolve_single_case(**files)])
    else:
        index = index_dataset(inputs or [], order=order)
    if brain_mask is None:
        return index
    if len(index.cases) > 1:
        raise CaseError(
            f"--brain-mask is for one case, and there are {len(index.cases)}. "
            "List them in a CSV with a brain_mask column."
        )
    return replace(index, cases=[resolve_single_case(index.cases[0], brain_mask=brain_mask)])
