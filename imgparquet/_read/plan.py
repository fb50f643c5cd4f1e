"""A reader's options, checked and turned into a plan that needs no I/O."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from imgparquet._check import flag, function, megabytes, one_of, whole_number
from imgparquet._read.io.table import Batch, Places, Table
from imgparquet._read.order.hashing import Visits
from imgparquet._read.order.schedule import Progress, Schedule
from imgparquet._read.order.state import state_from_dict, state_to_dict
from imgparquet._read.order.tape import Shuffle
from imgparquet._read.transform import Transform
from imgparquet._read.views import View
from imgparquet._schema.unischema import UnischemaField
from imgparquet._text import counted
from imgparquet.errors import OptionError

if TYPE_CHECKING:
    from imgparquet._read.cropping import Cropping

DEFAULT_WINDOW_MB = 512
_UNSHUFFLED_WINDOW_BYTES = 2**27  # nothing is mixed, so it only has to keep requests in flight


@dataclass(frozen=True)
class Plan:
    """All that one rank will read. A step is a batch, or a row where `batch_size` is None."""

    view: View
    shuffle: Shuffle
    schedule: Schedule
    batch_size: int | None
    cropping: "Cropping | None"
    # Makes part of a batch from a table: the cropping's `take`, or one that leaves the pixels to a device.
    take_cropped: Callable[[Table, np.ndarray, Visits, Places], Batch] | None
    transform: Transform | None
    threads: int
    verify: bool
    keeps_mappings: bool

    @property
    def fields(self) -> list[UnischemaField]:
        """The columns as they are after the crop, and before the transform."""
        return self.cropping.fields if self.cropping else self.view.fields

    def state_after(self, steps: int) -> dict[str, Any]:
        return state_to_dict(self.view, self.shuffle, self.schedule.after(steps))


def make_plan(
    view: View,
    *,
    batch_size: Any = None,
    shuffle: Any = False,
    seed: Any = 0,
    epochs: Any = 1,
    rank: Any = 0,
    world_size: Any = 1,
    uneven_ranks: Any = None,
    drop_last: Any = False,
    crop: Any = None,
    transform: Any = None,
    state: Any = None,
    window_mb: Any = DEFAULT_WINDOW_MB,
    threads: Any = None,
    verify: Any = False,
    first_epoch: int = 0,
) -> Plan:
    """Take `Dataset.reader`'s options. Reading starts at the state, or else at `first_epoch`."""
    batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
    epochs = None if epochs is None else whole_number("epochs", epochs, 0)
    rank, world_size = whole_number("rank", rank, 0), whole_number("world_size", world_size, 1)
    if rank >= world_size:
        raise OptionError(f"rank must be from 0 to world_size - 1, but it is {rank} of {world_size}.")
    if transform is not None:
        function("transform", transform, "a function of (row, rng)")

    order, start = _order(view, flag("shuffle", shuffle), whole_number("seed", seed), window_mb, state)
    schedule = Schedule(
        rows=len(view.rows),
        start=start or Progress(first_epoch),
        epochs=epochs,
        step_rows=batch_size or 1,
        rank=rank,
        world_size=world_size,
        uneven_ranks=_uneven_ranks(uneven_ranks, order.enabled),
        drop_last=flag("drop_last", drop_last),
    )
    if schedule.uneven_ranks == "exact" and world_size > 1 and (epochs is None or epochs - first_epoch > 1):
        raise OptionError(
            "uneven_ranks='exact', the default without shuffling, reads one epoch only: over several, ranks "
            "would drift apart. Pass uneven_ranks='drop' or 'pad', or epochs=1."
        )
    if epochs is None and not schedule.steps_per_epoch:
        raise OptionError(
            f"epochs=None would never yield: {counted(len(view.rows), 'row')} on {counted(world_size, 'rank')} "
            "leave an epoch empty. Lower batch_size, turn off drop_last, or pass uneven_ranks='pad'."
        )
    threads = _cores() if threads is None else whole_number("threads", threads, 0)
    cropping = None
    if crop is not None:
        from imgparquet._read.cropping import Cropping

        cropping = Cropping(view, crop)
    # Mapped pages count as a process's memory, which whoever lowers the window wants to see fall.
    keeps_mappings = view.store.is_worth_mapping and window_mb >= DEFAULT_WINDOW_MB
    verify = flag("verify", verify)
    take = cropping.take if cropping else None
    return Plan(view, order, schedule, batch_size, cropping, take, transform, threads, verify, keeps_mappings)


def _order(
    view: View, enabled: bool, seed: int, window_mb: Any, state: Any
) -> tuple[Shuffle, Progress | None]:
    def window(is_shuffled: bool) -> int:
        budget = megabytes("window_mb", window_mb)
        return max(
            1, (budget if is_shuffled else min(budget, _UNSHUFFLED_WINDOW_BYTES)) // view.store.row_bytes
        )

    if state is None:
        return Shuffle(enabled, seed, window(enabled)), None
    saved, progress = state_from_dict(view, state)
    # The state decides what was left at its default. Anything else has to agree with it.
    for name, value, disagrees in [
        ("shuffle", enabled, enabled and not saved.enabled),
        ("seed", seed, seed not in (0, saved.seed)),
        ("window_mb", window_mb, window(saved.enabled) != saved.window and window_mb != DEFAULT_WINDOW_MB),
    ]:
        if disagrees:
            raise OptionError(
                f"The state was not saved with {name}={value!r}, so its order would not continue. "
                f"Leave {name} out, or start without a state."
            )
    return saved, progress


def _uneven_ranks(given: Any, is_shuffled: bool) -> str:
    if given is None:
        return "drop" if is_shuffled else "exact"
    return one_of("uneven_ranks", given, ("drop", "pad", "exact"))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
