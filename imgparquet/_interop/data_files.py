"""Finding another tool's data files, and the partition values in their paths."""

import re
import warnings
from collections.abc import Sequence
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

import numpy as np

from imgparquet._format.partitions import HIVE_NULL
from imgparquet._format.snapshot import COMMON_METADATA
from imgparquet._fs.folder import Entry, Folder
from imgparquet._fs.names import METADATA, is_housekeeping
from imgparquet._schema.dtypes import kind_of
from imgparquet._text import some_of
from imgparquet.errors import ImgParquetWarning, NotFoundError, SchemaError

_SUFFIXES = (".parquet", ".parq", ".pq")
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_HUGGING_FACE_SHARD = re.compile(r"(?:^|/)(train|test|validation|valid|val)-\d{5}-of-\d{5}[^/]*$")


def list_files(folder: Folder, name: str = "") -> list[Entry]:
    """Return the files that may be Parquet under `name`, or that file itself, named relative to `folder`."""
    url = folder.url_of(name)
    top = folder.stat(name)
    if top is None:
        raise NotFoundError(f"There is no dataset at {url!r}: it does not exist. Check the path.")
    if not top.is_folder:
        return [top]
    found = sorted(folder.walk(name))
    _check_is_one_dataset(url, [entry.name for entry in found])
    files = [entry for entry in found if is_data_file(entry.name)]
    if empty := [entry.name for entry in files if not entry.size and has_parquet_suffix(entry.name)]:
        warn(f"Empty files in {url!r} are skipped: {some_of(empty)}.")
    return [entry._replace(name=f"{name}/{entry.name}".lstrip("/")) for entry in files if entry.size]


def is_data_file(path: str) -> bool:
    return _is_visible(path) and _may_be_parquet(path)


def has_parquet_suffix(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def warn(message: str) -> None:
    warnings.warn(message, ImgParquetWarning, stacklevel=2)


def partition_texts(paths: Sequence[str], url: str) -> dict[str, list[str | None]]:
    """Return each key of the `key=value` folders, with its value for each path."""
    columns: dict[str, list[str | None]] = {}
    for number, path in enumerate(paths):
        parts = (part.partition("=") for part in path.split("/")[:-1])
        values = {unquote(key): unquote(value) for key, equals, value in parts if key and equals}
        if number and values.keys() != columns.keys():
            raise SchemaError(
                f"The files in {url!r} are not partitioned alike: compare {paths[0]!r} and {path!r}. "
                "Open one of the subfolders, or move the stray files away."
            )
        for key, value in values.items():
            columns.setdefault(key, []).append(None if value == HIVE_NULL else value)
    return columns


def partition_dtype(texts: Sequence[str | None]) -> Any:
    """Integers where that loses nothing, so "007" stays text."""
    present = [text for text in texts if text is not None]
    return np.int64 if present and all(map(_PLAIN_INTEGER.fullmatch, present)) else np.str_


def partition_value(text: str | None, dtype: Any) -> Any:
    if text is None:
        return None
    match kind_of(dtype):
        case "b":
            return {"true": True, "false": False}[text.lower()]
        case "i" | "u":
            return np.dtype(dtype).type(int(text)).item()
        case "f":
            return float(text)
        case "S":
            return text.encode()
        case "O":
            return Decimal(text)
        case "M":
            return np.datetime64(text)
    return text


def _is_visible(path: str) -> bool:
    *folders, file = path.split("/")
    # A partition key may itself begin with an underscore.
    hidden_folder = any(
        is_housekeeping(part) or part[:1] == "." or (part[:1] == "_" and "=" not in part) for part in folders
    )
    return not hidden_folder and not file.startswith(("_", "."))


def _may_be_parquet(path: str) -> bool:
    # Hive and Athena give their files no suffix.
    return has_parquet_suffix(path) or "." not in path.rpartition("/")[2]


def _check_is_one_dataset(url: str, paths: list[str]) -> None:
    marker = re.compile(rf"([^=]+?)/(?:{METADATA}/|{COMMON_METADATA}$)")
    inner = sorted({match[1] for match in map(marker.match, paths) if match and _is_visible(match[1])})
    if inner and COMMON_METADATA not in paths:
        raise NotFoundError(f"{url!r} is not a dataset, but holds some: {some_of(inner)}. Open one of those.")
    if sum(path.startswith("_delta_log/") and path.endswith(".json") for path in paths) > 1:
        warn(
            f"{url!r} is a Delta table, whose log is not read: rows that it has replaced or deleted may "
            'appear. Write it out with df.write.format("parquet") first.'
        )
    warn_of_mixed_splits(url, paths)


def warn_of_mixed_splits(url: str, paths: list[str]) -> None:
    splits = sorted({match[1] for match in map(_HUGGING_FACE_SHARD.search, paths) if match})
    if len(splits) > 1:
        warn(
            f"{url!r} holds the splits {some_of(splits)}, which are read as one dataset. "
            f"To keep them apart, open each by a glob of its files, such as '{splits[-1]}-*'."
        )
