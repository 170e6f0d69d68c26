"""Retries of Hub requests, and translation of the client's exceptions to CheckpointError."""

import time
from collections.abc import Callable

from huggingface_hub import constants, errors

from zoo_core.checkpoints.config import sanitize_text
from zoo_core.checkpoints.hub_address import HubAddress
from zoo_core.errors import CheckpointError

TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)
RETRY_DELAYS_SECONDS = (1, 2, 4, 8)
MAX_RETRY_AFTER_SECONDS = 300


class HubUnavailableError(CheckpointError):
    """The Hub is unreachable or denied the request, so the caller may fall back to the cache."""


def retry_transient_errors[T](request: Callable[[], T]) -> T:
    """Return `request()`, retrying with backoff after HTTP 408, 429 or 5xx.

    The client retries only some requests: not repository creation or metadata, commits, or a
    download that gets a 5xx. Connection errors are not retried, so offline use does not wait.
    """
    for delay in RETRY_DELAYS_SECONDS:
        try:
            return request()
        except Exception as error:
            http_error = find_http_error(error)
            if not http_error or http_error.response.status_code not in TRANSIENT_STATUS_CODES:
                raise
        retry_after = http_error.response.headers.get("Retry-After", "")
        requested_delay = int(retry_after) if retry_after.isdecimal() else 0
        time.sleep(min(max(delay, requested_delay), MAX_RETRY_AFTER_SECONDS))
    return request()


def request_from_hub[T](request: Callable[[], T], address: HubAddress, name: str = "") -> T:
    """Run a read `request` for the file `name` at `address`, with retries.

    Raises:
        CheckpointError: The revision or file does not exist, or (HubUnavailableError) any other
            failure occurred.
    """
    try:
        return retry_transient_errors(request)
    except errors.HFValidationError as error:
        raise CheckpointError(f"{address} is not a Hub address: {format_error(error)}.") from None
    except errors.RevisionNotFoundError:
        raise CheckpointError(
            f"{address.repo} has no revision {address.revision!r}. "
            "Pass one of its branches, tags or commits."
        ) from None
    except errors.RemoteEntryNotFoundError:
        raise CheckpointError(
            f"{address} is incomplete or not a zoo checkpoint: it has no {name}. "
            "Pass a repository that `zoo push` wrote."
        ) from None
    except Exception as error:  # Transport, disk and Xet errors have no common base class.
        raise HubUnavailableError(_describe_read_failure(address, error)) from error


def _describe_read_failure(address: HubAddress, error: Exception) -> str:
    http_error = find_http_error(error)
    if http_error is None:
        cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else format_error(error)
        return (
            f"{address} is not cached in {constants.HF_HUB_CACHE}, and cannot be downloaded "
            f"({cause}). Check the connection and the disk space. To work offline, first run "
            "`zoo pull` or `zoo import` on this address with a connection."
        )
    message = f"The Hub did not serve {address} ({format_error(http_error)})."
    if http_error.response.status_code in TRANSIENT_STATUS_CODES:
        return f"{message} Try again later."
    if http_error.response.status_code in (401, 403, 404):
        return (
            f"{message} It may be missing, private or gated. Check the name, log in with "
            "`hf auth login`, and accept any terms on its page."
        )
    return message


def find_http_error(error: BaseException) -> errors.HfHubHTTPError | None:
    """Return the HTTP error that `error` is or wraps, if any."""
    http_error = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
    return http_error if isinstance(http_error, errors.HfHubHTTPError) else None


def format_error(error: BaseException) -> str:
    """Return `error` on one line. An HTTP error gives its status and the server's reason."""
    message = str(error)
    if http_error := find_http_error(error):
        message = f"HTTP {http_error.response.status_code}"
        if http_error.server_message:
            message += f": {http_error.server_message}"
    return sanitize_text(message)[:300].rstrip(".") or type(error).__name__
