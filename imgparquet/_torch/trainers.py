"""What Lightning, Accelerate and Hugging Face's Trainer expect of a DataLoader.

They offer no protocol for a loader that shuffles, shards and resumes by itself, so all that is known of
their insides is kept here. tests/test_torch/test_trainers.py trains with the real libraries, and
test_private_apis.py beside it checks each assumption by itself.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from imgparquet._check import whole_number
from imgparquet._read.plan import Plan
from imgparquet._read.reader import EndlessError
from imgparquet._torch.course import Course
from imgparquet._torch.delivery import Delivery
from imgparquet._torch.ranks import name_for_ranks
from imgparquet._torch.tickets import BatchCall
from imgparquet.errors import ImgParquetWarning

LIGHTNING = ("lightning", "lightning_fabric", "pytorch_lightning")
# What Accelerate's `skip_first_batches` is told. Its DataLoader only passes on what the loader's own workers make.
_NO_WORKERS = {
    "num_workers": 0,
    "multiprocessing_context": None,
    "persistent_workers": False,
    "prefetch_factor": None,
    "timeout": 0,
}


def called_by(*packages: str) -> bool:
    """Whether the function that asks was called from one of these packages."""
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] in packages


def length_of(plan: Plan) -> int:
    if plan.schedule.steps is None:
        raise EndlessError("A loader with epochs=None never ends, so it has no length.")
    return plan.schedule.steps


class Sampler(DistributedSampler, BatchSampler):
    """A loader's `sampler`. It holds all that a copy of the loader, as Lightning makes to predict, must share.

    Lightning leaves a DistributedSampler in place, and tells it the epoch. Accelerate's `skip_first_batches`
    wraps a BatchSampler, and makes a plain DataLoader of it and the loader's `dataset`.
    """

    def __init__(
        self, course: Course, delivery: Delivery, batch_calls: Callable[["Sampler"], Iterator[BatchCall]]
    ) -> None:
        self.course, self.delivery, self.name = course, delivery, name_for_ranks(delivery.plan)
        self._batch_calls, self.is_accelerated = batch_calls, False

    def set_epoch(self, epoch: int) -> None:
        self.course.follow_trainer(whole_number("epoch", epoch, 0))

    def __len__(self) -> int:
        return length_of(self.course.next_pass(whole=True).plan)

    def __iter__(self) -> Iterator[BatchCall]:
        return self._batch_calls(self)


class AcceleratedLoader(DataLoader):
    """The side of a loader that Accelerate sees."""

    sampler: Sampler
    _workers: Any  # those that are kept from pass to pass
    use_stateful_dataloader = True  # so that Accelerate's `save_state` and `load_state` include this loader
    _is_accelerate_prepared = True  # so that its `prepare` returns the loader, instead of sharding it again

    def __getattribute__(self, name: str) -> Any:
        """Accelerate calls no method of a loader that it prepares or copies, and only reads these."""
        if name in _NO_WORKERS and called_by("accelerate"):
            return _NO_WORKERS[name]
        if name == "_is_accelerate_prepared" and called_by("accelerate"):
            self._serve_accelerate()
        return super().__getattribute__(name)

    def _serve_accelerate(self) -> None:
        self.sampler.is_accelerated, delivery = True, self.sampler.delivery
        _warn_if_gather_would_fail(self.sampler.course)
        if delivery.device is None and (device := _accelerator_device()):
            delivery.move_to(device)
            self.pin_memory, self._workers = False, None


def warn_if_lightning_stops_early(course: Course) -> None:
    """Lightning ends an epoch after `len(loader)` batches, counting those from before a resume."""
    rest, whole = course.next_pass().plan.schedule, course.next_pass(whole=True).plan.schedule
    if rest.steps is None or whole.steps is None:
        return
    taken = sum(-(-rows // rest.step_rows) for _, rows in rest.start.history)
    if taken + rest.steps > whole.steps:
        message = (
            "This checkpoint is from the middle of an epoch on fewer ranks, so Lightning will end that epoch "
            "before all of its rows are read. To read them all, finish it on as many ranks as before."
        )
        warnings.warn(message, ImgParquetWarning, stacklevel=3)


def _warn_if_gather_would_fail(course: Course) -> None:
    """Accelerate's own loaders give all ranks equal batches, and the loops written for it count on that."""
    schedule = course.next_pass().plan.schedule
    is_uneven = schedule.uneven_ranks == "exact" and schedule.rows % schedule.world_size
    if is_uneven and not course.was_told_of_uneven_ranks:
        message = (
            f"{schedule.rows:,} rows do not divide among {schedule.world_size} processes, so their last batches "
            "differ, and gather, gather_for_metrics or Trainer's evaluation would hang or crash there. Pass "
            "uneven_ranks='pad' to repeat a row where one is lacking, or 'exact' if the loop gathers nothing."
        )
        warnings.warn(message, ImgParquetWarning, stacklevel=3)


def _accelerator_device() -> Any:
    device = import_module("accelerate").PartialState().device
    return None if device.type == "cpu" else device


class AcceleratedPass:
    """Tells Accelerate of a pass's last batch, after which it applies the gradients that it has accumulated."""

    end_of_dataloader = False
    remainder = -1  # no rows are repeated to fill the last batch

    def __init__(self) -> None:
        self._gradient_state = import_module("accelerate.state").GradientState()
        self._gradient_state._add_dataloader(self)

    def close(self) -> None:
        self._gradient_state._remove_dataloader(self)
