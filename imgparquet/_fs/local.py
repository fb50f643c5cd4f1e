"""A local disk, and what differs there between Linux, macOS and Windows."""

import errno
import os
import stat
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import IO, Any, TypeVar, cast

from imgparquet._fs.folder import Branch, Entry, Folder, as_text, draft_beside
from imgparquet._fs.mounts import may_be_a_bucket
from imgparquet._fs.retry import storage_error, with_retries
from imgparquet._fs.walking import TreeWalk, Unlisted
from imgparquet.errors import ImgParquetError, ImgParquetWarning, NotFoundError

if sys.platform != "win32":
    import fcntl

T = TypeVar("T")
_Child = tuple[str, os.stat_result]

_NO_HARD_LINKS = (
    errno.EPERM,
    errno.ENOTSUP,
    errno.ENOSYS,
    errno.EMLINK,
    errno.EACCES,
    errno.EXDEV,
    errno.EINVAL,
    errno.EIO,  # from rclone
)
_NO_RENAMES = (errno.ENOSYS, errno.ENOTSUP)  # as on Mountpoint for S3
# A rival's claim is there, or the mount cannot rename folders.
_CLAIM_REFUSED = (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTSUP, errno.ENOSYS, errno.EXDEV, errno.EMFILE)
_SCANNED_AT_ONCE = 2**16
_WINDOWS_INVALID_NAME = 123
_NO_SUCH_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY)


