"""How many steps a rank takes in each epoch, and where all ranks stand after any number of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count
from typing import NamedTuple

import numpy as np

# The epoch so far, as (world size, rows consumed per rank).
History = tuple[tuple[int, int], ...]


class Progress(NamedTuple):
    epoch: int
    history: History = ()


class Epoch(NamedTuple):
    """What a rank has yet to deliver of an epoch. It counts the rank's rows, of those that `history` leaves.

    Of rows `start:stop`, a stream delivers the first `step_rows` in every `step_rows * stride`: its own.
    """

    number: int
    history: History
    start: int
    stop: int
    step_rows: int
    stride: int = 1

    @property
    def steps(self) -> int:
        return -(-(self.stop - self.start) // (self.step_rows * self.stride))

    def own_before(self, end: int) -> int:
        periods, rest = divmod(max(0, min(end, self.stop) - self.start), self.step_rows * self.stride)
        return periods * self.step_rows + min(rest, self.step_rows)

    def own_mask(self, start: int, stop: int) -> np.ndarray:
        counts = np.arange(start, stop)
        is_own = (counts - self.start) // min(self.step_rows, self.stop) % self.stride == 0
        return is_own & (counts >= self.start) & (counts < self.stop)

    def edges(self, start: int, stop: int) -> Iterator[int]:
        """Return a window's `edges`, if it holds the stream's own of rows `start:stop`."""
        before = self.own_before(start)
        starts = range(-(before % self.step_rows), self.own_before(stop) - before, self.step_rows)
        return chain(starts, [min(starts[-1] + self.step_rows, self.own_before(self.stop) - before)])


@dataclass(frozen=True)
class Schedule:
    rows: int
    start: Progress
    epochs: int | None
    step_rows: int
    uneven_ranks: str
    drop_last: bool
    rank: int = 0
    world_size: int = 1

    @property
    def steps(self) -> int | None:
        """The steps left to this rank, or None if they never end."""
        if self.epochs is None:
            return None
        if self.start.epoch >= self.epochs:
            return 0
        later_epochs = self.epochs - self.start.epoch - 1
        return self._epoch(self.start, self.rank).steps + later_epochs * self.steps_per_epoch

    @property
    def steps_per_epoch(self) -> int:
        return self._epoch(Progress(0), self.rank).steps

    def epochs_left(self, first: int = 0, stride: int = 1) -> Iterator[Epoch]:
        """Yield the epochs that hold any of the steps `first`, `first + stride`, …"""
        for number in count(self.start.epoch):
            is_first = number == self.start.epoch
            if (self.epochs is not None and number >= self.epochs) or not (is_first or self.steps_per_epoch):
                return
            epoch = self._epoch(self.start if is_first else Progress(number), self.rank)
            if first < epoch.steps:
                yield epoch._replace(start=epoch.start + first * self.step_rows, stride=stride)
                first = (first - epoch.steps) % stride
            else:
                first -= epoch.steps

    def after(self, steps: int) -> Progress:
        """Return the progress once every rank has taken this many steps, or run out."""
        if not steps or (self.epochs is not None and self.start.epoch >= self.epochs):
            return self.start
        # No rank has more steps than rank 0, so its epochs are everybody's.
        epoch = self._epoch(self.start, 0)
        if steps >= epoch.steps:
            per_epoch = self._epoch(Progress(0), 0).steps
            whole_epochs, steps = divmod(steps - epoch.steps, per_epoch) if per_epoch else (0, 0)
            epoch = self._epoch(Progress(epoch.number + 1 + whole_epochs), 0)
        if self.epochs is not None and epoch.number >= self.epochs:
            return Progress(self.epochs)
        consumed = epoch.start + steps * self.step_rows
        return Progress(
            epoch.number, (*epoch.history, (self.world_size, consumed)) if consumed else epoch.history
        )

    def _epoch(self, progress: Progress, rank: int) -> Epoch:
        history, start = progress.history, 0
        if history and history[-1][0] == self.world_size:
            history, start = history[:-1], history[-1][1]
        as_long_as = {"drop": self.world_size - 1, "pad": 0, "exact": rank}[self.uneven_ranks]
        rows = max(0, len(slice_of(_rows_left(self.rows, history), as_long_as, self.world_size)) - start)
        if self.drop_last:
            rows -= rows % self.step_rows
        return Epoch(progress.epoch, history, start, start + rows, self.step_rows)


def slice_of(rows: int, rank: int, world_size: int) -> range:
    """Return a rank's part of an epoch. The first `rows % world_size` ranks have one row more."""
    each, extra = divmod(rows, world_size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def _rows_left(rows: int, history: History) -> int:
    for world_size, consumed in history:
        rows -= min(rows, world_size * consumed)
    return rows
