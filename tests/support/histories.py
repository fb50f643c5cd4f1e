"""A small dataset whose rows can be recognised anywhere in its folder, for the tests of history."""

import numpy as np

import imgparquet as ip
from support.faults import files_in

SYNC = {"scheduler": "sync"}


def path_of(number):
    return f"people/person-{number:03d}.jpg"


def image_of(number):
    return np.random.default_rng(number).integers(0, 256, (4, 4, 3), dtype=np.uint8)


def build(numbers, place, **options):
    ids = np.array(numbers)
    paths, images = np.array([*map(path_of, ids)]), np.stack([*map(image_of, ids)])
    source = ip.from_arrays(id=ids, odd=ids % 2, path=paths, image=images)
    options = {"num_files": 2, **SYNC, **options}
    return ip.write_dataset(source, place.url, storage_options=place.storage_options, **options)


def opened(place, snapshot=None, **options):
    return ip.open_dataset(place.url, snapshot=snapshot, storage_options=place.storage_options, **options)


def rows(ds, *numbers):
    return ds.where([("id", "in", numbers)])


def ids(ds):
    return ds.select("id")[:]["id"].tolist()


def delete(ds, *numbers, **options):
    return ip.delete_rows(rows(ds, *numbers), **SYNC, **options)


def with_scores(ds):
    return ip.add_columns(ds, {"score": np.array(ids(ds)) / 2}, **SYNC)


def contents(place):
    return {name: place.fs.cat_file(f"{place.path}/{name}") for name in files_in(place)}


def traces_of(number, place):
    """Return the files that hold the row's pixels or its path. Text columns are compressed, so those are decoded."""
    path, found = path_of(number), []
    for name, data in contents(place).items():
        texts = [data]
        if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
            texts.append(repr(_table(data).to_pydict()).encode())
        if image_of(number).tobytes() in data or any(path.encode() in text for text in texts):
            found.append(name)
    return found


def ids_in_glob(place):
    """Return what a tool sees that reads every Parquet file."""
    tables = (_table(data) for name, data in contents(place).items() if name.endswith(".parquet"))
    return sorted(number for table in tables for number in table["id"].to_pylist())


def _table(data):
    import pyarrow as pa
    import pyarrow.parquet as pq

    return pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
