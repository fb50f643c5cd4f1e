"""One pass over a dataset on Dask. Each task returns small summaries, and no pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np

from imgparquet._dask.runner import Runner
from imgparquet._dask.tasks import stop_requested
from imgparquet._explore.clusters import feature_fields, features_of
from imgparquet._explore.findings import marks_of
from imgparquet._explore.numbers import Comoments
from imgparquet._explore.objects import ObjectSummary
from imgparquet._explore.signatures import SIGNATURE_BYTES, signatures_of
from imgparquet._explore.summaries import ColumnSummary, summary_for
from imgparquet._read.dataset import Dataset, view_of
from imgparquet._schema.roles import column_kind, image_fields
from imgparquet._schema.unischema import UnischemaField

# Cuts depend on the data alone, so the figures are the same with any number of workers.
_BATCH_BYTES = 4 * 2**20
_MOST_BATCH_ROWS = 2**14
_BATCHES_PER_TASK = 4
_MOST_TASKS = 2000
_WINDOW_MB = 16
_GUESSED_IMAGE_SIDE = 1024
_GUESSED_LENGTH = 64


@dataclass(frozen=True)
class Wanted:
    """What to gather."""

    ds: Dataset
    summarized: Sequence[str] = ()
    measured: bool = False  # otherwise, the summaries only count
    correlated: Sequence[str] = ()
    marked: bool = False  # whether images get marks and signatures
    sample: np.ndarray = field(default_factory=lambda: np.empty(0, np.intp))  # sorted rows


@dataclass
class Gathered:
    summaries: dict[str, ColumnSummary]
    comoments: Comoments
    marks: dict[str, np.ndarray]
    signatures: dict[str, np.ndarray]
    features: dict[int, list[np.ndarray]]
    objects: ObjectSummary | None

    @classmethod
    def empty(cls, wanted: Wanted, rows: int) -> "Gathered":
        schema, summary_type = wanted.ds.schema, summary_for if wanted.measured else ColumnSummary
        marked = [image.name for image in image_fields(schema) if wanted.marked]
        return cls(
            {name: summary_type(schema.fields[name]) for name in wanted.summarized},
            Comoments.empty(len(wanted.correlated)),
            {name: np.zeros(rows, np.uint64) for name in marked},
            {name: np.zeros((rows, SIGNATURE_BYTES), np.int8) for name in marked},
            {},
            ObjectSummary.of(schema) if wanted.measured else None,
        )


def scan(wanted: Wanted, runner: Runner) -> Gathered:
    whole = Gathered.empty(wanted, len(wanted.ds))
    tasks = dict(enumerate(_cut(wanted.ds))) if _columns_read(wanted) else {}
    comoments = {}

    def merge(index: int, part: Gathered) -> None:
        for name, summary in part.summaries.items():
            whole.summaries[name].merge(summary)
        rows = slice(tasks[index].start, tasks[index].stop)
        for name in part.marks:
            whole.marks[name][rows], whole.signatures[name][rows] = part.marks[name], part.signatures[name]
        if whole.objects and part.objects:
            whole.objects.merge(part.objects)
        whole.features |= part.features
        comoments[index] = part.comoments

    runner.check_visible([source.folder for source in view_of(wanted.ds).sources])
    # The work is in NumPy, Pillow and the decoders, which let threads run side by side.
    runner.run(_describe_rows, wanted, tasks, merge, prefer_threads=True)
    whole.comoments = sum((comoments[index] for index in tasks), whole.comoments)
    return whole


def _describe_rows(wanted: Wanted, _index: int, rows: range) -> Gathered:
    part = Gathered.empty(wanted, len(rows))
    schema, start = wanted.ds.schema, 0
    placing = feature_fields(schema)
    view = wanted.ds.select(_columns_read(wanted)).subset(rows)
    with view.reader(batch_size=_batch_rows(wanted.ds), threads=0, window_mb=_WINDOW_MB) as reader:
        for batch in reader:
            if stop_requested():
                break
            stop = start + len(next(iter(batch.values())))
            for name, summary in part.summaries.items():
                summary.add(batch[name])
            if wanted.correlated:
                part.comoments += Comoments.of([batch[name] for name in wanted.correlated])
            for name, marks in part.marks.items():
                marks[start:stop] = marks_of(schema.fields[name], batch[name])
                part.signatures[name][start:stop] = signatures_of(schema.fields[name], batch[name])
            if part.objects:
                part.objects.add(batch)
            first = rows.start + start
            for row in wanted.sample[slice(*wanted.sample.searchsorted([first, rows.start + stop]))].tolist():
                part.features[row] = [features_of(f, batch[f.name][row - first]) for f in placing]
            start = stop
    return part


def _columns_read(wanted: Wanted) -> list[str]:
    fields = feature_fields(wanted.ds.schema) if len(wanted.sample) else []
    fields += image_fields(wanted.ds.schema) if wanted.marked else []
    return list(dict.fromkeys([*wanted.summarized, *wanted.correlated, *(f.name for f in fields)]))


def _cut(ds: Dataset) -> list[range]:
    """Cut the view into tasks, between row groups, so that none is fetched twice."""
    least = max(_batch_rows(ds) * _BATCHES_PER_TASK, len(ds) // _MOST_TASKS)
    tasks, start = [], 0
    for run in view_of(ds).cut_by_row_group():
        if run.stop - start >= least or run.stop == len(ds) > start:
            tasks.append(range(start, run.stop))
            start = run.stop
    return tasks


def _batch_rows(ds: Dataset) -> int:
    row_bytes = sum(map(_guess_bytes, ds.schema.fields.values()))
    return max(1, min(_BATCH_BYTES // max(row_bytes, 1), _MOST_BATCH_ROWS))


def _guess_bytes(field: UnischemaField) -> int:
    item = np.dtype(field.numpy_dtype).itemsize or _GUESSED_LENGTH
    if None in field.shape and column_kind(field) in ("image", "mask"):
        return _GUESSED_IMAGE_SIDE**2 * item
    return prod(_GUESSED_LENGTH if size is None else size for size in field.shape) * item
