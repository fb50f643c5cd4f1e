"""Some of another tool's files, picked by globs or a list, as one dataset."""

import posixpath
import re
from collections.abc import Sequence
from itertools import takewhile

from imgparquet._format.snapshot import ForeignSnapshot
from imgparquet._fs.folder import Folder
from imgparquet._fs.globs import has_wildcard, matches_of
from imgparquet._fs.names import METADATA
from imgparquet._fs.urls import open_folder
from imgparquet._interop.completeness import missing_shards
from imgparquet._interop.data_files import is_data_file, warn, warn_of_mixed_splits
from imgparquet._interop.opening import foreign_snapshot
from imgparquet.errors import NotFoundError, OptionError

_PICKS_BY_NUMBER = re.compile(r"[?[]|-\d+\*")


def picked_snapshot(places: Sequence[Folder]) -> tuple[Folder, ForeignSnapshot]:
    """Return the folder above them all, and a snapshot of their files. A list keeps its order."""
    picked = [one for some in places[0].each(_expanded, places) for one in some]
    root = common_root(picked, "Open each, and join them with concat.")
    return root, foreign_snapshot(root, list(dict.fromkeys(names_in(root, picked))))


def common_root(folders: Sequence[Folder], advice: str) -> Folder:
    """Return the folder above them all, and above the `key=value` folders at its end, which are columns."""
    parts = [posixpath.dirname(folder.url).split("/") for folder in folders]
    common = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, zip(*parts, strict=False))]
    while common and "=" in common[-1]:
        common.pop()
    if len(common) < (1 if folders[0].local_path() else 3):
        raise OptionError(
            f"All URLs of a list must be on one host or in one bucket, but {folders[0].url_of()!r} is not "
            f"with all the others. {advice}"
        )
    return open_folder("/".join(common) or "/", folders[0].options)


def names_in(root: Folder, folders: Sequence[Folder]) -> list[str]:
    return [folder.url.removeprefix(root.url).lstrip("/") for folder in folders]


def _expanded(place: Folder) -> list[Folder]:
    url, entry = place.url_of(), place.stat()
    if entry and entry.is_folder and place.stat(METADATA):
        raise _needs_concat(url)
    if entry or not has_wildcard(place):
        return [place]
    base, entries = matches_of(place)
    names = sorted(entry.name for entry in entries if entry.size)
    # Files that are matched by their names are read as they are, but a whole folder must be what it claims.
    if own := [name.partition(f"/{METADATA}/")[0] for name in names if f"/{METADATA}/" in name]:
        raise _needs_concat(base.url_of(own[0]))
    if not (names := list(filter(is_data_file, names))):
        raise NotFoundError(f"There is no dataset at {url!r}: no Parquet file matches it. Check the pattern.")
    warn_of_mixed_splits(url, names)
    if not _PICKS_BY_NUMBER.search(url.rpartition("/")[2]) and (gaps := missing_shards(names)):
        warn(
            f"{url!r} may not match all of its dataset's rows, as after an unfinished copy: "
            f"{gaps[0][0]!r} {gaps[0][1]}. Finish the copy, or to read only a part, list its files."
        )
    return [base.child(name) for name in names]


def _needs_concat(url: str) -> OptionError:
    return OptionError(
        f"{url!r} is one of imgparquet's own datasets, and a glob or a list is for another tool's files. "
        "Open each dataset by itself, and join them with concat."
    )
