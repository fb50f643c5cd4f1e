"""`verify` and `vacuum`, which return what their commands print as JSON."""

import math
from typing import Any

from imgparquet._check import flag, is_real
from imgparquet._dask.runner import Runner
from imgparquet._edit.target import folder_of
from imgparquet._format.vacuum import vacuum as vacuum_folder
from imgparquet._format.verify import find_damage
from imgparquet._fs.folder import StorageOptions, Url
from imgparquet._read.dataset import Dataset, open_dataset, view_of
from imgparquet.errors import OptionError

_SECONDS_PER_DAY = 86_400


def verify(
    ds: Dataset | Url,
    *,
    scheduler: Any = None,
    workers: int | None = None,
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """Check the size, checksum and row counts of each file of a snapshot.

    Return `ok`, `files`, `rows` and `problems`, a list of dicts with `path` and `problem`. Damage raises nothing.
    """
    folder = folder_of(ds, "verify", storage_options)
    snapshot = view_of(
        ds if isinstance(ds, Dataset) else open_dataset(ds, storage_options=storage_options)
    ).snapshot
    with Runner(scheduler, workers) as runner:
        problems = [
            {"path": path, "problem": problem} for path, problem in find_damage(folder, snapshot, runner)
        ]
    return {"ok": not problems, "files": len(snapshot.files), "rows": snapshot.rows, "problems": problems}


def vacuum(
    ds: Dataset | Url,
    *,
    older_than: float = 7,
    keep_history: float | None = None,
    dry_run: bool = False,
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """Delete what builds and edits left that have been idle for `older_than` days, and finish interrupted commits.

    `keep_history=DAYS` also ends the untagged snapshots that were superseded longer ago, and deletes their files.
    Return `dry_run`, the builds `abandoned` and `spared`, the snapshots `ended`, the `files` and their `bytes`.
    """
    folder, dry_run = folder_of(ds, "vacuum", storage_options), flag("dry_run", dry_run)
    idle = _seconds("older_than", older_than)
    history = None if keep_history is None else _seconds("keep_history", keep_history)
    result = vacuum_folder(folder, idle_seconds=idle, history_seconds=history, dry_run=dry_run)
    return {"dry_run": dry_run, **vars(result)}


def _seconds(name: str, days: Any) -> float:
    if not is_real(days) or math.isnan(days) or days < 0:
        raise OptionError(f"{name} must be a number of days, 0 or more, not {days!r}.")
    return float(days) * _SECONDS_PER_DAY
