"""Values compared with the real Petastorm, Spark and Hugging Face `datasets`, in both directions."""

import os
import pickle
import subprocess
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from support import TESTS
from support.other_tools.partition_values import AWKWARD_ROWS, DOUBTFUL_ROWS
from support.other_tools.reading_cases import plain, read_cases

import imgparquet as ip
from imgparquet._cli.export import export

JOBS = TESTS / "support/other_tools"
CLASSES = ["cat", "dög"]
FIELDS = [
    ip.UnischemaField("id", np.int64, ()),
    ip.UnischemaField("label", np.int64, (), classes=CLASSES),
    ip.UnischemaField("split", np.str_, ()),
    ip.UnischemaField("image", np.uint8, (None, 5, 3), ip.CompressedImageCodec("png")),
    ip.UnischemaField("depth", np.uint16, (8, 8), ip.CompressedImageCodec("png")),
    ip.UnischemaField("flat", np.uint8, (8, 8), ip.CompressedImageCodec("jpeg", 95)),
    ip.UnischemaField("boxes", np.float32, (None, 4), nullable=True),
    ip.UnischemaField("flags", np.bool_, (3,), ip.CompressedNdarrayCodec()),
    ip.UnischemaField("words", np.str_, (2,)),
    ip.UnischemaField("price", Decimal, ()),
    ip.UnischemaField("huge", np.uint64, ()),
    ip.UnischemaField("maybe", np.int32, (), nullable=True),
    ip.UnischemaField("fields", np.bool_, ()),
    ip.UnischemaField("raw", np.bytes_, ()),
    ip.UnischemaField("moment", "datetime64[us]", ()),
    ip.UnischemaField("day", "datetime64[D]", ()),
]


def make_row(i):
    rng = np.random.default_rng(i)
    return {
        "id": np.int64(i),
        "label": np.int64(i % 2),
        "split": np.str_("test" if i % 3 else "train"),
        "image": rng.integers(0, 256, (2 + i, 5, 3), np.uint8),
        "depth": rng.integers(0, 2**16, (8, 8), np.uint16),
        "flat": np.full((8, 8), 128, np.uint8),  # which JPEG keeps exactly
        "boxes": rng.random((i % 3, 4), np.float32) if i % 4 else None,
        "flags": rng.random(3) > 0.5,
        "words": np.array(["é", f"w{i}"]),
        "price": Decimal(i) / 8,
        "huge": np.uint64(2**63 + i),
        "maybe": np.int32(i) if i % 2 else None,
        "fields": np.bool_(i % 2),
        "raw": np.bytes_(b"\xff\x00a"),
        "moment": np.datetime64("2020-02-03T04:05:06.000007") + i,
        "day": np.datetime64("2020-02-03") + i,
    }


ROWS = [make_row(i) for i in range(12)]


def write(rows, url, fields=FIELDS, **options):
    rows = [{field.name: row[field.name] for field in fields} for row in rows]
    return ip.write_dataset(rows, url, ip.Unischema("2 our rows", fields), scheduler="sync", **options)


def run_export(ds, destination, layout):
    result = CliRunner().invoke(
        export, [ds.url, str(destination), "--format", layout], catch_exceptions=False
    )
    assert result.exit_code == 0


