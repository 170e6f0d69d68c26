"""Preprocessing results that an earlier run stored, so that they are not computed again."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

# For each sequence, the 4×4 transform from the output's world coordinates to the sequence's.
SequenceTransforms = Mapping[str, list[list[float]]]


@dataclass(frozen=True)
class CachedPreprocessing:
    """The registration transforms of a case, and the path of its brain mask on the output grid."""

    transforms: SequenceTransforms = field(default_factory=dict)
    brain_mask: Path | None = None


EMPTY_CACHE = CachedPreprocessing()
