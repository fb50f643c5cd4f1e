"""The examples run as a user runs them, on the bundled sample and on real servers."""

import ast
import gzip
import io
import json
import os
import re
import shutil
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import ROOT

import imgparquet as ip

EXAMPLES = ROOT / "examples"
SAMPLE = files("imgparquet") / "_sample"


def sample(split):
    images = gzip.decompress((SAMPLE / f"{split}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((SAMPLE / f"{split}-labels-idx1-ubyte.gz").read_bytes())
    return np.frombuffer(images[16:], np.uint8).reshape(-1, 28, 28), np.frombuffer(labels[8:], np.uint8)


def small_data(folder, count, name="t10k-{}-idx{}-ubyte"):
    """Write the sample's first test rows as a lone pair of plain IDX files."""
    folder.mkdir(exist_ok=True)
    for kind, array in zip(("images", "labels"), sample("t10k"), strict=True):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array[:count].shape, ">u4").tobytes()
        (folder / name.format(kind, array.ndim)).write_bytes(header + array[:count].tobytes())
    return folder


def needs(*packages):
    for package in packages:
        pytest.importorskip(package)


@pytest.fixture
def run(tmp_path):
    """Run an example from an empty folder, which must stay empty, and return what it printed."""
    here, temporary = tmp_path / "here", tmp_path / "temporary"
    here.mkdir()
    temporary.mkdir()

    def run_example(name, *arguments, status=0):
        command = [sys.executable, EXAMPLES / f"{name}.py", *map(str, arguments)]
        env = os.environ | {"TMPDIR": str(temporary)}
        result = subprocess.run(command, cwd=here, env=env, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        assert not list(here.iterdir())
        return result.stderr if status else result.stdout

    return run_example


def output_of(printed):
    return Path(re.search(r"Writing under (.*)", printed)[1])


def accuracy_in(printed):
    return float(re.search(r"accuracy: ([\d.]+)% of", printed)[1]) / 100


def check_store(url, printed, images, labels):
    store = ip.FeatureStore(url)
    assert len(store.get_feature_group("digits")) == 3 * len(images)
    splits = {name: store.get_training_dataset("labelled_digits", split=name) for name in ("train", "test")}
    for name, ds in splits.items():
        assert f"tf.data read {len(ds):,} {name} rows" in printed
    assert not set(splits["train"][:]["path"]) & set(splits["test"][:]["path"])

    ds = store.get_training_dataset("labelled_digits")
    field, rows = ds.schema.fields["image"], ds[:]
    assert (field.numpy_dtype, field.shape, field.codec) == (np.uint8, (28, 28), ip.NdarrayCodec())
    numbers = np.array([int(path.removesuffix(".png")) for path in rows["path"]])
    assert np.bincount(numbers).tolist() == [3] * len(images)
    assert np.array_equal(rows["label"], labels[numbers])

    number = next(n for n, image in enumerate(images) if np.ptp(image) == 255)  # which normalising keeps
    padded = np.pad(images[number], [(0, 0), (2, 2)])
    expected = {padded[:, left : left + 28].tobytes() for left in (0, 2, 4)}
    assert {image.tobytes() for image in rows["image"][numbers == number]} == expected


@pytest.mark.slow
@pytest.mark.framework
def test_feature_group_keeps_pixels_labels_and_statistics(run):
    needs("tensorflow")
    printed = run("feature_group")
    url = output_of(printed) / "store"
    check_store(url, printed, *sample("train"))
    pixels = ip.FeatureStore(url).get_feature_group("digits")[:]["image"]
    assert float(re.search(r"pixel mean ([\d.]+)", printed)[1]) == pytest.approx(pixels.mean(), abs=1e-4)


@pytest.mark.slow
@pytest.mark.framework
def test_feature_group_adds_a_version_to_a_store_on_hdfs(run, hdfs_place, tmp_path):
    needs("tensorflow")
    store = ip.FeatureStore(hdfs_place.join("store"))
    store.create_feature_group("digits", [{"number": 1}], statistics=False, scheduler="sync")
    printed = run("feature_group", "--data", small_data(tmp_path / "data", 20), "--output", hdfs_place.url)
    images, labels = sample("t10k")
    check_store(hdfs_place.join("store"), printed, images[4:20], labels[4:20])
    assert len(store.get_feature_group("digits", version=1)) == 1


@pytest.mark.slow
@pytest.mark.framework
def test_the_mlp_learns_on_two_ranks_and_draws_its_pictures(run):
    needs("torch", "matplotlib")
    printed = run("distributed_mlp")
    folder = output_of(printed) / "mlp"
    results = json.loads((folder / "results.json").read_text())
    assert (
        f"Pixel mean {sample('train')[0].mean():.2f}, standard deviation {sample('train')[0].std():.2f}"
        in printed
    )
    assert [epoch["rows"] for epoch in results["train"]] == [2000] * 15
    assert [epoch["rows"] for epoch in results["test"]] == [500] * 15
    assert max(epoch["accuracy"] for epoch in results["test"]) > 0.65  # on so few rows, the last epochs swing
    assert results["truth"] == sample("t10k")[1].tolist()
    hits = np.equal(results["predicted"], results["truth"])
    assert hits.mean() == pytest.approx(results["test"][-1]["accuracy"], abs=0.005)
    assert all(0 < epoch["seconds_waiting"] < epoch["seconds"] for epoch in results["train"])
    for name in ("curves.png", "predictions.png"):
        with Image.open(folder / name) as picture:
            assert np.asarray(picture.convert("L")).std() > 10


def check_indexable(url, printed, expected):
    for split, (images, labels) in expected.items():
        rows = ip.open_dataset(f"{url}/indexable/{split}")[:]
        assert (rows["image"].dtype, rows["label"].dtype) == (np.uint8, np.int8)
        assert np.array_equal(rows["image"], images[:, np.newaxis])
        assert np.array_equal(rows["label"], labels)
        for ranks in (2, 3, 7):
            assert f"{split} rows read by each of {ranks} ranks: {[len(images) // ranks] * ranks}" in printed


@pytest.mark.slow
def test_indexable_dataset_makes_100_files_and_equal_ranks(run):
    printed = run("indexable_dataset")
    check_indexable(output_of(printed), printed, {"train": sample("train"), "test": sample("t10k")})
    for split in ("train", "test"):
        assert len(list(output_of(printed).glob(f"indexable/{split}/*.parquet"))) == 100


@pytest.mark.slow
def test_indexable_dataset_overwrites_on_hdfs_from_a_cluster(run, hdfs_place, dask_cluster, tmp_path):
    ip.write_dataset([{"number": 1}], hdfs_place.join("indexable/train"), scheduler="sync")
    data = small_data(tmp_path / "data", 35)  # a file each, and closing one on HDFS takes 0.5 s
    printed = run(
        "indexable_dataset", "--data", data, "--output", hdfs_place.url, "--scheduler", dask_cluster
    )
    images, labels = sample("t10k")
    expected = {"train": (images[7:35], labels[7:35]), "test": (images[:7], labels[:7])}
    check_indexable(hdfs_place.url, printed, expected)
    assert len(hdfs_place.fs.glob(f"{hdfs_place.path}/indexable/train/*.parquet")) == 28


@pytest.mark.slow
@pytest.mark.framework
def test_libsvm_becomes_ten_dense_files_that_keras_learns_from(run):
    needs("tensorflow")
    printed = run("libsvm_keras")
    folder = output_of(printed) / "libsvm"
    rows, (images, labels) = ip.open_dataset(folder / "train")[:], sample("train")
    assert np.array_equal(rows["features"], images.reshape(-1, 784))
    assert rows["label"].dtype == np.int64
    assert np.array_equal(rows["label"], labels)
    footers = [pq.read_metadata(path) for path in folder.glob("train/*.parquet")]
    assert len(footers) == 10
    assert all(2**19 < footer.row_group(0).total_byte_size < 1.05 * 2**20 for footer in footers)
    assert accuracy_in(printed) > 0.65


@pytest.mark.slow
@pytest.mark.framework
def test_photos_on_s3_and_a_cluster_resume_to_the_weights_of_an_unbroken_run(
    run, s3_place, dask_cluster, tmp_path
):
    torch = pytest.importorskip("torch")
    options = ["--data", small_data(tmp_path / "data", 250), "--scheduler", dask_cluster]
    options += ["--output", s3_place.url, "--storage-options", json.dumps(s3_place.storage_options)]
    fs, checkpoints = s3_place.fs, f"{s3_place.path}/classifier/checkpoints-1"

    def take_final_weights():
        weights = torch.load(io.BytesIO(fs.cat_file(f"{checkpoints}/step-00000015.pt")))["model"]
        fs.rm(checkpoints, recursive=True)
        return weights

    assert "Resuming after step 4, with 11 to go" in run("photos_on_s3", *options, "--interrupt-at", 4)
    resumed = take_final_weights()
    assert "Resuming" not in run("photos_on_s3", *options, "--interrupt-at", 0)
    torch.testing.assert_close(resumed, take_final_weights(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.framework
def test_photos_train_locally_and_a_second_run_repeats_nothing(run):
    needs("torch")
    first = run("photos_on_s3")
    assert "Resuming after step 40" in first
    assert accuracy_in(first) > 0.6
    second = run("photos_on_s3", "--output", output_of(first))
    assert "snapshot 1" in second
    assert "saved a checkpoint" not in second
    assert accuracy_in(second) == accuracy_in(first)


@pytest.fixture
def shared_code(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return __import__("_data")


@pytest.mark.parametrize("name", ["t10k-{}.idx{}-ubyte", "TRAIN-{}-IDX{}-UBYTE", "test_{}_idx{}_ubyte"])
def test_a_lone_pair_under_any_usual_name_is_divided(shared_code, tmp_path, name):
    (tmp_path / "t10k-images-idx3-ubyte").mkdir()  # as some downloads unpack
    rows = shared_code.load(shared_code.idx_files(small_data(tmp_path, 50, name)))
    assert [row["label"] for row in rows["test"] + rows["train"]] == sample("t10k")[1][:50].tolist()
    assert len(rows["test"]) == 10


def test_the_real_digits_keep_their_first_eight_in_the_test_rows(shared_code, shared_data):
    rows = shared_code.load(shared_code.idx_files(shared_data / "mnist"))
    assert [row["label"] for row in rows["test"][:8]] == [7, 2, 1, 0, 4, 1, 4, 9]
    assert (len(rows["train"]), len(rows["test"])) == (8000, 2000)


def test_a_folder_that_lacks_files_is_refused_by_name(run, tmp_path):
    assert "holds no file named like" in run("indexable_dataset", "--data", tmp_path, status=2)
    shutil.copy(SAMPLE / "t10k-images-idx3-ubyte.gz", tmp_path)
    assert "has no file of labels" in run("indexable_dataset", "--data", tmp_path, status=2)


@pytest.mark.slow
def test_a_pretrained_resnet_learns_to_tell_animals_from_things(vision_python, shared_data, tmp_path):
    for photo in (shared_data / "photos").glob("n*.JPEG"):
        # ImageNet's animals come first in WordNet's numbering.
        folder = tmp_path / "photos" / ("animal" if photo.name < "n02666" else "thing")
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, folder)
    command = [vision_python, EXAMPLES / "fine_tune.py", "photos", "--epochs=3", "--batch-size=16"]
    with_hub = os.environ | {"HF_HUB_OFFLINE": "0"}
    result = subprocess.run(command, cwd=tmp_path, env=with_hub, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    before, *_, after = map(float, re.findall(r"validation accuracy ([\d.]+)%", result.stdout))
    assert before < 80 < after
    assert (tmp_path / "fine-tuned/model.pt").exists()


def test_examples_use_only_public_names():
    nodes = [node for path in EXAMPLES.glob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    uses = [
        ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom | ast.Attribute)
    ]
    assert "ip.write_dataset" in uses
    assert [use for use in uses if re.search(r"\._[a-z]|imgparquet.* _", use)] == []
