"""A reader's options, checked and turned into a plan that needs no I/O, and its state as JSON."""

import os
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from imgparquet._check import flag, function, megabytes, one_of, whole_number
from imgparquet._read.binding import has_same_rows, was_same_view
from imgparquet._read.io.columns import Batch, Loaded, Places
from imgparquet._read.io.members import Concatenation
from imgparquet._read.order import Order
from imgparquet._read.order.hashing import Visits
from imgparquet._read.order.schedule import Progress, Schedule
from imgparquet._read.order.tape import Shuffle, TapeOrder
from imgparquet._read.transform import Transform
from imgparquet._read.views import View
from imgparquet._schema.unischema import UnischemaField
from imgparquet._text import counted
from imgparquet.errors import FormatVersionError, OptionError

if TYPE_CHECKING:
    from imgparquet._read.cropping import Cropping
    from imgparquet._read.order.balanced import Balance

DEFAULT_WINDOW_MB = 512
_UNSHUFFLED_WINDOW_BYTES = 2**27  # nothing is mixed, so it only has to keep requests in flight
_MAX_EPOCH_ROWS = 2**40
# The first release ignores keys that it does not know, so it must refuse a balanced state by its version.
_PLAIN_STATE, _BALANCED_STATE = 1, 2


@dataclass(frozen=True)
class Plan:
    """All that one rank will read. It pickles if its transform does."""

    view: View
    shuffle: Shuffle
    schedule: Schedule
    batch_size: int | None  # None for single rows
    cropping: "Cropping | None"
    # Makes a piece of a batch: the cropping's `take`, or one that leaves the pixels to a device.
    take_cropped: Callable[[Loaded, np.ndarray, Visits, Places], Batch] | None
    transform: Transform | None
    threads: int
    verify: bool
    keeps_mappings: bool
    balance: "Balance | None"

    @property
    def fields(self) -> list[UnischemaField]:
        """The columns as they are after the crop, and before the transform."""
        return self.cropping.fields if self.cropping else self.view.fields

    @property
    def order(self) -> Order:
        if self.balance is None:
            return TapeOrder(self.view.rows, self.shuffle, self.schedule)
        from imgparquet._read.order.balanced import BalancedOrder

        return BalancedOrder(self.view.rows, self.balance, self.shuffle, self.schedule)

    def for_rank(self, rank: Any = 0, world_size: Any = 1) -> "Plan":
        rank, world_size = whole_number("rank", rank, 0), whole_number("world_size", world_size, 1)
        if rank >= world_size:
            raise OptionError(f"rank must be from 0 to world_size - 1, but it is {rank} of {world_size}.")
        schedule = replace(self.schedule, rank=rank, world_size=world_size)
        if schedule.uneven_ranks == "exact" and world_size > 1 and schedule.epochs not in (0, 1):
            raise OptionError(
                "uneven_ranks='exact', the default without shuffling, reads one epoch only: over several, ranks "
                "would drift apart. Pass uneven_ranks='drop' or 'pad', or epochs=1."
            )
        if schedule.epochs is None and not schedule.steps_per_epoch:
            raise OptionError(
                f"epochs=None would never yield: {counted(schedule.rows, 'row')} on {counted(world_size, 'rank')} "
                "leave an epoch empty. Lower batch_size, turn off drop_last, or pass uneven_ranks='pad'."
            )
        return replace(self, schedule=schedule)

    def for_pass(self, number: int, not_before: Progress | None = None) -> "Plan":
        """Return one of the passes that a training loop makes over a loader. Each has this plan's `epochs`."""
        epochs = self.schedule.epochs
        first_epoch = number * (epochs or 1)
        start = max(Progress(first_epoch), not_before or Progress(0))
        return replace(
            self, schedule=replace(self.schedule, start=start, epochs=epochs and first_epoch + epochs)
        )

    @property
    def first_pass(self) -> int:
        """The number of the pass in which the plan's state goes on."""
        (epoch, history), epochs = self.schedule.start, self.schedule.epochs
        if not epochs:
            return epoch
        # Several epochs are the whole training: once it is over, a resume must not start another.
        is_over = epochs > 1 and not history and epoch > 0
        return (epoch - is_over) // epochs

    def state_after(self, steps: int) -> dict[str, Any]:
        progress = self.schedule.after(steps)
        return {
            "version": _BALANCED_STATE if self.balance else _PLAIN_STATE,
            "snapshot": 0 if isinstance(self.view.source, Concatenation) else self.view.snapshot.number,
            "snapshot_id": self.view.source.identity,
            "view": self.view.digest,
            "shuffle": self.shuffle.enabled,
            "seed": self.shuffle.seed,
            "window": self.shuffle.window,
            "epoch": progress.epoch,
            "consumed": [list(stage) for stage in progress.history],
            **({"balance": self.balance.digest, "epoch_rows": self.schedule.rows} if self.balance else {}),
        }


