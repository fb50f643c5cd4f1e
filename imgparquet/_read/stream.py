"""Carrying out a plan: one thread loads the next window while others decode the next batches."""

import warnings
from collections.abc import Generator, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from imgparquet._read.io.cells import Allocate
from imgparquet._read.io.loader import Loader
from imgparquet._read.io.table import Bundle, Table, anywhere, rows_of
from imgparquet._read.order.hashing import Visits
from imgparquet._read.order.schedule import Leg
from imgparquet._read.order.tape import Tape, Window
from imgparquet._read.plan import Plan
from imgparquet._read.transform import stack_transformed, transform_rows
from imgparquet._read.workers import Pool, Task, close_pools, looking_ahead
from imgparquet._schema.unischema import fixed_cell, is_scalar
from imgparquet.errors import ImgParquetWarning

_DECODED_PIECE_ROWS = 16  # small enough that one batch keeps many cores busy
_CROPPED_PIECE_ROWS = 64  # choosing boxes takes as long for few rows as for many
_CROPPED_PIECE_BYTES = 2**24  # as stored; a piece's images are all held until they are cropped
_WORTH_A_THREAD = 2**20  # bytes; a smaller copy is done sooner than it is handed over
_MAX_ROWS_PER_COPY = 256


class _Loaded(NamedTuple):
    table: Table
    slots: np.ndarray  # in order of delivery
    repeats: np.ndarray  # likewise
    warning: str | None


class _Stretch(NamedTuple):
    """The rows that this stream delivers from one window."""

    window: Task[_Loaded]
    rows: int
    epoch: int
    rows_left: int  # in the epoch, these included


class _Piece(NamedTuple):
    """Rows `start:stop` of a stretch, which are those from `first` on in their bundle."""

    stretch: _Stretch
    start: int
    stop: int
    bundle: Bundle
    first: int


class _Made(NamedTuple):
    part: Any
    finished: Bundle | None  # the bundle, if this was its last piece
    warning: str | None


def stream(
    plan: Plan, *, first: int = 0, stride: int = 1, allocate: Allocate | None = None
) -> Generator[Any, None, None]:
    """Yield steps `first`, `first + stride`, … of a plan. Closing the generator stops its threads."""
    running = _Stream(plan, first, stride, allocate)
    try:
        yield from running.steps()
    finally:
        close_pools(*running.pools)


