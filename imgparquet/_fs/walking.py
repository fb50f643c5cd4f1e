"""Listing a tree or a glob a part at a time, so that others can take over what is left."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from imgparquet._fs.folder import Branch, Entry, Folder

_VISITS_AT_ONCE = 32
_ENOUGH_BRANCHES = 8  # to keep one process busy; each division may cost a request that finds little


class Unlisted(NamedTuple):
    branch: Branch
    glob: tuple[str, ...] = ()  # the parts that names have yet to match, from `top` down
    top: str = ""

    @classmethod
    def under(cls, folder: str, glob: Sequence[str] = ()) -> "Unlisted":
        """Return what matches in a folder. Only `**` lists a whole tree, and a matching folder is taken whole."""
        if not glob or glob[0] == "**":
            return cls(Branch(folder), tuple(glob), folder)
        return cls(Branch(folder, False, re.split(r"[*?[]", glob[0])[0]), tuple(glob), folder)


@dataclass
class TreeWalk:
    folder: Folder
    unlisted: list[Unlisted]

    def files(self, enough: int | None = None, *, is_strict: bool = False) -> Iterator[Entry]:
        """Yield files in no order, until there have been about enough. `unlisted` then stands for all others.

        A strict walk also leaves a folder that is too large, where the storage can tell without listing it.
        """
        count = largest = 0
        while self.unlisted and (enough is None or count <= enough):
            at_once = 1 if self.folder.local_path() else _VISITS_AT_ONCE
            if enough is not None:  # all that a round of visits finds is held at once
                at_once = min(
                    at_once, _ENOUGH_BRANCHES + ((enough - count) // largest if largest else _ENOUGH_BRANCHES)
                )
            some, too_large = self.unlisted[-at_once:], []
            del self.unlisted[-at_once:]
            visits = self._visit(some, enough if is_strict else None)
            for part, visited in zip(some, visits, strict=True):
                if visited is None:
                    too_large.append(part)
                    continue
                before = count
                for found in _matching(part, visited) if part.glob else visited:
                    if type(found) is Entry:
                        count += 1
                        yield found
                    else:
                        self.unlisted.append(Unlisted(found) if type(found) is Branch else found)  # type: ignore[arg-type]
                largest = max(largest, count - before)
            self.unlisted += too_large
            if too_large:
                return

    def _visit(self, parts: list[Unlisted], most: int | None) -> list[Iterable[Entry | Branch] | None]:
        divide = len(self.unlisted) + len(parts) < _ENOUGH_BRANCHES
        return self.folder.each(lambda part: self.folder.visit(part.branch, most=most, divide=divide), parts)


def _matching(part: Unlisted, visited: Iterable[Entry | Branch]) -> Iterator[Entry | Unlisted]:
    first, *rest = part.glob
    for found in visited:
        if isinstance(found, Branch):
            yield part._replace(branch=found)
            continue
        name = found.name[len(part.top) :]
        if first == "**":
            if _compiled(part.glob).match(name):
                yield found
        elif name == first or fnmatchcase(name, first):
            if found.is_folder:
                yield Unlisted.under(f"{found.name}/", rest)
            elif not rest:
                yield found


@lru_cache(maxsize=16)
def _compiled(glob: tuple[str, ...]) -> re.Pattern[str]:
    from fsspec.utils import glob_translate

    return re.compile(glob_translate("/".join(glob)))
