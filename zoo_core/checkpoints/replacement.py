"""Planning the replacement of a stored checkpoint, in a directory or in a Hub repository."""

import logging
from collections.abc import Callable, Collection, Mapping

from zoo_core.checkpoints.card import is_generated_card
from zoo_core.checkpoints.serialization import CARD_FILE, CHECKPOINT_FILE_PATTERN, CONFIG_FILE

logger = logging.getLogger(__name__)


def plan_replacement(
    new_files: Mapping[str, bytes],
    existing_paths: Collection[str],
    read_existing: Callable[[str], bytes],
    location: str,
) -> tuple[dict[str, bytes], list[str]]:
    """Return the files to write and the paths to delete, so that no edited card is lost.

    An edited card stays if its model is unchanged. Otherwise it would state the wrong scores or
    licence, so it is moved to README.earlier.md and the generated card is written.

    Args:
        new_files: The new checkpoint's files, by relative path.
        existing_paths: The relative paths of the files at the destination.
        read_existing: Returns the content of one of `existing_paths`.
        location: The destination, for log messages.
    """

    def is_model_unchanged(prefix: str) -> bool:
        # A config includes the hash of its weights, so the weights need not be read.
        return all(
            path in existing_paths and read_existing(path) == content
            for path, content in new_files.items()
            if path.startswith(prefix) and path.endswith(CONFIG_FILE)
        )

    writes, deletions = dict(new_files), []
    for path in sorted(filter(CHECKPOINT_FILE_PATTERN.fullmatch, existing_paths)):
        prefix = path.removesuffix(CARD_FILE)
        if not path.endswith(CARD_FILE) or is_generated_card(read_existing(path)):
            if path not in new_files:
                deletions.append(path)
        elif path not in new_files or is_model_unchanged(prefix):
            writes.pop(path, None)
        else:
            backup_path, number = f"{prefix}README.earlier.md", 1
            while backup_path in existing_paths:
                number += 1
                backup_path = f"{prefix}README.earlier-{number}.md"
            # The backup comes last, because `_overwrite_directory` renames in reverse order.
            writes[backup_path] = read_existing(path)
            logger.warning("The previous model card of %s is kept as %s.", location, backup_path)
    return writes, deletions
