"""Addresses on the Hugging Face Hub: "hf:owner/repo[@revision]"."""

import re
from dataclasses import dataclass
from typing import Self

from zoo_core.errors import CheckpointError

HUB_PREFIX = "hf:"
MAX_ADDRESS_LENGTH = 250
_SEGMENT = r"\w[\w.-]*"  # excludes "..", because segments become directories in the cache
_ADDRESS_PATTERN = re.compile(
    rf"({_SEGMENT}/{_SEGMENT})(?:@({_SEGMENT}(?:/{_SEGMENT})*))?", re.ASCII
)


@dataclass(frozen=True)
class HubAddress:
    """A model repository ("owner/repo"), and a branch, tag or commit in it."""

    repo: str
    revision: str = "main"

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse "[hf:]owner/repo[@revision]", or raise CheckpointError."""
        match = _ADDRESS_PATTERN.fullmatch(text.removeprefix(HUB_PREFIX))
        if not match or "--" in match[1] or ".." in text or len(text) > MAX_ADDRESS_LENGTH:
            raise CheckpointError(
                f"{text!r} is not a Hub address. Write hf:owner/repo or hf:owner/repo@revision."
            )
        return cls(match[1], match[2] or "main")

    @property
    def pinned(self) -> bool:
        """Whether the revision is a full commit hash (SHA-1 or SHA-256), and so immutable."""
        return bool(re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", self.revision))

    def __str__(self) -> str:
        return f"{HUB_PREFIX}{self.repo}@{self.revision}"
