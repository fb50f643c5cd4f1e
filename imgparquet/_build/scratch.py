"""What a large listing borrows from its build: the workers, and a place on storage for what they pass on."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from imgparquet._dask.tasks import OnResult, Task
from imgparquet._format.workspace import Workspace, new_id
from imgparquet._fs.folder import Folder
from imgparquet._fs.names import METADATA
from imgparquet.errors import ImgParquetError

if TYPE_CHECKING:  # workers load this module, and start sooner without Dask
    from imgparquet._dask.runner import Runner


@dataclass
class ScratchSpace:
    workspace: (
        Workspace  # it has no plan, so a resume passes over it, and a vacuum takes it for a dead build's
    )
    runner: "Runner"
    progress: bool | None
    is_used: bool = False
    in_process: bool = False

    def open(self, needs: Sequence[Folder]) -> None:
        """Make the workspace, and fail now if the workers cannot see it or these."""
        from imgparquet._dask.runner import is_process_local

        self.is_used, marker = True, self.workspace.name("listing")
        self.workspace.folder.write(marker, b"listing")
        places = [self.workspace.folder.child(marker), *needs]
        self.in_process = any(map(is_process_local, places))
        self.runner.check_visible(places)

    def bar(self, title: str, unit: str, total: int | None) -> Any:
        from imgparquet._dask.runner import progress_bar

        return progress_bar(self.progress, title, unit, total=total)

    def run(self, title: str, task: Task, shared: Any, parts: Sequence[Any], on_result: OnResult) -> None:
        with self.bar(title, "tasks", len(parts)) as bar:
            bar.leave = False

            def receive(index: int, result: Any) -> None:
                on_result(index, result)
                bar.update()

            self.runner.run(task, shared, dict(enumerate(parts)), receive, prefer_threads=self.in_process)

    def map(self, title: str, task: Task, shared: Any, parts: Iterable[Any]) -> list[Any]:
        results = list(parts)
        self.run(title, task, shared, list(results), results.__setitem__)
        return results


@contextmanager
def scratch_in(
    folder: Folder, runner: "Runner", progress: bool | None, *, is_new: bool
) -> Iterator[ScratchSpace]:
    scratch = ScratchSpace(Workspace(folder, new_id()), runner, progress)
    try:
        yield scratch
    finally:
        if scratch.is_used:
            with suppress(ImgParquetError):  # a vacuum finishes this
                scratch.workspace.remove()
                for name in (METADATA, "") if is_new else (METADATA,):
                    folder.remove_if_empty(name)
