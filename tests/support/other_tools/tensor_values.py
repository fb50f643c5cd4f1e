"""The values in the column `image` of each folder in tests/data/tensors.

Ray 2.61 and Daft 0.7.26 made those files from these values. Neither tool is needed to run the tests.
Ray's are `ArrowTensorArray.from_numpy(rows)` saved by pyarrow, in `ray-by-file` 2, 1 and 2 rows at a time.
Daft's are `write_parquet` of a column of its image, tensor or list type.
"""

import numpy as np


def ramp(*shape, dtype=np.uint8):
    return (np.arange(np.prod(shape)) * 7 % 251).astype(dtype).reshape(shape)


CASES = {
    "ray-fixed": [ramp(6, 8, 3)] * 2,
    "ray-varying": [ramp(6, 8, 3), ramp(2, 3, 3), ramp(0, 3, 3)],
    "ray-by-file": [ramp(6, 8, 3), ramp(6, 8, 3), ramp(8, 6, 3), ramp(2, 3, 3), ramp(1, 1, 3)],
    "ray-booleans": [ramp(2, 2) > 9] * 2,
    "ray-text": [np.array([["a", "bé"]])] * 2,
    "daft-fixed": [ramp(6, 8, 3), None],
    "daft-grey": [ramp(6, 8, 1), None, ramp(2, 3, 1)],
    "daft-mixed": [ramp(6, 8, 4), ramp(2, 3, 1), ramp(2, 2, 3)],
    "daft-tensor": [ramp(2, 3, dtype="i4"), ramp(4, 1, dtype="i4")],
    "daft-fixed-tensor": [ramp(2, 3, dtype="f4")] * 2,
    "daft-list": [[ramp(2, 3, 3), ramp(1, 3, 3)], [ramp(1, 1, 3)]],
}