class _WrittenEarly:
    """Has the disk start on each large write at once, so that the sync at the end finds little left to do."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, data: bytes) -> int:
        count = self._file.write(data)
        if count >= 2**20:
            # Linux starts writing these pages, and keeps them, since they are dirty.
            os.posix_fadvise(self._file.fileno(), self._file.tell() - count, count, os.POSIX_FADV_DONTNEED)
        return count

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


class LocalFolder(Folder):
    """Uses `os` itself: fsspec has no fsync or hard links, lists slowly, and takes long to import."""

    _picks_no_winner = False  # among writers on several machines, as `_create` has found
    _has_warned = False

    @property
    def protocol(self) -> str:
        return "file"

    def path_of(self, name: str = "") -> str:
        try:
            os.fsencode(name)
        except UnicodeEncodeError:  # a partition's folder is in UTF-8, even where the locale is ASCII
            name = os.fsdecode(name.encode(errors="surrogateescape"))
        return f"{self.url.removesuffix('/')}/{name}" if name else self.url

    url_of = local_path = path_of

    @classmethod
    def at(cls, path: str) -> "LocalFolder":
        """Take a path as a user types it. Windows accepts "/" too, so every URL here is spelled with that."""
        return cls(os.path.abspath(os.path.expanduser(path)).replace(os.sep, "/"))

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        path = self.path_of(name)

        def read_range() -> bytes:
            with open(path, "rb", buffering=0 if end is None else -1) as file:
                if start:
                    file.seek(start, os.SEEK_END if start < 0 else os.SEEK_SET)
                return file.read() if end is None else file.read(end - file.tell())

        return with_retries("read", path, read_range)

    def open(self, name: str) -> IO[bytes]:
        return self._call("open", name, lambda path: open(path, "rb"))

    def stat(self, name: str = "") -> Entry | None:
        try:
            return _entry(name, self._call("look at", name, _stat))
        except NotFoundError:
            return None

    def entries(self, name: str = "") -> list[Entry]:
        try:
            return self._call("list", name, lambda path: [_entry(*pair) for pair in _scan(path)])
        except NotFoundError:
            return []

    def few_names(self, name: str, most: int) -> list[str] | None:
        def scan(path: str) -> list[str]:
            with os.scandir(path) as children:
                return [child.name for child in islice(children, most + 1)]

        try:
            names = self._call("list", name, scan)
        except NotFoundError:
            return []
        return names if len(names) <= most else None

    def links(self, name: str = "") -> set[str]:
        def scan(path: str) -> set[str]:
            with os.scandir(path) as children:
                return {as_text(child.name) for child in children if child.is_symlink()}

        try:
            return self._call("list", name, scan)
        except NotFoundError:
            return set()

    def walk(self, name: str = "") -> Iterator[Entry]:
        self._call("list", name, os.stat)
        yield from TreeWalk(self.child(name), [Unlisted(Branch())]).files()

    def visit(self, branch: Branch, *, most: int | None, divide: bool) -> Iterable[Entry | Branch] | None:
        """Follow links to folders, except those that lead back to a folder above them."""
        name, limit = branch.folder.rstrip("/"), _SCANNED_AT_ONCE if most is None else most
        try:
            children = self._call("list", name, lambda path: _scan_if_few(path, limit))
        except NotFoundError:  # it was deleted a moment ago
            return ()
        if children is None and most is not None:
            return None
        return self._visited(branch, self._scan_slowly(name) if children is None else children)

    def _visited(self, branch: Branch, children: Iterable[_Child]) -> Iterator[Entry | Branch]:
        # Folders are told apart by their real paths: over NFS, Btrfs subvolumes share one inode number.
        prefix, ancestors = branch.folder, branch.place or (os.path.realpath(self.path_of(branch.folder)),)
        for child, status in children:
            is_folder = stat.S_ISDIR(status.st_mode)
            if not (is_folder and branch.is_deep):
                yield Entry(prefix + child, is_folder, status.st_size, status.st_mtime)
                continue
            path = os.path.join(ancestors[-1], child)
            path = os.path.realpath(path) if os.path.islink(path) else path
            # The top of a disk has this folder, which only root may list.
            is_locked = child == "lost+found" and not os.access(path, os.R_OK | os.X_OK)
            if path not in ancestors and not is_locked:
                yield Branch(f"{prefix}{child}/", place=(*ancestors, path))

    def _scan_slowly(self, name: str) -> Iterator[_Child]:
        """Go through a folder too large to hold. A scan that fails half-way cannot be taken up again."""
        try:
            with self._call("list", name, os.scandir) as children:
                yield from _with_status(children)
        except ImgParquetError:
            raise
        except OSError as error:
            raise storage_error("list", self.url_of(name), error) from error

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        try:
            with self._call("write", name, lambda path: open(self._with_parent(path), "wb")) as file:
                yield cast(IO[bytes], _WrittenEarly(file)) if sys.platform == "linux" else file
                _flush_to_disk(file)
        except ImgParquetError:
            raise
        except OSError as error:
            raise storage_error("write", self.url_of(name), error) from error

    def write(self, name: str, data: bytes) -> None:
        self._call("write", name, lambda path: self._replace(path, data))

    def create(self, name: str, data: bytes) -> bool:
        created = super().create(name, data)
        if self._picks_no_winner and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The mount at {self.url_of()!r} cannot create a file only if its name is free, so this must be "
                "the only writer. For several, use the URL of the storage behind it, such as s3://.",
                ImgParquetWarning,
                stacklevel=2,
            )
        return created

    def remove(self, name: str) -> None:
        with suppress(NotFoundError):
            self._call("delete", name, os.unlink)

    def remove_tree(self, name: str) -> None:
        import shutil

        # `rmtree` gives up when someone else deletes a file first.
        while self.stat(name):
            with suppress(NotFoundError):
                self._call("delete", name, shutil.rmtree)

    def remove_if_empty(self, name: str) -> None:
        with suppress(OSError):
            os.rmdir(self.path_of(name))

    def sync(self, folders: Iterable[str]) -> None:
        for name in folders:
            self._call("sync", name, _sync_folder)

    def each(self, call: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        return [call(item) for item in items]

    def _can_create_once(self, name: str) -> bool:
        return True

    def _create(self, path: str, data: bytes) -> bool:
        with self._draft(path, data) as draft:
            try:
                # Windows renames only to a free name, on any filesystem.
                (os.rename if sys.platform == "win32" else os.link)(draft, path)
            except FileExistsError:
                return False
            except OSError as error:
                # Other writers would go on linking, so a passing failure must not lead to a claim.
                if error.errno not in _NO_HARD_LINKS or (error.errno == errno.EIO and _can_link(draft)):
                    raise
                return self._create_by_claim(path, draft, data)
        return True

    def _create_by_claim(self, path: str, draft: str, data: bytes) -> bool:
        """Without hard links, a folder's rename picks the winner: it fails if a full folder has the name.

        Every contender then publishes the winner's bytes, so the winner's death blocks nobody.
        """
        import shutil

        parent, name = os.path.split(path)
        ours, claim = draft_beside(path), f"{parent}/.claim-{name}"
        self._picks_no_winner |= may_be_a_bucket(parent)
        os.mkdir(ours)
        try:
            os.replace(draft, f"{ours}/content")
            os.rename(ours, claim)
        except OSError as error:
            shutil.rmtree(ours)
            if error.errno not in _CLAIM_REFUSED:
                raise
            self._picks_no_winner |= error.errno not in (errno.ENOTEMPTY, errno.EEXIST)
        winner = data
        with suppress(FileNotFoundError), open(f"{claim}/content", "rb") as file:
            winner = file.read()
        # A claim is dropped only once the file exists, so a later claim finds the file here.
        try:
            os.stat(path)
        except FileNotFoundError:
            self._replace(path, winner)
        shutil.rmtree(claim, ignore_errors=True)
        return False  # `create` compares the content

    def _replace(self, path: str, data: bytes) -> None:
        with self._draft(path, data) as draft:
            _rename(draft, path)

    def _move(self, source: str, target: str, size: int) -> None:
        self._call("move", source, lambda path: _rename(path, self._with_parent(self.path_of(target))))

    def _copy(self, source: str, target: str, size: int) -> None:
        import shutil

        def link_or_copy(path: str) -> None:
            draft = draft_beside(self._with_parent(self.path_of(target)))
            try:
                try:
                    os.link(os.path.realpath(path), draft)
                except OSError as error:
                    if error.errno not in _NO_HARD_LINKS:
                        raise
                    with open(path, "rb") as original, open(draft, "wb") as file:
                        shutil.copyfileobj(original, file)
                        _flush_to_disk(file)
                _rename(draft, self.path_of(target))
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(draft)

        self._call("copy", source, link_or_copy)

    def _with_parent(self, path: str) -> str:
        absent = list(takewhile(lambda above: not above.exists(), [Path(self.url), *Path(self.url).parents]))
        os.makedirs(os.path.dirname(path), exist_ok=True)
        # A commit syncs the folders inside this one. Its own name must last too.
        for made in absent:
            with suppress(PermissionError):  # a folder may be open to writing and not to reading
                _sync_folder(str(made.parent))
        return path

    @contextmanager
    def _draft(self, path: str, data: bytes) -> Iterator[str]:
        draft = draft_beside(self._with_parent(path))
        try:
            with open(draft, "wb") as file:
                file.write(data)
                _flush_to_disk(file)
            yield draft
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)


def _can_link(path: str) -> bool:
    try:
        os.link(path, trial := draft_beside(path))
    except OSError:
        return False
    os.unlink(trial)
    return True


def _rename(source: str, target: str) -> None:
    """A mount that cannot rename is a bucket, where a copy appears whole once it is closed."""
    try:
        return os.replace(source, target)
    except OSError as error:
        if error.errno not in _NO_RENAMES:
            raise
    import shutil

    with open(source, "rb") as original:
        with suppress(FileNotFoundError):
            os.unlink(target)  # it may not allow overwriting either
        with open(target, "wb") as file:
            shutil.copyfileobj(original, file, 2**23)
            _flush_to_disk(file)
    os.unlink(source)


def _flush_to_disk(file: IO[bytes]) -> None:
    file.flush()
    _sync(file.fileno())


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":
        # There, fsync leaves the data in the drive's cache. Network mounts offer nothing better.
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _NO_SUCH_SYNC:
                raise
    os.fsync(descriptor)


def _sync_folder(path: str) -> None:
    if sys.platform == "win32":  # it cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _sync(descriptor)
    except OSError as error:
        if error.errno not in _NO_SUCH_SYNC:  # some mounts cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def _stat(path: str) -> os.stat_result:
    try:
        return os.stat(path)
    except OSError as error:
        if getattr(error, "winerror", None) == _WINDOWS_INVALID_NAME:  # such as a glob
            raise FileNotFoundError(path) from error
        raise


def _scan(path: str) -> list[_Child]:
    with os.scandir(path) as children:
        return list(_with_status(children))


def _scan_if_few(path: str, most: int) -> list[_Child] | None:
    with os.scandir(path) as children:
        first = list(islice(children, most + 1))
        return list(_with_status(first)) if len(first) <= most else None


def _with_status(children: Iterable[os.DirEntry[str]]) -> Iterator[_Child]:
    for child in children:
        try:
            yield child.name, child.stat()
        except OSError:
            # A broken link is listed as itself. A file that has just gone is not listed.
            with suppress(FileNotFoundError):
                yield child.name, child.stat(follow_symlinks=False)


def _entry(name: str, status: os.stat_result) -> Entry:
    return Entry(name, stat.S_ISDIR(status.st_mode), status.st_size, status.st_mtime)
