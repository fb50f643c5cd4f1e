"""Which rows to delete for each finding, and the command that does it."""

import os
import re
import shlex
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from imgparquet._edit.target import editable_view
from imgparquet._explore.describe import describe
from imgparquet._explore.previews import short_name_of, values_at
from imgparquet._read.dataset import Dataset, name_of, view_of
from imgparquet._schema.roles import channels_last
from imgparquet.errors import ImgParquetError, OptionError

_LEAKS = ("shared", "near_shared")
_ROWS_AT_ONCE = 16
_SAYS_COPY = re.compile(r"(?<![a-z])copy(?![a-z])", re.IGNORECASE)
_EFFECTS = {
    "conflicting_labels": "To delete them all, since the right label is unknown",
    "duplicates": "To keep the one with the plainest name in each group",
    "blank": "To delete them",
    "near_duplicates": "To keep the most detailed of each group, once you have looked at them",
    "shared": "To delete them from this dataset",
    "near_shared": "To delete them from this dataset, once you have looked at them",
}


class Mend(NamedTuple):
    effect: str
    line: str
    remark: str = ""


def mends_of(
    ds: Dataset,
    findings: dict[str, Any],
    against: Dataset | None = None,
    filters: Sequence[str] = (),
    *,
    is_pinned: bool = False,
) -> dict[str, Mend]:
    """Return the command for each finding that has rows. `filters` made the view, and `--snapshot` pinned it.

    A command names its finding and not its rows, so it covers unlisted ones, and still holds after another.
    """
    target, copy, remarks = name_of(ds), "", []
    if not _is_editable(ds):
        # Beside the user, since the dataset's own folder is another tool's or a store's.
        target = re.sub(r"\W+", "-", f"{short_name_of(ds)[-60:]}-mended").lstrip("-")
        copy = f"{_command('build', name_of(ds), target, '--keep-encoded', '--resume')} && "
        remarks.append(f"This dataset cannot be edited, so the line mends a copy, {target}.")
    elif is_pinned:
        remarks.append("The line acts on the newest snapshot.")
    if view_of(ds).folder.options:  # they may hold secrets
        remarks.append("Give build your --source-storage-options." if copy else "Add your --storage-options.")
    mends = {}
    for name, finding in findings.items():
        if not finding["count"] or (name in _LEAKS and _is_itself(ds, against)):
            continue
        words = ["delete", target, "--finding", name]
        words += ["--against", name_of(against)] if against is not None and name in _LEAKS else []
        words += [word for text in filters for word in ("--where", text)]
        mends[name] = Mend(_EFFECTS[name], copy + _command(*words), " ".join(remarks))
    return mends


def rows_to_delete(ds: Dataset, finding: str, against: Dataset | None, **running: Any) -> list[int]:
    if _is_itself(ds, against):
        raise OptionError(
            f"--against names {name_of(ds)!r} itself, with which it shares every image. Name the other dataset."
        )
    groups = describe(
        ds,
        summary=False,
        histograms=False,
        correlation=False,
        clusters=False,
        findings=finding not in _LEAKS,
        against=against,
        max_listed=None,
        **running,
    )["findings"][finding]["groups"]
    if finding not in ("duplicates", "near_duplicates"):
        return sorted({row for group in groups for row in group["rows"]})
    details = _details(ds, groups) if finding == "near_duplicates" else {}
    kept: set[int] = set()
    deleted: set[int] = set()
    for group in groups:
        ranks = {
            row: (-details.get((group["column"], row), 0), bool(_SAYS_COPY.search(path)), len(path), path)
            for row, path in zip(group["rows"], group["paths"], strict=True)
        }
        # With several image columns, a row can be in several groups, and each must keep one.
        if left := [row for row in sorted(ranks, key=ranks.__getitem__) if row not in deleted]:
            if kept.isdisjoint(left):
                kept.add(left[0])
            deleted |= set(left) - kept
    return sorted(deleted)


def _details(ds: Dataset, groups: list[dict[str, Any]]) -> dict[tuple[str, int], int]:
    """Return how many bytes each image takes when it is compressed without loss, much as in a PNG.

    Its size would not do, since a build gives a thumbnail the same size as its original.
    """
    details = {}
    for column in {group["column"] for group in groups}:
        field = ds.schema.fields[column]
        rows = sorted(row for group in groups if group["column"] == column for row in group["rows"])
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = rows[start : start + _ROWS_AT_ONCE]
            for row, image in zip(part, values_at(ds, field, part), strict=True):
                with np.errstate(all="ignore"):
                    steps = np.diff(channels_last(field, image), axis=1)
                details[column, row] = len(zlib.compress(steps.tobytes(), 1))
    return details


def _is_itself(ds: Dataset, against: Dataset | None) -> bool:
    return against is not None and _place_of(against) == _place_of(ds)


def _place_of(ds: Dataset) -> str:
    path = view_of(ds).folder.local_path()
    return os.path.realpath(path) if path else name_of(ds)


def _is_editable(ds: Dataset) -> bool:
    try:
        editable_view(ds, "delete_rows")
    except ImgParquetError:
        return False
    return True


def _command(*words: str) -> str:
    return " ".join(["imgparquet", *map(_quoted, words)])


def _quoted(word: str) -> str:
    if os.name == "nt":
        return word if re.fullmatch(r"[\w./:\\-]+", word) else '"' + word.replace('"', '""') + '"'
    if word.isprintable():
        return shlex.quote(word)
    # Control characters are never printed, so they go in as bash and zsh spell them.
    bytewise = "".join(
        chr(b) if (chr(b).isalnum() and b < 128) or b in b"/._-" else f"\\x{b:02x}" for b in os.fsencode(word)
    )
    return f"$'{bytewise}'"
