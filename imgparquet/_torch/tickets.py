"""A plan as the dataset and the sampler that a DataLoader takes.

The sampler hands out one ticket per step, and the DataLoader deals them to its workers one by one. A ticket
says which pass it belongs to, so workers can outlive a pass.
"""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import cloudpickle
from torch.utils.data import Dataset, get_worker_info

from imgparquet._read.io.cache import Team
from imgparquet._read.io.cells import Allocate
from imgparquet._read.order.schedule import Schedule
from imgparquet._read.order.tape import Shuffle
from imgparquet._read.plan import Plan
from imgparquet._read.reader import stream
from imgparquet._torch.sharing import Lender, as_tensors
from imgparquet.errors import OptionError


@dataclass(frozen=True)
class Ticket:
    borrower_id: bytes
    shuffle: Shuffle
    schedule: Schedule
    step: int


class BatchCall(partial[Any]):
    """Another library's DataLoader gets these for tickets. Each is a call that returns its batch."""

    def __reduce__(self) -> tuple[Any, ...]:
        return int, ()  # a worker refuses that, where a failure to pickle would hang it


def tickets(plan: Plan, first: int, borrower_id: bytes) -> Iterator[Ticket]:
    steps = count(first) if plan.schedule.steps is None else range(first, plan.schedule.steps)
    return (Ticket(borrower_id, plan.shuffle, plan.schedule, step) for step in steps)


def misused() -> OptionError:
    return OptionError(
        "A loader makes its own batches and divides them among ranks, so no other sampler can index it. "
        "For Hugging Face's Trainer, return the loader from get_train_dataloader. "
        "For a DataLoader of your own, pass the Dataset."
    )


def uncollated(batch: Any) -> Any:
    return batch


class Steps(Dataset):
    """`allocate` serves the main process. Workers use shared memory, and share what they fetch in `scratch`."""

    def __init__(
        self, plan: Plan, *, shares_cores: bool, allocate: Allocate | None = None, scratch: str | None = None
    ) -> None:
        self._scratch = scratch
        self.plan, self.shares_cores, self._allocate = plan, shares_cores, allocate
        self._borrower_id = b""

    def __len__(self) -> int:
        return self.plan.schedule.rows

    def __getitem__(self, index: Any) -> Any:
        raise misused()

    def __getitems__(self, ticket: Ticket | BatchCall) -> Any:
        if isinstance(ticket, BatchCall):
            return ticket()
        if not isinstance(ticket, Ticket):
            raise misused()
        if ticket.borrower_id != self._borrower_id:
            self._open(ticket)
        batch = next(self._stream)
        return self._lender.send(batch) if self._lender else as_tensors(batch)

    def _open(self, ticket: Ticket) -> None:
        plan, worker = replace(self.plan, shuffle=ticket.shuffle, schedule=ticket.schedule), get_worker_info()
        stride = worker.num_workers if worker else 1
        if self.shares_cores:
            plan = replace(plan, threads=max(1, plan.threads // stride))
        self._lender = Lender(ticket.borrower_id, stride) if worker else None
        allocate = self._lender.allocate if self._lender else self._allocate
        team = Team(stride, self._scratch) if stride > 1 else None
        self._stream = stream(plan, first=ticket.step, stride=stride, allocate=allocate, team=team)
        self._borrower_id = ticket.borrower_id

    def __reduce__(self) -> tuple[Any, ...]:
        # So that a transform may be a lambda, or come from a notebook, under spawn too.
        return _unpickled, (cloudpickle.dumps(self.plan), self.shares_cores, self._scratch)


def _unpickled(plan: bytes, shares_cores: bool, scratch: str | None) -> Steps:
    return Steps(pickle.loads(plan), shares_cores=shares_cores, scratch=scratch)
