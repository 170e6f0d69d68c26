"""Derived files in an output directory, which are safe to delete because they can be recomputed."""

import hashlib
import json
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from zoo.outputs.record import get_release
from zoo.outputs.store import OutputStore
from zoo_core.files import atomic
from zoo_core.names import PIPELINE_VERSION

CACHE_DIRECTORY = ".zoo/cache"


def compute_short_hash(content: Any) -> str:
    """Return 16 hex digits of the SHA-256 of a string, or of any other value's JSON."""
    text = content if isinstance(content, str) else json.dumps(content, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def get_or_compute_json(store: OutputStore, key: Any, compute: Callable[[], Any]) -> Any:
    """Return the JSON value cached under `key`. On a cache miss, store that of `compute()`.

    `key` is JSON, and must cover every input of `compute`. Each release has its own entries.
    """
    filename = compute_short_hash([get_release(), PIPELINE_VERSION, key])
    path = store.directory / CACHE_DIRECTORY / filename
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    text = json.dumps(compute())
    with atomic(path) as temporary_path:
        temporary_path.write_text(text)
    return json.loads(text)


def remove_stale_files(
    store: OutputStore, pattern: str, keep: Collection[str], is_intact: Callable[[Path], bool]
) -> None:
    """Delete the files that match the glob `pattern`, are intact, and have no stem in `keep`."""
    for path in store.directory.glob(pattern):
        if path.stem not in keep and is_intact(path):
            path.unlink(missing_ok=True)
