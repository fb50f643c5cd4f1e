"""Retrying storage calls, and turning their failures into our errors."""

import errno
import re
from collections.abc import Callable
from typing import Any, TypeVar

from imgparquet.errors import ImgParquetError, NotFoundError, OptionError, StorageError

T = TypeVar("T")

_RETRIES = 6
_SILENCE_SECONDS = 25  # after which a request that timed out again is given up
_PERMANENT_TYPES = (
    ImgParquetError,
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
    NotImplementedError,
    MemoryError,
    TypeError,
    ValueError,
)
_ADVICE_BY_ERRNO = {
    errno.ENOSPC: "Free some space.",
    errno.EDQUOT: "Free some space, or raise the quota.",
    errno.EFBIG: "Raise the limit on file size, or write more files.",
    errno.ENOMEM: "Allow the process more memory, or a larger address space (ulimit -v).",
    errno.EROFS: "Choose a place that can be written.",
    errno.ENAMETOOLONG: "Use a shorter name.",
    errno.ELOOP: "Mend the symbolic link.",
}
_S3_PERMISSIONS = {
    "list": "s3:ListBucket",
    "delete": "s3:DeleteObject",
    **dict.fromkeys(("read", "open", "look at"), "s3:GetObject"),
}
_WRONG_CREDENTIALS = re.compile("InvalidAccessKeyId|SignatureDoesNotMatch|ExpiredToken|InvalidToken")
_WINDOWS_IN_USE = (5, 32, 1224)  # access denied, a sharing violation, a mapped file


def with_retries(action: str, url: str, call: Callable[[], T]) -> T:
    """Return `call()`, retrying transient failures with backoff for about five seconds.

    `action` is a verb, as in "Could not read <url>".
    """
    try:
        try:
            return call()
        except Exception as error:
            if not _is_transient(error):
                raise
        import tenacity

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            wait=tenacity.wait_exponential(multiplier=0.15) + tenacity.wait_random(0, 0.1),
            stop=_gives_up,
            reraise=True,
        )(call)
    except (ImgParquetError, MemoryError):
        raise
    except Exception as error:
        raise storage_error(action, url, error) from error


class MissingBucketError(NotFoundError):
    """Unlike a missing file or folder, this is never the sign of a new dataset."""


class DeniedError(StorageError):
    """The storage knows who asks, and does not allow this. It may allow other things."""


def storage_error(action: str, url: str, error: Exception) -> ImgParquetError:
    if "NoSuchBucket" in str(error.__cause__):
        return MissingBucketError(
            f"Could not {action} {url!r}: its bucket does not exist. Check the name, or create the bucket."
        )
    if isinstance(error, FileNotFoundError):
        is_odd = action == "write" and re.search(r'[?*<>|"]', url)
        advice = ", which may have characters that this disk forbids" if is_odd else ""
        return NotFoundError(f"Could not {action} {url!r}: it does not exist. Check the path{advice}.")
    if isinstance(error, TypeError) and "keyword argument" in str(error):  # some drivers connect lazily
        return OptionError(f"Could not open {url!r}: {error}. Check the names in storage_options.")
    if getattr(error, "winerror", None) in _WINDOWS_IN_USE:
        advice = (
            "Check the permissions, and close whatever has it open: a Dataset or its batches do, on Windows."
        )
    elif _is_refusal(error):
        advice = "Check the permissions, and the credentials in storage_options or the environment."
    else:
        advice = _ADVICE_BY_ERRNO.get(_errno(error), "Check the path, and that the storage is reachable.")
    # The system's own text would name a draft, and Hadoop appends a Java traceback.
    text = getattr(error, "strerror", None) or str(error).partition("\n")[0]
    reason = without_secrets(text).rstrip(".") or type(error).__name__
    is_denied = _is_refusal(error) and not _has_wrong_credentials(error)
    if is_denied and url.startswith(("s3://", "s3a://")):
        advice += f" This needs {_S3_PERMISSIONS.get(action, 's3:PutObject')}."
    return (DeniedError if is_denied else StorageError)(f"Could not {action} {url!r}: {reason}. {advice}")


def temporary_file_error(error: OSError) -> StorageError:
    from tempfile import gettempdir

    try:
        where = f" in {gettempdir()!r}"
    except OSError:  # no folder at all can be written
        where = ""
    return StorageError(
        f"Could not write a temporary file{where}: {error.strerror or error}. "
        "Make room there, or set TMPDIR to another folder."
    )


def without_secrets(text: str) -> str:
    """Drop each URL's password, and each web address's query, which can hold a signature."""
    text = re.sub(r"(://[^/:@]*):[^/]*@", r"\1@", text)
    return re.sub(r"(https?://[^?\s']*)\?[^\s']*", r"\1", text)


def _gives_up(state: Any) -> bool:
    timed_out = "Timeout" in type(state.outcome.exception()).__name__
    return state.attempt_number >= _RETRIES or (timed_out and state.seconds_since_start >= _SILENCE_SECONDS)


def _is_transient(error: BaseException) -> bool:
    # Drivers raise their own classes for timeouts and resets, so the permanent ones are listed instead.
    permanent = isinstance(error, _PERMANENT_TYPES) or _errno(error) in _ADVICE_BY_ERRNO
    permanent = permanent or "InvalidRange" in str(error.__cause__)  # S3, on a read past a file's end
    permanent = permanent or _status(error) == 416  # and a web server
    return isinstance(error, Exception) and not permanent and not _is_refusal(error)


def _errno(error: BaseException) -> int:
    return getattr(error, "errno", None) or 0


def _status(error: BaseException) -> Any:
    """Return the HTTP status, as aiohttp, Azure's client or gcsfs notes it."""
    return next(
        (getattr(error, name) for name in ("status", "status_code", "code") if hasattr(error, name)), 0
    )


def _has_wrong_credentials(error: BaseException) -> bool:
    return "Credential" in type(error).__name__ or bool(_WRONG_CREDENTIALS.search(str(error.__cause__)))


def _is_refusal(error: BaseException) -> bool:
    # botocore names missing credentials in its classes, and hdfs-native quotes Hadoop's.
    return (
        isinstance(error, PermissionError)
        or _status(error) in (401, 403)
        or "Credential" in type(error).__name__
        or "AccessControlException" in str(error)
    )
