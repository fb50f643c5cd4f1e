"""Writing one data file, laid out for direct access."""

import base64
import json
from contextlib import ExitStack, suppress
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_64

from imgparquet._format.footer import CELL_SIZES_KEY, schema_keys
from imgparquet._format.manifest import DataFile
from imgparquet._fs.folder import Folder
from imgparquet._schema.decoding import binary_parts
from imgparquet._schema.encoding import arrow_field
from imgparquet._schema.unischema import Unischema, fixed_cell, has_direct_layout, is_scalar

_NO_LIMIT = 2**31 - 1


def checksum_of(digest: xxh3_64) -> str:
    return f"xxh3_64:{digest.hexdigest()}"


class DataFileWriter:
    """Writes row groups of encoded cells. End with `finish` or `abort`."""

    def __init__(
        self, folder: Folder, name: str, schema: Unischema, partition_by: list[str], compression: str | None
    ) -> None:
        fields = [field for field in schema.fields.values() if field.name not in partition_by]
        scalars = [field.name for field in fields if is_scalar(field)]
        self._name = name
        self._row_groups: list[int] = []
        self._cell_sizes: dict[str, list[str]] = {
            field.name: []
            for field in fields
            if compression is None and has_direct_layout(field) and not fixed_cell(field)
        }
        self._schema = pa.schema(map(arrow_field, fields))
        self._unischema = schema
        self._stack = ExitStack()
        self._sink = _HashingSink(self._stack.enter_context(folder.writing(name)))
        self._writer = self._guarded(
            pq.ParquetWriter,
            self._sink,
            self._schema,
            compression=compression or {f.name: "snappy" if f.name in scalars else "none" for f in fields},
            use_dictionary=scalars,
            write_statistics=scalars,
            # One page per chunk puts the cells end to end, where they can be found without decoding.
            data_page_size=_NO_LIMIT,
            max_rows_per_page=_NO_LIMIT,
            write_page_checksum=True,
        )

    def write_row_group(self, table: pa.Table) -> None:
        table = pa.Table.from_arrays([table[name] for name in self._schema.names], schema=self._schema)
        for name, groups in self._cell_sizes.items():
            sizes = np.concatenate([np.diff(binary_parts(chunk)[0]) for chunk in table[name].chunks])
            groups.append(base64.b64encode(sizes.astype("<u4").tobytes()).decode())
        self._guarded(self._writer.write_table, table, row_group_size=len(table))
        self._row_groups.append(len(table))

    def finish(self, partition: dict[str, Any]) -> DataFile:
        footer = schema_keys(self._unischema, self._sink.size) | {
            CELL_SIZES_KEY: json.dumps(self._cell_sizes)
        }
        self._writer.add_key_value_metadata(footer)
        self._guarded(self._writer.close)
        self._stack.close()
        return DataFile(
            self._name, self._sink.size, self._row_groups, checksum_of(self._sink.digest), partition
        )

    def abort(self, error: BaseException) -> None:
        """Release the file, without uploading it."""
        self._sink.file = None
        with suppress(Exception):
            self._writer.close()
        with suppress(Exception):
            self._stack.__exit__(type(error), error, None)

    def _guarded(self, call: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return call(*args, **kwargs)
        except OSError as error:
            # The folder's context turns a full disk into an error that names the file.
            self._sink.file = None
            self._stack.__exit__(type(error), error, None)
            raise


class _HashingSink:
    """Checksums bytes on their way to the file, which saves reading it back."""

    closed = False

    def __init__(self, file: IO[bytes]) -> None:
        self.file: IO[bytes] | None = file
        self.digest = xxh3_64()
        self.size = 0

    def write(self, data: bytes) -> None:
        if self.file:
            self.file.write(data)
        self.digest.update(data)
        self.size += len(data)
