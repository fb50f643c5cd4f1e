"""Checking a resumed build's staged files against its receipts."""

from contextlib import suppress

from imgparquet._build.task import Receipt
from imgparquet._dask.runner import Runner
from imgparquet._format.deletion import PART, own_entries
from imgparquet._format.operations import START_AFRESH, not_whole
from imgparquet._format.verify import read_checksum
from imgparquet._format.workspace import Workspace
from imgparquet._fs.folder import Folder
from imgparquet.errors import NotFoundError


def forget_damaged_work(build: Workspace, runner: Runner) -> None:
    """Drop the receipts of the tasks whose files are not as they wrote them, so that those run again."""
    written = {
        f"{stage}-{index}": [staged.file for staged, _ in Receipt.from_json(stored).files]
        for stage in ("write", "regroup")
        for index, stored in build.receipts(stage).items()
    }
    files = [file for task in written.values() for file in task]
    found = _checksums(build, [file.path for file in files], runner)
    lost = {file.path: file.checksum for file in files if found[file.path] != file.checksum}
    if not lost:
        return
    matches = (PART.fullmatch(entry.name) for entry in own_entries(build.folder))
    if placed := [match[0] for match in matches if match and match["build"] == build.id]:
        # The commit has begun. Another process may be finishing it, so no file can be replaced any more.
        moved = set(_checksums(build, placed, runner).values())
        if damaged := [path for path, checksum in lost.items() if checksum not in moved]:
            raise not_whole(build, damaged, START_AFRESH)
        return
    tasks = [task for task in written if any(file.path in lost for file in written[task])]
    if any(task.startswith("write") for task in tasks):
        # What was regrouped goes first, since it may hold rows of those tasks.
        tasks = [task for task in written if task.startswith("regroup")] + tasks
    for task in tasks:
        build.drop_receipt(task)


def _checksums(build: Workspace, paths: list[str], runner: Runner) -> dict[str, str | None]:
    found: dict[int, str | None] = {}
    if paths:
        runner.check_visible([build.plan_file])
        folder = build.folder.uncached()
        runner.run(_checksum_if_there, folder, dict(enumerate(paths)), found.__setitem__, prefer_threads=True)
    return {path: found[index] for index, path in enumerate(paths)}


def _checksum_if_there(folder: Folder, _index: int, path: str) -> str | None:
    with suppress(NotFoundError):
        if entry := folder.stat(path):
            return read_checksum(folder, path, entry.size)
    return None
