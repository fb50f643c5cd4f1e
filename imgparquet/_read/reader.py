"""Carrying out a plan: one thread loads the next window while others make the next batches, in pieces."""

import os
import warnings
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from threading import Lock
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from imgparquet._images.raster import recycled
from imgparquet._read.budgets import (
    Pacing,
    window_limit,
    with_files_mapped_in_passing,
    with_scattered_rows_gathered,
)
from imgparquet._read.io.cells import Allocate
from imgparquet._read.io.columns import Batch, Loaded, Places, anywhere, rows_of
from imgparquet._read.io.loader import KeepingLoader
from imgparquet._read.io.members import Concatenation
from imgparquet._read.io.spill import HeldRows, SpilledRows, hold
from imgparquet._read.order import Window
from imgparquet._read.order.hashing import Visits
from imgparquet._read.plan import Plan
from imgparquet._read.threads import PendingCall, Pool, close_pools, closed_error
from imgparquet._read.transform import stack_transformed, transform_rows
from imgparquet._schema.decoding import Column
from imgparquet._schema.unischema import is_scalar
from imgparquet.errors import ImgParquetError, ImgParquetWarning

if TYPE_CHECKING:
    from imgparquet._read.io.cache import Team

_RANKS_PER_MACHINE = 8


class EndlessError(ImgParquetError, TypeError):
    """A TypeError is how `list`, `tqdm` and others learn that there is no length."""


