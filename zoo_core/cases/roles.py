"""Mapping a channel name to a sequence."""

from unicodedata import normalize

from zoo_core.cases.sequence_names import parse_sequence_name


def sequence_named(text: str) -> str | None:
    """Return the member of SEQUENCES that `text` names, such as "t1ce" for "T1gd", or None."""
    return parse_sequence_name(normalize("NFKC", text)).sequence
