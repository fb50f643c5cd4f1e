"""Fields, the schema that holds them, and its JSON."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from math import prod
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from imgparquet._schema.codecs import (
    Codec,
    NdarrayCodec,
    ScalarCodec,
    codec_from_dict,
    codec_to_dict,
)
from imgparquet._schema.dtypes import dtype_name, kind_of, normalize_dtype
from imgparquet._schema.npy import make_header
from imgparquet._text import printable
from imgparquet.errors import SchemaError


@dataclass(frozen=True, init=False)
class UnischemaField:
    """One column. `None` in `shape` is a dimension that may vary; `classes[n]` names label n.

    Without a codec, a scalar gets `ScalarCodec` and an array `NdarrayCodec`.
    """

    name: str
    numpy_dtype: Any
    shape: tuple[int | None, ...]
    codec: Codec
    nullable: bool
    _: KW_ONLY
    classes: list[str] | None

    def __init__(
        self,
        name: str,
        numpy_dtype: Any,
        shape: Sequence[int | None],
        codec: Codec | None = None,
        nullable: bool = False,
        *,
        classes: Iterable[str] | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise SchemaError(f"A field's name must be non-empty text, not {name!r}.")
        try:
            dtype, dimensions = normalize_dtype(numpy_dtype), _normalize_shape(shape)
            if codec is None:
                codec = NdarrayCodec() if dimensions or kind_of(dtype) == "c" else ScalarCodec()
            if not isinstance(codec, Codec):
                raise SchemaError(f"{codec!r} is not a codec. Pass an instance, such as NdarrayCodec().")
            codec._check(dtype, dimensions)
            names = None if classes is None else _normalize_classes(classes, dtype)
        except SchemaError as error:
            raise SchemaError(f"Field {name!r}: {error}") from None
        vars(self).update(
            name=name,
            numpy_dtype=dtype,
            shape=dimensions,
            codec=codec,
            nullable=bool(nullable),
            classes=names,
        )

    def __hash__(self) -> int:
        return hash((self.name, self.shape, self.codec))

    def __repr__(self) -> str:
        return f"UnischemaField({self.name!r}, {describe_field(self)})"


class Unischema:
    """A named list of fields. `schema.fields["image"]` and `schema.image` are the same field."""

    def __init__(self, name: str, fields: Iterable[UnischemaField]) -> None:
        given = list(fields) if isinstance(fields, Iterable) else []
        if not given or not all(isinstance(field, UnischemaField) for field in given):
            raise SchemaError(f"Schema {name!r} needs a list of one or more UnischemaField, not {fields!r}.")
        self.name = str(name)
        self.fields: Mapping[str, UnischemaField] = {field.name: field for field in given}
        if len(self.fields) < len(given):
            repeated = Counter(field.name for field in given).most_common(1)[0][0]
            raise SchemaError(f"Schema {name!r} has two fields named {repeated!r}. Rename one.")

    def to_json(self) -> str:
        return json.dumps({"name": self.name, "fields": [field_to_dict(f) for f in self.fields.values()]})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Unischema":
        try:
            stored = json.loads(text)
            return cls(stored["name"], [field_from_dict(field) for field in stored["fields"]])
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise SchemaError(f"This is not unischema JSON ({type(error).__name__}: {error}).") from None

    def __getattr__(self, name: str) -> UnischemaField:
        known = vars(self).get("fields", {})
        if name not in known:
            raise AttributeError(f"The schema has no field {name!r}. Its fields are {list(known)}.")
        return known[name]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Unischema):
            return NotImplemented
        return self.name == other.name and list(self.fields.values()) == list(other.fields.values())

    def __hash__(self) -> int:
        return hash((self.name, *self.fields))

    def __repr__(self) -> str:
        names = [printable(name) for name in self.fields]
        width = max(map(len, names))
        lines = [
            f"  {n:<{width}}  {describe_field(f)}" for n, f in zip(names, self.fields.values(), strict=True)
        ]
        return "\n".join([f"Unischema {self.name!r}", *lines])


@dataclass(frozen=True)
class Hint:
    """What is known of a column beyond its values, from which dtype and shape are inferred."""

    codec: Codec | None = None
    classes: list[str] | None = None
    field: UnischemaField | None = None  # the exact field; it holds until a user's function sees the rows


class FixedCell(NamedTuple):
    """What all cells of a field share: `header`, then `data_bytes` of values."""

    header: bytes
    data_bytes: int


def is_scalar(field: UnischemaField) -> bool:
    return isinstance(field.codec, ScalarCodec)


def has_direct_layout(field: UnischemaField) -> bool:
    """Whether, uncompressed, we write this column as one required, PLAIN page per row group."""
    return not is_scalar(field) and not field.nullable


def fixed_cell(field: UnischemaField) -> FixedCell | None:
    """Return the layout of the cells that we write for this field, if they are all alike."""
    shape = tuple(size for size in field.shape if size is not None)
    if (
        not isinstance(field.codec, NdarrayCodec)
        or shape != field.shape
        or kind_of(field.numpy_dtype) in "US"
    ):
        return None
    dtype = np.dtype(field.numpy_dtype)
    return FixedCell(make_header(dtype, shape), dtype.itemsize * prod(shape))


def features_of(schema: Unischema) -> list[str]:
    """Return the features of format version 2 that a schema needs."""
    return sorted({feature for field in schema.fields.values() for feature in field.codec._features()})


def describe_field(field: UnischemaField) -> str:
    parts = [f"{dtype_name(field.numpy_dtype)} {field.shape}", repr(field.codec)]
    if field.nullable:
        parts.append("nullable")
    if field.classes is not None:
        parts.append(f"{len(field.classes):,} classes")
    return ", ".join(parts)


def field_to_dict(field: UnischemaField) -> dict[str, Any]:
    return {
        "name": field.name,
        "dtype": dtype_name(field.numpy_dtype),
        "shape": list(field.shape),
        "codec": codec_to_dict(field.codec),
        "nullable": field.nullable,
        "classes": field.classes,
    }


def field_from_dict(stored: Mapping[str, Any]) -> UnischemaField:
    codec = codec_from_dict(stored["codec"])
    return UnischemaField(
        stored["name"], stored["dtype"], stored["shape"], codec, stored["nullable"], classes=stored["classes"]
    )


def _normalize_shape(shape: Any) -> tuple[int | None, ...]:
    if not isinstance(shape, tuple | list) or not all(
        size is None or (isinstance(size, Integral) and int(size) >= 0) for size in shape
    ):
        raise SchemaError(f"A shape is a tuple of sizes or None, such as () or (None, 3), not {shape!r}.")
    return tuple(None if size is None else int(size) for size in shape)


def _normalize_classes(classes: Iterable[str], dtype: Any) -> list[str]:
    if isinstance(classes, str) or not isinstance(classes, Iterable):
        raise SchemaError(f"classes must be a list of names, not {classes!r}.")
    if kind_of(dtype) not in "iu":
        raise SchemaError(f"Only an integer field can have classes, and this one is {dtype_name(dtype)}.")
    return list(map(str, classes))
