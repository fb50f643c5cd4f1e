"""A reader's state as JSON, and the checks before one is trusted."""

import reprlib
from collections.abc import Mapping
from typing import Any

from imgparquet._read.order.schedule import Progress
from imgparquet._read.order.tape import Shuffle
from imgparquet._read.views import View
from imgparquet.errors import FormatVersionError, OptionError

_VERSION = 1


def state_to_dict(view: View, shuffle: Shuffle, progress: Progress) -> dict[str, Any]:
    return {
        "version": _VERSION,
        "snapshot": view.snapshot.number,
        "snapshot_id": view.snapshot.id,
        "view": view.digest,
        "shuffle": shuffle.enabled,
        "seed": shuffle.seed,
        "window": shuffle.window,
        "epoch": progress.epoch,
        "consumed": [list(stage) for stage in progress.history],
    }


def state_from_dict(view: View, state: Any) -> tuple[Shuffle, Progress]:
    try:
        if not isinstance(state, Mapping):
            raise TypeError(f"it is {reprlib.repr(state)}, not a dict")
        if state["version"] > _VERSION:
            raise FormatVersionError(
                "A newer release saved this reader state. Upgrade with: pip install --upgrade imgparquet"
            )
        number, snapshot_id, digest = state["snapshot"], state["snapshot_id"], state["view"]
        shuffle = Shuffle(state["shuffle"], state["seed"], state["window"])
        progress = Progress(state["epoch"], tuple((size, rows) for size, rows in state["consumed"]))
        positive = [shuffle.window, *(count for stage in progress.history for count in stage)]
        are_integers = all(type(value) is int for value in (number, shuffle.seed, progress.epoch, *positive))
        if not (are_integers and type(shuffle.enabled) is bool and min(positive) > 0 <= progress.epoch):
            raise ValueError("it holds a value that no reader saves")
    except FormatVersionError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise OptionError(
            f"state is not a reader's state: {cause}. Pass what state_dict() returned."
        ) from None

    url = view.store.folder.url_of()
    if snapshot_id != view.snapshot.id:
        is_earlier = 0 < number < view.snapshot.number
        advice = (
            f"Finish on open_dataset(url, snapshot={number})" if is_earlier else "Open what it was saved on"
        )
        raise OptionError(
            f"The state was saved on another dataset or snapshot than snapshot {view.snapshot.number} "
            f"of {url!r}. {advice}, or start without a state."
        )
    if digest != view.digest:
        raise OptionError(
            f"The state was saved on another view of {url!r}. "
            "Apply the same select, where, subset and split, or start without a state."
        )
    return shuffle, progress
