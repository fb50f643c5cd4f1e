"""How many steps a rank takes in each epoch, and where all ranks stand after any number of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from imgparquet._read.order.tape import History, rows_left, slice_of


class Progress(NamedTuple):
    epoch: int
    history: History = ()


class Leg(NamedTuple):
    """What a rank has yet to deliver of one epoch: turns `start:stop` on the tape that `history` leaves."""

    epoch: int
    history: History
    start: int
    stop: int
    steps: int


@dataclass(frozen=True)
class Schedule:
    rows: int
    start: Progress
    epochs: int | None
    step_rows: int
    rank: int
    world_size: int
    uneven_ranks: str
    drop_last: bool

    @property
    def steps(self) -> int | None:
        """The steps left to this rank, or None if they never end."""
        if self.epochs is None:
            return None
        if self.start.epoch >= self.epochs:
            return 0
        later_epochs = self.epochs - self.start.epoch - 1
        return self._leg(self.start, self.rank).steps + later_epochs * self.steps_per_epoch

    @property
    def steps_per_epoch(self) -> int:
        return self._leg(Progress(0), self.rank).steps

    def legs(self) -> Iterator[Leg]:
        for epoch in count(self.start.epoch):
            is_first = epoch == self.start.epoch
            if (self.epochs is not None and epoch >= self.epochs) or not (is_first or self.steps_per_epoch):
                return
            yield self._leg(self.start if is_first else Progress(epoch), self.rank)

    def after(self, steps: int) -> Progress:
        """Return the progress once every rank has taken this many steps, or run out."""
        if not steps or (self.epochs is not None and self.start.epoch >= self.epochs):
            return self.start
        # No rank has more steps than rank 0, so its epochs are everybody's.
        leg = self._leg(self.start, 0)
        if steps >= leg.steps:
            per_epoch = self._leg(Progress(0), 0).steps
            whole_epochs, steps = divmod(steps - leg.steps, per_epoch) if per_epoch else (0, 0)
            leg = self._leg(Progress(leg.epoch + 1 + whole_epochs), 0)
        if self.epochs is not None and leg.epoch >= self.epochs:
            return Progress(self.epochs)
        consumed = leg.start + steps * self.step_rows
        return Progress(leg.epoch, (*leg.history, (self.world_size, consumed)) if consumed else leg.history)

    def _leg(self, progress: Progress, rank: int) -> Leg:
        history, start = progress.history, 0
        if history and history[-1][0] == self.world_size:
            history, start = history[:-1], history[-1][1]
        as_long_as = {"drop": self.world_size - 1, "pad": 0, "exact": rank}[self.uneven_ranks]
        rows = max(0, len(slice_of(rows_left(self.rows, history), as_long_as, self.world_size)) - start)
        if self.drop_last:
            rows -= rows % self.step_rows
        return Leg(progress.epoch, history, start, start + rows, -(-rows // self.step_rows))
