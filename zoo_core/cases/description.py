"""Mapping a label name to the number of nested tumour regions that contain it."""

from zoo_core.cases.label_names import Structure, find_structure


def depth_named(label: str) -> int | None:
    """Return 0 for background, up to 3 for ET. Return None if `label` is unknown or unspecific."""
    structure = find_structure(label)
    return None if structure is None or structure is Structure.UNSPECIFIED else structure.depth
