"""What a data file's footer says beyond Parquet's own metadata."""

UNISCHEMA_KEY = b"imgparquet.unischema"
# JSON from column name to one base64 string per row group: each cell's size, as little-endian uint32.
# It lists the direct columns whose cells vary in size.
CELL_SIZES_KEY = b"imgparquet.cell_sizes"
