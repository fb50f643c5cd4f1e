"""What a data file's footer says beyond Parquet's own metadata."""

from imgparquet._schema.codecs import ScalarCodec
from imgparquet._schema.unischema import UnischemaField

UNISCHEMA_KEY = b"imgparquet.unischema"
# JSON from column name to one base64 string per row group: each cell's size, as little-endian uint32.
# It lists the direct columns whose cells vary in size.
CELL_SIZES_KEY = b"imgparquet.cell_sizes"


def is_binary(field: UnischemaField) -> bool:
    return not isinstance(field.codec, ScalarCodec)


def has_direct_layout(field: UnischemaField) -> bool:
    """Whether, uncompressed, we write this column as one required, PLAIN page per row group."""
    return is_binary(field) and not field.nullable
