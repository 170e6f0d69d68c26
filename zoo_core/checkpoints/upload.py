"""Publishing a checkpoint on the Hugging Face Hub, in one commit."""

import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelCard, errors

from zoo_core.checkpoints.checkpoint import Checkpoint
from zoo_core.checkpoints.hub_address import HubAddress
from zoo_core.checkpoints.hub_errors import find_http_error, format_error, retry_transient_errors
from zoo_core.checkpoints.replacement import plan_replacement
from zoo_core.checkpoints.serialization import (
    CARD_FILE,
    CONFIG_FILE,
    WEIGHTS_FILE,
    parse_config,
    read_safetensors_metadata,
)
from zoo_core.errors import CheckpointError, ZooError

# The start of an absolute path on any operating system, or a NIfTI file name.
LOCAL_PATH_PATTERN = re.compile(
    r"""(?:^|[\s="'(\[,])(?:~?/[\w.]|[A-Za-z]:[\\/]|\\\\\w|file:/)|\w\.nii\b"""
)
CASE_HASH_PATTERN = re.compile(r"[0-9a-f]{16}")
BOILERPLATE_FILE_PATTERN = re.compile(r"\.git\w+|LICEN[CS]E(\.\w+)?")
FRONT_MATTER_PATTERN = re.compile(rb"\A\s*---.*?\n---", re.DOTALL)


class PushResult(NamedTuple):
    """The address pinned to the new commit, and whether the repository is private."""

    reference: HubAddress
    private: bool


def push(
    checkpoint: Checkpoint,
    repo: str,
    *,
    public: bool = False,
    license: str | None = None,
    credit: Sequence[str] = (),
    publish_case_hashes: bool = False,
) -> PushResult:
    """Publish the config, weights and model card of a checkpoint and of its members.

    Args:
        checkpoint: The checkpoint to publish.
        repo: The repository, as "owner/repo". It is created if it does not exist.
        public: Make a new repository public. An existing one keeps its visibility.
        license: Replaces the checkpoint's licence.
        credit: Lines to append to the card's data credit.
        publish_case_hashes: Include the hashes of the training masks, which reveal to anyone who
            has a mask whether it was used.

    Raises:
        CheckpointError: The checkpoint contains a local path, the repository holds another kind
            of model, or the Hub rejects a request.
    """
    if "@" in repo:
        raise CheckpointError(f"Push to a repository, as owner/repo, without a revision: {repo!r}.")
    repo = HubAddress.parse(repo).repo
    about = checkpoint.config.about
    changes = {"license": license or about.license, "credit": (*about.credit, *credit)}
    checkpoint = replace(checkpoint, config=checkpoint.config.changed({"about": changes}))
    if not publish_case_hashes:
        checkpoint = remove_case_hashes(checkpoint)
    for part in checkpoint.iter_checkpoints():
        _reject_private_data(part)
    try:
        # The upload is idempotent: the client skips a commit that changes no file.
        return retry_transient_errors(partial(_upload_checkpoint, checkpoint, repo, public))
    except ZooError:
        raise
    except Exception as error:  # Transport, disk and Xet errors have no common base class.
        message = f"Pushing to {repo} failed ({format_error(error)})."
        http_error = find_http_error(error)
        is_denied = http_error and http_error.response.status_code in (401, 403)
        if is_denied and not isinstance(http_error, errors.StorageLimitError):
            message += " Check the owner's name, and run `hf auth login` with a write token."
        raise CheckpointError(message) from error


def remove_case_hashes(checkpoint: Checkpoint) -> Checkpoint:
    """Return a copy in which `trained_on` and `fitted_on` are empty, in all members too.

    Predictions are unchanged, but a fitted ensemble gets a new digest, which covers `fitted_on`.
    """
    changes: dict[str, Any] = {"trained_on": ()}
    if checkpoint.config.ensemble:
        changes["ensemble"] = {"fitted_on": ()}
    members = tuple(map(remove_case_hashes, checkpoint.members))
    return replace(checkpoint, config=checkpoint.config.changed(changes), members=members)


