"""What spoils training: duplicates, duplicates with different labels, blank images, and leaks."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from imgparquet._explore.previews import label_names, labels_at, paths_at, present, values_at
from imgparquet._read.dataset import Dataset, name_of
from imgparquet._schema.decoding import Column
from imgparquet._schema.roles import channels_last, image_fields, image_shape, label_field
from imgparquet._schema.unischema import UnischemaField

# A row's mark is a hash of its pixels, whose lowest bit says that they are blank. A null's mark is 0.
Marks = Mapping[str, np.ndarray]

_BLANK, _PRESENT = 1, 2
_LABELS_AT_ONCE = 2**16

FINDING_TITLES = {
    "duplicates": "Duplicate images",
    "conflicting_labels": "Duplicates with different labels",
    "blank": "Blank images",
    "shared": "Images shared with another dataset",
}


class _Group(NamedTuple):
    """Rows that hold the same image."""

    column: str
    rows: np.ndarray
    other_rows: np.ndarray | None = None


def marks_of(field: UnischemaField, column: Column) -> np.ndarray:
    marks = np.zeros(len(column), np.uint64)
    is_stacked = isinstance(column, np.ndarray)
    for position, image in present(
        channels_last(field, column) if isinstance(column, np.ndarray) else column
    ):
        pixels = image if is_stacked else channels_last(field, image)
        height, width, depth = pixels.shape
        data = pixels.tobytes()
        # Bytes that equal themselves moved along by one pixel are all one colour.
        is_blank = data.startswith(memoryview(data)[depth * pixels.itemsize :])
        digest = xxh3_64_intdigest(data, seed=height << 40 ^ width << 16 ^ depth)
        marks[position] = digest & ~_BLANK | _PRESENT | is_blank
    return marks


def find_flaws(ds: Dataset, marks: Marks, max_listed: int | None) -> dict[str, Any]:
    label = label_field(ds.schema)
    duplicates = {column: repeated_rows(values) for column, values in marks.items()}
    found = {
        "duplicates": duplicates,
        "conflicting_labels": {
            column: _with_mixed_labels(ds, label, marks[column], rows) if label else rows[:0]
            for column, rows in duplicates.items()
        },
        "blank": {column: np.flatnonzero(values & _BLANK) for column, values in marks.items()},
    }
    return {
        name: {
            "count": sum(map(len, rows.values())),
            "groups": _listed(ds, _groups(marks, rows), max_listed),
        }
        for name, rows in found.items()
    }


def find_shared(
    ds: Dataset, marks: Marks, other: Dataset, other_marks: Marks, max_listed: int | None
) -> dict[str, Any]:
    theirs = np.concatenate([np.empty(0, np.uint64), *other_marks.values()])
    order = np.argsort(theirs, kind="stable")
    theirs = theirs[order]
    shared = {
        column: np.flatnonzero(np.isin(values, theirs) & (values > 0)) for column, values in marks.items()
    }

    def with_their_rows(group: _Group) -> _Group:
        mark = marks[group.column][group.rows[0]]
        matches = order[theirs.searchsorted(mark, "left") : theirs.searchsorted(mark, "right")]
        return group._replace(other_rows=np.unique(matches % len(other)))

    groups = _listed(ds, map(with_their_rows, _groups(marks, shared)), max_listed)
    _add_names(other, groups, "other_")
    count = sum(map(len, shared.values()))
    return {
        "against": name_of(other),
        "comparable": bool(count) or _are_stored_alike(ds, other),
        "count": count,
        "groups": groups,
    }


def members(group: dict[str, Any], prefix: str = "") -> list[str]:
    """Name each listed row of a finding's group, with its label unless its folder says that already."""
    pairs = zip(group.get(f"{prefix}paths", []), group.get(f"{prefix}labels", []), strict=True)
    return [
        path if label is None or path.startswith(f"{label}/") else f"{path} ({label})"
        for path, label in pairs
    ]


def repeated_rows(marks: np.ndarray) -> np.ndarray:
    """Return the rows whose mark is not 0 and occurs more than once."""
    ordered = np.sort(marks)
    repeated = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
    repeated = repeated[repeated != 0]
    if not len(repeated):
        return np.empty(0, np.intp)
    return np.flatnonzero(repeated.take(repeated.searchsorted(marks), mode="clip") == marks)


def _with_mixed_labels(ds: Dataset, label: UnischemaField, marks: np.ndarray, rows: np.ndarray) -> np.ndarray:
    numbers: dict[str | None, int] = {None: -1}
    labels = np.empty(len(rows), np.int32)
    for start in range(0, len(rows), _LABELS_AT_ONCE):
        part = slice(start, start + _LABELS_AT_ONCE)
        cells = values_at(ds, label, rows[part])
        if None in label.shape:  # a list of classes means the same in any order
            cells = [cell if cell is None else np.sort(cell, axis=None) for cell in cells]
        labels[part] = [numbers.setdefault(name, len(numbers)) for name in label_names(label, cells)]
    known = labels >= 0
    images, first, image_of = np.unique(marks[rows[known]], return_index=True, return_inverse=True)
    mixed = images[image_of[labels[known] != labels[known][first][image_of]]]
    return rows[np.isin(marks[rows], mixed)]


def _groups(marks: Marks, found: Mapping[str, np.ndarray]) -> Iterator[_Group]:
    """Gather the found rows by image, in the order in which the images first appear."""
    for column, rows in found.items():
        rows = rows[np.argsort(marks[column][rows], kind="stable")]
        _, starts, sizes = np.unique(marks[column][rows], return_index=True, return_counts=True)
        for index in np.argsort(rows[starts]):
            yield _Group(column, rows[starts[index] : starts[index] + sizes[index]])


def _listed(ds: Dataset, groups: Iterable[_Group], max_listed: int | None) -> list[dict[str, Any]]:
    listed, left = [], max_listed
    for column, rows, other_rows in groups:
        if left is not None and left <= 0:
            break
        entry = {"column": column, "count": len(rows), "rows": rows[:max_listed].tolist()}
        if other_rows is not None:
            entry |= {"other_count": len(other_rows), "other_rows": other_rows[:max_listed].tolist()}
        listed.append(entry)
        left = None if left is None else left - len(rows)
    _add_names(ds, listed, "")
    return listed


def _add_names(ds: Dataset, groups: list[dict[str, Any]], prefix: str) -> None:
    """Add paths and labels beside the groups' rows. All are fetched at once, since a fetch may be remote."""
    rows = [row for group in groups for row in group[f"{prefix}rows"]]
    names: dict[str, Iterator[Any]] = {"paths": iter(paths_at(ds, rows)), "labels": iter(labels_at(ds, rows))}
    for group, (key, values) in product(groups, names.items()):
        group[prefix + key] = list(islice(values, len(group[f"{prefix}rows"])))


def _are_stored_alike(ds: Dataset, other: Dataset) -> bool:
    """Whether one file would give both the same pixels. It would not if only one of them resizes, say."""
    return any(
        ours.numpy_dtype == theirs.numpy_dtype and image_shape(ours) == image_shape(theirs)
        for ours, theirs in product(image_fields(ds.schema), image_fields(other.schema))
    )
