"""One pass over a loader: it delivers every planned batch, or raises."""

import os
import shutil
import tempfile
import threading
import traceback
import weakref
from collections.abc import Generator, Iterator
from contextlib import suppress
from itertools import count, repeat
from typing import Any

from torch.utils.data import DataLoader

from imgparquet._read.plan import Plan
from imgparquet._torch.delivery import Delivery
from imgparquet._torch.ranks import EpochWatch
from imgparquet._torch.sharing import Borrower, TensorBatch
from imgparquet._torch.tickets import BatchCall, Steps, Ticket, misused, tickets, uncollated
from imgparquet._torch.trainers import AcceleratedPass, Sampler
from imgparquet.errors import StorageError

WORKER_OPTIONS = (
    "generator",
    "multiprocessing_context",
    "persistent_workers",
    "pin_memory",
    "pin_memory_device",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)


class Workers:
    """Makes batches through a plain DataLoader. If that is kept, it serves the pass that asked last."""

    def __init__(self, delivery: Delivery, options: dict[str, Any], *, shares_cores: bool) -> None:
        self._delivery, self._options, self._shares_cores = delivery, options, shares_cores
        self._kept = self._new_loader(persistent=True) if options["persistent_workers"] else None
        # A pass that has let go may still have a thread waiting for the kept workers.
        self._lock = threading.Lock()
        self._holder: weakref.ref[PassIterator] | None = None

    def batches(
        self, plan: Plan, first: int, taker: "PassIterator | None"
    ) -> Generator[TensorBatch, None, None]:
        """Start on the steps from `first` on. Only a `taker` gets the kept workers."""
        if self._kept is not None and taker is not None:
            if self._holder and (holder := self._holder()):
                holder.pause()
            inner, lock, self._holder = self._kept, self._lock, weakref.ref(taker)
        else:
            inner, lock = self._new_loader(persistent=False), threading.Lock()
        borrower = Borrower()
        with lock:
            inner.batch_sampler.planned = (plan, first, borrower.id)
            return self._delivery.feed(_keeping(iter(inner), borrower, lock))

    def _new_loader(self, *, persistent: bool) -> DataLoader:
        plan = self._delivery.plan
        fetches = any(not (source.is_local or source.remote) for source in plan.view.sources)
        scratch = _new_scratch() if fetches and self._options["num_workers"] > 1 else None
        steps = Steps(
            plan, shares_cores=self._shares_cores, allocate=self._delivery.allocate, scratch=scratch
        )
        if scratch:
            weakref.finalize(steps, _remove_scratch, scratch, os.getpid())
        options = self._options | {"persistent_workers": persistent}
        return DataLoader(steps, batch_sampler=_Tickets(), collate_fn=uncollated, **options)


def _new_scratch() -> str | None:
    with suppress(OSError):  # each worker then fetches for itself
        return tempfile.mkdtemp(prefix="imgparquet-")
    return None


def _remove_scratch(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker inherits this call
        shutil.rmtree(folder, ignore_errors=True)


class _Tickets:
    planned: tuple[Plan, int, bytes]

    def __iter__(self) -> Iterator[Ticket]:
        return tickets(*self.planned)


def _keeping(
    batches: Iterator[TensorBatch], borrower: Borrower, lock: threading.Lock
) -> Iterator[TensorBatch]:
    def next_alone(batches: Iterator[TensorBatch]) -> TensorBatch:
        with lock:
            return next(batches)

    try:
        yield from map(next_alone, repeat(batches))
    except Exception as error:
        traceback.clear_frames(error.__traceback__)
        raise
    finally:
        del batches, borrower  # as with those frames, a traceback would keep the workers alive


class PassIterator:
    """After an error, the next call tries the same batch again. `skipped` counts from the pass's very start."""

    _batches: Generator[TensorBatch, None, None] | None = None
    _accelerated: AcceleratedPass | None = None

    def __init__(self, sampler: Sampler, workers: Workers, skipped: int | None = None) -> None:
        self._sampler, self._course, self._workers = sampler, sampler.course, workers
        self._has_ended = False
        self._start(skipped)

    def __iter__(self) -> "PassIterator":
        return self

    def __next__(self) -> TensorBatch:
        if self._has_ended:
            raise StopIteration
        if self._course.is_outdated(self._pass):
            self._start()
        current = self._pass
        ordinal = current.delivered + 1
        if self._steps is not None and ordinal > self._steps:
            self._course.finish(current)
            self.close()
            raise StopIteration
        try:
            if self._watch:
                self._watch.before_batch(ordinal)
            if self._batches is None:
                self._batches = self._workers.batches(current.plan, current.delivered, None)
            if (batch := next(self._batches, None)) is None:
                raise StorageError(f"The loader's workers stopped before batch {ordinal:,} of this pass.")
        except BaseException:
            self.pause()
            raise
        self._course.count(current, ordinal)
        if self._sampler.is_accelerated:
            self._accelerated = self._accelerated or AcceleratedPass()
            self._accelerated.end_of_dataloader = ordinal == self._steps
        return batch

    def pause(self) -> None:
        """Let go of the workers. If the pass goes on, it starts its own."""
        batches, self._batches = self._batches, None
        if batches is not None:
            batches.close()

    def close(self) -> None:
        self._has_ended, self._pass.is_open = True, False
        self.pause()
        if self._accelerated:
            self._accelerated.close()
            self._accelerated = None

    def __del__(self) -> None:
        if hasattr(self, "_pass"):
            self.close()

    def _start(self, skipped: int | None = None) -> None:
        self.pause()
        current = self._pass = self._course.latest = self._course.next_pass(whole=skipped is not None)
        if skipped:
            self._course.count(current, skipped)
        self._steps = current.plan.schedule.steps
        self._watch = EpochWatch(self._sampler.name, current) if EpochWatch.is_needed(current.plan) else None
        self._batches = self._workers.batches(current.plan, current.delivered, self)


def batch_calls(steps: Steps, options: dict[str, Any], sampler: Sampler) -> Iterator[BatchCall]:
    """Yield a call for each step of the next pass, which starts at the first that is called."""
    running: PassIterator | None = None
    expected = 0

    def take(step: int) -> TensorBatch:
        nonlocal running, expected
        if running is None:
            workers = Workers(
                sampler.delivery, options | {"persistent_workers": False}, shares_cores=steps.shares_cores
            )
            running = PassIterator(sampler, workers, skipped=step)
        elif step != expected:
            raise misused()  # something deals the calls to ranks again, which would lose rows
        batch, expected = next(running), step + 1
        return batch

    total = sampler.course.next_pass(whole=True).plan.schedule.steps
    yield from (BatchCall(take, step) for step in (count() if total is None else range(total)))
    if running is not None and expected == total:
        next(running, None)  # which finishes the pass
