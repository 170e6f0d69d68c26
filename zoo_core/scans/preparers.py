"""Plugin interfaces for registration and brain extraction.

Every image is in RAS order, positive where it was scanned, and zero elsewhere. A plugin should
defer heavy imports until its preparer is called.
"""

from typing import NamedTuple

import numpy as np

from zoo_core.errors import CaseError
from zoo_core.images.placed import Placed
from zoo_core.registry import installed

INSTALL_PREPARER_HINT = "install the clinical plugin (pip install ./plugins/clinical)"


class View(NamedTuple):
    """One sequence with its brain mask.

    Attributes:
        image: The intensities.
        brain: The brain probability from 0 to 1, on a coarse grid of its own.
        own_outline: False if one mask was applied to all sequences, in which case the outline
            does not move with the anatomy and must not guide a registration.
    """

    image: Placed
    brain: Placed
    own_outline: bool = True


class Preparer:
    """Base class of what a plugin registers through the `zoo_preparers` hook."""


class Registration(Preparer):
    """Rigid registration of two images of one head."""

    def __call__(self, fixed: View, moving: View) -> np.ndarray:
        """Return the rigid 4×4 transform from the world coordinates of `fixed` to `moving`.

        Calls may run concurrently in threads. The caller validates the resulting alignment.
        """
        raise NotImplementedError


class BrainExtraction(Preparer):
    """Skull stripping of a single sequence."""

    def __call__(self, head: Placed) -> Placed:
        """Return the probability of brain, tumour included, on any grid, for any sequence."""
        raise NotImplementedError


def find_preparer[Kind: Preparer](kind: type[Kind]) -> Kind | None:
    """Return an instance of the first installed subclass of `kind`, by name, or None."""
    for entry in installed().list_entries("preparer"):
        preparer_class = installed().resolve("preparer", entry.spec.name)
        if issubclass(preparer_class, kind):
            return preparer_class()
    return None


def require_preparer[Kind: Preparer](kind: type[Kind], cause: str, alternative: str) -> Kind:
    """Return `find_preparer(kind)`, or raise a `CaseError` that gives `cause` and `alternative`."""
    if preparer := find_preparer(kind):
        return preparer
    raise CaseError(f"{cause}. For zoo to correct that, {INSTALL_PREPARER_HINT}. Or {alternative}.")
