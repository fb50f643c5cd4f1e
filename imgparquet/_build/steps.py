"""What `map`, `flat_map`, `filter` and `select` do to each row."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from imgparquet._digests.fingerprint import digest, function_digest
from imgparquet._build.listing import Hint, Rejection, Row
from imgparquet._schema.original import own_copy
from imgparquet._schema.values import with_masked_as_none
from imgparquet._text import printable, some_of
from imgparquet.errors import ColumnError, OptionError, UserFunctionError


class Step(ABC):
    """Runs on workers, to which it is sent once. A row that yields nothing counts as filtered out."""

    @abstractmethod
    def apply(self, row: Row) -> Iterable[Row | Rejection]: ...

    @abstractmethod
    def digest(self) -> str:
        """Return what a resume compares."""

    def holders(self) -> dict[str, Any]:
        """Return the objects whose contents a resume also compares, under names for its messages."""
        return {}

    def update_hints(self, hints: dict[str, Hint]) -> dict[str, Hint]:
        return hints

    def review(self, paths: Sequence[str]) -> list[str]:
        """Look at all rows' paths at once, before any task runs, and return notes for the user."""
        return []


@dataclass(frozen=True)
class FunctionStep(Step):
    method: str
    function: Callable[[dict[str, Any]], Any]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise OptionError(f"{self.method} takes a function of one row, not {self.function!r}.")

    def digest(self) -> str:
        return digest(self.method, function_digest(self.function))

    def holders(self) -> dict[str, Any]:
        return {f"the {self.method} function {_name_of(self.function)}": self.function}

    def failure(self, row: Row, error: Exception) -> UserFunctionError:
        return function_failure(self.method, self.function, row.where, error)


class Filter(FunctionStep):
    def apply(self, row: Row) -> Iterable[Row]:
        try:
            return (row,) if self.function(row.values) else ()
        except Exception as error:
            raise self.failure(row, error) from error


class Map(FunctionStep):
    """Both `map` and `flat_map`."""

    def apply(self, row: Row) -> Iterator[Row]:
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
            yield Row(row.where, with_masked_as_none(copy))

    def update_hints(self, hints: dict[str, Hint]) -> dict[str, Hint]:
        return {name: replace(hint, field=None) for name, hint in hints.items()}

    def _results(self, row: Row) -> Iterator[Any]:
        try:
            result = self.function(row.values)
            yield from (result,) if self.method == "map" else result
        except Exception as error:
            raise self.failure(row, error) from error


@dataclass(frozen=True)
class Select(Step):
    columns: tuple[str, ...]

    def apply(self, row: Row) -> Iterable[Row]:
        try:
            return (Row(row.where, {name: row.values[name] for name in self.columns}),)
        except KeyError as error:
            raise ColumnError(
                f"select asks for {error}, but {printable(row.where)} has only {some_of(row.values, 20)}."
            ) from None

    def digest(self) -> str:
        return digest(self.columns)

    def update_hints(self, hints: dict[str, Hint]) -> dict[str, Hint]:
        return {name: hint for name, hint in hints.items() if name in self.columns}


def function_failure(role: str, function: Any, where: str, error: Exception) -> UserFunctionError:
    return UserFunctionError(
        f"The {role} function {_name_of(function)} raised {type(error).__name__} on {printable(where)}: {error}"
    )


def has_map(steps: Iterable[Step]) -> bool:
    return any(isinstance(step, Map) for step in steps)


def _name_of(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)
