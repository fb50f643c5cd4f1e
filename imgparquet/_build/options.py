"""The options of `write_dataset`, checked."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

from imgparquet._build.source import column_names
from imgparquet._check import flag, is_real, is_whole, one_of, whole_number
from imgparquet._schema.unischema import Unischema, UnischemaField
from imgparquet.errors import OptionError, SchemaError

DEFAULT_ROW_GROUP_MB = 16
DEFAULT_MAX_REJECTED = 0.5

_MODES = ("create", "append", "overwrite")
_COMPRESSIONS = ("zstd", "lz4", "snappy", "gzip", "brotli")
_MAX_ROW_GROUP_MB = 512


@dataclass(frozen=True)
class WriteOptions:
    schema: Unischema | None
    complete: bool  # the schema names every field; if not, the rest are inferred
    mode: str
    partition_by: list[str] | None
    num_files: int | None
    row_group_bytes: int
    compression: str | None
    resume: bool
    max_rejected: float
    petastorm: bool


def write_options(
    schema: Any,
    *,
    mode: Any = "create",
    partition_by: Any = None,
    num_files: Any = None,
    row_group_mb: Any = DEFAULT_ROW_GROUP_MB,
    compression: Any = None,
    resume: bool = False,
    max_rejected: Any = DEFAULT_MAX_REJECTED,
    petastorm: bool = False,
) -> WriteOptions:
    one_of("mode", mode, _MODES)
    if not (is_real(row_group_mb) and 0 < row_group_mb <= _MAX_ROW_GROUP_MB):
        raise OptionError(
            f"row_group_mb must be above 0 and at most {_MAX_ROW_GROUP_MB}, not {row_group_mb!r}."
        )
    codec = str(compression).lower()
    if codec not in ("none", "uncompressed", *_COMPRESSIONS):
        raise OptionError(
            f"compression must be None or one of {', '.join(_COMPRESSIONS)}, not {compression!r}."
        )
    is_count = is_whole(max_rejected) and max_rejected >= 0
    if not is_count and not (is_real(max_rejected) and 0 <= max_rejected < 1):
        raise OptionError(
            f"max_rejected must be a count, such as 10, or a fraction below 1, such as 0.05, not {max_rejected!r}."
        )
    if not isinstance(schema, Unischema | list | tuple | None):
        example = (
            "[field]" if isinstance(schema, UnischemaField) else "a Unischema or a list of UnischemaField"
        )
        raise SchemaError(f"schema must be {example}, not {type(schema).__name__}.")
    is_partitioned = len(partition_by) > 0 if isinstance(partition_by, Sized) else partition_by is not None
    return WriteOptions(
        schema=Unischema("dataset", schema)
        if schema and not isinstance(schema, Unischema)
        else schema or None,
        complete=isinstance(schema, Unischema),
        mode=mode,
        partition_by=list(column_names(partition_by, "partition_by")) if is_partitioned else None,
        num_files=None if num_files is None else whole_number("num_files", num_files, 1),
        row_group_bytes=max(1, int(row_group_mb * 2**20)),
        compression=codec if codec in _COMPRESSIONS else None,
        resume=flag("resume", resume),
        max_rejected=max_rejected,
        petastorm=flag("petastorm", petastorm),
    )
