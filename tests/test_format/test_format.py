"""Datasets of every released format version keep opening, and docs/format.md is enough to read a new one."""

import base64
import io
import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import xxhash
from PIL import Image
from support import TESTS

import imgparquet as ip

FIXTURES = TESTS / "formats"
Field = ip.UnischemaField
SCHEMA = ip.Unischema(
    "every codec",
    [
        Field("id", np.int32, ()),
        Field("fixed", np.uint8, (4, 6, 3), ip.NdarrayCodec()),
        Field("varying", np.float32, (None, 2), ip.NdarrayCodec()),
        Field("zipped", np.int16, (3,), ip.CompressedNdarrayCodec()),
        Field("png", np.uint8, (4, 6, 3), ip.CompressedImageCodec("png")),
        Field("file", np.uint8, (4, 6, 3), ip.ImageFileCodec()),
        Field("note", np.str_, (), nullable=True),
        Field("label", np.int8, (), classes=["even", "odd"]),
    ],
)
COVERING = Field("file", np.uint8, (4, 6, 3), ip.ImageFileCodec(size=4, fit="cover"))
SCHEMA_OF_VERSION = {1: SCHEMA, 2: ip.Unischema(SCHEMA.name, {**SCHEMA.fields, "file": COVERING}.values())}


def expected_row(number):
    pixels = (np.arange(72).reshape(4, 6, 3) + number).astype(np.uint8)
    return {
        "id": number,
        "fixed": pixels,
        "varying": np.full((number % 3, 2), number / 4, np.float32),
        "zipped": np.array([number, -number, 0], np.int16),
        "png": pixels,
        "file": pixels,
        "note": f"é{number}" if number % 4 else None,
        "label": number % 2,
    }


def write_sample(url, version=1):
    """Write what the fixtures hold. A new format version adds its output to tests/formats."""
    for numbers in (range(6), range(6, 8)):
        schema = SCHEMA_OF_VERSION[version]
        ip.write_dataset(map(expected_row, numbers), url, schema, mode="append", partition_by="label")


def assert_holds(rows, numbers):
    assert [row["id"] for row in rows] == numbers
    for row in rows:
        np.testing.assert_equal(row, expected_row(int(row["id"])))


@pytest.mark.parametrize("number", SCHEMA_OF_VERSION)
def test_a_released_version_opens_whole_and_takes_an_append(number, tmp_path):
    version = FIXTURES / f"version-{number}"
    ds = ip.open_dataset(version)
    assert ds.schema == SCHEMA_OF_VERSION[number]
    assert_holds(list(ds), [0, 2, 4, 1, 3, 5, 6, 7])
    assert_holds(list(ip.open_dataset(version, snapshot=1)), [0, 2, 4, 1, 3, 5])

    copy = shutil.copytree(version, tmp_path / "copy")
    assert_holds(list(ip.write_dataset([expected_row(8)], copy, mode="append")), [0, 2, 4, 1, 3, 5, 6, 7, 8])


def test_a_feature_that_this_release_lacks_is_refused_by_name(tmp_path):
    copy = shutil.copytree(FIXTURES / "version-2", tmp_path / "copy")
    snapshot = copy / "_imgparquet/snapshot-000002.json"
    snapshot.write_text(snapshot.read_text().replace('["fit-cover"]', '["fit-cover", "time-travel"]'))
    with pytest.raises(ip.errors.FormatVersionError, match=r"needs 'time-travel'.*Upgrade"):
        ip.open_dataset(copy)


@pytest.mark.parametrize("version", SCHEMA_OF_VERSION)
def test_the_documented_format_is_enough_to_read_a_dataset(tmp_path, version):
    write_sample(tmp_path, version)
    snapshot = json.loads(max(tmp_path.glob("_imgparquet/snapshot-*.json")).read_text())
    assert snapshot["format_version"] == version
    assert snapshot.get("features") == {1: None, 2: ["fit-cover"]}[version]
    decoders = {
        "scalar": lambda cell: cell,
        "ndarray": lambda cell: np.load(io.BytesIO(cell)),
        "compressed_ndarray": lambda cell: np.load(io.BytesIO(cell))["arr"],
        "compressed_image": lambda cell: np.asarray(Image.open(io.BytesIO(cell))),
        "image_file": lambda cell: np.asarray(Image.open(io.BytesIO(cell))),
    }
    decoder_of = {
        field["name"]: decoders[field["codec"]["name"]] for field in snapshot["unischema"]["fields"]
    }

    rows = []
    for file in snapshot["files"]:
        data = (tmp_path / file["path"]).read_bytes()
        assert (len(data), f"xxh3_64:{xxhash.xxh3_64_hexdigest(data)}") == (file["size"], file["checksum"])
        parquet = pq.ParquetFile(io.BytesIO(data))
        stored = parquet.read().to_pylist()
        rows += [
            {name: decoder_of[name](cell) for name, cell in row.items()} | file["partition"] for row in stored
        ]

        (encoded_sizes,) = json.loads(parquet.metadata.metadata[b"imgparquet.cell_sizes"])["varying"]
        sizes = np.frombuffer(base64.b64decode(encoded_sizes), "<u4").tolist()
        chunk = parquet.metadata.row_group(0).column(parquet.schema_arrow.names.index("varying"))
        end = chunk.data_page_offset + chunk.total_compressed_size
        end_to_end = b"".join(len(row["varying"]).to_bytes(4, "little") + row["varying"] for row in stored)
        assert data[end - sum(4 + size for size in sizes) : end] == end_to_end
    assert_holds(rows, [0, 2, 4, 1, 3, 5, 6, 7])


