"""Chosen rows as people know them: by their paths and their class names."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from imgparquet._read.dataset import Dataset, view_of
from imgparquet._schema.decoding import Column
from imgparquet._schema.roles import class_name, class_names, label_field, path_field
from imgparquet._schema.unischema import UnischemaField


def sample_rows(ds: Dataset, count: int, seed: int) -> list[int]:
    """Return up to `count` random rows, in order."""
    return sorted(np.random.default_rng(seed).choice(len(ds), min(count, len(ds)), replace=False).tolist())


def short_name_of(ds: Dataset) -> str:
    """Return the dataset's own name, without the folders above it."""
    view = view_of(ds)
    urls = [view.pattern] if view.pattern else [source.folder.url_of() for source in view.sources]
    return " + ".join(re.split(r"[/\\]", url.rstrip("/\\"))[-1] for url in urls)


def classes_in(cell: Any, names: list[str]) -> list[str]:
    """Name each class in a cell of labels, which holds one, several or a null."""
    return [] if cell is None else [class_name(names, value) for value in np.ravel(cell).tolist()]


def label_names(field: UnischemaField, labels: Column) -> list[str | None]:
    names = class_names(field)
    return [None if cell is None else ", ".join(classes_in(cell, names)) for cell in labels]


def values_at(ds: Dataset, field: UnischemaField, rows: Sequence[int] | np.ndarray) -> Column:
    return ds.select([field.name])[np.asarray(rows)][field.name] if len(rows) else []


def paths_at(ds: Dataset, rows: Sequence[int] | np.ndarray) -> list[str]:
    """Return each row's path. Without one it is "row 12", counted in the whole dataset and not in a view."""
    field = path_field(ds.schema)
    paths = values_at(ds, field, rows) if field else [None] * len(rows)
    stored = view_of(ds).rows.at(np.asarray(rows, np.int64))
    return [f"row {row}" if path is None else str(path) for row, path in zip(stored, paths, strict=True)]


def labels_at(ds: Dataset, rows: Sequence[int] | np.ndarray) -> list[str | None]:
    """Return each row's class name, or None."""
    field = label_field(ds.schema)
    return label_names(field, values_at(ds, field, rows)) if field else [None] * len(rows)


def present(column: Column) -> Iterator[tuple[int, Any]]:
    """Yield each value that is not null, with its position."""
    return ((position, value) for position, value in enumerate(column) if value is not None)
