"""The schema that Petastorm pickles into `_common_metadata`, from release 0.4 on."""

from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from imgparquet._format.snapshot import COMMON_METADATA
from imgparquet._interop.inert_pickle import RefusedNameError, StandIn, load_inert
from imgparquet._schema.codecs import (
    Codec,
    CompressedImageCodec,
    CompressedNdarrayCodec,
    NdarrayCodec,
    ScalarCodec,
)
from imgparquet.errors import DamagedDatasetError, UnsupportedError

# Room for about 100,000 fields.
_MAX_PICKLE_BYTES = 2**24
_NUMPY_TYPES = {
    **{name: name for name in "float16 float32 float64 complex64 complex128 datetime64".split()},  # noqa: SIM905
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{name: name for name in ("longlong", "ulonglong", "longdouble", "clongdouble", "intc", "uintc")},
    "bool": "bool",
    "bool_": "bool",
    "float128": "longdouble",
    "complex256": "clongdouble",
    "string_": "S",
    "bytes_": "S",
    "unicode_": "U",
    "str_": "U",
    "object_": None,
}
_DTYPES = {
    **{f"numpy.{name}": dtype for name, dtype in _NUMPY_TYPES.items()},
    **{f"builtins.{kind.__name__}": kind for kind in (bool, int, float, str, bytes)},
    **{f"__builtin__.{kind.__name__}": kind for kind in (bool, int, float, str)},
    "__builtin__.unicode": str,
    "__builtin__.long": int,
    "decimal.Decimal": Decimal,
}
_SPARK_TYPES = (
    *("Array", "Binary", "Boolean", "Byte", "Char", "Date", "Decimal", "Double", "Float", "Integer", "Long"),
    *("Null", "Short", "String", "Timestamp", "TimestampNTZ", "Varchar"),
)
_CLASSES = (
    *("unischema.Unischema", "unischema.UnischemaField", "codecs.ScalarCodec", "codecs.NdarrayCodec"),
    *("codecs.CompressedNdarrayCodec", "codecs.CompressedImageCodec"),
)
# Petastorm had two other names before it was published.
_PACKAGES = ("petastorm", "av.ml.dataset_toolkit", "av.experimental.deepdrive.dataset_toolkit")
_RECONSTRUCTORS = ("copy_reg._reconstructor", "copyreg._reconstructor")
_RESTORE = "pyspark.serializers._restore"
_ALLOWED = {
    *_DTYPES,
    *_RECONSTRUCTORS,
    *(f"{package}.{name}" for package in _PACKAGES for name in _CLASSES),
    *(f"pyspark.sql.types.{name}Type" for name in _SPARK_TYPES),
    *(f"{module}.{name}" for module in ("builtins", "__builtin__") for name in ("object", "tuple")),
    *("collections.OrderedDict", "numpy.dtype", _RESTORE),
}


class DeclaredField(NamedTuple):
    """A field as its author wrote it, which Petastorm never checked."""

    name: str
    dtype: Any  # None where it says nothing
    shape: tuple[int | None, ...]
    codec: Codec | None
    nullable: bool


def read_petastorm_schema(pickled: bytes, where: str) -> tuple[str, list[DeclaredField]]:
    """Return the schema's name and fields."""
    if len(pickled) > _MAX_PICKLE_BYTES:
        raise UnsupportedError(f"The schema in {where!r} has {len(pickled):,} bytes; the limit is 16 MiB.")
    try:
        state = load_inert(pickled, _ALLOWED).state
        ordered = state["_fields"]
        # Python 2 passes an OrderedDict its pairs; Python 3 sets them afterwards.
        pairs = ordered.args[0] if ordered.args else ordered.items.items()
        return _text(state["_name"]), [_field(field) for _, field in pairs]
    except RefusedNameError as error:
        raise UnsupportedError(
            f"The schema in {where!r} names {str(error)[:200]!r}, which Petastorm does not define. "
            "Code from a dataset is never run, so custom codecs cannot be read. "
            f"To get the stored cells, open a copy of the folder without {COMMON_METADATA}."
        ) from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DamagedDatasetError(
            f"The Petastorm schema in {where!r} is damaged ({type(error).__name__}: {error}). "
            "Restore the file from a copy."
        ) from None


def _field(stored: StandIn) -> DeclaredField:
    # Old PySpark changed how all named tuples are pickled.
    values = stored.args[2] if stored.name in (*_RECONSTRUCTORS, _RESTORE) else stored.args
    name, dtype, shape, codec, nullable = values
    if not all(size is None or isinstance(size, int) for size in shape or ()):
        raise TypeError("a shape holds something other than sizes")
    return DeclaredField(
        _text(name),
        _dtype(dtype),
        # Petastorm lets any size pass where 0 is declared.
        tuple(size or None for size in shape or ()),
        codec and _codec(codec),
        bool(nullable),
    )


def _dtype(stored: StandIn | str | None) -> Any:
    if isinstance(stored, StandIn):
        return np.dtype(_text(stored.args[0])) if stored.name == "numpy.dtype" else _DTYPES[stored.name]
    return stored and _text(stored)


def _codec(stored: StandIn) -> Codec:
    kind = (stored.args[0] if stored.name in _RECONSTRUCTORS else stored).name.rpartition(".")[2]
    if kind == "CompressedImageCodec":
        # Cells are decoded by their content, so OpenCV's other formats pass as PNG.
        is_jpeg = _text(stored.state["_image_codec"]).lower() in (".jpg", ".jpeg")
        quality = stored.state.get("_quality")
        return CompressedImageCodec("jpeg" if is_jpeg else "png", quality if quality in range(101) else 80)
    return {c.__name__: c for c in (ScalarCodec, NdarrayCodec, CompressedNdarrayCodec)}[kind]()


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("a name is not text")
    return value
