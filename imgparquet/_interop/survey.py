"""What a folder's files say of their columns: every footer, and the first rows of a few.

Each footer is summarised and dropped, so many files fit in memory.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import tee
from math import inf
from threading import Lock
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_64_hexdigest

from imgparquet._format.footer import CLASSES_KEY, UNISCHEMA_KEY
from imgparquet._fs.folder import Entry, Folder
from imgparquet._fs.retry import with_retries
from imgparquet._interop.data_files import has_parquet_suffix
from imgparquet._interop.tensors import Tensors, tensors_in, unread_type
from imgparquet.errors import DamagedDatasetError

HUGGING_FACE_KEY = b"huggingface"

_MAGIC = b"PAR1"
_INTEGERS = ("NONE", "INT")
# Most footers fit, so one request is enough.
_TAIL_BYTES = 2**16
_REMEMBERED_FORMS = 8
SAMPLE_IMAGES = 16
_SAMPLE_FILES = 4


class UnreadableColumnError(Exception):
    """Says why a column has no field. The other columns open without it."""


@dataclass
class Leaf:
    """One Parquet column over all row groups. A struct or a list has one for each primitive inside it."""

    values_per_row: set[float] = field(default_factory=set)  # at most two of the row groups' means
    may_have_nulls: bool = False  # an empty list counts too
    is_int96: bool = False
    has_bounds: bool = True
    low: float = inf
    high: float = -inf

    def add(self, chunk: Any, rows: int) -> None:
        if len(self.values_per_row) < 2:
            self.values_per_row.add(chunk.num_values / rows)
        self.is_int96 |= chunk.physical_type == "INT96"
        statistics = chunk.statistics
        nulls = statistics.null_count if statistics and statistics.has_null_count else None
        self.may_have_nulls |= nulls != 0
        if nulls == chunk.num_values:
            return
        is_integer = chunk.physical_type in ("INT32", "INT64")
        if is_integer and statistics and statistics.has_min_max and statistics.logical_type.type in _INTEGERS:
            self.low, self.high = min(self.low, statistics.min), max(self.high, statistics.max)
        else:
            self.has_bounds = False

    @property
    def constant(self) -> int | None:
        """The one integer that it holds, apart from nulls."""
        return int(self.low) if self.has_bounds and self.low == self.high else None


@dataclass
class SurveyedColumn:
    name: str
    leaves: list[Leaf]
    types: set[pa.DataType] = field(default_factory=set)
    optional: bool = False
    files: int = 0
    tensors: set[Tensors | None] = field(default_factory=set)  # None for a file that has no tensors in it
    unread_types: set[str] = field(default_factory=set)  # whose values mean more than what is stored
    depth: int = 0  # of the lists around it
    forms: list[pa.Field] = field(default_factory=list)  # as its files declare it, with metadata

    def add(self, stored: pa.Field) -> None:
        if any(stored.equals(known, check_metadata=True) for known in self.forms[-_REMEMBERED_FORMS:]):
            return
        tensors = tensors_in(stored)
        self.forms.append(stored)
        self.tensors.add(tensors)
        self.types.add(getattr(stored.type, "storage_type", stored.type) if tensors else stored.type)
        if not tensors and (name := unread_type(stored)):
            self.unread_types.add(name)

    def element(self) -> "SurveyedColumn":
        """Return what a list holds."""
        inner = SurveyedColumn(self.name, self.leaves, optional=True, files=self.files, depth=self.depth + 1)
        for form in self.forms:
            inner.add(form.type.value_field)
        return inner

    def member(self, name: str) -> "SurveyedColumn":
        """Return one member of a struct, as the column `struct.member`."""
        layouts = {tuple((part.name, _count_leaves(part.type)) for part in struct) for struct in self.types}
        if len(layouts) > 1:
            raise UnreadableColumnError("its members differ between files")
        counts = dict(layouts.pop())
        start = sum(list(counts.values())[: list(counts).index(name)])
        inner = SurveyedColumn(
            f"{self.name}.{name}", self.leaves[start : start + counts[name]], optional=True, files=self.files
        )
        for form in self.forms:
            inner.add(getattr(form.type, "storage_type", form.type).field(name))
        return inner

    @property
    def nullable(self) -> bool:
        # Spark marks nearly every column optional. A null row is null in all its leaves.
        return self.optional and all(leaf.may_have_nulls for leaf in self.leaves)


class FileSummary(NamedTuple):
    entry: Entry
    row_groups: list[int]
    digest: str


class Survey:
    """The files that hold rows, their columns, and the distinct values of the footer keys that we use."""

    def __init__(self, folder: Folder, entries: list[Entry]) -> None:
        self.folder = folder
        self.columns: dict[str, SurveyedColumn] = {}
        self.metadata: dict[bytes, set[bytes]] = {
            key: set() for key in (HUGGING_FACE_KEY, UNISCHEMA_KEY, CLASSES_KEY)
        }
        self.image_samples: dict[str, Iterator[bytes]] = {}
        self._lock = Lock()
        # The first file goes alone, so that it sets the order of the columns.
        remaining, summaries = iter(entries), []
        while not self.columns and (entry := next(remaining, None)):
            summaries.append(self._summarize(entry))
        summaries += folder.each(self._summarize, list(remaining))
        self.files = [summary for summary in summaries if summary and any(summary.row_groups)]
        if not self.files:
            # Files without rows still have a schema.
            for entry in [summary.entry for summary in summaries if summary][:1]:
                self._add(read_footer(folder, entry)[0])

    def _summarize(self, entry: Entry) -> FileSummary | None:
        may_be_other = not has_parquet_suffix(entry.name)
        if may_be_other and self.folder.read(entry.name, 0, len(_MAGIC)) != _MAGIC:
            return None
        footer, digest = read_footer(self.folder, entry)
        if footer.num_rows:
            with self._lock:
                self._add(footer)
        return FileSummary(
            entry, [footer.row_group(i).num_rows for i in range(footer.num_row_groups)], digest
        )

    def _add(self, footer: pq.FileMetaData) -> None:
        groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
        start = 0
        for stored in footer.schema.to_arrow_schema():
            count = _count_leaves(stored.type)
            if stored.name not in self.columns:
                self.columns[stored.name] = SurveyedColumn(stored.name, [Leaf() for _ in range(count)])
            column = self.columns[stored.name]
            column.add(stored)
            column.optional |= stored.nullable
            column.files += 1
            for group in groups:
                for number, leaf in enumerate(column.leaves[:count] if group.num_rows else [], start):
                    leaf.add(group.column(number), group.num_rows)
            start += count
        for key, values in self.metadata.items():
            if value := (footer.metadata or {}).get(key):
                values.add(value)


def read_footer(folder: Folder, entry: Entry) -> tuple[pq.FileMetaData, str]:
    """Return a file's footer, and a digest of the file's end."""
    tail = folder.read(entry.name, max(entry.size - _TAIL_BYTES, 0), entry.size)
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if tail.endswith(_MAGIC) and len(tail) < length <= entry.size:
        tail = folder.read(entry.name, entry.size - length, entry.size)
    try:
        footer = pq.read_metadata(pa.BufferReader(tail))
        footer.schema.to_arrow_schema()
    except (pa.ArrowException, OSError) as error:
        raise DamagedDatasetError(
            f"{folder.url_of(entry.name)!r} is not a whole Parquet file ({error}). "
            "Copy it again, or move it out of the folder."
        ) from None
    return footer, xxh3_64_hexdigest(tail)


def _count_leaves(arrow_type: pa.DataType) -> int:
    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    return sum(_count_leaves(arrow_type.field(i).type) for i in range(arrow_type.num_fields)) or 1


def sample_images(column: SurveyedColumn, survey: Survey) -> Iterator[bytes]:
    """Yield the first image files in a column of Hugging Face's. A second caller gets them without a read."""
    files = survey.image_samples.get(column.name) or _image_files(column, survey)
    survey.image_samples[column.name], copy = tee(files)
    return copy


