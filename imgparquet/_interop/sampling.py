"""The first rows of a few files, which say what footers cannot."""

from collections.abc import Iterator
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from imgparquet._fs.retry import with_retries
from imgparquet._interop.footers import StoredColumn, Survey
from imgparquet.errors import DamagedDatasetError

SAMPLE_IMAGES = 16
_SAMPLE_FILES = 4


def sample_files(column: StoredColumn, survey: Survey) -> Iterator[bytes]:
    """Yield the first image files in a column of Hugging Face's."""
    for cells in sample(column, survey, SAMPLE_IMAGES):
        yield from (cell["bytes"].as_py() or b"" for cell in cells.drop_null()[:SAMPLE_IMAGES])


def sample(column: StoredColumn, survey: Survey, rows: int, int96_unit: str = "ns") -> Iterator[pa.Array]:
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
