"""Telling, from the labels in one window, whether batches will be poorly mixed."""

import numpy as np

from imgparquet._read.io.columns import Loaded, Scalars, equal_neighbours
from imgparquet._read.views import View
from imgparquet._schema.dtypes import kind_of

_TOLERATED_LOSS = 0.05
_LEAST_ROWS = 32
_SAMPLED_ROWS = 5
_USUAL_BATCH = 64


def mixing_warning(view: View, loaded: Loaded, batch_size: int | None, world_size: int) -> str | None:
    """Return what to tell the user about a window that holds only part of the view, if anything."""
    field = view.label_field or view.source.schema.fields.get("label")
    column = loaded.columns.get(field.name) if field else None
    if not (field and isinstance(column, Scalars) and kind_of(field.numpy_dtype) in "biuU"):
        return None
    labels = column.values[: 2**20]
    if column.nulls is not None or len(labels) < _LEAST_ROWS:
        return None
    if (labels == labels[0]).all():
        is_poor = bool((_sample(view, field.name) != labels[0]).any())
    else:
        is_poor = _loses_classes(labels, _second_half(view, loaded.rows[: len(labels)]), batch_size)
    if not is_poor:
        return None
    ranks = " Each rank mixes only its own row groups, so only rebuilding helps beyond that." * (
        world_size > 1
    )
    return (
        f"Batches of {view.name!r} will be poorly mixed: its rows are stored grouped by "
        f"{field.name!r}, and a shuffle window holds few of the groups. Build it from shuffled rows without "
        f"partition_by={field.name!r}, or with a smaller row_group_mb, or raise the reader's window_mb.{ranks}"
    )


def _sample(view: View, name: str) -> np.ndarray:
    """Return a few labels from all over the view, which may have just one class on purpose."""
    with view.loader([name]) as loader:
        rows = view.rows.at_sorted(np.linspace(0, len(view.rows) - 1, _SAMPLED_ROWS, dtype=np.int64))
        return np.asarray(loader.load(rows).take(np.arange(len(rows)))[name])


def _second_half(view: View, rows: np.ndarray) -> np.ndarray:
    """Mark every other row group, or the later rows of the only one."""
    groups = equal_neighbours(view.source.groups_of(rows))
    if len(groups) == 1:
        return rows > rows.mean()
    return np.repeat(np.arange(len(groups)) % 2 == 1, [one.stop - one.start for one in groups])


def _loses_classes(labels: np.ndarray, in_second: np.ndarray, batch_size: int | None) -> bool:
    """Whether a batch has clearly fewer distinct classes than under a uniform shuffle.

    The loss falls in inverse proportion to the row groups in a window. So what a window gains over
    its own halves is about what the whole dataset would gain over the window.
    """
    halves = labels[~in_second], labels[in_second]
    rows = min(map(len, halves))
    if not rows:
        return False
    batch_rows = min(batch_size if batch_size and batch_size > 1 else _USUAL_BATCH, rows)
    loss = 1 - sum(_distinct(half, batch_rows) for half in halves) / 2 / _distinct(labels, batch_rows)
    chance = rows**-0.5
    return loss > _TOLERATED_LOSS + chance


def _distinct(labels: np.ndarray, batch_rows: int) -> float:
    """Return the expected number of classes among so many rows, drawn without replacement."""
    counts, classes = np.unique(np.unique(labels, return_counts=True)[1], return_counts=True)
    left = len(labels) - np.arange(batch_rows)
    missed = [np.prod(np.maximum(left - count, 0) / left) for count in counts.tolist()]
    return float(classes @ (1 - np.array(missed)))
