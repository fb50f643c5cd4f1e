"""A listing's reader and a source's steps, joined into what a task runs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from imgparquet._digests.fingerprint import digest
from imgparquet._build.listing import Doubt, Hint, Listing, Rejection, Row
from imgparquet._text import are_own_numbers
from imgparquet._build.steps import Map, Step


class FilteredOut:
    """An input that gave no row."""


class Relabelled(NamedTuple):
    """A function changed a label, so the class names may no longer be true."""

    column: str


Item = Row | Rejection | Doubt | FilteredOut | Relabelled


@dataclass(frozen=True)
class Pipeline:
    read: Callable[[Any], Iterable[Row | Rejection | Doubt]]
    # Each step, with the columns that have class names when it runs.
    steps: list[tuple[Step, list[str]]]

    def items(self, input_slice: Any) -> Iterable[Item]:
        items: Iterable[Item] = self.read(input_slice)
        for step, labels in self.steps:
            items = _apply(step, labels if isinstance(step, Map) else [], items)
        return items


def join_pipeline(
    listing: Listing, steps: Sequence[Step], numbered: Mapping[str, list[str]]
) -> tuple[Pipeline, dict[str, Hint]]:
    """Return the pipeline and the hints at its end.

    `numbered` holds the classes that the destination already has. Labels take those numbers as soon as they
    appear, so that users' functions see what is stored.
    """
    joined: list[tuple[Step, list[str]]] = []
    hints = dict(listing.hints)
    for step in (None, *steps):
        if step is not None:
            joined.append((step, [name for name, hint in hints.items() if hint.classes]))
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
                joined.append((_Renumber(name, np.array([number_of[label] for label in hint.classes])), []))
                hints[name] = replace(hint, classes=classes)
    return Pipeline(listing.read, joined), hints


@dataclass(frozen=True)
class _Renumber(Step):
    column: str
    new_numbers: np.ndarray

    def apply(self, row: Row) -> Iterable[Row]:
        label = row.values.get(self.column)
        if label is None:
            return (row,)
        # A number outside the classes, such as -1 for "unlabelled", stays as it is.
        named = (np.asarray(label) >= 0) & (np.asarray(label) < len(self.new_numbers))
        renumbered = np.where(named, self.new_numbers.take(label, mode="clip"), label)[()]
        return (Row(row.where, {**row.values, self.column: renumbered}),)

    def digest(self) -> str:
        return digest(self.column, self.new_numbers)


def _apply(step: Step, labels: list[str], items: Iterable[Item]) -> Iterator[Item]:
    for item in items:
        if not isinstance(item, Row):
            yield item
            continue
        before = [(name, item.values[name]) for name in labels if name in item.values]
        gave_nothing = True
        for result in step.apply(item):
            gave_nothing = False
            for name, label in before:
                after = result.values.get(name, label) if isinstance(result, Row) else label
                if after is not label and after is not None and not np.array_equal(after, label):
                    yield Relabelled(name)
            yield result
        if gave_nothing:
            yield FilteredOut()
