"""Where a loader stands: which pass comes next, and how far the latest one has got."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch.distributed

from imgparquet._read.dataset import Dataset, plan_of
from imgparquet._read.order.schedule import Progress
from imgparquet._read.plan import Plan

_PEEKS_REMEMBERED = 64


@dataclass
class Pass:
    number: int
    plan: Plan
    # The course's counts when this pass was planned.
    loads: int
    jumps: int
    delivered: int = 0
    is_open: bool = True
    # How far the passes just before this one got, by number, if they were left early.
    left_early: dict[int, int] = field(default_factory=dict)


class Course:
    number: int  # of the next pass
    latest: Pass | None  # what `state` describes
    _resumed: Progress | None  # where a loaded state stands, until the pass that it stopped in is finished
    _begun: Pass | None  # the pass before the next, unless an epoch was set since
    _chosen_by: Literal["user", "trainer", None]  # who set `number`
    _trainer_offset: int

    def __init__(self, ds: Dataset, reader_options: dict[str, Any]) -> None:
        self._ds, self._options = ds, dict(reader_options)
        self._ranks = {
            name: self._options.pop(name) for name in ("rank", "world_size") if name in reader_options
        }
        self._plan = plan_of(ds, **self._options)
        self.was_told_of_uneven_ranks = reader_options.get("uneven_ranks") is not None
        self.loads = self.jumps = 0  # states loaded; and those, and epochs set
        self._restart()

    def load(self, state: Any) -> None:
        self._plan = plan_of(self._ds, **self._options | {"state": state})
        self.loads, self.jumps = self.loads + 1, self.jumps + 1
        self._restart()

    def set_epoch(self, number: int) -> None:
        self._jump(number)
        self._chosen_by = "user"

    def follow_trainer(self, epoch: int) -> None:
        """Take the epoch from a trainer's own count, unless the user has chosen one."""
        if self._chosen_by != "user":
            if epoch + self._trainer_offset != self.number:
                self._jump(epoch + self._trainer_offset)
            self._chosen_by = "trainer"

    def state(self, *, unused: int = 0) -> dict[str, Any]:
        """Leave out the last `unused` batches that were delivered."""
        latest = self.latest or self.next_pass()
        return latest.plan.state_after(max(0, latest.delivered - unused))

    def next_pass(self, *, whole: bool = False) -> Pass:
        """Plan the next pass. If `whole`, it includes what a loaded state has consumed."""
        number = self.number
        if self._chosen_by == "trainer" and self._resumed:
            # Lightning Fabric, for one, counts from 0 again after a resume.
            number = max(number, self._plan.first_pass)
        # Asked each time, since the process group may be made after the loader.
        ranks = {}
        is_alone = self._ranks.get("world_size") == 1
        if not is_alone and torch.distributed.is_available() and torch.distributed.is_initialized():
            ranks = {"rank": torch.distributed.get_rank(), "world_size": torch.distributed.get_world_size()}
        plan = self._plan.for_rank(**ranks | self._ranks).for_pass(number, None if whole else self._resumed)
        return Pass(number, plan, self.loads, self.jumps)

    def is_outdated(self, current: Pass) -> bool:
        """Any pass gives way to a loaded state, and one that has not begun to a new epoch as well."""
        return current.loads != self.loads or (current.jumps != self.jumps and not current.delivered)

    def count(self, current: Pass, delivered: int) -> None:
        if not current.delivered:
            self._begin(current)
        current.delivered, self.latest = delivered, current

    def finish(self, current: Pass) -> None:
        # This is the step in which a rank with more rows took its last.
        self.count(current, (current.plan.schedule.steps or 0) + 1)
        if current.number >= self._plan.first_pass:
            self._resumed = None

    def _begin(self, current: Pass) -> None:
        if self._chosen_by == "trainer":
            self._trainer_offset += current.number - self.number
        before = self._begun
        if before and before.number == current.number - 1 and before.delivered < _steps_or_more(before):
            earlier = before.left_early if before.delivered == 1 else {}
            current.left_early = dict(
                [*earlier.items(), (before.number, before.delivered)][-_PEEKS_REMEMBERED:]
            )
        self.number, self._begun, self._chosen_by = current.number + 1, current, None

    def _jump(self, number: int) -> None:
        self.number, self.latest, self._begun = number, None, None
        self.jumps += 1

    def _restart(self) -> None:
        self._resumed = self._plan.schedule.start
        self.number, self.latest = self._plan.first_pass, None
        self._begun, self._chosen_by, self._trainer_offset = None, None, 0
        self.next_pass()  # a bad option fails now


def _steps_or_more(current: Pass) -> float:
    steps = current.plan.schedule.steps
    return float("inf") if steps is None else steps
