"""A folder on any fsspec filesystem, with the few operations that datasets need."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any, NamedTuple, TypeVar

from imgparquet._fs.election import drop_votes, elect
from imgparquet._fs.retry import MissingBucketError, temporary_file_error, with_retries, without_secrets
from imgparquet.errors import (
    ImgParquetError,
    ImgParquetWarning,
    MissingExtraError,
    NotFoundError,
    OptionError,
    StorageError,
)

T = TypeVar("T")
Url = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

EXTRA_OF_PROTOCOL = {"s3": "s3", "s3a": "s3", "hdfs": "hdfs", "viewfs": "hdfs"}
# These list a whole tree at once, and have no folders to make: making one would create a missing bucket.
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "abfs", "abfss", "az")
_CONCURRENT_REQUESTS = 32
_MOST_FOLDERS = 500  # past this, an object store lists their files faster together
_MOVE_ATTEMPTS = 3
_BLOCK_BYTES = 8 * 2**20


class Entry(NamedTuple):
    name: str
    is_folder: bool
    size: int
    modified: float  # seconds since 1970; 0 where the filesystem does not say


class Branch(NamedTuple):
    """A part of a tree that one `Folder.visit` lists. It pickles, so a walk can be shared out."""

    folder: str = ""  # empty, or with a "/" at its end
    is_deep: bool = True  # whether its folders are to be entered, or only named
    starts_with: str = ""  # storage may leave out the names that start otherwise
    place: tuple[Any, ...] = ()  # how far the listing has come, in the storage's own terms


class Folder:
    """Names are relative and use "/"; the empty name is the folder itself, which may also be one file.

    It holds a URL and options, and opens the filesystem per process, so it pickles.
    Transient failures are retried, and the rest raise NotFoundError or StorageError.
    """

    may_hide_names = False  # whether a folder that cannot be listed looks empty
    ignores_ranges = False  # known only once a range has been asked for

    def __init__(self, url: str, options: StorageOptions = None) -> None:
        self.url = url
        self.options = dict(options or {})
        self._opened: tuple[int, Any, str] | None = None
        self._creates_once: bool | None = None  # unknown until the first `create`

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url, self.options)

    def __repr__(self) -> str:
        return f"Folder({self.url_of()!r})"

    @property
    def protocol(self) -> str:
        return self.url.rpartition("::")[2].partition("://")[0]

    @property
    def is_object_store(self) -> bool:
        return self.protocol in _OBJECT_STORES

    @property
    def fs(self) -> Any:
        return self._open_filesystem()[1]

    def path_of(self, name: str = "") -> str:
        """Return the path that `fs` takes."""
        return _join(self._open_filesystem()[2], name)

    def url_of(self, name: str = "") -> str:
        """Return the URL for messages, which holds no password or signature."""
        return without_secrets(_join_url(self.url, name))

    def local_path(self, name: str = "") -> str | None:
        return None

    def child(self, name: str) -> "Folder":
        return type(self)(_join_url(self.url, name), self.options)

    def uncached(self) -> "Folder":
        """Return the same folder, read past any cache that its URL names."""
        return self

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        return self._call("read", name, lambda path: self._get(path, start, end))

    def open(self, name: str) -> IO[bytes]:
        """Open a file for reading. Reads from the result are not retried."""
        return self._call("open", name, lambda path: self.fs.open(path, "rb"))

    def stat(self, name: str = "") -> Entry | None:
        with unless_absent():
            return _entry(name, self._call("look at", name, lambda path: self._fresh_fs().info(path)))
        return None

    def entries(self, name: str = "") -> list[Entry]:
        """List a folder as it is now. A missing folder is empty."""
        infos = []
        with unless_absent():
            infos = self._call("list", name, lambda path: self._fresh_fs().ls(path, detail=True))
        # Object stores can list the folder's own marker.
        own = self.path_of(name).strip("/")
        named = [(info["name"].strip("/"), info) for info in infos]
        return [_entry(path.rpartition("/")[2], info) for path, info in named if path != own]

    def few_names(self, name: str, most: int) -> list[str] | None:
        """Return the names in a folder. Where storage can stop early, return None if there are more than `most`."""
        return [entry.name for entry in self.entries(name)]

    def links(self, name: str = "") -> set[str]:
        """Return the names of the symbolic links in a folder."""
        infos = []
        if not self.is_object_store:
            with unless_absent():
                infos = self._call("list", name, lambda path: self._fresh_fs().ls(path, detail=True))
        links = (info for info in infos if info.get("islink") or info["type"] == "link")
        return {info["name"].rstrip("/").rpartition("/")[2] for info in links}

    def walk(self, name: str = "") -> Iterator[Entry]:
        """Yield every file under a folder, named relative to it."""
        if self.is_object_store:
            found = self._call("list", name, lambda path: self._fresh_fs().find(path, detail=True))
            prefix = len(self.path_of(name).strip("/")) + 1
            named = ((path.lstrip("/")[prefix:], info) for path, info in found.items())
            yield from (_entry(path, info) for path, info in named if path and not path.endswith("/"))
            return
        # Elsewhere, `find` silently leaves out a folder that it fails to list.
        level = [""]
        while level:
            listed = self.each(lambda inner: self.entries(f"{name}/{inner}".strip("/")), level)
            above, level = level, []
            for inner, entries in zip(above, listed, strict=True):
                level += [f"{inner}{entry.name}/" for entry in entries if entry.is_folder]
                yield from (
                    entry._replace(name=inner + entry.name) for entry in entries if not entry.is_folder
                )

    def visit(self, branch: Branch, *, most: int | None, divide: bool) -> Iterable[Entry | Branch] | None:
        """Return some of a branch's entries, named relative to this folder, and branches for all the rest.

        Storage that can tell early returns None instead of more than `most`. With `divide`, several small
        branches are more welcome than one large.
        """
        name = branch.folder.rstrip("/")
        entries: Iterable[Entry] = self.entries(name)
        if branch.is_deep and self.is_object_store and sum(e.is_folder for e in entries) > _MOST_FOLDERS:
            entries = self.walk(name)
        return [
            Branch(f"{branch.folder}{entry.name}/")
            if entry.is_folder and branch.is_deep
            else entry._replace(name=branch.folder + entry.name)
            for entry in entries
        ]

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        """Write a file of any size, durably. It goes to a local file first, so the upload can be retried."""
        from shutil import copyfileobj
        from tempfile import TemporaryFile

        def upload(path: str) -> None:
            spool.seek(0)
            with self.fs.open(self._with_parent(path), "wb") as file:
                copyfileobj(spool, file, _BLOCK_BYTES)

        try:
            with TemporaryFile() as spool:  # it has no name, so a killed process leaves nothing
                yield spool
                spool.flush()
                self._call("write", name, upload)
        except ImgParquetError:
            raise
        except OSError as error:
            raise temporary_file_error(error) from error

    def write(self, name: str, data: bytes) -> None:
        """Create or replace a small file."""
        self._call("write", name, lambda path: self.fs.pipe_file(self._with_parent(path), data))

    def create(self, name: str, data: bytes) -> bool:
        """Create a file, whole, only if it is absent. Return whether it now holds `data`."""
        if self._can_create_once(name):
            return self.create_loosely(name, data)
        if winner := elect(self, name, data):
            self.create_loosely(name, winner)
        drop_votes(self, name)
        return self.read(name) == data

    def create_loosely(self, name: str, data: bytes) -> bool:
        """Like `create`, but on storage that picks no winner, two racing calls can both succeed."""
        # When a reply is lost, the retry finds our own file, so a conflict is settled by content.
        return self._call("create", name, lambda path: self._create(path, data)) or self.read(name) == data

    def move(self, source: str, target: str, size: int) -> None:
        """Rename a file of this size. Doing it again is harmless."""
        for attempts_left in reversed(range(_MOVE_ATTEMPTS)):
            try:
                return self._move(source, target, size)
            except NotFoundError:
                if self.stat(target):
                    return
                # While the source is there, another writer has just dropped the target's empty folder.
                if not (attempts_left and self.stat(source)):
                    raise

    def copy(self, source: str, target: str, size: int) -> None:
        """Give a file of this size, which never changes, a second name. Doing it again is harmless."""
        if not self._has_size(target, size):
            self._copy(source, target, size)
            if not self._has_size(target, size):
                raise StorageError(
                    f"Could not copy {self.url_of(source)!r}: its copy {target!r} does not have all {size:,} bytes."
                )

    def remove(self, name: str) -> None:
        with suppress(NotFoundError):
            self._call("delete", name, self.fs.rm_file)

    def check_may_delete(self, name: str) -> None:
        """Fail now where the right to write in this folder comes without the right to delete."""

    def remove_tree(self, name: str) -> None:
        # File by file, because `rm` reads "*", "?" and "[" in a path as a pattern.
        self.each(self.remove, [f"{name}/{entry.name}" for entry in self.walk(name)])
        if not self.is_object_store:
            with suppress(OSError):  # a late task has put a file there, or the folder went with its last file
                self.fs.rmdir(self.path_of(name))

    def remove_if_empty(self, name: str) -> None:
        """Drop an empty folder. Here it stays: not every driver can refuse a full one."""

    def sync(self, folders: Iterable[str]) -> None:
        """Make the names in these folders survive a power cut. Remote stores see to that themselves."""

    def each(self, call: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """Apply a storage call to many items, concurrently where latency makes that pay."""
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(_CONCURRENT_REQUESTS) as pool:
            return list(pool.map(call, items))

    def _get(self, path: str, start: int | None, end: int | None) -> bytes:
        from fsspec import AbstractFileSystem

        # Unless a driver knows better, this opens a file, which would fetch megabytes beyond the range.
        opens_a_file = getattr(self.fs.cat_file, "__func__", None) is AbstractFileSystem.cat_file
        options = {"cache_type": "none"} if opens_a_file and end is not None else {}
        return self.fs.cat_file(path, start=start, end=end, **options)

    def _can_create_once(self, name: str) -> bool:
        """Whether the storage itself picks one winner among racing creators. Try it beside `name`."""
        if self._creates_once is None:
            trial, refused = draft_beside(name), False
            for data in (b"first", b"second"):
                refused = not self._call("create", trial, partial(self._put_if_absent, data=data))
            self.remove(trial)
            if not refused:
                warnings.warn(
                    f"The storage at {self.url_of()!r} ignores the condition that a new file's name be free, "
                    "so this must be the only writer. Several try to agree through extra files, but can lose "
                    "each other's rows if its listings lag or one runs the first release of imgparquet.",
                    ImgParquetWarning,
                    stacklevel=2,
                )
            # The other drivers refuse by looking first, which racing writers can all pass.
            self._creates_once = refused and self.is_object_store
        return self._creates_once

    def _put_if_absent(self, path: str, data: bytes) -> bool:
        try:
            self.fs.pipe_file(self._with_parent(path), data, mode="create")
        except OSError as error:
            if isinstance(error, FileExistsError) or "PreconditionFailed" in str(error.__cause__):
                return False
            raise
        return True

    def _create(self, path: str, data: bytes) -> bool:
        def remove_if_torn() -> None:
            with suppress(FileNotFoundError):
                if (found := self._fresh_fs().cat_file(path)) != data and data.startswith(found):
                    self.fs.rm_file(path)

        # Some drivers ignore `mode`, and some take a failure to look as a sign that the name is free.
        with suppress(FileNotFoundError):
            self._fresh_fs().info(path)
            return False
        try:
            return self._put_if_absent(path, data)
        except Exception:
            with_retries("create", self.url_of(), remove_if_torn)
            raise

    def _move(self, source: str, target: str, size: int) -> None:
        def is_equal(start: int) -> bool:
            end = min(size, start + _BLOCK_BYTES)
            return self.read(source, start, end) == self.read(target, start, end)

        # An earlier attempt's copy may have ended since.
        if not (self._has_size(target, size) and all(map(is_equal, range(0, size, _BLOCK_BYTES)))):
            self._copy(source, target, size)
        self.remove(source)

    def _copy(self, source: str, target: str, size: int) -> None:
        def copy(path: str) -> None:
            # `mv` expands globs and lists folders first; this takes paths literally.
            self._fresh_fs().cp_file(path, self._with_parent(self.path_of(target)))

        def wait(_: str) -> None:
            # Azure answers while the copy is still pending.
            if not self._has_size(target, size):
                raise OSError(f"its copy {target!r} does not have all {size:,} bytes yet")

        self._call("copy", source, copy)
        self._call("copy", source, wait)

    def _has_size(self, name: str, size: int) -> bool:
        return (entry := self.stat(name)) is not None and entry.size == size

    def _with_parent(self, path: str) -> str:
        if not self.is_object_store:
            self.fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path

    def _call(self, action: str, name: str, call: Callable[[str], T]) -> T:
        return with_retries(action, self.url_of(name), lambda: call(self.path_of(name)))

    def _fresh_fs(self) -> Any:
        # The listing cache would hide other writers' files. In a chained URL, each link has its own.
        link = self.fs
        while hasattr(link, "invalidate_cache"):
            link.invalidate_cache()
            link = getattr(link, "fs", None)
        return self.fs

    def _open_filesystem(self) -> tuple[int, Any, str]:
        if self._opened is None or self._opened[0] != os.getpid():
            try:
                self._opened = (os.getpid(), *self._connect())
            except ImportError as error:
                extra = EXTRA_OF_PROTOCOL.get(self.protocol)
                advice = f"Run: pip install 'imgparquet[{extra}]'" if extra else str(error)
                raise MissingExtraError(
                    f"{self.url_of()!r} needs a driver that is missing. {advice}"
                ) from error
            except (ValueError, TypeError) as error:
                raise OptionError(
                    f"Could not open {self.url_of()!r}: {error}. Check the URL and storage_options."
                ) from error
        return self._opened

    def _connect(self) -> tuple[Any, str]:
        import fsspec

        return fsspec.url_to_fs(self.url, **self.options)


@contextmanager
def unless_absent() -> Iterator[None]:
    """Skip the rest of the block if a file or folder does not exist."""
    try:
        yield
    except MissingBucketError:
        raise
    except NotFoundError:
        pass


def draft_beside(path: str) -> str:
    """Return an unused name in the same folder, which readers ignore and a vacuum deletes."""
    parent, slash, _ = path.rpartition("/")
    return f"{parent}{slash}.draft-{os.urandom(8).hex()}"


def as_text(name: str) -> str:
    """Return a listed name as a snapshot spells it. In an ASCII locale, a disk's listing has surrogates."""
    return name.encode(errors="surrogateescape").decode(errors="surrogateescape")


def _join_url(url: str, name: str) -> str:
    # In a chain such as zip://photos::s3://bucket/all.zip, the first path is ours.
    ours = re.match(r".*?://.*?(?=::[a-z0-9]+(://|::)|::/|$)", url, re.DOTALL)
    end = ours.end() if ours else len(url)
    return _join(url[:end], name) + url[end:]


def _join(base: str, name: str) -> str:
    return f"{base.removesuffix('/')}/{name}" if name else base


def _entry(name: str, info: Mapping[str, Any]) -> Entry:
    keys = ("mtime", "LastModified", "modification_time", "modificationTime", "last_modified", "created")
    stamp = next((info[key] for key in keys if info.get(key)), 0)
    if isinstance(stamp, int | float):
        seconds = stamp / 1000 if stamp > 1e11 else stamp  # Hadoop counts milliseconds
    else:
        seconds = stamp.timestamp() if hasattr(stamp, "timestamp") else 0
    return Entry(name, info["type"] == "directory", info.get("size") or 0, seconds)
