"""Noticing that ranks read different epochs, which would have them repeat some rows and miss others.

A collective call would hang a rank that looks at a batch alone. So ranks leave notes in the process group's
store instead, after 2, 4, 8, … batches, and read each other's a batch later.
"""

import os
from collections import Counter

from torch import distributed

from imgparquet._read.plan import Plan
from imgparquet._torch.course import Pass
from imgparquet.errors import OptionError

_loaders_made: Counter[str] = Counter()


def name_for_ranks(plan: Plan) -> str:
    """Return a name that the same loader has on every rank."""
    name = f"{plan.view.source.identity}/{plan.view.digest}/{plan.shuffle.seed}"
    _loaders_made[name] += 1
    # torchrun's store outlives the processes that it restarts.
    return f"imgparquet/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{name}/{_loaders_made[name]}"


class EpochWatch:
    """Watches one pass of one rank."""

    def __init__(self, loader_name: str, current: Pass) -> None:
        self._pass, self._steps = current, current.plan.schedule.steps
        self._store = distributed.PrefixStore(f"{loader_name}/{current.jumps}", _group_store())
        self._first_collective = _collectives_so_far()
        self._moment: str | None = None

    @staticmethod
    def is_needed(plan: Plan) -> bool:
        is_divided = plan.shuffle.enabled and plan.schedule.world_size > 1
        return is_divided and distributed.is_available() and distributed.is_initialized()

    def before_batch(self, ordinal: int) -> None:
        is_last = ordinal == self._steps
        if ordinal == 1:
            self._first_collective = _collectives_so_far()
        if is_last or (ordinal >= 2 and ordinal.bit_count() == 1):
            self._write_notes(ordinal, is_last)
        if (is_last or (ordinal >= 3 and (ordinal - 1).bit_count() == 1)) and self._differs(ordinal, is_last):
            raise OptionError(
                f"The ranks read different epochs (this one is on pass {self._pass.number}), so they would repeat "
                "some rows and miss others. A rank has taken a pass that the others have not, as "
                "next(iter(loader)) does. Call loader.set_epoch(epoch) on every rank before each epoch."
            )

    def _write_notes(self, ordinal: int, is_last: bool) -> None:
        store, number = self._store, str(self._pass.number)
        store.set(f"{number}/reached/{'end' if is_last else ordinal}", "1")
        for earlier, delivered in self._pass.left_early.items():
            store.set(f"{earlier}/left", str(delivered))
        # Ranks that train in step are all here between the same two collective calls.
        if (collectives := _collectives_so_far()) != self._first_collective:
            self._moment = f"after/{collectives}/{ordinal}"
            if store.compare_set(self._moment, "", number) != number.encode():
                store.set(f"{self._moment}/differs", "1")

    def _differs(self, ordinal: int, is_last: bool) -> bool:
        store, left = self._store, f"{self._pass.number}/left"
        if store.check([left]) and int(store.get(left)) < ordinal - (not is_last):
            return True
        signs = [f"{self._moment}/differs"] + [
            f"{earlier}/reached/{further}"
            for earlier, delivered in self._pass.left_early.items()
            for further in (2 ** delivered.bit_length(), "end")
        ]
        return any(store.check([sign]) for sign in signs)


# These two are private in torch. tests/test_torch/test_private_apis.py fails if they change.


def _group_store() -> "distributed.Store":
    return distributed.distributed_c10d._get_default_store()


def _collectives_so_far() -> int:
    try:
        return distributed.group.WORLD._get_sequence_number_for_group()
    except RuntimeError:  # only Gloo, NCCL and their like count
        return 0
