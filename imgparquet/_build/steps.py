"""What happens to a source's chunks on their way to a task: `map`, `flat_map`, `filter` and `select`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from imgparquet._build.chunk import Chunk, NamedRow, Rejection
from imgparquet._digests.fingerprint import digest, function_digest
from imgparquet._schema.original import own_copy
from imgparquet._schema.unischema import Hint
from imgparquet._text import are_own_numbers, printable, some_of
from imgparquet.errors import ColumnError, OptionError, UserFunctionError


class Reject(Exception):
    """Raise `Reject("reason")` in a build's function to leave its row out, and list it in `rejected()`."""


def reason_of(reject: Reject) -> str:
    return printable(reject) or "a function rejected it"


class Step(ABC):
    """Runs on workers, to which it is sent once."""

    @abstractmethod
    def apply(self, chunk: Chunk) -> Iterable[Chunk]:
        """Return what becomes of the chunk's rows. Its account is passed on by the pipeline."""

    @abstractmethod
    def digest(self) -> str:
        """Return what a resume compares."""

    def holders(self) -> dict[str, Any]:
        """Return the objects whose contents a resume also compares, under names for its messages."""
        return {}

    def update_hints(self, hints: dict[str, Hint]) -> dict[str, Hint]:
        return hints

    @property
    def reviews_paths(self) -> bool:
        """Whether `review` needs them, so that the client must hold them all."""
        return False

    def review(self, paths: Sequence[str]) -> list[str]:
        """Look at all rows' paths at once, before any task runs, and return notes for the user."""
        return []

    def may_accept(self, rejection: Rejection) -> bool:
        """Whether an input that an earlier build rejected deserves another try, though it has not changed."""
        return False


class RowStep(Step):
    """The adapter for work that is done row by row. A row that yields nothing counts as filtered out.

    Each result goes on at once, as a chunk of its own: a function may hand the next one something far larger
    than it looks, such as an open file.
    """

    @abstractmethod
    def apply_to_row(self, row: NamedRow) -> Iterable[Mapping[str, Any] | Rejection]: ...

    def apply(self, chunk: Chunk) -> Iterator[Chunk]:
        for row in chunk.rows():
            gave_nothing = True
            try:
                for result in self.apply_to_row(row):
                    gave_nothing = False
                    if isinstance(result, Rejection):
                        yield Chunk({}, (), rejections=[result])
                    else:
                        yield Chunk.of_row(row.where, result)
            except Reject as reject:
                gave_nothing = False
                yield Chunk({}, (), rejections=[Rejection(row.where, reason_of(reject))])
            if gave_nothing:
                yield Chunk({}, (), filtered=1)


@dataclass(frozen=True)
class FunctionStep(RowStep):
    method: str
    function: Callable[[dict[str, Any]], Any]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise OptionError(f"{self.method} takes a function of one row, not {self.function!r}.")

    def digest(self) -> str:
        return digest(self.method, function_digest(self.function))

    def holders(self) -> dict[str, Any]:
        return {f"the {self.method} function {_name_of(self.function)}": self.function}

    def failure(self, row: NamedRow, error: Exception) -> UserFunctionError:
        return function_failure(self.method, self.function, row.where, error)


class Filter(FunctionStep):
    def apply_to_row(self, row: NamedRow) -> Iterable[Mapping[str, Any]]:
        try:
            return (row.values,) if self.function(row.values) else ()
        except Reject:
            raise
        except Exception as error:
            raise self.failure(row, error) from error


@dataclass(frozen=True)
class Map(FunctionStep):
    """Both `map` and `flat_map`."""

    labels: tuple[str, ...] = ()  # the columns that have class names when it runs

    def apply(self, chunk: Chunk) -> Iterator[Chunk]:
        watched = [name for name in self.labels if name in chunk.columns]
        if not watched:
            yield from super().apply(chunk)
            return
        for number in range(len(chunk)):
            row = chunk.part(slice(number, number + 1))
            for result in super().apply(row):
                result.relabelled = [name for name in watched if _differs(row, result, name)]
                yield result

    def apply_to_row(self, row: NamedRow) -> Iterator[Mapping[str, Any]]:
        given = dict(row.values)  # a function may assign to its argument
        for values in self._results(row):
            if not isinstance(values, Mapping):
                expected = "a dict" if self.method == "map" else "a list of dicts"
                raise UserFunctionError(
                    f"The {self.method} function gave {type(values).__name__} for {printable(row.where)}. "
                    f"It must return {expected}."
                )
            try:
                # A copy, since a function may fill the same dict or array again before this row is encoded.
                copy = {name: own_copy(value, replaces=given.get(name)) for name, value in values.items()}
            except Exception as error:  # a PIL image reads its file only now
                raise self.failure(row, error) from error
            yield copy

    def update_hints(self, hints: dict[str, Hint]) -> dict[str, Hint]:
        return {name: replace(hint, field=None) for name, hint in hints.items()}

    def _results(self, row: NamedRow) -> Iterator[Any]:
        try:
            result = self.function(row.values)
            yield from (result,) if self.method == "map" else result
        except Reject:
            raise
        except Exception as error:
            raise self.failure(row, error) from error


