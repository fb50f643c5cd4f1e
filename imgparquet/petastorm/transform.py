"""Changing rows as they are read, and the schema that results."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from imgparquet._check import function
from imgparquet._schema import unischema
from imgparquet._text import some_of
from imgparquet.errors import ImgParquetWarning, OptionError
from imgparquet.petastorm.unischema import Unischema, UnischemaField

__all__ = ["TransformSpec", "edit_field", "transform_schema"]


@dataclass
class TransformSpec:
    """`func` takes and returns a dict in `make_reader`, and a pandas DataFrame in `make_batch_reader`.

    `edit_fields` declares what it adds or changes, as (name, numpy_dtype, shape, nullable).
    """

    func: Callable[[Any], Any] | None = None
    edit_fields: Sequence[Any] | None = None
    removed_fields: Sequence[str] | None = None
    selected_fields: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.removed_fields is not None and self.selected_fields is not None:
            raise OptionError("Give a TransformSpec either removed_fields or selected_fields, not both.")
        if self.func is not None:
            function("func", self.func, "a function or None")


def edit_field(name: str, numpy_dtype: Any, shape: tuple, nullable: bool = False) -> tuple:
    """Return an entry for `edit_fields`."""
    return name, numpy_dtype, shape, nullable


def transform_schema(schema: unischema.Unischema, transform_spec: TransformSpec) -> Unischema:
    """Return the schema of the transformed rows. Edited fields move to the end."""
    edited = {field.name: field for field in map(_edited_field, transform_spec.edit_fields or ())}
    removed, selected = transform_spec.removed_fields or (), transform_spec.selected_fields
    fields = {name: f for name, f in schema.fields.items() if name not in edited and name not in removed}
    fields |= edited
    if unknown := [name for name in (*removed, *(selected or ())) if name not in {*schema.fields, *edited}]:
        warnings.warn(f"The TransformSpec names unknown fields: {some_of(unknown)}.", ImgParquetWarning, 2)
    kept = [fields[name] for name in (fields if selected is None else selected) if name in fields]
    return Unischema(f"{schema.name}_transformed", kept)


def _edited_field(edit: Any) -> UnischemaField:
    if isinstance(edit, UnischemaField):
        return edit
    if not isinstance(edit, tuple | list) or len(edit) != 4:
        raise OptionError(f"An entry of edit_fields is (name, numpy_dtype, shape, nullable), not {edit!r}.")
    name, numpy_dtype, shape, nullable = edit
    return UnischemaField(name, numpy_dtype, shape, None, nullable)
