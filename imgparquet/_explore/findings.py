"""What spoils training: duplicates and near-duplicates, conflicting labels, blank images, and leaks."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from imgparquet._explore.lookalikes import group_lookalikes
from imgparquet._explore.previews import label_names, labels_at, paths_at, present, values_at
from imgparquet._explore.signatures import SIGNATURE_BYTES
from imgparquet._read.dataset import Dataset, name_of
from imgparquet._schema.decoding import Column
from imgparquet._schema.roles import channels_last, image_fields, image_shape, label_field
from imgparquet._schema.unischema import UnischemaField

# A row's mark is a hash of its pixels, whose lowest bit says that they are blank. A null's mark is 0.
Marks = Mapping[str, np.ndarray]

_BLANK, _PRESENT = 1, 2
_PROBED_PIXELS = 16
_LONGEST_LABEL = 40
_LABELS_AT_ONCE = 2**16

FINDING_TITLES = {
    "conflicting_labels": "Duplicates with different labels",
    "duplicates": "Duplicate images",
    "blank": "Blank images",
    "near_duplicates": "Near-duplicate images",
    "shared": "Images shared with another dataset",
    "near_shared": "Near-duplicates of another dataset's images",
}


class Hashed(NamedTuple):
    """A dataset, with the mark and the signature of each row, by column."""

    ds: Dataset
    marks: Marks
    signatures: Mapping[str, np.ndarray]


class _Group(NamedTuple):
    """Rows that hold the same image, or nearly."""

    column: str
    rows: np.ndarray
    other_rows: np.ndarray | None = None


def marks_of(field: UnischemaField, column: Column) -> np.ndarray:
    if isinstance(column, np.ndarray):
        return _marks(channels_last(field, column))
    marks = np.zeros(len(column), np.uint64)
    for position, image in present(column):
        marks[position] = _marks(channels_last(field, image)[np.newaxis])[0]
    return marks


def _marks(images: np.ndarray) -> np.ndarray:
    count, height, width, depth = images.shape
    data = np.ascontiguousarray(images).reshape(count, height * width * depth).view(np.uint8)
    seed, pixel = height << 40 ^ width << 16 ^ depth, depth * images.itemsize
    marks = np.fromiter((xxh3_64_intdigest(row.data, seed) for row in data), np.uint64, count)
    marks = marks & ~np.uint64(_BLANK) | np.uint64(_PRESENT)
    # A few pixels rule out most images. Bytes that equal themselves moved along by one pixel are all one colour.
    probes = data[:, :: (height * width // _PROBED_PIXELS + 1) * pixel or 1]
    for position in np.flatnonzero((probes == probes[:, :1]).all(axis=1)):
        row = data[position].tobytes()
        marks[position] |= row.startswith(memoryview(row)[pixel:])
    return marks


def find_flaws(ours: Hashed, max_listed: int | None) -> dict[str, Any]:
    ds, marks, signatures = ours
    label = label_field(ds.schema)
    repeated = {column: repeated_rows(values) for column, values in marks.items()}
    mixed = {
        column: _with_mixed_labels(ds, label, marks[column], repeated[column]) for column in marks if label
    }
    blank = {column: np.flatnonzero(values & _BLANK) for column, values in marks.items()}
    near = {column: _near_marks(values, signatures[column]) for column, values in marks.items()}

    def finding(grouped_by: Marks, found: Mapping[str, np.ndarray]) -> dict[str, Any]:
        groups = _listed(ds, _groups(grouped_by, found), max_listed)
        return {"count": sum(map(len, found.values())), "groups": groups}

    # People mend these from the top. If duplicates went first, chance would settle each conflict of labels.
    return {
        "conflicting_labels": finding(marks, mixed),
        "duplicates": finding(marks, repeated),
        "blank": finding(marks, blank),
        "near_duplicates": finding(near, {column: np.flatnonzero(values) for column, values in near.items()}),
    }


def find_leaks(ours: Hashed, other: Hashed, max_listed: int | None) -> dict[str, Any]:
    """Find our images that equal one of theirs, and among the rest, those that resemble one."""
    # Our columns end to end, and then theirs.
    exact = np.concatenate([np.empty(0, np.uint64), *ours.marks.values(), *other.marks.values()])
    no_signatures = np.empty((0, SIGNATURE_BYTES), np.int8)
    signatures = np.concatenate([no_signatures, *ours.signatures.values(), *other.signatures.values()])
    own = len(ours.marks) * len(ours.ds)
    our_near, their_near = np.split(_near_marks(exact, signatures), [own])
    our_near[np.isin(exact[:own], exact[own:])] = 0
    near_marks = dict(zip(ours.marks, our_near.reshape(len(ours.marks), len(ours.ds)), strict=True))

    shared = _in_both(ours.ds, ours.marks, other.ds, exact[own:], max_listed)
    shared["comparable"] = bool(shared["count"]) or _are_stored_alike(ours.ds, other.ds)
    near = _in_both(ours.ds, near_marks, other.ds, their_near, max_listed)
    near["comparable"] = bool(ours.marks and other.marks)
    return {"shared": shared, "near_shared": near}


def _near_marks(marks: np.ndarray, signatures: np.ndarray) -> np.ndarray:
    """Return marks that are equal where images resemble each other, and 0 where one resembles only its equals."""
    # Equal images go into the index once, or they would fill its blocks.
    _, firsts, image_of = np.unique(marks, return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    leaders = np.empty(len(firsts), np.intp)
    leaders[order] = group_lookalikes(signatures if len(firsts) == len(marks) else signatures[firsts[order]])
    return np.where(np.bincount(leaders)[leaders] > 1, leaders + 1, 0).astype(np.uint64)[image_of]


def _in_both(
    ds: Dataset, marks: Marks, other: Dataset, theirs: np.ndarray, max_listed: int | None
) -> dict[str, Any]:
    """Count and list the rows whose mark is among theirs, which run column after column."""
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
    return {"against": name_of(other), "count": sum(map(len, shared.values())), "groups": groups}


def members(group: dict[str, Any], prefix: str = "") -> list[str]:
    """Name each listed row of a finding's group, with its label unless its folder says that already."""
    pairs = zip(group.get(f"{prefix}paths", []), group.get(f"{prefix}labels", []), strict=True)
    return [
        path if label is None or path.startswith(f"{label}/") else f"{path} ({_shortened(label)})"
        for path, label in pairs
    ]


def _shortened(label: str) -> str:
    """The label of a row with many objects names every one."""
    return label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 1]}…"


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
