"""The first stage: tasks list the files, by folder or by range of keys, into runs sorted by name."""

from dataclasses import dataclass, field
from itertools import islice, repeat
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from imgparquet._build.runs import KEY, Run, rows_at_once, write_run
from imgparquet._build.scratch import ScratchSpace
from imgparquet._dask.tasks import stop_requested
from imgparquet._format.workspace import Workspace
from imgparquet._fs.folder import Folder
from imgparquet._fs.names import is_image
from imgparquet._fs.walking import TreeWalk, Unlisted
from imgparquet._schema.buffers import cells_in, number_column, numbers_in
from imgparquet._sources.fetching import File, FileFetcher, Found, file_columns, path_of
from imgparquet._sources.listing import files_of, move_root


@dataclass
class Walked:
    runs: list[Run] = field(default_factory=list)
    ignored: int = 0
    unlisted: list[Unlisted] = field(default_factory=list)

    @property
    def files(self) -> int:
        return self.ignored + sum(run.rows for run in self.runs)

    def keep(self, workspace: Workspace, files: list[File]) -> None:
        images = [file for file in files if is_image(file.name)]
        self.ignored += len(files) - len(images)
        if images:
            names, sizes = file_columns("image", images, FileFetcher.fields).values()
            stamps = number_column(np.array([file.stamp for file in images], np.int64))
            table = pa.Table.from_arrays([names, sizes, stamps], names=[KEY, "size", "stamp"])
            self.runs.append(write_run(workspace, table))


class _WalkJob(NamedTuple):
    workspace: Workspace
    base: Folder  # where the walk began
    root: Folder  # what the names are relative to
    listed: int  # in earlier rounds


def walk_the_rest(scratch: ScratchSpace, first: Found) -> Walked:
    """Go on from the client's first look. In each round, a task lists its share or hands back what is left."""
    walk = first.rest
    assert walk is not None
    whole = Walked(unlisted=walk.unlisted)
    whole.keep(scratch.workspace, first.files)
    first.files.clear()
    with scratch.bar("Listing", "files", None) as bar:
        bar.update(whole.files)

        def add(_: int, part: Walked) -> None:
            whole.runs += part.runs
            whole.ignored += part.ignored
            whole.unlisted += part.unlisted
            bar.update(part.files)

        while unlisted := whole.unlisted:
            whole.unlisted, tasks = [], min(len(unlisted), scratch.runner.width())
            shares = {n: unlisted[n::tasks] for n in range(tasks)}  # neighbours tend to be alike in size
            job = _WalkJob(scratch.workspace, walk.folder, first.fetcher.folder, whole.files)
            scratch.runner.run(list_files, job, shares, add, prefer_threads=scratch.in_process)
    return whole


def list_files(job: _WalkJob, _index: int, unlisted: list[Unlisted]) -> Walked:
    walk, walked = TreeWalk(job.base, list(unlisted)), Walked()
    entries = walk.files(2 * rows_at_once(job.listed))
    while files := files_of(islice(entries, rows_at_once(job.listed + walked.files))):
        if stop_requested():
            raise InterruptedError
        if job.root.url != job.base.url:
            files = move_root(Found(FileFetcher(job.base), files), job.base, job.root).files
        walked.keep(job.workspace, files)
    walked.unlisted = walk.unlisted
    return walked


def paths_of(rows: pa.Table) -> list[str]:
    return [path_of(name.decode("utf-8", "surrogatepass")) for name in cells_in(rows[KEY])]


def files_in_rows(rows: pa.Table) -> list[File]:
    names = (name.decode("utf-8", "surrogatepass") for name in cells_in(rows[KEY]))
    sizes, stamps = (numbers_in(rows, name).tolist() for name in ("size", "stamp"))
    return list(map(File._make, zip(names, sizes, repeat(0), repeat(0), repeat(0), stamps)))