def make_plan(
    view: View,
    *,
    batch_size: Any,
    shuffle: Any,
    seed: Any,
    epochs: Any,
    balance: Any,
    shares: Any,
    epoch_rows: Any,
    uneven_ranks: Any,
    drop_last: Any,
    crop: Any,
    transform: Any,
    state: Any,
    window_mb: Any,
    threads: Any,
    verify: Any,
) -> Plan:
    """Check the options of `Dataset.reader`. Call `for_rank` on the result, which checks the rest."""
    batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
    if transform is not None:
        function("transform", transform, "a function of (row, rng)")
    shuffle, start = _start(view, flag("shuffle", shuffle), whole_number("seed", seed), window_mb, state)
    balance, epoch_rows = _balancing(view, shuffle, balance, shares, epoch_rows, state)
    schedule = Schedule(
        rows=epoch_rows,
        start=start,
        epochs=None if epochs is None else whole_number("epochs", epochs, 0),
        step_rows=batch_size or 1,
        uneven_ranks=_uneven_ranks(uneven_ranks, shuffle.enabled),
        drop_last=flag("drop_last", drop_last),
    )
    threads = _cores() if threads is None else whole_number("threads", threads, 0)
    cropping = None
    if crop is not None:
        from imgparquet._read.cropping import Cropping

        cropping = Cropping(view, crop)
    verify = flag("verify", verify)
    return Plan(
        view=view,
        shuffle=shuffle,
        schedule=schedule,
        batch_size=batch_size,
        cropping=cropping,
        take_cropped=cropping.take if cropping else None,
        transform=transform,
        threads=threads,
        verify=verify,
        # Mapped pages count as a process's memory, which whoever lowers the window wants to see fall.
        keeps_mappings=view.source.is_worth_mapping and window_mb >= DEFAULT_WINDOW_MB and not verify,
        balance=balance,
    )


