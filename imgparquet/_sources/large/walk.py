"""The first stage: tasks list the files, by folder or by range of keys, into sorted runs."""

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
from imgparquet._fs.names import has_image_extension, is_image
from imgparquet._fs.walking import TreeWalk, Unlisted
from imgparquet._schema.buffers import bytes_column, cells_in, number_column, numbers_in
from imgparquet._sources.fetching import File, FileFetcher, Found, file_columns, path_of
from imgparquet._sources.listing import files_of, move_root
from imgparquet._text import composed

NAME = "name"  # the column of the files' names, where their key is the stem


@dataclass
class Walked:
    """Images sorted by name. If there are `suffixes` of sidecars, those files and the images sorted by stem."""

    suffixes: tuple[str, ...]
    runs: list[Run] = field(default_factory=list)
    files: int = 0
    ignored: int = 0  # all but the images
    unlisted: list[Unlisted] = field(default_factory=list)

    def keep(self, workspace: Workspace, files: list[File]) -> None:
        images = [file for file in files if is_image(file.name)]
        self.files += len(files)
        self.ignored += len(files) - len(images)
        if not self.suffixes:
            rows = rows_of_files(images)
        else:
            keyed = [(stem, file) for file in files for stem in self._stems_of(file.name)]
            rows = rows_of_files([file for _, file in keyed]).rename_columns({KEY: NAME})
            rows = rows.append_column(KEY, [bytes_column([stem for stem, _ in keyed])])
        if len(rows):
            self.runs.append(write_run(workspace, rows))

    def _stems_of(self, name: str) -> set[bytes]:
        """Return the key that an image shares with its sidecars: a.jpg may have a.txt or a.jpg.txt."""
        if is_image(name):
            return {_without_image_extensions(name)}
        suffixes = filter(name.lower().endswith, self.suffixes)
        return {_without_image_extensions(name[: -len(suffix)]) for suffix in suffixes}


class _WalkJob(NamedTuple):
    workspace: Workspace
    base: Folder  # where the walk began
    root: Folder  # what the names are relative to
    suffixes: tuple[str, ...]
    listed: int  # in earlier rounds


def walk_the_rest(scratch: ScratchSpace, first: Found, suffixes: tuple[str, ...]) -> Walked:
    """Go on from the client's first look. In each round, a task lists its share or hands back what is left."""
    walk = first.rest
    assert walk is not None
    whole = Walked(suffixes, unlisted=walk.unlisted)
    whole.keep(scratch.workspace, first.files)
    first.files.clear()
    with scratch.bar("Listing", "files", None) as bar:
        bar.update(whole.files)

        def add(_: int, part: Walked) -> None:
            whole.runs += part.runs
            whole.files += part.files
            whole.ignored += part.ignored
            whole.unlisted += part.unlisted
            bar.update(part.files)

        while unlisted := whole.unlisted:
            whole.unlisted, tasks = [], min(len(unlisted), scratch.runner.width())
            shares = {n: unlisted[n::tasks] for n in range(tasks)}  # neighbours tend to be alike in size
            job = _WalkJob(scratch.workspace, walk.folder, first.fetcher.folder, suffixes, whole.files)
            scratch.runner.run(list_files, job, shares, add, prefer_threads=scratch.in_process)
    return whole


def list_files(job: _WalkJob, _index: int, unlisted: list[Unlisted]) -> Walked:
    walk, walked = TreeWalk(job.base, list(unlisted)), Walked(job.suffixes)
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


def rows_of_files(files: list[File]) -> pa.Table:
    names, sizes = file_columns("image", files, FileFetcher.fields).values()
    stamps = number_column(np.array([file.stamp for file in files], np.int64))
    return pa.Table.from_arrays([names, sizes, stamps], names=[KEY, "size", "stamp"])


def files_in_rows(rows: pa.Table, name_column: str = KEY) -> list[File]:
    names = (name.decode("utf-8", "surrogatepass") for name in cells_in(rows[name_column]))
    sizes, stamps = (numbers_in(rows, name).tolist() for name in ("size", "stamp"))
    return list(map(File._make, zip(names, sizes, repeat(0), repeat(0), repeat(0), stamps)))


def _without_image_extensions(name: str) -> bytes:
    while has_image_extension(name):
        name = name.rpartition(".")[0]
    return composed(name).encode("utf-8", "surrogatepass")
