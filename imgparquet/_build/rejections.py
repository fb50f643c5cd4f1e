"""A build's rejected inputs. Any process holds only a few; the rest wait on storage, and tasks sort them."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from imgparquet._build.chunk import Rejection
from imgparquet._build.runs import (
    KEY,
    KeyRange,
    Run,
    cuts_for,
    gather,
    key_ranges,
    read_blocks,
    rows_at_once,
    write_run,
)
from imgparquet._format.manifest import DataFile
from imgparquet._format.workspace import Workspace, new_id
from imgparquet._schema.buffers import bytes_column
from imgparquet._text import printable

if TYPE_CHECKING:  # workers load this module, and start sooner without Dask
    from imgparquet._dask.runner import Runner

HELD_BY_A_RECEIPT, HELD_BY_THE_CLIENT = 16, 4096
_REASONS = 64  # a reason may name its file, and so there may be no end of them
_LINE = "line"


@dataclass
class Rejections:
    count: int = 0
    reasons: dict[str, tuple[str, int]] = field(default_factory=dict)  # the commonest: a path, and a count
    held: list[tuple[str, ...]] = field(default_factory=list)  # path, reason, and perhaps a stamp
    runs: list[Run] = field(default_factory=list)

    @classmethod
    def of(cls, rejections: Iterable[Rejection], stamps: Mapping[str, str] | None = None) -> "Rejections":
        stamps = stamps or {}
        return cls._in_memory([(*r, stamps[r.path]) if r.path in stamps else r for r in rejections])

    @classmethod
    def from_json(cls, stored: Any) -> "Rejections":
        if isinstance(stored, dict):
            return cls(stored["count"], stored["reasons"], runs=[*map(Run.from_json, stored["runs"])])
        return cls._in_memory(list(map(tuple, stored)))

    @classmethod
    def _in_memory(cls, held: list[tuple[str, ...]]) -> "Rejections":
        rejections = cls(len(held), held=held)
        rejections._count_reasons((reason, (path, 1)) for path, reason, *_ in held)
        return rejections

    def to_json(self) -> Any:
        assert not (self.runs and self.held)
        runs = [run.to_json() for run in self.runs]
        return {"count": self.count, "reasons": self.reasons, "runs": runs} if runs else self.held

    def __len__(self) -> int:
        return self.count

    def add(self, other: "Rejections") -> None:
        self.count += other.count
        self.held += other.held
        self.runs += other.runs
        self._count_reasons(other.reasons.items())

    def holding(self, most: int, workspace: Workspace) -> "Rejections":
        """If it holds more than `most`, move them to storage."""
        if len(self.held) > most:
            keys = [f"{path}\0{reason}".encode(errors="surrogatepass") for path, reason, *_ in self.held]
            table = pa.Table.from_arrays(
                [bytes_column(keys), bytes_column([*map(_line, self.held)])], names=[KEY, _LINE]
            )
            self.runs.append(write_run(workspace, table))
            self.held, self.reasons = [], dict(self._commonest(_REASONS))
        return self

    def commonest_reasons(self) -> str:
        return "\n".join(
            printable(f"  {path}{f' and {count - 1:,} more' if count > 1 else ''}: {reason}")
            for reason, (path, count) in self._commonest(3)
        )

    def as_file(self, workspace: Workspace, runner: "Runner") -> bytes | DataFile:
        """Return the sorted list that a dataset keeps: its content, or a staged file."""
        from imgparquet._dask.runner import is_process_local

        if not self.runs:
            return b"".join(map(_line, sorted(self.held)))
        runs, size = self.holding(0, workspace).runs, rows_at_once(self.count)
        in_process = self.count <= size or is_process_local(workspace.folder)
        # Each task's run is short and spans all paths, so every range would have to read every one.
        groups: dict[int, list[Run]] = {}
        for run, end in zip(runs, accumulate(run.rows for run in runs), strict=True):
            groups.setdefault((end - run.rows) // size, []).append(run)
        with runner.keeping_workers():
            runs = runner.map(merge_rejections, workspace, groups.values(), prefer_threads=in_process)
            ranges = key_ranges(runs, cuts_for(runs))
            return runner.map(merge_into_list, workspace, [ranges], prefer_threads=in_process)[0]

    def _count_reasons(self, reasons: Iterable[tuple[str, tuple[str, int]]]) -> None:
        for reason, (path, count) in reasons:
            first, before = self.reasons.get(reason, (path, 0))
            self.reasons[reason] = min(first, path), before + count
        if self.runs and len(self.reasons) > HELD_BY_THE_CLIENT:
            self.reasons = dict(self._commonest(_REASONS))

    def _commonest(self, count: int) -> list[tuple[str, tuple[str, int]]]:
        return sorted(self.reasons.items(), key=lambda item: (-item[1][1], item[1][0], item[0]))[:count]


def merge_rejections(workspace: Workspace, _index: int, runs: list[Run]) -> Run:
    return write_run(workspace, read_blocks(workspace, [run.whole for run in runs]))


def merge_into_list(workspace: Workspace, _index: int, ranges: list[KeyRange]) -> DataFile:
    name, size = workspace.name(f"{new_id()}.jsonl"), 0
    with workspace.folder.writing(name) as file:
        for wanted in ranges:
            if (rows := gather(workspace, wanted)) is not None:
                size += file.write(b"".join(rows[_LINE].to_pylist()))
    return DataFile(name, size, [])


def _line(entry: tuple[str, ...]) -> bytes:
    return json.dumps(dict(zip(("path", "reason", "stamp"), entry, strict=False))).encode() + b"\n"
