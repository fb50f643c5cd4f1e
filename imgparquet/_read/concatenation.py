"""`concat`: one view over several, once their columns are found to agree."""

import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from imgparquet._read.dataset import Dataset, checked_dataset, view_of
from imgparquet._read.io.members import Concatenation, Member
from imgparquet._read.views import View, ViewRows
from imgparquet._schema.codecs import Codec, MixedCodec, ScalarCodec, codecs_in
from imgparquet._schema.dtypes import dtype_name
from imgparquet._schema.unischema import Unischema, UnischemaField, describe_field, is_scalar
from imgparquet._text import composed, some_of
from imgparquet.errors import OptionError, SchemaError

_SOURCE = UnischemaField("source", np.str_, ())


def concat(datasets: Iterable[Dataset] | Mapping[str, Dataset]) -> Dataset:
    """Return one read-only Dataset with the rows of these datasets or views, in order. Nothing is copied.

    They need the same columns and types, and may differ in filesystem, codecs, sizes and class numbers.
    The first one's class numbers stay, and the others' are matched by name.
    A dict adds the text column `source`, which holds its keys.
    """
    views = _views_by_key(datasets)
    _check_columns(views)
    fields, numbers = [], {}
    for name in next(iter(views.values())).columns:
        field, numbers[name] = _common_field({key: view.field(name) for key, view in views.items()})
        fields.append(field)
    is_named = isinstance(datasets, Mapping)
    if is_named and _SOURCE.name in numbers:
        raise SchemaError(
            "concat of a dict adds the column 'source', but these datasets already have one. "
            "Pass a list, or leave theirs out with select."
        )
    members = [
        _as_member(inner, view, {name: numbers[name][key] for name in numbers}, key if is_named else None)
        for key, view in views.items()
        for inner in view.members
    ]
    schema_name = next(iter(views.values())).source.schema.name
    source = Concatenation(members, Unischema(schema_name, [*fields, _SOURCE] if is_named else fields))
    rows = ViewRows.end_to_end([view.rows for view in views.values()], source.bounds)
    return Dataset(View(source, tuple(source.schema.fields), rows))


def _views_by_key(datasets: Any) -> dict[Any, View]:
    if isinstance(datasets, Dataset | str | bytes) or not isinstance(datasets, Iterable):
        raise OptionError(
            f"concat takes a list or a dict of datasets, as in concat([a, b]), not one {type(datasets).__name__}."
        )
    if isinstance(datasets, set | frozenset):
        raise OptionError("concat needs its datasets in an order, which a set lacks. Pass a list.")
    given = dict(datasets) if isinstance(datasets, Mapping) else dict(enumerate(datasets))
    if not given:
        raise OptionError("concat needs at least one dataset.")
    if isinstance(datasets, Mapping) and (odd := [key for key in given if not isinstance(key, str)]):
        raise OptionError(
            f"The keys of concat's dict fill the text column 'source', and {reprlib.repr(odd[0])} is not text."
        )
    return {key: view_of(checked_dataset(ds, "concat, in its list or dict,")) for key, ds in given.items()}


def _check_columns(views: dict[Any, View]) -> None:
    shared = set.intersection(*(set(view.columns) for view in views.values()))
    for key, view in views.items():
        if extra := [name for name in view.columns if name not in shared]:
            lacking = next(other for other in views if extra[0] not in views[other].columns)
            kept = [name for name in view.columns if name in shared]
            advice = f"Call select({kept}) on each." if kept else "They share none."
            raise SchemaError(
                f"concat needs the same columns in all datasets, but dataset {key!r} has {some_of(extra[:1])} "
                f"and dataset {lacking!r} has not. {advice}"
            )


def _common_field(fields: dict[Any, UnischemaField]) -> tuple[UnischemaField, dict[Any, np.ndarray | None]]:
    """Also return what each dataset's class numbers become, or None where they stay."""
    first_key, first = next(iter(fields.items()))
    for key, other in fields.items():
        if difference := _disagreement(first, other):
            raise SchemaError(
                f"concat cannot join the column {first.name!r}, which differs in {difference}: it is "
                f"{describe_field(first)} in dataset {first_key!r}, and {describe_field(other)} in dataset {key!r}. "
                "Leave it out with select, or convert one with from_dataset(ds).map(...)."
            )
    classes, numbers = _common_classes(fields) if first.classes is not None else (None, dict.fromkeys(fields))
    sizes = zip(*(field.shape for field in fields.values()), strict=True)
    common = UnischemaField(
        first.name,
        first.numpy_dtype,
        [along[0] if len(set(along)) == 1 else None for along in sizes],
        _common_codec(list(fields.values()), any(new is not None for new in numbers.values())),
        any(field.nullable for field in fields.values()),
        classes=classes,
    )
    return common, numbers


def _disagreement(first: UnischemaField, other: UnischemaField) -> str | None:
    if first.numpy_dtype != other.numpy_dtype:
        return "type"
    if len(first.shape) != len(other.shape):
        return "its number of dimensions"
    return "having class names" if (first.classes is None) != (other.classes is None) else None


def _common_codec(fields: Sequence[UnischemaField], is_renumbered: bool) -> Codec:
    # Codecs that are equal can still differ in how they read, which their repr shows.
    codecs = list(
        {(codec, repr(codec)): codec for field in fields for codec in codecs_in(field.codec)}.values()
    )
    if all(map(is_scalar, fields)):
        return codecs[0] if len(codecs) == 1 else ScalarCodec()
    is_mixed = (
        is_renumbered or len(codecs) > 1 or any(isinstance(field.codec, MixedCodec) for field in fields)
    )
    return MixedCodec(tuple(codecs)) if is_mixed else codecs[0]


def _common_classes(fields: dict[Any, UnischemaField]) -> tuple[list[str], dict[Any, np.ndarray | None]]:
    classes: list[str] = []
    known: dict[tuple[str, int], int] = {}
    numbers: dict[Any, np.ndarray | None] = {}
    for key, field in fields.items():
        uses: Counter[str] = Counter()  # a name can stand twice, as ImageNet's "crane" does
        new = []
        for name in field.classes or []:
            uses[spelling := composed(name)] += 1
            new.append(known.setdefault((spelling, uses[spelling]), len(classes)))
            if new[-1] == len(classes):
                classes.append(name)
        numbers[key] = None if new == list(range(len(new))) else np.array(new)
        if numbers[key] is not None and max(new) > np.iinfo(field.numpy_dtype).max:
            raise SchemaError(
                f"The datasets have {len(classes):,} classes in {field.name!r} together, which is more than its "
                f"{dtype_name(field.numpy_dtype)} can number. Store the column in a wider type."
            )
    return classes, numbers


def _as_member(inner: Member, view: View, numbers: dict[str, np.ndarray | None], key: str | None) -> Member:
    """`inner` is one of the view's own members, of which it has several if it is itself a concatenation."""
    renumbering = dict(inner.numbers)
    for name, new in numbers.items():
        if new is not None:
            count = len(inner.source.schema.fields[name].classes or [])
            renumbering[name] = new[inner.numbers.get(name, np.arange(count))]
    return replace(
        inner,
        splits=inner.splits + view.splits,
        constants={**inner.constants, **({} if key is None else {_SOURCE.name: key})},
        numbers={name: new for name, new in renumbering.items() if len(new)},
    )
