"""Datasets whose rows say who they are, for tests of reading."""

from pathlib import Path

import numpy as np

import imgparquet as ip
from imgparquet._read.io.row_groups import RemoteFetcher


def pixels(ids, side=8):
    return ((np.asarray(ids)[..., None, None] * 7 + np.arange(side * side).reshape(side, side)) % 251).astype(
        "u1"
    )


def write_numbered(url, rows, *, start=0, side=8, per_group=None, num_files=1, labels=None, **options):
    ids = np.arange(start, start + rows)
    source = ip.from_arrays(
        id=ids,
        image=pixels(ids, side),
        label=ids % 5 if labels is None else labels,
        name=np.array([f"row-{number}" for number in ids]),
    )
    if per_group:
        options["row_group_mb"] = per_group * (side * side + 160) / 2**20
    return ip.write_dataset(source, url, num_files=num_files, scheduler="sync", **options)


def write_rows(url, rows, schema=None, **options):
    return ip.write_dataset(rows, url, schema, scheduler="sync", **options)


def ids_of(steps):
    """The ids in rows or batches, as one list."""
    return [number for step in steps for number in np.ravel(step["id"]).tolist()]


def assert_whole(batch):
    assert np.array_equal(batch["image"], pixels(batch["id"], batch["image"].shape[-1]))
    assert np.ravel(batch["name"]).tolist() == [f"row-{number}" for number in np.ravel(batch["id"])]


def data_files(folder):
    return sorted(folder.rglob("*.parquet"))


def record_fetches(monkeypatch):
    """Return a list that gets (file, start, end) for each request to a remote data file."""
    fetches, read = [], RemoteFetcher.read

    def recording(self, file, start, end):
        fetches.append((file.path, start, end))
        return read(self, file, start, end)

    monkeypatch.setattr(RemoteFetcher, "read", recording)
    return fetches


def bytes_in(fetches):
    return sum(end - start for _, start, end in fetches)


def upload(folder, place):
    fs = place.fs
    for path in filter(Path.is_file, folder.rglob("*")):
        target = f"{place.path}/{path.relative_to(folder)}"
        fs.makedirs(target.rpartition("/")[0], exist_ok=True)
        fs.pipe_file(target, path.read_bytes())


def open_place(place, **options):
    return ip.open_dataset(place.url, storage_options=place.storage_options, **options)
