"""Everything that is specific to older record versions.

A version 1 record has no `record_version`, no hash of each input and no hash of each output file.
"""

import hashlib
import json
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from zoo.metrics.volumes import measure_lesions
from zoo_core.errors import CaseError
from zoo_core.images.geometry import is_same_grid
from zoo_core.images.labels import decode_labels, read_labels
from zoo_core.images.nifti import read_header
from zoo_core.images.sources import SourceEntry, hash_file, open_volume, source_from_entry
from zoo_core.names import REGIONS

UNKNOWN_HASH = ""  # the hash of a part that zoo probably wrote, but recorded no hash of
_V1_OPTIONAL_PARTS = ("uncertainty", "picture", *REGIONS)


def matches_v1_inputs(
    record: Mapping[str, Any], inputs: dict[str, str], sequences: dict[str, SourceEntry]
) -> bool:
    """Return True if the version 1 `record` was made from these input digests and sources.

    Such a record has one hash over all inputs and options (`resume_key`), or only the paths.
    """
    if not record.get("resume_key"):
        paths = [Path(entry) for entry in sequences.values() if isinstance(entry, str)]
        return record["sequences"] == sequences and all(path.is_file() for path in paths)
    if not record["brain_mask"]:  # That release did not look for one beside the scans.
        inputs = {name: digest for name, digest in inputs.items() if name != "brain_mask"}
    identity = {key: record[key] for key in ("model", "weights", "options", "seed")}
    content = {"identity": identity, "inputs": inputs, "convention": record["label_convention"]}
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    return digest[:32] == record["resume_key"]


def infer_v1_hashes(record: Mapping[str, Any], part_paths: Mapping[str, Path]) -> dict[str, str]:
    """Return the `files` field that the version 1 `record` lacks. An edited mask is left out."""
    hashes = {part: UNKNOWN_HASH for part in _V1_OPTIONAL_PARTS if part_paths[part].exists()}
    if _is_v1_mask_unedited(record, part_paths["mask"]):
        return {"mask": hash_file(part_paths["mask"])} | hashes
    return hashes


def _is_v1_mask_unedited(record: Mapping[str, Any], path: Path) -> bool:
    """Check the voxels against the CRC-32 in the mask's header, and then check its affine."""
    try:
        labels, image = read_labels(path)
        checksum = zlib.crc32(labels.ravel(order="F").data)
        if read_header(path)["descrip"].item() != f"glioma-zoo {checksum:08x}".encode():
            return False
    except CaseError:
        return False
    if record["sequences"]:
        with suppress(CaseError):  # The scans may have moved.
            first_entry = next(iter(record["sequences"].values()))
            return is_same_grid(image, open_volume(source_from_entry(first_entry)))
    return _has_recorded_centres(record, labels, image)


def _has_recorded_centres(
    record: Mapping[str, Any], labels: np.ndarray, image: nib.Nifti1Image
) -> bool:
    masks = decode_labels(labels, record["label_convention"])
    lesions = measure_lesions(masks, image.affine, min_volume_ml=0)
    centres = [lesion["centre_mm"] for lesion in lesions]
    expected = [lesion["centre_mm"] for lesion in record["lesions"]]
    return len(centres) == len(expected) and np.allclose(centres, expected, atol=0.2)
