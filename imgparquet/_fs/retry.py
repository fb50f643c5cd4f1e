"""Retrying storage calls, and turning their failures into our errors."""

import errno
import re
from collections.abc import Callable
from typing import TypeVar

from imgparquet.errors import ImgParquetError, NotFoundError, OptionError, StorageError

T = TypeVar("T")

_RETRIES = 6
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
            stop=tenacity.stop_after_attempt(_RETRIES),
            reraise=True,
        )(call)
    except (ImgParquetError, MemoryError):
        raise
    except Exception as error:
        raise storage_error(action, url, error) from error


class MissingBucketError(NotFoundError):
    """Unlike a missing file or folder, this is never the sign of a new dataset."""


def storage_error(action: str, url: str, error: Exception) -> ImgParquetError:
    if "NoSuchBucket" in str(error.__cause__):
        return MissingBucketError(
            f"Could not {action} {url!r}: its bucket does not exist. Check the name, or create the bucket."
        )
    if isinstance(error, FileNotFoundError):
        return NotFoundError(f"Could not {action} {url!r}: it does not exist. Check the path.")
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
    return StorageError(f"Could not {action} {url!r}: {reason}. {advice}")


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


def _is_transient(error: BaseException) -> bool:
    # Drivers raise their own classes for timeouts and resets, so the permanent ones are listed instead.
    permanent = isinstance(error, _PERMANENT_TYPES) or _errno(error) in _ADVICE_BY_ERRNO
    permanent = permanent or "InvalidRange" in str(error.__cause__)  # S3, on a read past a file's end
    return isinstance(error, Exception) and not permanent and not _is_refusal(error)


def _errno(error: BaseException) -> int:
    return getattr(error, "errno", None) or 0


def _is_refusal(error: BaseException) -> bool:
    # botocore names missing credentials in its classes, and hdfs-native quotes Hadoop's.
    return (
        isinstance(error, PermissionError)
        or "Credential" in type(error).__name__
        or "AccessControlException" in str(error)
    )
