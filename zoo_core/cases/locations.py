"""Tokens that replace paths which may name a patient. Only the user's cache maps them back."""

import hashlib
import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from zoo_core.files import atomic

_TOKEN = re.compile(r"\{[0-9a-f]{12}\}")
# The rest of a path in a message: directories, which may contain spaces, and then a file name.
_DESCENDANT_PATTERN = r"(?:(?:[/\\][^/\\\n]*(?=[/\\]))*[/\\]\S*)?"

_uncached_paths: dict[str, Path] = {}  # by token, for a process whose cache is read-only


def is_path_token(text: str) -> bool:
    """Return True if `text` has the form of a token, such as "{3fa9c2d41b07}"."""
    return bool(_TOKEN.fullmatch(text))


def hide_path(path: Path) -> str:
    """Return the token for the absolute `path`, and store `path` in the user's cache."""
    if is_path_token(str(path)):
        return str(path)
    token = _compute_token(path)
    cache_file = _get_cache_file(token)
    try:
        if not cache_file.exists():
            cache_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic(cache_file) as temporary_path:
                temporary_path.write_bytes(os.fsencode(path))
    except OSError:
        _uncached_paths[token] = path
    return token


def reveal_path(text: str) -> Path:
    """Return the path of the token `text`, or `Path(text)` if it is not a token in the cache."""
    if is_path_token(text):
        with suppress(OSError):
            return Path(os.fsdecode(_get_cache_file(text).read_bytes()))
    return _uncached_paths.get(text, Path(text))


def is_hidden_path(path: Path) -> bool:
    """Return True if `hide_path` has stored `path` in the user's cache."""
    return reveal_path(_compute_token(path)) == path


def redact_paths(value: Any, private_paths: Collection[Path]) -> Any:
    """Return the JSON `value` with tokens for `private_paths` in each of its strings.

    Their parent directories, the paths below those, and their file names are replaced too.
    """
    if not private_paths:
        return value
    if isinstance(value, dict):
        return {key: redact_paths(item, private_paths) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_paths(item, private_paths) for item in value]
    if not isinstance(value, str):
        return value
    paths = {path.name: path for path in private_paths if path.suffix}
    for path in private_paths:
        paths |= {str(parent): parent for parent in (path, *path.parents) if parent.name}
    prefixes = "|".join(map(re.escape, sorted(paths, key=len, reverse=True)))
    return re.sub(
        rf"(?<!\w)(?:{prefixes})(?!\w){_DESCENDANT_PATTERN}",
        lambda match: hide_path(paths.get(match[0], Path(match[0]))),
        value,
    )


def _compute_token(path: Path) -> str:
    # The inode salts the hash, so that a reader of the outputs cannot confirm a guessed path.
    # Unlike a stored secret, it gives the same token again after the cache has been deleted.
    inode = next((os.lstat(p).st_ino for p in (path, *path.parents) if os.path.lexists(p)), 0)
    digest = hashlib.sha256(b"%d %b" % (inode, os.fsencode(path))).hexdigest()
    return f"{{{digest[:12]}}}"


def _get_cache_file(token: str) -> Path:
    cache_directory = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache_directory, "glioma-zoo", "locations", token.strip("{}"))