class _Stream:
    def __init__(self, plan: Plan, first: int, stride: int, allocate: Allocate | None) -> None:
        self._plan, self._first, self._stride, self._allocate = plan, first, stride, allocate
        cells = [fixed_cell(field) for field in plan.view.fields if not is_scalar(field)]
        row_bytes = 1 + sum(cell.data_bytes for cell in cells if cell)
        # A bundle is a batch, or rows that are made together. Threads make it in pieces.
        if plan.take_cropped or plan.transform or not all(cells):
            self._bundle_rows = plan.batch_size or 1
            most = _CROPPED_PIECE_ROWS if plan.take_cropped and not plan.transform else _DECODED_PIECE_ROWS
            if plan.take_cropped:
                most = min(most, 1 + _CROPPED_PIECE_BYTES // plan.view.store.row_bytes)
            self._piece_rows = min(self._bundle_rows, most)
            self._ahead = plan.threads and max(2 * plan.threads, 2 * self._bundle_rows // self._piece_rows)
        else:
            rows_per_copy = max(1, min(_MAX_ROWS_PER_COPY, _WORTH_A_THREAD // row_bytes))
            self._bundle_rows = self._piece_rows = plan.batch_size or rows_per_copy
            self._ahead = min(plan.threads, 2) if self._bundle_rows * row_bytes > _WORTH_A_THREAD else 0
        self._loader = Loader(
            plan.view.store,
            plan.view.columns,
            threads=plan.threads,
            verify=plan.verify,
            keep="mappings" if plan.keeps_mappings else "nothing",
        )
        self._loading, self._decoding = Pool(min(plan.threads, 1)), Pool(plan.threads)
        self.pools = (self._decoding, self._loading, *self._loader.pools)

    def steps(self) -> Iterator[Any]:
        plan, parts = self._plan, []
        for part, finished, warning in self._made_pieces():
            if warning:
                warnings.warn(warning, ImgParquetWarning, stacklevel=4)
            parts.append(part)
            if not finished:
                continue
            if plan.transform and plan.batch_size:
                yield stack_transformed(plan.view.store, list(chain.from_iterable(parts)), self._allocate)
            elif plan.transform:
                yield from (result.row for result in chain.from_iterable(parts))
            elif plan.batch_size:
                yield finished.join(parts)
            else:
                yield from rows_of(finished.join(parts))
            parts = []
            del part, finished

    def _made_pieces(self) -> Iterator[_Made]:
        if not self._ahead:
            return map(self._make, self._pieces())
        tasks = (self._decoding.submit(partial(self._make, piece)) for piece in self._pieces())
        return map(Task.result, looking_ahead(tasks, self._ahead))

    def _make(self, piece: _Piece) -> _Made:
        plan, (stretch, start, stop, bundle, first) = self._plan, piece
        table, slots, repeats, warning = stretch.window.result()
        slots = slots[start:stop]
        places = bundle.places(first) if plan.batch_size and not plan.transform else anywhere
        if plan.take_cropped or plan.transform:
            visits = Visits(plan.shuffle.seed, stretch.epoch, table.rows[slots], repeats[start:stop])
        part: Any = (
            plan.take_cropped(table, slots, visits, places)
            if plan.take_cropped
            else table.take(slots, places)
        )
        if plan.transform:
            part = transform_rows(table.store, plan.fields, part, visits, plan.transform)
        return _Made(part, bundle if first + len(slots) == bundle.rows else None, None if start else warning)

    def _pieces(self) -> Iterator[_Piece]:
        filled, stretches = 0, self._stretches()
        is_remote = self._plan.view.store.folder.local_path() is None
        stretch = next(stretches, None)
        while stretch:
            # A disk is quick, so its next window can wait, and does not delay this one's first batches.
            load_next_at = 0 if is_remote else stretch.rows // 2
            start, upcoming = 0, None
            while start < stretch.rows:
                if self._plan.threads and not upcoming and start >= load_next_at:
                    upcoming = next(stretches, None)
                if not filled:
                    bundle = Bundle(min(self._bundle_rows, stretch.rows_left - start), self._allocate)
                stop = min(start + self._piece_rows, start + bundle.rows - filled, stretch.rows)
                yield _Piece(stretch, start, stop, bundle, filled)
                start, filled = stop, (filled + stop - start) % bundle.rows
            stretch = upcoming or next(stretches, None)

    def _stretches(self) -> Iterator[_Stretch]:
        plan, schedule, step = self._plan, self._plan.schedule, self._first
        is_first = self._first == 0 and not schedule.start.history
        for leg in schedule.legs():
            if step < leg.steps:
                own = _OwnTurns(
                    leg.start + step * schedule.step_rows, leg.stop, schedule.step_rows, self._stride
                )
                tape = Tape(plan.view.rows.counts, plan.shuffle, leg.epoch, leg.history)
                for start, window in self._windows(tape, leg):
                    if rows := own.before(start + window.rows) - own.before(start):
                        load = partial(self._load, tape, window, own, start, is_first)
                        rows_left = own.before(leg.stop) - own.before(start)
                        yield _Stretch(self._loading.submit(load), rows, leg.epoch, rows_left)
                        is_first = False
                step = (step - leg.steps) % self._stride
            else:
                step -= leg.steps

    def _windows(self, tape: Tape, leg: Leg) -> Iterator[tuple[int, Window]]:
        """Yield the rank's windows, each with its first turn."""
        rank, world_size, start = self._plan.schedule.rank, self._plan.schedule.world_size, 0
        for window in tape.windows(rank, world_size):
            yield start, window
            start += window.rows
        if start < leg.stop:
            yield start, tape.padding(rank, world_size)

    def _load(self, tape: Tape, window: Window, own: "_OwnTurns", start: int, judge_mixing: bool) -> _Loaded:
        plan, view = self._plan, self._plan.view
        positions, slots = tape.positions(window), tape.turns(window)
        if own.before(start + window.rows) - own.before(start) < window.rows:
            slots = slots[own.among(np.arange(start, start + window.rows))]
            needed = np.zeros(window.rows, bool)
            needed[slots] = True
            positions, slots = positions[needed], (np.cumsum(needed) - 1)[slots]
        as_sorted = plan.shuffle.enabled or view.rows.is_in_storage_order
        is_augmented = plan.take_cropped or plan.transform
        repeats = view.rows.repeats(positions[slots] if is_augmented else slots[:0], as_sorted=as_sorted)
        if not as_sorted:
            return _Loaded(*self._loader.load_scattered(view.rows.at(positions[slots])), repeats, None)
        table, warning = self._loader.load(view.rows.at_sorted(positions)), None
        if judge_mixing and plan.shuffle.enabled and window.rows < len(view.rows):
            from imgparquet._read.mixing import mixing_warning

            warning = mixing_warning(view, table, plan.batch_size, plan.schedule.world_size)
        return _Loaded(table, slots, repeats, warning)


class _OwnTurns(NamedTuple):
    """Of turns `start:stop`, the first `step_rows` in every `step_rows * stride`."""

    start: int
    stop: int
    step_rows: int
    stride: int

    def before(self, turn: int) -> int:
        periods, rest = divmod(max(0, min(turn, self.stop) - self.start), self.step_rows * self.stride)
        return periods * self.step_rows + min(rest, self.step_rows)

    def among(self, turns: np.ndarray) -> np.ndarray:
        is_own = (turns - self.start) // min(self.step_rows, self.stop) % self.stride == 0
        return is_own & (turns >= self.start) & (turns < self.stop)
