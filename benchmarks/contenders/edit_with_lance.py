"""Lance's side of `editing.py`: makes one edit of a dataset of the same pixels, and prints its seconds."""

import shutil
import sys
import time
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def convert(source: Path, url: str) -> None:
    """Copy the cells, with a fragment for each data file."""
    shutil.rmtree(url, ignore_errors=True)
    for path in sorted(source.glob("*.parquet")):
        lance.write_dataset(pq.read_table(path), url, mode="append" if Path(url).exists() else "create")


def edit(dataset: lance.LanceDataset, name: str, argument: str) -> None:
    if name == "add":
        vectors = np.load(argument)
        column = pa.FixedSizeListArray.from_arrays(pa.array(vectors.ravel()), vectors.shape[1])
        dataset.add_columns(pa.table({"embedding": column}).to_reader())
        return
    where = f"path IN ({', '.join(map(repr, argument.split(',')))})"
    if name == "delete":
        dataset.delete(where)
    else:
        dataset.update({"label": "0"}, where)


if __name__ == "__main__":
    url, name, argument = sys.argv[1:]
    if name == "convert":
        convert(Path(argument), url)
    else:
        dataset = lance.dataset(url)
        dataset.take([0])  # its first call starts threads, and loads more modules
        start = time.perf_counter()
        edit(dataset, name, argument)
        print(time.perf_counter() - start)
