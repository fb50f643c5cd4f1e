"""How much a reader does at once: the rows in a piece of a batch, the pieces made ahead, and a window's bytes."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from imgparquet._read.io.cells import Cells
from imgparquet._read.io.columns import Loaded
from imgparquet._read.io.loader import RowLoader
from imgparquet._read.io.members import MembersLoader, Mixed
from imgparquet._read.plan import Plan
from imgparquet._schema.codecs import ImageFileCodec, NdarrayCodec
from imgparquet._schema.unischema import UnischemaField, fixed_cell, is_scalar

_AHEAD_BYTES = 2**28  # as decoded
_PIECE_BYTES = 2**25
_UNMEASURED_PIECES = 8  # are started before any has told what a transform or a codec makes of a row
_DECODED_PIECE_ROWS = 16  # small enough that one batch keeps many cores busy
_CROPPED_PIECE_ROWS = 64  # choosing boxes takes as long for few rows as for many
_CROPPED_PIECE_BYTES = 2**24  # as stored; a piece's images are all held until they are cropped
_WORTH_A_THREAD = 2**20  # bytes; a smaller copy is done sooner than it is handed over
_MAX_ROWS_PER_COPY = 256

_WINDOW_SLACK = 1.5  # rows in memory are somewhat larger than in their files
_LEAST_WINDOW_BYTES = 2**22
_PASSING_WINDOW_BYTES = 2**23
_PASSING_WINDOW_STEPS = 8  # so that the next window is there before the pieces made ahead reach it
_TOLERATED_REREADS = 3
_SAMPLED_WINDOWS = 16
_WORTH_A_REQUEST = 2**15  # bytes
_MAX_GATHERED_RUNS = 128  # a spill's own records grow with the square of this


class Pacing:
    """Cuts batches into pieces, and says what each costs. Pieces that cost up to `ahead` are made in advance.

    A cost is the piece's decoded bytes, but never so low that more pieces start than the threads can use,
    nor so high that the pieces of one batch have to take turns.
    """

    def __init__(self, plan: Plan) -> None:
        self._step_rows = plan.schedule.step_rows
        fields = [field for field in plan.view.fields if not is_scalar(field)]
        self._varying = [field for field in fields if None in field.shape]
        self._cropped = plan.cropping.image.name if plan.cropping else None
        self._fixed_bytes = 1 + max(_fixed_bytes(fields), _fixed_bytes(plan.fields))
        is_told = all(
            type(field.codec) is NdarrayCodec or field.codec._holds_files for field in self._varying
        )
        self._measures = plan.transform is not None or not is_told
        self._measured: int | None = None if self._measures else 0  # bytes per row
        only_copies = all(map(fixed_cell, fields)) and not (plan.take_cropped or plan.transform)
        if only_copies:
            self.rows = plan.batch_size or max(
                1, min(_MAX_ROWS_PER_COPY, _WORTH_A_THREAD // self._fixed_bytes)
            )
            pieces = min(plan.threads, 2) if self.rows * self._fixed_bytes > _WORTH_A_THREAD else 0
        else:
            most = _CROPPED_PIECE_ROWS if plan.take_cropped and not plan.transform else _DECODED_PIECE_ROWS
            if plan.take_cropped:
                most = min(most, 1 + _CROPPED_PIECE_BYTES // plan.view.row_bytes)
            self.rows = min(self._step_rows, most, 1 + _PIECE_BYTES // self._fixed_bytes)
            pieces = plan.threads and max(2 * plan.threads, 2 * self._step_rows // self.rows)
        self._least = _AHEAD_BYTES // max(1, pieces)
        self.ahead = self._least * pieces

    @property
    def needs_cells(self) -> bool:
        """Whether only a row's cells can tell its size."""
        return bool(self._varying)

    def piece(self, rows: int) -> tuple[int, int]:
        """Return how many of the next rows make a piece, and its cost."""
        return rows, self._cost(rows, rows * self._fixed_bytes)

    def piece_of(self, loaded: Loaded, indices: np.ndarray) -> tuple[int, int]:
        """Like `piece`, given the rows themselves."""
        sizes = np.full(len(indices), self._fixed_bytes)
        for field in self._varying:
            sizes += _decoded_sizes(field, loaded.columns[field.name], indices, field.name == self._cropped)
        totals = sizes.cumsum()
        rows = max(1, int(totals.searchsorted(_PIECE_BYTES)))
        return rows, self._cost(rows, int(totals[rows - 1]))

    def measure(self, made: Any, rows: int) -> None:
        """Note the size of a finished piece: a batch, or transformed rows."""
        if self._measures:
            values = (
                made.values() if isinstance(made, dict) else (v for one in made for v in one.row.values())
            )
            # One large row is remembered for a while, since others like it may follow.
            self._measured = max(sum(map(_bytes_in, values)) // rows, (self._measured or 0) * 15 // 16)

    def _cost(self, rows: int, size: int) -> int:
        measured = _AHEAD_BYTES // _UNMEASURED_PIECES if self._measured is None else rows * self._measured
        most = self.ahead * rows // max(rows, self._step_rows)
        return max(min(max(size, measured), most), self._least * rows // self.rows)


def window_limit(plan: Plan) -> int:
    """Return the bytes of its own memory that a reader spends on one window."""
    return max(_LEAST_WINDOW_BYTES, int(plan.shuffle.window * plan.view.row_bytes * _WINDOW_SLACK))


def with_files_mapped_in_passing(plan: Plan) -> Plan:
    """Map only the row groups at hand, where local image files are decoded in the order in which they lie.

    Mapped pages count as the process's memory, and mapping them again costs little beside decoding them.
    Without a shuffle, the order does not depend on the windows.
    """
    view = plan.view
    is_in_order = view.source.is_local and view.rows.is_in_storage_order and not plan.shuffle.enabled
    if not (is_in_order and any(field.codec._holds_files for field in view.fields)):
        return plan
    rows = max(_PASSING_WINDOW_BYTES // view.row_bytes, _PASSING_WINDOW_STEPS * plan.schedule.step_rows)
    shuffle = replace(plan.shuffle, window=min(plan.shuffle.window, rows))
    return replace(plan, shuffle=shuffle, keeps_mappings=False)


def with_scattered_rows_gathered(plan: Plan, loader: RowLoader | MembersLoader, readers: int) -> Plan:
    """Join the windows of a reordered subset, if each would read most of the same row groups again.

    So many `readers` share the temporary folder.
    """
    view, window = plan.view, plan.shuffle.window
    if plan.shuffle.enabled or view.rows.is_in_storage_order or len(view.rows) <= window:
        return plan
    starts = np.unique(np.linspace(0, len(view.rows) // window - 1, _SAMPLED_WINDOWS, dtype=int)) * window
    groups = [np.unique(view.source.groups_of(view.rows.at(np.arange(at, at + window)))) for at in starts]
    touched = np.mean([view.rows.counts[some].sum() for some in groups])
    if touched <= _TOLERATED_REREADS * max(window, view.rows.counts.max()):
        return plan
    if view.row_bytes >= _WORTH_A_REQUEST and loader.is_direct(int(view.rows.at(starts[:1])[0])):
        return plan
    most = min(_MAX_GATHERED_RUNS * window_limit(plan), _free_temporary_bytes() // (4 * readers))
    return replace(plan, shuffle=replace(plan.shuffle, window=max(window, most // view.row_bytes)))


def _free_temporary_bytes() -> int:
    from shutil import disk_usage
    from tempfile import gettempdir

    try:
        return disk_usage(gettempdir()).free
    except OSError:
        return 0


def _fixed_bytes(fields: list[UnischemaField]) -> int:
    fixed = (field for field in fields if not is_scalar(field) and None not in field.shape)
    return sum(prod(field.shape) * np.dtype(field.numpy_dtype).itemsize for field in fixed)  # type: ignore[arg-type]


def _decoded_sizes(field: UnischemaField, cells: Any, indices: np.ndarray, is_cropped: bool) -> Any:
    if isinstance(cells, Mixed):
        sizes = np.zeros(len(indices), np.int64)
        for part, places, own in cells.by_part(indices):
            sizes[places] = _decoded_sizes(part.field, part.cells, own, is_cropped)
        return sizes
    if None not in field.shape:
        return _fixed_bytes([field])
    if not isinstance(cells, Cells):
        return 0
    if not field.codec._holds_files:
        return cells.weights(indices)
    from imgparquet._images.formats.dispatch import pixels_in

    channels = (field.shape[2] or 4) if len(field.shape) > 2 else 1
    pixel_bytes = channels * np.dtype(field.numpy_dtype).itemsize
    if isinstance(field.codec, ImageFileCodec) and field.codec.size:
        return prod(field.codec.size) * pixel_bytes  # type: ignore[arg-type]
    # A crop decodes its JPEGs one at a time, and keeps none.
    return [
        0 if not cell or (is_cropped and cell[:2] == b"\xff\xd8") else pixels_in(cell) * pixel_bytes
        for cell in cells.stored(indices)
    ]


def _bytes_in(value: Any) -> int:
    return sum(map(_bytes_in, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)
