"""Reading a view again and again, as a training loop does with a framework's loader."""

import inspect
from collections.abc import Mapping
from typing import Any

from imgparquet._read.dataset import Dataset, view_of
from imgparquet._read.order.schedule import Progress
from imgparquet._read.order.state import state_to_dict
from imgparquet._read.plan import Plan, make_plan
from imgparquet.errors import OptionError

READER_OPTIONS = tuple(inspect.signature(Dataset.reader).parameters)[1:]


class Passes:
    """Plans passes over a dataset. Each covers as many epochs as the option `epochs` says."""

    def __init__(self, ds: Dataset, options: Mapping[str, Any]) -> None:
        if unknown := [name for name in options if name not in READER_OPTIONS]:
            raise OptionError(
                f"There is no option {unknown[0]!r}. The reader's options are {', '.join(READER_OPTIONS)}."
            )
        self._view = view_of(ds)
        self._options = {name: value for name, value in options.items() if name != "state"}
        self.restore(options.get("state"))

    def restore(self, state: Any) -> None:
        """Take the order from a state, if there is one, and set `start` to its position."""
        checked = make_plan(self._view, **{**self._options, "rank": 0, "world_size": 1, "state": state})
        self._shuffle, self._epochs = checked.shuffle, checked.schedule.epochs
        self.start = checked.schedule.start

    def number_at(self, progress: Progress) -> int:
        """Return the number of the pass in which a reader that stopped here goes on."""
        if not self._epochs:
            return progress.epoch
        # Several epochs are a whole run: once it is over, a resume must not start another.
        run_is_over = self._epochs > 1 and not progress.history and progress.epoch > 0
        return (progress.epoch - run_is_over) // self._epochs

    def plan(self, number: int, *, not_before: Progress | None = None, **defaults: Any) -> Plan:
        """Return what is left of a pass. `defaults` fill in options that the user left out."""
        first_epoch = number * (self._epochs or 1)
        start = max(Progress(first_epoch), not_before or Progress(0))
        return make_plan(
            self._view,
            **{
                **defaults,
                **self._options,
                "epochs": self._epochs and first_epoch + self._epochs,
                "first_epoch": first_epoch,
                "state": state_to_dict(self._view, self._shuffle, start),
            },
        )
