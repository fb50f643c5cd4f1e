"""What the tests of edits share: a small dataset whose rows say who they are, and ways to look at it."""

from pathlib import Path

import duckdb
import numpy as np

import imgparquet as ip
from support.numbered_datasets import pixels
from support.shortcuts import write

SYNC = {"scheduler": "sync"}
CLASSES = ["cat", "dog", "owl"]
LABEL = ip.UnischemaField("label", np.int64, (), classes=CLASSES)


def animal(number):
    return {"id": number, "path": f"{number:03d}.jpg", "image": pixels(number), "label": number % 3}


def write_animals(url, numbers=range(24), **options):
    """By default three files of two row groups, each of four rows."""
    options = {"num_files": 3, "row_group_mb": 900 / 2**20, **options}
    schema = None if options.get("mode") == "append" else [LABEL]
    return write([animal(number) for number in numbers], url, schema, **options)


def plain(value):
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def rows_of(ds):
    """Return the rows as dicts of plain values, in the dataset's order."""
    return [{name: plain(value) for name, value in row.items()} for row in ds.reader(threads=0)]


def column(ds, name):
    return [plain(value) for value in ds.select(name)[:][name]]


def by_id(ds, name):
    return dict(zip(column(ds, "id"), column(ds, name), strict=True))


def having(ds, *ids):
    return ds.where([("id", "in", list(ids))])


def globbed(folder, *columns):
    """Return what DuckDB finds in every Parquet file under a folder, sorted."""
    if not any(Path(folder).rglob("*.parquet")):
        return []
    query = f"SELECT {', '.join(columns)} FROM read_parquet(?, hive_partitioning = true) ORDER BY ALL"
    return duckdb.execute(query, [f"{folder}/**/*.parquet"]).fetchall()


def contents(folder):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def data_files(folder):
    return {name for name in contents(folder) if name.endswith(".parquet")}