def run_job(python, script, folder):
    environment = {**os.environ, "SPARK_LOCAL_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([python, JOBS / script, folder], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr[-4000:]
    return pickle.loads((folder / "seen.pickle").read_bytes())


@pytest.fixture(scope="module")
def spark(petastorm_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("spark")
    write(ROWS, folder / "ours/flat", petastorm=True, compression="zstd")
    write(ROWS[:5], folder / "ours/appended", petastorm=True, partition_by=["split", "label"])
    write(ROWS[5:], folder / "ours/appended", mode="append")
    write(ROWS[:3], folder / "ours/overwritten", FIELDS[:2], petastorm=True)
    write(ROWS, folder / "ours/overwritten", mode="overwrite", petastorm=True)

    ip.write_dataset(AWKWARD_ROWS, folder / "partitioned/awkward", partition_by="my clé", scheduler="sync")
    with pytest.warns(ip.errors.ImgParquetWarning):
        ip.write_dataset(
            DOUBTFUL_ROWS, folder / "partitioned/doubtful", partition_by="_key", scheduler="sync"
        )

    without_depth = [field for field in FIELDS if field.name != "depth"]
    run_export(write(ROWS, folder / "colour", without_depth), folder / "exported/colour", "spark-image")
    for name, shape in (("grey", (3, 5)), ("alpha", (3, 5, 4))):
        ds = ip.write_dataset([{"image": ramp(shape)}], folder / name, scheduler="sync")
        run_export(ds, folder / "exported" / name, "spark-image")
    return SimpleNamespace(theirs=folder / "theirs", **run_job(petastorm_python, "spark_job.py", folder))


@pytest.fixture(scope="module")
def hugging_face(datasets_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("datasets")
    ds = write(ROWS, folder / "ours")
    run_export(ds, folder / "exported/parquet", "huggingface")
    run_export(ds, folder / "exported/files", "folder")
    return SimpleNamespace(folder=folder, **run_job(datasets_python, "datasets_job.py", folder))


def ramp(shape):
    return np.arange(np.prod(shape), dtype=np.uint8).reshape(shape)


def test_changing_the_import_gives_petastorms_values_and_types(spark):
    pytest.importorskip("pandas")
    ours = read_cases("imgparquet.petastorm", spark.theirs)
    assert len(ours["all"]) == 40
    for name, theirs in spark.cases.items():
        assert theirs and [] not in theirs, name
        assert ours[name] == theirs, name


@pytest.mark.parametrize("name", ["flat", "appended", "overwritten"])
def test_petastorm_and_spark_read_what_we_write(spark, name):
    assert sorted(spark.ours[name], key=lambda row: row["id"]) == plain(ROWS)
    assert spark.counts[name] == len(ROWS)


def test_spark_reads_the_values_in_our_folder_names(spark):
    assert spark.partitioned["awkward"] == AWKWARD_ROWS
    assert spark.partitioned["doubtful"] == [{**row, "_key": row["_key"] or None} for row in DOUBTFUL_ROWS]


@pytest.mark.filterwarnings("error::imgparquet.errors.ImgParquetWarning")
@pytest.mark.parametrize("calendar", ["CORRECTED", "LEGACY"])
@pytest.mark.parametrize("kind", ["INT96", "TIMESTAMP_MICROS"])
def test_far_dates_are_those_that_spark_shows(spark, kind, calendar):
    ds = ip.open_dataset(spark.theirs / f"{kind}-{calendar}")
    *rows, null = ds.reader()
    for row, (moment, day) in zip(rows, spark.times[f"{kind}-{calendar}"][:-1], strict=True):
        assert str(row["t"]) == str(row["list"][0]) == str(row["inner.t"]) == str(np.datetime64(moment, "us"))
        assert str(row["day"]) == day
    assert (null["t"], null["day"]) == (None, None)
    assert len(ds.where([("day", "=", "0001-01-01")])) == len(ds.where([("t", ">", "9000-01-01")])) == 1


def test_mllib_vectors_become_dense_arrays(spark):
    ds = ip.open_dataset(spark.theirs / "vectors")
    batch = ds[np.argsort(ds[:]["id"])]
    dense = [[i, 0, 2] for i in range(4)]
    sparse = [[0, 0, 0], [0, 1, 0], [0, 0, 1], [1, 0, 0]]
    assert batch["dense"].tolist() == dense
    assert batch["sparse"].tolist() == sparse
    assert batch["mixed"].tolist() == [dense[0], sparse[1], dense[2], sparse[3]]
    assert list(batch["place"]) == ["a/b c", None, "é=1", "a/b c"]
    assert list(batch["moment"]) == [np.datetime64("2020-01-01") + i for i in range(4)]


def test_spark_reads_an_export_with_its_own_image_schema(spark):
    colour, grey, alpha = (spark.exported[name] for name in ("colour", "grey", "alpha"))
    assert colour["is_sparks_schema"]
    assert [row["bgr"] for row in colour["rows"]] == plain([row["image"][..., ::-1] for row in ROWS])
    assert [row["label_name"] for row in colour["rows"]] == CLASSES * 6
    assert colour["rows"][1]["boxes"] == ROWS[1]["boxes"].tolist()
    assert grey["rows"][0]["bgr"] == plain(ramp((3, 5, 1)))
    assert alpha["rows"][0]["bgr"] == plain(ramp((3, 5, 4))[..., [2, 1, 0, 3]])
    modes = [export["rows"][0]["image"]["mode"] for export in (grey, colour, alpha)]
    assert modes == [colour["modes"][name] for name in ("CV_8UC1", "CV_8UC3", "CV_8UC4")]


def test_datasets_loads_an_export_with_images_and_class_names(hugging_face):
    loaded = hugging_face.parquet
    assert loaded["features"]["image"]["_type"] == "Image"
    assert loaded["features"]["label"]["names"] == CLASSES
    assert loaded["rows"] == [
        {k: v.tolist() if hasattr(v, "tolist") else v for k, v in r.items()} for r in ROWS
    ]


def test_datasets_loads_exported_class_folders(hugging_face):
    loaded = hugging_face.files
    assert loaded["features"]["label"]["names"] == CLASSES
    expected = [{"image": row["image"].tolist(), "label": row["label"]} for row in ROWS]
    assert loaded["rows"] == expected[::2] + expected[1::2]


def test_we_read_what_datasets_writes(hugging_face):
    ds = ip.open_dataset(hugging_face.folder / "theirs.parquet")
    rows = [{name: None if v is None else v.tolist() for name, v in row.items()} for row in ds.reader()]
    assert rows == hugging_face.theirs
    assert ds.classes == ["cat", "dog"]
    assert ds.schema.tags.classes == ["indoor", "night"]
    assert ds[:]["grid"].shape == (6, 2, 3)


@pytest.mark.filterwarnings("error::imgparquet.errors.ImgParquetWarning")
def test_masks_and_lists_of_images_have_the_values_that_datasets_gives(hugging_face):
    def nested(value):
        return [nested(inner) for inner in value] if isinstance(value, np.ndarray) else value

    ds = ip.open_dataset(hugging_face.folder / "masks_and_lists.parquet")
    assert [
        {name: nested(value) for name, value in row.items()} for row in ds
    ] == hugging_face.masks_and_lists
    assert (ds[3]["images"].shape, ds[3]["masks"].shape) == ((2, 2, 5, 3), (3, 4, 5))
