"""The folders around a file that names others by their paths, on a filesystem or in an archive."""

import re
from dataclasses import replace

from imgparquet._fs.folder import Folder
from imgparquet._fs.names import is_archive
from imgparquet._fs.urls import open_folder
from imgparquet._sources.fetching import File, FileFetcher, Found
from imgparquet._sources.listing import files_of, find_files
from imgparquet._sources.pieces import entry_of
from imgparquet._tables.text_files import decode_text
from imgparquet.errors import ImageError, OptionError, SourceError

_TOP = re.compile(r"([^/]*://[^/]*|//[^/]+/[^/]+|[^/]*)/?(.*)", re.DOTALL)  # a bucket, a share or a drive


class Tree:
    """Names count from the top, so that one may lie above another. Each folder is listed once, when it is needed."""

    def __init__(self, place: Folder) -> None:
        """`start` is the name of `place`, or empty if that is an archive."""
        self._files: dict[str, dict[str, File]] = {}  # by folder, then by their last part
        self._walked: set[str] = set()
        self._archive: Found | None = None
        if not entry_of(place).is_folder and is_archive(place.url):
            self._archive, self._top, self.start = find_files(place), place, ""
            self._keep("", self._archive.files)
        elif re.match(r"(zip|tar)://.*::", place.url):
            raise OptionError(f"{place.url_of()!r} reaches into an archive. Give the archive itself.")
        else:
            top, self.start = _TOP.fullmatch(place.url).groups()  # type: ignore[union-attr]
            self._top = open_folder(f"{top}/", place.options)

    def url_of(self, name: str) -> str:
        return self._top.url_of(name)

    def from_top(self, path: str) -> str:
        """Return the name for an absolute path."""
        return path.removeprefix(self._top.url.removesuffix("/") + "/").lstrip("/")

    def is_folder(self, name: str) -> bool:
        if self._is_walked(name):
            return bool(self.under(name))
        return bool((entry := self._top.stat(name)) and entry.is_folder)

    def file(self, name: str) -> File | None:
        folder, _, last = name.rpartition("/")
        if self._is_walked(folder) or folder in self._files:
            return self._files.get(folder, {}).get(last)
        entry = self._top.stat(name)
        return files_of([entry])[0] if entry and not entry.is_folder else None

    def inside(self, folder: str) -> dict[str, File]:
        """Return the files that lie directly in a folder, by their last part."""
        if folder not in self._files and not self._is_walked(folder):
            entries = (
                (e for e in self._top.entries(folder) if not e.is_folder) if self.is_folder(folder) else ()
            )
            self._files[folder] = {
                file.name: file._replace(name=joined(folder, file.name)) for file in files_of(entries)
            }
        return self._files.get(folder, {})

    def under(self, folder: str) -> list[File]:
        if not self._is_walked(folder):
            entries = self._top.walk(folder)
            self._keep(folder, files_of(entry._replace(name=joined(folder, entry.name)) for entry in entries))
        inner = (files for name, files in self._files.items() if lies_in(name, folder))
        return sorted(file for files in inner for file in files.values())

    def text_of(self, file: File) -> str:
        return text_in(next(self.fetcher.fetch([file])), repr(self.url_of(file.name)))

    @property
    def fetcher(self) -> FileFetcher:
        return self._archive.fetcher if self._archive else FileFetcher(self._top)

    def rooted(self, files: list[File], root: str) -> Found:
        """Return the files, named from a folder that holds them all."""
        prefix = joined(root, "")
        inner = [file._replace(name=file.name.removeprefix(prefix)) for file in files]
        if self._archive is None:
            return Found(FileFetcher(self._top.child(root)), inner)
        unreadable = {name.removeprefix(prefix): reason for name, reason in self._archive.unreadable.items()}
        return replace(self._archive, files=inner, unreadable=unreadable)

    def _keep(self, walked: str, files: list[File]) -> None:
        self._walked.add(walked)
        for file in files:
            folder, _, last = file.name.rpartition("/")
            self._files.setdefault(folder, {})[last] = file

    def _is_walked(self, name: str) -> bool:
        return any(lies_in(name, walked) for walked in self._walked)


def joined(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def lies_in(name: str, folder: str) -> bool:
    return f"{name}/".startswith(joined(folder, ""))


def text_in(data: bytes | ImageError, name: str) -> str:
    if isinstance(data, ImageError):
        raise SourceError(f"{name} cannot be read: {data}.")
    return decode_text(data, name)