class Reader:
    """Yields rows or batches. Its threads start with the first, and end when it is closed or left idle."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._steps = plan.schedule.steps
        self._delivered = 0
        self._ran_out = self._closed = False
        self._stream: Generator[Any, None, None] | None = None
        self._lock, self._process = Lock(), os.getpid()

    def __iter__(self) -> "Reader":
        return self

    def __next__(self) -> dict[str, Any]:
        with self._lock:
            if self._delivered == self._steps:
                self._ran_out = True
                raise StopIteration
            if self._closed:
                raise closed_error()
            if self._stream is None or self._process != os.getpid():
                self._stream, self._process = stream(self._plan, first=self._delivered), os.getpid()
            try:
                step = next(self._stream)
            except BaseException:
                # After Ctrl-C or an outage, the next call carries on from the same place.
                self._stop()
                raise
            self._delivered += 1
            if self._delivered == self._steps or self._closed:
                self._stop()
            return step

    def __len__(self) -> int:
        if self._steps is None:
            raise EndlessError("A reader with epochs=None never ends, so it has no length.")
        return self._steps - self._delivered

    def __bool__(self) -> bool:
        return self._delivered != self._steps

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        left = "endless" if self._steps is None else f"{len(self):,} left"
        return f"<Reader of {self._plan.view.name!r}: {self._delivered:,} delivered, {left}>"

    def state_dict(self) -> dict[str, Any]:
        """Return JSON from which `reader(state=...)` continues after what has been delivered."""
        # The call that found this rank empty was the step in which a longer rank took its last row.
        return self._plan.state_after(self._delivered + self._ran_out)

    def close(self) -> None:
        """Stop the threads and free what was prefetched. `state_dict` still works."""
        self._closed = True
        # A signal handler may have interrupted `__next__`, which then does the stopping.
        if self._lock.acquire(blocking=False):
            try:
                self._stop()
            finally:
                self._lock.release()

    def _stop(self) -> None:
        running, self._stream = self._stream, None
        if running is not None:
            running.close()


def stream(
    plan: Plan,
    *,
    first: int = 0,
    stride: int = 1,
    allocate: Allocate | None = None,
    team: "Team | None" = None,
) -> Generator[Any, None, None]:
    """Yield steps `first`, `first + stride`, … of a plan. Closing the generator stops its threads.

    `allocate(shape, dtype)` returns an empty, contiguous array, for instance in shared memory, and may be called
    on any thread. Images are written straight into such arrays, unless they are cheap to copy again.
    The streams of a `team` fetch remote chunks once between them.
    """
    running = _Stream(plan, allocate, team)
    try:
        yield from running.steps(first, stride)
    finally:
        close_pools(*running.pools)


class _Assembly:
    """A batch that threads make in pieces. Its large columns are allocated once, and filled in place."""

    def __init__(self, rows: int, allocate: Allocate | None) -> None:
        self.rows, self._allocate = rows, allocate or recycled
        self._whole: dict[str, np.ndarray] = {}
        self._parts: dict[str, list[np.ndarray]] = {}
        self._lock = Lock()

    def places(self, first: int) -> Places:
        """Return the places of the piece that starts at this row."""
        return lambda name: partial(self._part, name, first)

    def join(self, pieces: Sequence[Batch]) -> Batch:
        return {name: self._join(name, [piece[name] for piece in pieces]) for name in pieces[0]}

    def _part(self, name: str, first: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        with self._lock:
            if name not in self._whole:
                self._whole[name], self._parts[name] = self._allocate((self.rows, *shape[1:]), dtype), []
            self._parts[name].append(part := self._whole[name][first : first + shape[0]])
        return part

    def _join(self, name: str, parts: list[Any]) -> Column:
        if name in self._whole and {*map(id, parts)} <= {*map(id, self._parts[name])}:
            return self._whole[name]
        if len(parts) == 1:
            return parts[0]
        if any(isinstance(part, list) or part.shape[1:] != parts[0].shape[1:] for part in parts):
            return list(chain.from_iterable(parts))
        return np.concatenate(parts)


class _LoadedWindow(NamedTuple):
    rows: HeldRows | SpilledRows
    repeats: np.ndarray  # of each delivered row, if anything is augmented
    warning: str | None


class _BatchPiece(NamedTuple):
    """What one thread makes: rows `start:stop` of a window, which are those from `first` on in their batch."""

    window: PendingCall[_LoadedWindow]
    epoch: int
    start: int
    stop: int
    assembly: _Assembly
    first: int
    cost: int


class _Stream:
    def __init__(self, plan: Plan, allocate: Allocate | None, team: "Team | None") -> None:
        self._pacing, self._window_limit = Pacing(plan), window_limit(plan)
        self._plan = plan = with_files_mapped_in_passing(plan)
        self._allocate = allocate
        loader = partial(plan.view.loader, plan.view.columns, threads=plan.threads)
        if team:
            loader = partial(loader, fetcher_for=partial(team.fetcher, window_bytes=self._window_limit))
        # A balanced window takes a few rows from each of many row groups, and the next comes back to those.
        is_scattered = plan.balance is not None
        if plan.keeps_mappings or (is_scattered and not plan.verify):
            self._loader = loader(KeepingLoader, keeps_mappings=plan.keeps_mappings, is_frugal=is_scattered)
        else:
            self._loader = loader(verify=plan.verify, is_frugal=is_scattered)
        self._loading, self._decoding = Pool(min(plan.threads, 1)), Pool(plan.threads)

    @property
    def pools(self) -> list[Pool]:
        return [self._decoding, self._loading, *self._loader.pools]

    def steps(self, first: int, stride: int) -> Iterator[Any]:
        plan, parts = self._plan, []
        starts_epoch = first == 0 and not plan.schedule.start.history
        readers = stride * min(plan.schedule.world_size, _RANKS_PER_MACHINE)
        order = with_scattered_rows_gathered(plan, self._loader, readers).order
        loads = (
            (window, self._loading.submit(partial(self._load, window, starts_epoch and number == 0)))
            for number, window in enumerate(order.windows(first, stride))
        )
        for made, finished, warning in self._decoding.map_ahead(
            self._make, self._pieces(loads), self._pacing.ahead, lambda piece: piece.cost
        ):
            if warning:
                warnings.warn(warning, ImgParquetWarning, stacklevel=4)
            parts.append(made)
            if not finished:
                continue
            if not plan.batch_size:
                yield from (result.row for result in made) if plan.transform else rows_of(made)
            elif plan.transform:
                yield stack_transformed(list(chain.from_iterable(parts)), self._allocate)
            else:
                yield finished.join(parts)
            parts = []
            del made, finished  # or this batch would be held while the next is made

    def _load(self, window: Window, is_first: bool) -> _LoadedWindow:
        plan, warning = self._plan, None
        rows, delivery, repeats = window.draw()
        if isinstance(plan.view.source, Concatenation):
            rows, delivery = plan.view.source.by_member(rows, delivery)
        if is_first and plan.balance:
            from imgparquet._read.balance import rereading_warning

            warning = rereading_warning(plan.view, plan.balance, self._loader, rows, plan.shuffle.window)
        judges_shuffle, labels = is_first and window.is_partial_shuffle, []

        def noted(run: Loaded) -> Loaded:
            scalars = filter(is_scalar, plan.view.fields)
            labels.append(run.only(field.name for field in scalars if field.classes or field.name == "label"))
            return run

        runs = self._loader.runs(rows, self._window_limit)
        held = hold(map(noted, runs) if judges_shuffle else runs, len(rows), delivery, self._window_limit)
        if judges_shuffle:
            from imgparquet._read.shuffle_warning import mixing_warning

            warning = mixing_warning(
                plan.view, Loaded.joined(labels), plan.batch_size, plan.schedule.world_size
            )
        is_augmented = plan.take_cropped or plan.transform
        return _LoadedWindow(held, repeats() if is_augmented else delivery[:0], warning)

    def _pieces(self, loads: Iterator[tuple[Window, PendingCall[_LoadedWindow]]]) -> Iterator[_BatchPiece]:
        """Cut windows into pieces. Taking the next of `loads` starts to load it."""
        plan, most = self._plan, self._pacing.rows
        is_local = plan.view.source.is_local
        current = next(loads, None)
        while current:
            (window, loading), upcoming = current, None
            # A disk is quick, so its next window can wait, and does not delay this one's first batches.
            load_next_at = window.size // 2 if is_local else 0
            # Single rows are made several at a time, whichever steps they are.
            edges = window.edges if plan.batch_size else chain(range(0, window.size, most), [window.size])
            for begin, end in pairwise(edges):
                if begin >= 0:
                    assembly = _Assembly(end - begin, self._allocate)
                start, stop = max(begin, 0), min(end, window.size)
                while start < stop:
                    if plan.threads and not upcoming and start >= load_next_at:
                        upcoming = next(loads, None)
                    rows, cost = self._next_piece(loading, start, min(start + most, stop))
                    yield _BatchPiece(
                        loading, window.epoch, start, start + rows, assembly, start - begin, cost
                    )
                    start += rows
            # Without threads the next window loads at once, so this one has to go first.
            del current, loading
            current = upcoming or next(loads, None)

    def _next_piece(self, loading: PendingCall[_LoadedWindow], start: int, stop: int) -> tuple[int, int]:
        """Return how many of these rows make a piece, and its cost."""
        if not self._pacing.needs_cells:
            return self._pacing.piece(stop - start)
        if not loading.has_succeeded:
            return 1, self._pacing.ahead + 1  # nothing starts after this row until its window is there
        return self._pacing.piece_of(*loading.result().rows.between(start, stop))

    def _make(self, piece: _BatchPiece) -> tuple[Any, _Assembly | None, str | None]:
        """Return the piece's rows, its assembly if this is the last piece of that, and any warning."""
        plan, (window, epoch, start, stop, assembly, first, _) = self._plan, piece
        rows, repeats, warning = window.result()
        loaded, indices = rows.between(start, stop)
        places = assembly.places(first) if plan.batch_size and not plan.transform else anywhere
        if plan.take_cropped or plan.transform:
            visits = Visits(plan.shuffle.seed, epoch, loaded.ids[indices], repeats[start:stop])
        made: Any = (
            plan.take_cropped(loaded, indices, visits, places)
            if plan.take_cropped
            else loaded.take(indices, places)
        )
        if plan.transform:
            made = transform_rows(plan.transform, plan.fields, made, visits, loaded, indices)
        self._pacing.measure(made, len(indices))
        is_last = first + len(indices) == assembly.rows
        return made, assembly if is_last else None, warning if start == 0 else None