def write_edited_sample(url):
    """Write what tests/formats/version-2-edited holds: a tag, deletes, a purge, a side file and manifests."""
    options = {"scheduler": "sync", "mode": "append", "partition_by": "label"}
    for number in range(0, 12, 2):
        ds = ip.write_dataset(map(expected_row, [number, number + 1]), url, SCHEMA, **options)
    ds = ip.write_dataset(map(expected_row, range(12, 18)), url, **options)
    ds = ip.delete_rows(ds.where([("id", "==", 16)]), purge=True, scheduler="sync")
    ip.tag(ds, "before")
    ds = ip.delete_rows(ds.where([("id", "in", [0, 15])]), scheduler="sync")
    ds = ip.add_columns(ds, {"half": ds[:]["id"] / 2}, scheduler="sync")
    ip.write_dataset([expected_row(18)], url, **options)


BEFORE_THE_EDITS = [*range(12), 12, 14, 13, 15, 17]
AFTER_THE_EDITS = [*range(1, 12), 12, 14, 13, 17, 18]


def test_an_edited_dataset_of_version_2_opens_whole_and_takes_more_edits(tmp_path):
    url = shutil.copytree(FIXTURES / "version-2-edited", tmp_path / "copy")
    ds, before = ip.open_dataset(url), ip.open_dataset(url, snapshot="before")
    assert_holds(list(ds.select(SCHEMA.fields)), AFTER_THE_EDITS)
    assert list(ds[:]["half"]) == [number / 2 for number in AFTER_THE_EDITS[:-1]] + [None]
    assert_holds(list(before), BEFORE_THE_EDITS)
    assert [entry["snapshot"] for entry in ip.history(ds)] == [1, 2, 3, 4, 5, 6, 8, 9, 10, 11, 12]
    assert ip.verify(ds, scheduler="sync")["ok"] and ip.verify(before, scheduler="sync")["ok"]

    rows = map(expected_row, [0, 16, 19])
    assert (
        len(ip.write_dataset(rows, url, mode="append", skip_existing="id", scheduler="sync")) == len(ds) + 1
    )
    assert_holds(list(ip.restore(before)), BEFORE_THE_EDITS)


def documented_rows(folder, snapshot):
    """Yield each row's id, and its `id` and `half` columns, by following docs/format.md."""
    files = []
    for name, count in snapshot["manifests"].get("files", []):
        data = (folder / "_imgparquet/manifests" / name).read_bytes()
        entries = pq.ParquetFile(io.BytesIO(data)).read().to_pylist()
        assert (len(entries), xxhash.xxh3_64_hexdigest(data)) == (count, name.split("-")[1].split(".")[0])
        files += [entry | {"sides": json.loads(entry["sides"] or "[]")} for entry in entries]
    assert files
    for file in files + snapshot["files"]:
        path = folder / file["path"]
        retired = folder / "_imgparquet/retired" / path.with_suffix(".retired").name
        columns = pq.ParquetFile(path if path.exists() else retired).read().to_pydict()
        for side in file.get("sides", []):
            columns |= pq.ParquetFile(folder / side["path"]).read(side["columns"]).to_pydict()
        runs = np.reshape(file["id_runs"], (-1, 2))
        ids = [row_id for first, length in runs for row_id in range(first, first + length)]
        yield from zip(ids, columns["id"], columns.get("half", [None] * len(ids)), strict=True)


def test_the_documented_format_is_enough_to_read_an_edited_dataset_and_its_history(tmp_path):
    write_edited_sample(tmp_path)
    snapshots = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("_imgparquet/snapshot-*"))]
    newest = snapshots[-1]
    assert (newest["features"], newest["ended"], newest["added"]) == (
        ["manifests", "history"],
        [[7, 7]],
        ["half"],
    )
    assert snapshots[6]["features"] == ["tombstone"]
    id_of = {number: position for position, number in enumerate([*range(12), 12, 14, 16, 13, 15, 17, 18])}
    tagged = snapshots[newest["tags"]["before"] - 1]
    assert list(documented_rows(tmp_path, tagged)) == [(id_of[n], n, None) for n in BEFORE_THE_EDITS]
    expected = [(id_of[n], n, n / 2 if n < 18 else None) for n in AFTER_THE_EDITS]
    assert list(documented_rows(tmp_path, newest)) == expected