@dataclass(frozen=True)
class Select(Step):
    columns: tuple[str, ...]

    def apply(self, chunk: Chunk) -> Iterable[Chunk]:
        try:
            return (Chunk({name: chunk.columns[name] for name in self.columns}, chunk.wheres),)
        except KeyError as error:
            raise ColumnError(
                f"select asks for {error}, but {printable(chunk.wheres[0])} has only {some_of(chunk.columns, 20)}."
            ) from None

    def digest(self) -> str:
        return digest(self.columns)

    def update_hints(self, hints: dict[str, Hint]) -> dict[str, Hint]:
        return {name: hint for name, hint in hints.items() if name in self.columns}


@dataclass(frozen=True)
class _Renumber(Step):
    column: str
    new_numbers: np.ndarray

    def apply(self, chunk: Chunk) -> Iterable[Chunk]:
        columns = dict(chunk.columns)
        if isinstance(labels := columns.get(self.column), np.ndarray):
            columns[self.column] = self._renumbered(labels)
        elif labels is not None:
            columns[self.column] = [None if label is None else self._renumbered(label) for label in labels]
        return (Chunk(columns, chunk.wheres),)

    def digest(self) -> str:
        return digest(self.column, self.new_numbers)

    def _renumbered(self, labels: Any) -> Any:
        # A number outside the classes, such as -1 for "unlabelled", stays as it is.
        named = (np.asarray(labels) >= 0) & (np.asarray(labels) < len(self.new_numbers))
        return np.where(named, self.new_numbers.take(labels, mode="clip"), labels)[()]


@dataclass(frozen=True)
class Pipeline:
    """A listing's reader and a source's steps, joined into what a task runs."""

    read: Callable[[Any], Iterable[Chunk]]
    steps: list[Step]

    def chunks(self, input_slice: Any) -> Iterable[Chunk]:
        chunks = self.read(input_slice)
        for step in self.steps:
            chunks = _through(step, chunks)
        return chunks


def join_pipeline(
    read: Callable[[Any], Iterable[Chunk]],
    hints: dict[str, Hint],
    steps: Sequence[Step],
    numbered: Mapping[str, list[str]],
) -> tuple[Pipeline, dict[str, Hint]]:
    """Return the pipeline and the hints at its end.

    `numbered` holds the classes that the destination already has. Labels take those numbers as soon as they
    appear, so that users' functions see what is stored.
    """
    joined: list[Step] = []
    hints = dict(hints)
    for step in (None, *steps):
        if step is not None:
            labels = tuple(name for name, hint in hints.items() if hint.classes)
            joined.append(replace(step, labels=labels) if isinstance(step, Map) else step)
            hints = dict(step.update_hints(hints))
        for name, hint in hints.items():
            known = numbered.get(name)
            if not known or not hint.classes or hint.classes[: len(known)] == known:
                continue
            if are_own_numbers(known) and are_own_numbers(hint.classes):  # such as "03" and "3"
                hints[name] = replace(hint, classes=known + hint.classes[len(known) :])
            else:
                number_of = {label: number for number, label in enumerate(known)}
                classes = known + [label for label in hint.classes if label not in number_of]
                number_of = {label: number for number, label in enumerate(classes)}
                joined.append(_Renumber(name, np.array([number_of[label] for label in hint.classes])))
                hints[name] = replace(hint, classes=classes)
    return Pipeline(read, joined), hints


def function_failure(role: str, function: Any, where: str, error: Exception) -> UserFunctionError:
    return UserFunctionError(
        f"The {role} function {_name_of(function)} raised {type(error).__name__} on {printable(where)}: {error}"
    )


def has_map(steps: Iterable[Step]) -> bool:
    return any(isinstance(step, Map) for step in steps)


def _through(step: Step, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    for chunk in chunks:
        if chunk.rejections or chunk.doubts or chunk.filtered or chunk.relabelled:
            yield replace(chunk, columns={}, wheres=())
        if len(chunk):
            yield from step.apply(chunk)


def _differs(row: Chunk, result: Chunk, column: str) -> bool:
    before, after = row.columns[column][0], result.columns.get(column, [None])[0]
    # This spares most rows the slow comparison.
    is_same = type(before) is type(after) is np.int64 and before == after
    return not (is_same or after is None or np.array_equal(after, before))


def _name_of(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)
