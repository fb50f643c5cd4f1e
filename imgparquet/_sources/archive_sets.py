"""Several archives as one source, as though they were unpacked into one folder."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from imgparquet._fs.names import ARCHIVE_SUFFIX, is_archive, is_image
from imgparquet._sources.archives import RangeFetcher, list_archive
from imgparquet._sources.fetching import Fetched, File, Found


@dataclass(frozen=True)
class _SetFetcher(RangeFetcher):
    """A file's offset counts from the start of the first archive, as though all lay end to end."""

    members: tuple[Any, ...]  # the fetcher of each archive
    starts: tuple[int, ...]
    fields = File._fields

    def read(self, file: File) -> Fetched:
        member, inner = self._locate(file)
        return self.members[member].read(inner)

    def _locate(self, file: File) -> tuple[int, File]:
        member = bisect_right(self.starts, file.offset) - 1
        return member, file._replace(offset=file.offset - self.starts[member])


class _StreamSetFetcher(_SetFetcher):
    is_stream = True

    def fetch(self, files: Sequence[File]) -> Iterator[Fetched]:
        located = list(map(self._locate, files))
        wanted: dict[int, list[File]] = {}
        for member, inner in located:
            wanted.setdefault(member, []).append(inner)
        streams = {member: self.members[member].fetch(some) for member, some in wanted.items()}
        for member, inner in located:
            yield next(streams[member])
            if inner is wanted[member][-1]:
                del streams[member]  # which closes it


def list_archives(archives: Found, levels: int) -> tuple[Found, int]:
    """List the files in the archives among `archives`. The first `levels` folders of a path have a meaning.

    Also return how many folders must be kept in the new paths, which may have gained an archive's name.
    """
    base = archives.fetcher.folder
    files = sorted(file for file in archives.files if is_archive(file.name))
    listed = base.each(lambda file: list_archive(base.child(file.name), file.size), files)
    stems = [ARCHIVE_SUFFIX.sub("", file.name) for file in files]
    if len(set(stems)) < len(stems):
        stems = [file.name for file in files]
    names = [_unpacked_names(found, stem, levels) for found, stem in zip(listed, stems, strict=True)]
    uses = Counter(name for inner in names for name in inner if is_image(name))
    if len(uses) < uses.total():
        # The archive's name goes last, where it changes no class.
        names = [[_within(stem, name) for name in inner] for inner, stem in zip(names, stems, strict=True)]
        levels += bool(levels)

    lengths = (max((file.offset + file.size + 1 for file in found.files), default=1) for found in listed)
    starts = tuple(accumulate(lengths, initial=0))[:-1]
    kind = _StreamSetFetcher if any(found.fetcher.is_stream for found in listed) else _SetFetcher
    merged = Found(kind(base, tuple(found.fetcher for found in listed), starts), [])
    merged.ignored = archives.ignored + len(archives.files) - len(files)
    for found, inner, start in zip(listed, names, starts, strict=True):
        for file, name in zip(found.files, inner, strict=True):
            merged.files.append(file._replace(name=name, offset=start + file.offset))
            if file.name in found.unreadable:
                merged.unreadable[name] = found.unreadable[file.name]
        merged.ignored += found.ignored
        merged.notes += found.notes
    return merged, levels


def _unpacked_names(found: Found, stem: str, levels: int) -> list[str]:
    """Where folders have a meaning, an archive's own name may stand for a missing one, or be one too many."""
    names = [file.name for file in found.files]
    images = list(filter(is_image, names))
    if not levels or not images:
        return names
    if all(name.count("/") < levels for name in images):
        return [f"{stem}/{name}" for name in names]
    own = stem.rpartition("/")[2] + "/"
    if all(name.startswith(own) and name.count("/") > levels for name in images):
        return [name.removeprefix(own) for name in names]
    return names


def _within(folder: str, name: str) -> str:
    above, slash, last = name.rpartition("/")
    return f"{above}{slash}{folder.replace('/', '-')}/{last}"