def _start(view: View, enabled: bool, seed: int, window_mb: Any, state: Any) -> tuple[Shuffle, Progress]:
    budget = megabytes("window_mb", window_mb)

    def window(is_shuffled: bool) -> int:
        return max(1, (budget if is_shuffled else min(budget, _UNSHUFFLED_WINDOW_BYTES)) // view.row_bytes)

    if state is None:
        return Shuffle(enabled, seed, window(enabled)), Progress(0)
    saved, progress = _parse_state(view, state)
    # After an edit, rows may have another size, and the same window_mb would give another window.
    is_edited = (state["snapshot_id"], state["view"]) != (view.source.identity, view.digest)
    has_other_window = not is_edited and window(saved.enabled) != saved.window
    # The state decides what was left at its default. Anything else has to agree with it.
    for name, value, disagrees in [
        ("shuffle", enabled, enabled and not saved.enabled),
        ("seed", seed, seed not in (0, saved.seed)),
        ("window_mb", window_mb, has_other_window and window_mb != DEFAULT_WINDOW_MB),
    ]:
        if disagrees:
            raise OptionError(
                f"The state was not saved with {name}={value!r}, so its order would not continue. "
                f"Leave {name} out, or start without a state."
            )
    return saved, progress


def _balancing(
    view: View, shuffle: Shuffle, column: Any, shares: Any, epoch_rows: Any, state: Any
) -> tuple["Balance | None", int]:
    """Also return the rows of an epoch. The state has been parsed."""
    if state is not None and (state["version"] == _BALANCED_STATE) != (column is not None):
        raise OptionError(
            f"The state was saved {'with' if column is None else 'without'} balance, so its order would not "
            "continue. Give the balance and shares that it was saved with, or start without a state."
        )
    if column is None:
        if shares is not None or epoch_rows is not None:
            name = "epoch_rows" if shares is None else "shares"
            raise OptionError(f"{name} goes with balance, which names a column, as in balance='label'.")
        return None, len(view.rows)
    if not shuffle.enabled:
        raise OptionError("balance draws rows at random, so it needs shuffle=True.")
    if epoch_rows is None:
        epoch_rows = len(view.rows) if state is None else state["epoch_rows"]
    else:
        epoch_rows = whole_number("epoch_rows", epoch_rows, 1, _MAX_EPOCH_ROWS)
    if state is not None and state["epoch_rows"] != epoch_rows:
        raise OptionError(
            f"The state was saved with epoch_rows={state['epoch_rows']}, so its order would not continue. "
            "Leave epoch_rows out, or start without a state."
        )
    from imgparquet._read.balance import checked_balance

    balance = checked_balance(view, column, shares)
    if state is not None and state["balance"] != balance.digest:
        raise OptionError(
            f"The state was saved with another balance or other shares, or {column!r} has changed since. "
            "Give those that it was saved with, or start without a state."
        )
    return balance, epoch_rows


def _parse_state(view: View, state: Any) -> tuple[Shuffle, Progress]:
    try:
        if not isinstance(state, Mapping):
            raise TypeError(f"it is {reprlib.repr(state)}, not a dict")
        if state["version"] > (_BALANCED_STATE if "balance" in state else _PLAIN_STATE):
            raise FormatVersionError(
                "A newer release saved this reader state. Upgrade with: pip install --upgrade imgparquet"
            )
        number, snapshot_id, digest = state["snapshot"], state["snapshot_id"], state["view"]
        shuffle = Shuffle(state["shuffle"], state["seed"], state["window"])
        progress = Progress(state["epoch"], tuple((size, rows) for size, rows in state["consumed"]))
        positive = [shuffle.window, *(count for stage in progress.history for count in stage)]
        if state["version"] == _BALANCED_STATE:
            positive.append(state["epoch_rows"])
        are_integers = all(type(value) is int for value in (number, shuffle.seed, progress.epoch, *positive))
        if not (are_integers and type(shuffle.enabled) is bool and min(positive) > 0 and progress.epoch >= 0):
            raise ValueError("it holds a value that no reader saves")
    except FormatVersionError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise OptionError(
            f"state is not a reader's state: {cause}. Pass what state_dict() returned."
        ) from None

    url = view.name
    if snapshot_id != view.source.identity and not has_same_rows(view, number, snapshot_id):
        if isinstance(view.source, Concatenation):
            raise OptionError(
                f"The state was saved on other datasets or snapshots than those of {url}. "
                "Give concat the same ones, in the same order and with the same keys, or start without a state."
            )
        is_earlier = 0 < number < view.snapshot.number
        advice = (
            f"Finish on open_dataset(url, snapshot={number})" if is_earlier else "Open what it was saved on"
        )
        raise OptionError(
            f"The state was saved on another dataset or snapshot than snapshot {view.snapshot.number} "
            f"of {url!r}. {advice}, or start without a state."
        )
    if digest != view.digest and not was_same_view(view, digest):
        raise OptionError(
            f"The state was saved on another view of {url!r}. "
            "Apply the same select, where, subset and split, or start without a state."
        )
    return shuffle, progress


def _uneven_ranks(given: Any, is_shuffled: bool) -> str:
    if given is None:
        return "drop" if is_shuffled else "exact"
    return one_of("uneven_ranks", given, ("drop", "pad", "exact"))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
