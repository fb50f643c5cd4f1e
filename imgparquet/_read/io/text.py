"""Short text as padded UTF-8, so that a Python string is made only when a batch takes its row.

Strings for a whole window would take longer than gathering small images does, and more memory.
"""

import numpy as np
import pyarrow as pa

from imgparquet._read.io.cells import records
from imgparquet._schema.decoding import binary_parts

_MAX_WIDTH = 256


def padded(strings: pa.Array) -> np.ndarray | None:
    """Return an array of dtype "S", or None if that would waste memory or lose a trailing NUL."""
    if strings.type != pa.string() or strings.null_count:
        return None
    bounds, data = binary_parts(strings)
    data, sizes = data[bounds[0] : bounds[-1]], np.diff(bounds)
    width = int(sizes.max())
    if not 0 < width <= _MAX_WIDTH or not data.all():
        return None
    if data.max() > 127:
        strings.validate(full=True)
    if len(data) == width * len(sizes):
        return data.view(f"S{width}")
    cells = records(np.append(data, np.zeros(width, np.uint8)), 0, width)[bounds[:-1] - bounds[0]]
    cells.view(np.uint8).reshape(-1, width)[np.arange(width) >= sizes[:, np.newaxis]] = 0
    return cells.view(f"S{width}")


def unpadded(values: np.ndarray) -> np.ndarray:
    """Return padded text as an object array of strings, and any other values as they are."""
    if values.dtype.kind != "S":
        return values
    if values.tobytes().isascii():
        return values.view(np.uint8).astype(np.uint32).view(f"U{values.itemsize}").astype(object)
    return np.fromiter(map(bytes.decode, values.tolist()), object, len(values))
