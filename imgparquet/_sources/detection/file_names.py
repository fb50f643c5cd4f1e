"""Finding the files that an annotation file names, as they were named on the machine that wrote it."""

import posixpath
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from urllib.parse import unquote

from imgparquet._fs.names import is_hidden
from imgparquet._sources.fetching import File, Found
from imgparquet._text import composed, some_of

_MOST_PARTS = 8  # that are compared, from the end of a path

_Parts = tuple[str, ...]


def tidy_path(name: str) -> str:
    return posixpath.normpath(name.strip().replace("\\", "/"))


def match_names(names: Sequence[Sequence[str]], found: Found) -> list[File | str]:
    """Return each image's file, or why it has none. An image may go by several names, the likeliest first.

    A name matches the file whose path ends most like it: either may have more folders in front.
    """
    index = _Endings(found)
    matches = [index.best(spellings) for spellings in names]
    closest: dict[str, set[tuple[int, _Parts]]] = {}
    for spellings, (depth, files) in zip(names, matches, strict=True):
        if len(files) == 1:
            closest.setdefault(files[0].name, set()).add((depth, _parts(spellings[0])))

    def settled(name: str, depth: int, files: list[File]) -> File | str:
        if len(files) > 1:
            return f"its name fits several files: {some_of(file.name for file in files)}"
        rivals = [other for other, parts in closest[files[0].name] if parts != _parts(name)] if files else []
        if not files or any(other > depth for other in rivals):
            return "the image is missing"
        return f"its name and another's both fit {files[0].name!r}" if depth in rivals else files[0]

    return [settled(spellings[0], *match) for spellings, match in zip(names, matches, strict=True)]


class _Endings:
    def __init__(self, found: Found) -> None:
        self._found = found
        self._exact = {composed(file.name): file for file in found.files}
        self._by_depth: dict[int, dict[_Parts, list[File]]] = {}

    @cached_property
    def _files(self) -> list[tuple[_Parts, File]]:
        above = _parts(self._found.fetcher.folder.url)
        return [(above + _parts(file.name), file) for file in self._found.files if not is_hidden(file.name)]

    @cached_property
    def _folders(self) -> set[str]:
        return {parts[-2] for parts, _ in self._files if len(parts) > 1}

    def best(self, spellings: Sequence[str]) -> tuple[int, list[File]]:
        """Return the files that end most like one of the names, and how many parts they share with it."""
        as_urls = (unquote(part) for name in spellings for part in (name, name.partition("?")[0]))
        for name in chain(spellings, as_urls):
            if file := self._exact.get(tidy := composed(tidy_path(name))):
                return _MOST_PARTS + 1, [file]
            parts = _parts(name)
            for depth in range(min(len(parts), _MOST_PARTS), 0, -1):
                if not (files := self._ending_in(parts[-depth:])):
                    continue
                # Where the folder that it names is here, a namesake in another folder is another image.
                if depth < len(parts) and parts[-depth - 1] in self._folders:
                    files = [file for file in files if file.name.count("/") < depth]
                same_case = [file for file in files if file.name.endswith(posixpath.basename(tidy))]
                if files:
                    return depth, same_case or files
                break
        return 0, []

    def _ending_in(self, parts: _Parts) -> list[File]:
        if (depth := len(parts)) not in self._by_depth:
            by_ending = self._by_depth[depth] = {}
            for whole, file in self._files:
                by_ending.setdefault(whole[-depth:], []).append(file)
        return self._by_depth[depth].get(parts, [])


def _parts(name: str) -> _Parts:
    return tuple(
        part for part in composed(tidy_path(name)).casefold().split("/") if part not in ("", ".", "..")
    )