def _image_files(column: SurveyedColumn, survey: Survey) -> Iterator[bytes]:
    for cells in sample(column, survey, SAMPLE_IMAGES):
        yield from (cell["bytes"].as_py() or b"" for cell in cells.drop_null()[:SAMPLE_IMAGES])


def sample(column: SurveyedColumn, survey: Survey, rows: int, int96_unit: str = "ns") -> Iterator[pa.Array]:
    """Yield the first rows of a few files, spread over the dataset. Lists around the column are flattened."""
    folder, files = survey.folder, survey.files
    for file in files[:: -(-len(files) // _SAMPLE_FILES) or 1]:
        path = file.entry.name
        read = partial(_first_rows, survey, path, column.name, rows, int96_unit)
        cells = with_retries("read", folder.url_of(path), read)
        for _ in range(column.depth):
            cells = cells.flatten()
        yield cells


def _first_rows(survey: Survey, path: str, name: str, rows: int, int96_unit: str) -> pa.Array:
    with survey.folder.open(path) as stream:
        try:
            # With a buffer, Arrow fetches pages as it needs them, and not the whole column chunk.
            file = pq.ParquetFile(
                stream, buffer_size=2**20, pre_buffer=False, coerce_int96_timestamp_unit=int96_unit
            )
            table = pa.table(next(file.iter_batches(rows, columns=[name], use_threads=False)))
            return (table if name in table.column_names else table.flatten())[name].chunk(0)
        except (pa.ArrowException, OSError) as error:
            # Arrow reports bad bytes as a bare OSError; those of storage have a number or a subclass.
            if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                raise
            raise DamagedDatasetError(
                f"Column {name!r} of {survey.folder.url_of(path)!r} is damaged ({error}). Copy it again."
            ) from None
