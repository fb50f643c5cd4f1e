"""Fields for plain Parquet columns, which declare neither shapes nor, truthfully, nulls."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from math import prod
from typing import Any

import numpy as np
import pyarrow as pa

from imgparquet._interop.array_codecs import (
    EachCodec,
    ListCodec,
    SparkVectorCodec,
    is_list,
    lengths_of,
)
from imgparquet._interop.conversion import MICROSECONDS, NANOSECONDS, needs_nanoseconds
from imgparquet._interop.data_files import warn
from imgparquet._interop.image_codecs import (
    HuggingFaceImageCodec,
    SparkImageCodec,
    one_channel,
    shows_colours,
)
from imgparquet._interop.survey import (
    HUGGING_FACE_KEY,
    SAMPLE_IMAGES,
    Survey,
    SurveyedColumn,
    UnreadableColumnError,
    sample,
    sample_images,
)
from imgparquet._interop.tensors import TensorCodec, with_shapes
from imgparquet._schema.decoding import decode_column
from imgparquet._schema.dtypes import kind_of
from imgparquet._schema.unischema import UnischemaField
from imgparquet.errors import ImageError, UnsupportedError

_SPARK_IMAGE = {"origin", "height", "width", "nChannels", "mode", "data"}
_SPARK_VECTOR = {"type", "size", "indices", "values"}
_HUGGING_FACE_IMAGE = {"bytes", "path"}
_HUGGING_FACE_MODES = {"L": ("gray", ()), "RGB": ("rgb", (3,)), "RGBA": ("rgba", (4,))}
# A palette holds a picture's colours, or only shows a mask's class numbers. The column's name says which.
_MASK_NAME = re.compile(
    r"mask|label|annot|seg|class|trimap|instance|semantic|panoptic|truth|(?<![a-z])gt", re.I
)
_PICTURE_NAME = re.compile(r"image|img|picture|photo|frame|page|view|pixel|rgb|icon|jpe?g|png|gif|webp", re.I)

_SAMPLE_ROWS = 256
_SAMPLE_VALUES = 2**19


def readable_parts(column: SurveyedColumn, survey: Survey) -> list[SurveyedColumn]:
    """Return the column itself; or for a struct that is no image or vector, its members."""
    for name in sorted(column.unread_types):
        warn(
            f"Column {column.name!r} has the type {name!r} in a form that imgparquet does not interpret, so its "
            "values are given as they are stored. Pickled objects are never loaded."
        )
    if not all(map(pa.types.is_struct, column.types)) or _tensor_shape(column, survey) is not None:
        return [column]
    names = [member.name for member in common_type(column)]
    if set(names) == _SPARK_IMAGE:
        return [column, column.member("origin")]
    if set(names) == _SPARK_VECTOR or _holds_hugging_face_images(column, survey):
        return [column]
    return [column.member(name) for name in names]


def infer_field(column: SurveyedColumn, survey: Survey) -> UnischemaField:
    if shaped := _shaped_field(column, survey):
        return shaped
    arrow_type = common_type(column)
    feature = _hugging_face_feature(column.name, survey)
    members = {member.name for member in arrow_type} if pa.types.is_struct(arrow_type) else None
    if members == _SPARK_IMAGE:
        return _spark_image_field(column, arrow_type, survey)
    if members == _SPARK_VECTOR:
        return _vector_field(column, arrow_type, survey)
    if isinstance(arrow_type, pa.FixedShapeTensorType):
        shape = [arrow_type.shape[axis] for axis in arrow_type.permutation or range(len(arrow_type.shape))]
        field = UnischemaField(
            column.name, _dtype_of(arrow_type.value_type), shape, ListCodec(), column.nullable
        )
    elif is_list(storage_type := getattr(arrow_type, "storage_type", arrow_type)):
        field = _list_field(column, storage_type, survey)
    else:
        field = UnischemaField(column.name, _dtype_of(arrow_type), (), None, column.nullable)
    if field.numpy_dtype == NANOSECONDS and column.leaves[0].is_int96:
        # INT96 has nanoseconds for any year, and NumPy for only a few centuries.
        coarse, fine = (sample(column, survey, _SAMPLE_ROWS, unit) for unit in ("us", "ns"))
        if not needs_nanoseconds(list(zip(coarse, fine, strict=True))):
            field = replace(field, numpy_dtype=MICROSECONDS)
    names = feature.get("names")
    has_classes = isinstance(names, list) and kind_of(field.numpy_dtype) in "iu"
    return replace(field, classes=names) if has_classes else field


def common_type(column: SurveyedColumn) -> pa.DataType:
    # In a fixed order, since a set's differs between processes.
    types = sorted((t.value_type if pa.types.is_dictionary(t) else t for t in column.types), key=str)
    try:
        schemas = [pa.schema([("column", arrow_type)]) for arrow_type in types]
        common = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        raise UnreadableColumnError(f"its type differs between files: {types[0]}, {types[-1]}") from None
    if pa.types.is_binary(common) and pa.string() in types:
        raise UnreadableColumnError("it is text in some files and bytes in others")
    return common


def _dtype_of(arrow_type: pa.DataType) -> Any:
    """Return the type of a scalar field."""
    types = pa.types
    if types.is_boolean(arrow_type):
        return np.bool_
    if types.is_integer(arrow_type) or types.is_floating(arrow_type):
        kind = "f" if types.is_floating(arrow_type) else "i" if types.is_signed_integer(arrow_type) else "u"
        return np.dtype(f"{kind}{arrow_type.byte_width}")
    if arrow_type in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
        return np.str_
    if arrow_type in (pa.binary(), pa.large_binary(), pa.binary_view()) or types.is_fixed_size_binary(
        arrow_type
    ):
        return np.bytes_
    if types.is_decimal(arrow_type):
        return Decimal
    if types.is_timestamp(arrow_type):
        return np.dtype(f"datetime64[{arrow_type.unit}]")
    if types.is_date(arrow_type):
        return np.dtype("datetime64[D]" if types.is_date32(arrow_type) else "datetime64[ms]")
    raise UnreadableColumnError(f"{str(arrow_type)[:80]} has no NumPy equivalent")


def _shaped_field(column: SurveyedColumn, survey: Survey) -> UnischemaField | None:
    """Return the field for tensors or Hugging Face images, or for lists of them."""
    if (shape := _tensor_shape(column, survey)) is not None:
        value_types = {tensors.value_type for tensors in column.tensors if tensors}
        is_text = all(map(pa.types.is_fixed_size_binary, value_types))
        dtype = np.str_ if is_text else _dtype_of(common_type(replace(column, types=value_types)))
        nullable = column.optional and column.leaves[0].may_have_nulls
        return UnischemaField(column.name, dtype, shape, TensorCodec(), nullable)
    if len(column.tensors) > 1 and None in column.tensors:
        raise UnreadableColumnError("it has tensors in only some files")
    if all(map(is_list, column.types)):
        each = _shaped_field(column.element(), survey)
        return each and UnischemaField(
            column.name, each.numpy_dtype, (None, *each.shape), EachCodec(each.codec), column.nullable
        )
    return _hugging_face_image_field(column, survey) if _holds_hugging_face_images(column, survey) else None


def _holds_hugging_face_images(column: SurveyedColumn, survey: Survey) -> bool:
    """Its audio and video are structs of the same members."""
    are_files = all(pa.types.is_struct(t) and set(t.names) == _HUGGING_FACE_IMAGE for t in column.types)
    return are_files and _hugging_face_feature(column.name, survey).get("_type", "Image") == "Image"


def _tensor_shape(column: SurveyedColumn, survey: Survey) -> tuple[int | None, ...] | None:
    if None in column.tensors:
        return None
    shapes = {tensors.shape for tensors in column.tensors if tensors}
    if None in shapes:
        samples = (with_shapes(column.forms[0], cells) for cells in sample(column, survey, SAMPLE_IMAGES))
        ranks = {rank for cells in samples for rank in lengths_of(cells.drop_null().field("shape")).tolist()}
        if len(ranks) != 1:
            warn(f"The tensors in {column.name!r} have no one number of dimensions, so they are left flat.")
            return None
        return (None,) * ranks.pop()
    known = [shape for shape in shapes if shape is not None]
    if len(set(map(len, known))) > 1:
        raise UnreadableColumnError("its number of dimensions differs between files")
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*known, strict=True))


def _list_field(column: SurveyedColumn, arrow_type: pa.DataType, survey: Survey) -> UnischemaField:
    shape = []
    while is_list(arrow_type):
        shape.append(getattr(arrow_type, "list_size", None))
        arrow_type = arrow_type.value_type
    if pa.types.is_decimal(arrow_type) or pa.types.is_null(arrow_type):
        raise UnreadableColumnError(f"a list of {arrow_type} has no NumPy equivalent")
    field = UnischemaField(column.name, _dtype_of(arrow_type), shape, ListCodec(), column.nullable)
    (leaf,) = column.leaves
    # Equal means are no proof (lengths 1 and 3 look like 2 and 2), so some rows must agree as well.
    means = leaf.values_per_row
    could_be_fixed = None in shape and len(means) == 1 and min(means).is_integer()
    if not (could_be_fixed or len(shape) > 1 or (leaf.may_have_nulls and kind_of(field.numpy_dtype) != "f")):
        return field
    shapes = _sample_shapes(field, column, survey, max(means, default=1))
    if could_be_fixed and len(shapes) == 1 and {prod(found := shapes.pop())} == means:
        # Footers count a null or an empty list as one value, just like a list of one.
        return field if leaf.may_have_nulls and means == {1} else replace(field, shape=found)
    return field


def _vector_field(column: SurveyedColumn, arrow_type: pa.DataType, survey: Survey) -> UnischemaField:
    field = UnischemaField(column.name, np.float64, (None,), SparkVectorCodec(), column.nullable)
    sizes, values = (column.leaves[arrow_type.get_field_index(name)] for name in ("size", "values"))
    # Only a sparse vector records its size.
    all_dense = sizes.has_bounds and sizes.low > sizes.high
    candidates = values.values_per_row if all_dense else {sizes.constant or 0}
    if len(candidates) == 1 and _sample_shapes(field, column, survey, size := min(candidates)) == {(size,)}:
        return replace(field, shape=(int(size),))
    return field


def _spark_image_field(column: SurveyedColumn, arrow_type: pa.DataType, survey: Survey) -> UnischemaField:
    sides = [column.leaves[arrow_type.get_field_index(name)] for name in ("height", "width", "nChannels")]
    shape = [side.constant if side.low > 0 else None for side in sides]
    heights = sides[0]
    if heights.low < 0:
        warn(
            f"Column {column.name!r} of {survey.folder.url_of()!r} has rows for files that Spark could not "
            "decode. Their value is None."
        )
    nullable = heights.may_have_nulls or not heights.has_bounds or heights.low < 0
    return UnischemaField(
        column.name, np.uint8, shape[:2] if shape[2] == 1 else shape, SparkImageCodec(), nullable
    )


def _hugging_face_image_field(column: SurveyedColumn, survey: Survey) -> UnischemaField:
    def field(dtype: Any, channels: tuple[int, ...], color: str, role: str) -> UnischemaField:
        codec = HuggingFaceImageCodec(color, role)
        return UnischemaField(column.name, dtype, (None, None, *channels), codec, column.nullable)

    if declared := _HUGGING_FACE_MODES.get(str(_hugging_face_feature(column.name, survey).get("mode"))):
        return field(np.uint8, declared[1], declared[0], "converted")
    is_mask, is_picture = _MASK_NAME.search(column.name), _PICTURE_NAME.search(column.name)
    role = "picture" if is_picture and not is_mask else "mask"
    dtypes, is_doubtful = [], False
    for data in sample_images(column, survey):
        with suppress(ImageError):
            if (pixels := one_channel(data, role)) is None:
                return field(np.uint8, (3,), "rgb", role)
            dtypes.append(pixels.dtype)
            is_doubtful = is_doubtful or (not (is_mask or is_picture) and shows_colours(data))
    if is_doubtful:
        warn(
            f"The images in {column.name!r} have a palette, and are read as its numbers, as masks are. "
            'For their colours, write the column as datasets.Image(mode="RGB"), or put "image" in its name.'
        )
    return field(np.result_type(*dtypes), (), "gray", role) if dtypes else field(np.uint8, (3,), "rgb", role)


def _hugging_face_feature(name: str, survey: Survey) -> dict[str, Any]:
    features = []
    for stored in sorted(survey.metadata[HUGGING_FACE_KEY]):
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            feature = json.loads(stored)["info"]["features"]
            for key in [name] if name in feature else name.split(".", 1):
                feature = feature[key]
                # A list's feature is its elements'.
                while isinstance(feature, list) or ("_type" in feature and "feature" in feature):
                    feature = feature[0] if isinstance(feature, list) else feature["feature"]
            features.append(dict(feature))
    if any(feature.get("names") != features[0].get("names") for feature in features):
        raise UnreadableColumnError("its class names differ between files")
    return features[0] if features else {}


def _sample_shapes(
    field: UnischemaField, column: SurveyedColumn, survey: Survey, values_per_row: float
) -> set[tuple[int, ...]]:
    rows = int(np.clip(_SAMPLE_VALUES // max(values_per_row, 1), 2, _SAMPLE_ROWS))
    try:
        columns = [decode_column(field, cells) for cells in sample(column, survey, rows)]
    except UnsupportedError:
        raise UnreadableColumnError("its rows are not rectangular arrays without nulls") from None
    return {value.shape for values in columns for value in values if value is not None}
