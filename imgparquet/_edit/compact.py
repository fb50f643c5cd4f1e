"""`compact`: merging small files, and folding added columns into the data files."""

from typing import Any

from imgparquet._edit.proposal import Proposal, carry_out
from imgparquet._edit.rewrite import merge_files
from imgparquet._edit.target import editable_view
from imgparquet._read.dataset import Dataset

_MERGED_FILE_BYTES = 128 * 2**20


def compact(
    ds: Dataset, *, scheduler: Any = None, workers: int | None = None, progress: bool | None = None
) -> Dataset:
    """Merge a dataset's small files and fold its added columns into them, so that other tools see those too.

    Rows keep their ids, and their order within a partition. If there is nothing to do, nothing is committed.
    """
    return carry_out(propose_compaction(ds), scheduler, workers, progress)


def propose_compaction(ds: Dataset) -> Proposal:
    view = editable_view(ds, "compact")
    base = view.snapshot
    runs: list[list[int]] = []
    filling: dict[tuple[Any, ...], tuple[list[int], int]] = {}  # each partition's last run, and its size
    for index, file in enumerate(base.files):
        key, size = tuple(file.partition.values()), file.size + sum(side.size for side in file.sides)
        run, held = filling.get(key, ([], 0))
        if not run or held + size > _MERGED_FILE_BYTES:
            run, held = [], 0
            runs.append(run)
        run.append(index)
        filling[key] = run, held + size
    parts = {run[0]: run for run in runs if base.added or len(run) > 1}
    merged = [index for run in parts.values() for index in run[1:]]
    rows = int(base.files.file_rows[[*parts, *merged]].sum())
    return Proposal("compact", view, rows, merge_files, parts, merged, added=[] if base.added else None)
