"""Errors a user can act on. Each message is one line, with the cause and the remedy."""

from collections.abc import Iterable
from difflib import get_close_matches


class ZooError(Exception):
    """An expected error, which the command line prints without a traceback.

    `message` has the cause and the remedy. `case_id` is the case that the error is about, if any,
    and `str(error)` starts with it.
    """

    def __init__(self, message: str, *, case_id: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.case_id = case_id

    def __str__(self) -> str:
        return self.message if self.case_id is None else f"{self.case_id}: {self.message}"


class CaseError(ZooError):
    """A scan or mask that cannot be used."""


class CheckpointError(ZooError):
    """Weights that cannot be fetched, read or written."""


class PluginError(ZooError):
    """A plugin that is missing, broken or in conflict with another."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    """Return the error message for an unknown `name`, with the closest match among `known`."""
    choices = sorted(known)
    nearest = get_close_matches(name, choices, n=1)
    suggestion = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"Unknown {kind} {name!r}.{suggestion} Available: {', '.join(choices) or 'none'}."


def some(names: Iterable[str]) -> str:
    """Join the first six `names` with commas, and count the rest."""
    names = list(names)
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
