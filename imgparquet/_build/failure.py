"""What a failed build leaves: nothing after bad input, and its finished work after a fault or Ctrl-C."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from imgparquet._build.resume import committed_snapshot
from imgparquet._build.task import build_is_gone
from imgparquet._format.operations import START_AFRESH
from imgparquet._format.snapshot import METADATA, Snapshot
from imgparquet._format.workspace import Workspace
from imgparquet.errors import ConflictError, ImgParquetError, NotFoundError, SchemaError

_HOW_TO_RESUME = "Finished work is kept. To continue, run the same build with resume=True (--resume)."


@contextmanager
def while_staging(
    build: Workspace, base: Snapshot | None, *, resuming: bool, folder_is_new: bool
) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        is_fault = any(isinstance(cause, OSError | MemoryError) for cause in (error, error.__cause__))
        # Someone who asked to resume keeps their work, unless the rows themselves can never be committed.
        keep = is_fault or (resuming and not isinstance(error, SchemaError))
        vanished = committed = False
        with suppress(ImgParquetError):
            vanished = build.plan_file.stat() is None
            keep = keep and not vanished and bool(build.receipts("write"))
            committed = not keep and committed_snapshot(build, base) is not None
            if not keep and not committed:
                build.remove()
                for name in (METADATA, "") if folder_is_new else (METADATA,):
                    build.folder.remove_if_empty(name)
        if committed:
            raise ConflictError(
                f"Another process resumed this build of {build.folder.url_of()!r} and has committed it. "
                "All its rows are there, so there is nothing left to do."
            ) from error
        if vanished and is_fault:
            raise build_is_gone(build) from error
        if keep:
            error.add_note(_HOW_TO_RESUME)
        raise
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(_HOW_TO_RESUME)
        raise


@contextmanager
def while_committing() -> Iterator[None]:
    try:
        yield
    except NotFoundError as error:
        error.add_note(f"A file of this build was deleted, so it cannot commit. {START_AFRESH}")
        raise
    except (OSError, KeyboardInterrupt) as error:
        error.add_note(f"The build may or may not have committed. {_HOW_TO_RESUME}")
        raise