def _upload_checkpoint(checkpoint: Checkpoint, repo: str, public: bool) -> PushResult:
    """Create `repo` if necessary, and replace its checkpoint in one commit.

    Raises CheckpointError if the card is invalid or `repo` holds another kind of model.
    """
    api, files = HfApi(), checkpoint.files()
    try:
        ModelCard(files[CARD_FILE].decode()).validate()  # before a repository is created
    except ValueError as error:
        raise CheckpointError(
            f"The Hub rejects the card with the licence {checkpoint.config.about.license!r} "
            f"({format_error(error)}). Nothing was published. Pass --license with an ID from "
            "https://huggingface.co/docs/hub/repositories-licenses, or other."
        ) from None
    api.create_repo(repo, private=not public, exist_ok=True)
    head = api.model_info(repo)
    existing_paths = {file.rfilename for file in head.siblings or ()}
    read_existing = cache(partial(_download_uncached, HubAddress(repo, head.sha or "main")))
    if not _is_replaceable(existing_paths, read_existing):
        raise CheckpointError(
            f"{repo} holds another kind of model or its own model card, which would be "
            "overwritten. Push to a new repository."
        )
    if CONFIG_FILE not in existing_paths:
        existing_paths.clear()  # The card of a new repository has no text to preserve.
    writes, deletions = plan_replacement(files, existing_paths, read_existing, repo)
    commit = api.create_commit(
        repo,
        [
            *(CommitOperationAdd(path, content) for path, content in writes.items()),
            *(CommitOperationDelete(path, is_folder=False) for path in deletions),
        ],
        commit_message=f"Publish {checkpoint.config.name}",
        parent_commit=head.sha,
    )
    return PushResult(HubAddress(repo, commit.oid), bool(head.private))


def _download_uncached(commit: HubAddress, path: str) -> bytes:
    with tempfile.TemporaryDirectory() as cache_directory:
        local_path = HfApi().hf_hub_download(
            commit.repo, path, revision=commit.revision, cache_dir=cache_directory
        )
        return Path(local_path).read_bytes()


def _is_replaceable(paths: set[str], read_file: Callable[[str], bytes]) -> bool:
    """Return True if a repository holds a zoo checkpoint, or only the files of a new one."""
    if CONFIG_FILE in paths:
        data = read_file(CONFIG_FILE)
        try:
            parse_config(data, CONFIG_FILE)
        except CheckpointError:
            return False
        return True
    if CARD_FILE in paths and FRONT_MATTER_PATTERN.sub(b"", read_file(CARD_FILE)).strip():
        return False
    return all(BOILERPLATE_FILE_PATTERN.fullmatch(path) for path in paths - {CARD_FILE})


def _reject_private_data(checkpoint: Checkpoint) -> None:
    """Raise CheckpointError if a plugin option or a manual edit stored a path or a case ID."""
    config = checkpoint.config
    documents: dict[str, Any] = {CONFIG_FILE: config.model_dump(mode="json")}
    if checkpoint.weights:
        documents[WEIGHTS_FILE] = read_safetensors_metadata(checkpoint.weights)
    case_hashes = (*config.trained_on, *(config.ensemble.fitted_on if config.ensemble else ()))
    findings = [("case hashes", h) for h in case_hashes if not CASE_HASH_PATTERN.fullmatch(h)]
    findings += [(key, s) for key, s in _iter_strings(documents) if LOCAL_PATH_PATTERN.search(s)]
    if findings:
        key_path, value = findings[0]
        raise CheckpointError(
            f"{config.name} appears to contain a local path or a case ID, in {key_path!r}: "
            f"{value[:200]!r}. Nothing was sent. Remove it, then push again."
        )


def _iter_strings(value: Any, key_path: str = "") -> Iterator[tuple[str, str]]:
    """Yield (key path, string) for every key and string in the JSON `value`."""
    if isinstance(value, str):
        yield key_path, value
    elif isinstance(value, list):
        for item in value:
            yield from _iter_strings(item, key_path)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield key_path, key
            yield from _iter_strings(item, f"{key_path} {key}".strip())
