import json
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import duckdb
import numpy as np
import pytest
from click.testing import CliRunner
from support import shortcuts

import imgparquet as ip
from imgparquet._cli import main
from imgparquet._fs.folder import Folder
from imgparquet.errors import (
    AlreadyExistsError,
    ColumnError,
    DamagedDatasetError,
    FormatVersionError,
    ImgParquetWarning,
    NotFoundError,
    OptionError,
    SchemaError,
    StorageError,
    UserFunctionError,
)
from imgparquet.petastorm import make_reader

SYNC = {"scheduler": "sync"}
SPLITS = {"train": 0.7, "test": 0.3}


def images(count=60):
    pixels = np.random.default_rng(count).integers(0, 256, (count, 8, 8), np.uint8)
    return ip.from_arrays(id=np.arange(count), image=pixels)


def ids(ds):
    return sorted(ds[:]["id"].tolist())


def files_in(place):
    return place.fs.find(place.path)


def run(*words):
    return shortcuts.run("store", *words, status=None)


@pytest.fixture
def store(tmp_path):
    return ip.FeatureStore(tmp_path / "store")


def test_from_groups_to_split_training_data(place):
    options = place.storage_options
    store = ip.FeatureStore(place.url, storage_options=options)
    store.create_feature_group("images", images(), primary_key="id", description="Raw", **SYNC)
    labels = store.create_feature_group(
        "labels", [{"id": n, "label": n % 3} for n in range(60)], version=4, **SYNC
    )
    source = ip.from_dataset(store.get_feature_group("images")).join(labels, on="id")
    schema = ip.Unischema(
        "Digits",
        [
            ip.UnischemaField("id", np.int64, ()),
            ip.UnischemaField("image", np.uint8, (1, 8, 8)),
            ip.UnischemaField("label", np.int32, ()),
        ],
    )
    reshaped = source.map(lambda row: {**row, "image": row["image"][np.newaxis]})
    store.create_training_dataset("digits", reshaped, schema, splits=SPLITS, **SYNC)

    found = {}
    for split in (None, *SPLITS):
        ds = store.get_training_dataset("digits", split=split)
        found[split] = ids(ds)
        assert ds.schema == schema
        assert ids(ip.open_dataset(ds.url, storage_options=options)) == found[split]
        with make_reader(ds.url, storage_options=options) as reader:
            assert sorted((row.id, row.label) for row in reader) == [(n, n % 3) for n in found[split]]
    assert sorted(found["train"] + found["test"]) == found[None] == list(range(60))
    assert len(found["train"]) > len(found["test"]) > 0

    group, _, training = store.list()
    assert (group["name"], group["description"], group["primary_key"]) == ("images", "Raw", ["id"])
    assert datetime.fromisoformat(group["created"]) <= datetime.now(UTC)
    assert group["statistics"] == ip.describe(store.get_feature_group("images"))
    assert training["splits"]["test"]["rows"] == len(found["test"])
    assert training["sources"] == [
        {"kind": "feature_group", "name": "images", "version": 1, "snapshot": 1},
        {"kind": "feature_group", "name": "labels", "version": 4, "snapshot": 1},
    ]
    stored = b"".join(place.fs.cat_file(path) for path in files_in(place))
    assert not any(options[key].encode() in stored for key in ("endpoint_url", "secret") if key in options)


def test_one_of_two_racing_creators_wins_and_the_other_leaves_nothing(place):
    store = ip.FeatureStore(place.url, storage_options=place.storage_options)
    both_are_writing = threading.Barrier(2)

    def create(creator):
        def rows():
            both_are_writing.wait(60)
            yield {"id": creator}

        try:
            return store.create_feature_group("raced", rows(), statistics=False, **SYNC)
        except AlreadyExistsError:
            return None

    with ThreadPoolExecutor(2) as pool:
        (winner,) = (ds for ds in pool.map(create, [1, 2]) if ds is not None)
    assert ids(store.get_feature_group("raced")) == ids(winner)
    assert len([path for path in files_in(place) if path.endswith(".parquet")]) == 1


def test_the_newest_version_is_the_default_and_none_is_replaced(store):
    for version in (2, 10, 9):
        store.create_feature_group("g", images(version), version=version, statistics=False, **SYNC)
    with pytest.raises(AlreadyExistsError, match="version=11"):
        store.create_feature_group("g", images(), version=2)
    assert (len(store.get_feature_group("g")), len(store.get_feature_group("g", 2))) == (10, 2)
    assert [(entry["version"], entry["statistics"]) for entry in store.list()] == [
        (2, None),
        (9, None),
        (10, None),
    ]
    with pytest.raises(NotFoundError, match=r"no version 3\. It has 10, 9, 2"):
        store.get_feature_group("g", 3)


def interrupt(row):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("source", "options", "error", "words"),
    [
        ([{"id": "a"}, {"id": "b"}, {"id": "a"}], {"primary_key": "id"}, SchemaError, "not unique.*'a'"),
        ([{"id": 0}, {"id": 0}], {"primary_key": "id"}, SchemaError, "not unique"),
        ([{"a": 1, "b": 2}] * 2, {"primary_key": ["a", "b"]}, SchemaError, r"\(1, 2\)"),
        ([{"id": 1}, {"id": None}], {"primary_key": "id"}, SchemaError, "null"),
        ([{"id": 1.0}, {"id": np.nan}], {"primary_key": "id"}, SchemaError, "NaN"),
        (images(), {"primary_key": "image"}, SchemaError, "scalar"),
        (images(), {"primary_key": "ID"}, ColumnError, "'id'"),
        (images().map(lambda row: 1 / 0), {}, UserFunctionError, "ZeroDivision"),
        (images().map(interrupt), {}, KeyboardInterrupt, None),
        (images(), {"mode": "overwrite"}, OptionError, "new version"),
        (images(), {"statistics": {"cluster": False}}, OptionError, "'clusters'"),
        (images(), {"version": 0}, OptionError, "version"),
    ],
)
def test_a_failed_creation_leaves_nothing(local_place, source, options, error, words):
    store = ip.FeatureStore(local_place.url)
    with pytest.raises(error, match=words):
        store.create_feature_group("g", source, **options, **SYNC)
    assert (store.list(), files_in(local_place)) == ([], [])


def test_data_stays_when_the_commits_outcome_is_unknown(store, monkeypatch):
    create = Folder.create

    def lose_the_reply(folder, name, data):
        created = create(folder, name, data)
        if name.endswith("v1.json"):
            raise StorageError("The connection was lost.")
        return created

    monkeypatch.setattr(Folder, "create", lose_the_reply)
    with pytest.raises(StorageError):
        store.create_feature_group("g", images(5), **SYNC)
    assert ids(store.get_feature_group("g")) == [0, 1, 2, 3, 4]


def test_keys_that_differ_are_unique_even_if_their_hashes_are_not(store):
    assert hash(-1) == hash(-2)
    rows = [{"a": -1, "b": "x"}, {"a": -2, "b": "x"}, {"a": -1, "b": "y"}]
    store.create_feature_group("g", rows, primary_key=["a", "b"], statistics={"clusters": False}, **SYNC)
    assert set(store.list()[0]["statistics"]) == {"rows", "columns", "correlation", "findings"}


@pytest.mark.parametrize(
    "name", ["..", "../x", "/x", "a/b", "a\\b", "", ".x", "a\n", "%2e%2e", "x" * 101, None]
)
def test_a_name_cannot_leave_the_store(store, tmp_path, name):
    for attempt in (
        lambda: store.create_feature_group(name, images()),
        lambda: store.create_training_dataset(name, images()),
        lambda: store.create_training_dataset("t", images(), splits={name: 1}),
        lambda: store.get_feature_group(name),
    ):
        with pytest.raises(OptionError, match="cannot be named"):
            attempt()
    assert not list(tmp_path.iterdir())


def test_an_unknown_name_lists_the_near_ones(store):
    for name in ("fashion_images", "labels"):
        store.create_feature_group(name, images(3), statistics=False, **SYNC)
    store.create_training_dataset("set", images(), splits=SPLITS, **SYNC)
    with pytest.raises(NotFoundError, match=r"Did you mean 'fashion_images'\?"):
        store.get_feature_group("Fashion-Image")
    with pytest.raises(NotFoundError, match="It has 'fashion_images', 'labels'"):
        store.get_feature_group("zzz")
    with pytest.raises(NotFoundError, match="use get_feature_group"):
        store.get_training_dataset("labels")
    with pytest.raises(NotFoundError, match="'train', 'test'"):
        store.get_training_dataset("set", split="val")


def test_splits_store_each_row_once_and_keep_an_inputs_rows_together(store):
    twice = images().flat_map(lambda row: [{**row, "copy": 0}, {**row, "copy": 1}])
    whole = store.create_training_dataset("t", twice, splits=SPLITS, partition_by="copy", num_files=3, **SYNC)
    train, test = (store.get_training_dataset("t", split=split) for split in SPLITS)
    assert not set(ids(train)) & set(ids(test))
    assert ids(test.where([("copy", "==", 1)])) == sorted(set(ids(test)))
    counts = duckdb.sql(
        f"select dataset_split, count(*) from '{whole.url}/**/*.parquet' group by 1"
    ).fetchall()
    assert dict(counts) == {"train": len(train), "test": len(test)}
    for ds in (whole, test):
        assert CliRunner().invoke(main, ["verify", ds.url]).exit_code == 0


def test_petastorm_itself_reads_the_whole_and_each_split(store, petastorm_python):
    source = images().map(lambda row: {**row, "parity": row["id"] % 2})
    store.create_training_dataset("t", source, splits=SPLITS, partition_by="parity", petastorm=True, **SYNC)
    parts = [store.get_training_dataset("t", split=split) for split in (None, *SPLITS)]
    script = """if True:
        import sys, petastorm
        for path in sys.argv[1:]:
            with petastorm.make_reader("file://" + path, reader_pool_type="dummy") as reader:
                print(sorted(int(row.id) for row in reader if row.parity == row.id % 2))
    """
    printed = subprocess.check_output([petastorm_python, "-c", script, *(ds.url for ds in parts)], text=True)
    assert [line for line in printed.splitlines() if line.startswith("[")] == [str(ids(ds)) for ds in parts]


def test_split_by_keeps_a_key_in_one_split_and_the_seed_moves_it(store):
    rows = [{"id": n % 30} for n in range(90)]
    for version, seed in enumerate([0, 0, 1], 1):
        store.create_training_dataset(
            "t", rows, version=version, splits=SPLITS, split_by="id", seed=seed, **SYNC
        )
    first, again, other = (ids(store.get_training_dataset("t", version, "test")) for version in (1, 2, 3))
    assert first == sorted(list(set(first)) * 3) == again != other


def test_an_empty_split_warns_and_still_opens(store):
    with pytest.warns(ImgParquetWarning, match="'rare'"):
        store.create_training_dataset("t", images(3), splits={"most": 1 - 1e-9, "rare": 1e-9}, **SYNC)
    assert len(ip.open_dataset(store.get_training_dataset("t", split="rare").url)) == 0


@pytest.mark.parametrize("splits", [{"a": 0.5, "b": 0.6}, {"a": 1.5, "b": -0.5}, {}, [0.5, 0.5], {"a": "1"}])
def test_splits_must_be_fractions_of_one(store, splits):
    with pytest.raises(OptionError, match="add up to 1"):
        store.create_training_dataset("t", images(), splits=splits)


def test_lineage_follows_views_snapshots_splits_and_outside_datasets(store, tmp_path):
    group = store.create_feature_group("g", images(), statistics=False, **SYNC)
    ip.write_dataset([{"id": 60, "image": np.ones((8, 8), np.uint8)}], group.url, mode="append", **SYNC)
    store.create_training_dataset(
        "a", store.get_feature_group("g").where([("id", ">", 9)]), splits=SPLITS, **SYNC
    )
    outside = ip.write_dataset([{"id": n, "weight": 1} for n in range(61)], tmp_path / "outside", **SYNC)
    joined = ip.from_dataset(store.get_training_dataset("a", split="test")).join(outside, on="id")
    store.create_training_dataset("b", joined, **SYNC)
    _, a, b = store.list()
    assert (a["rows"], a["sources"]) == (
        51,
        [{"kind": "feature_group", "name": "g", "version": 1, "snapshot": 2}],
    )
    assert b["sources"] == [
        {"kind": "training_dataset", "name": "a", "version": 1, "split": "test", "snapshot": 1},
        {"kind": "dataset", "url": outside.url, "snapshot": 1},
    ]


def test_a_store_can_be_moved(store, tmp_path):
    store.create_feature_group("g", images(2), **SYNC)
    shutil.move(tmp_path / "store", tmp_path / "moved")
    assert ids(ip.FeatureStore(tmp_path / "moved").get_feature_group("g")) == [0, 1]


@pytest.mark.parametrize(
    ("change", "error"),
    [({"folder": "../elsewhere"}, DamagedDatasetError), ({"format_version": 2}, FormatVersionError)],
)
def test_an_entry_that_cannot_be_trusted_is_named(store, tmp_path, change, error):
    store.create_feature_group("g", images(2), statistics=False, **SYNC)
    file = tmp_path / "store/feature_groups/g/v1.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(error, match=r"g/v1\.json"):
        store.get_feature_group("g")


def test_the_command_lists_and_inspects(store, tmp_path):
    url = tmp_path / "store"
    assert "no feature store" in run(url).stderr
    group = store.create_feature_group("images", images(), description="Red \x1b[31m", **SYNC)
    store.create_training_dataset("digits", group, splits=SPLITS, **SYNC)
    assert json.loads(run(url, "--json").stdout) == store.list()
    assert r"Red \x1b[31m" in run(url).stdout
    assert f"{group[:]['image'].mean():.4g}" in run(url, "images").stdout
    assert "images, version 1, snapshot 1" in run(url, "digits").stdout
    for words, hint in ((["digit"], "Did you mean 'digits'"), (["digits", "--version", 2], "no version 2")):
        result = run(url, *words)
        assert result.exit_code and hint in result.stderr


def test_neither_a_split_nor_its_whole_can_be_overwritten(place):
    store = ip.FeatureStore(place.url, storage_options=place.storage_options)
    with pytest.warns(ImgParquetWarning, match="No row"):
        splits = {"train": 0.7, "test": 0.3 - 1e-7, "empty": 1e-7}
        whole = store.create_training_dataset("digits", images(), splits=splits, **SYNC)
    before = files_in(place)
    for url in (whole.url, *(f"{whole.url}/dataset_split={name}" for name in (*splits, "train/"))):
        with pytest.raises(AlreadyExistsError, match=r"share.* files.*with a new version"):
            ip.write_dataset(images(5), url, mode="overwrite", storage_options=place.storage_options, **SYNC)
    assert files_in(place) == before


@pytest.mark.parametrize(("split", "other"), [("train", None), (None, "train")])
def test_an_append_to_a_split_or_its_whole_warns_and_loses_nothing(tmp_path, split, other):
    store = ip.FeatureStore(tmp_path)
    store.create_training_dataset("digits", images(), splits=SPLITS, **SYNC)
    target, untouched = (store.get_training_dataset("digits", split=name) for name in (split, other))
    with pytest.warns(ImgParquetWarning, match="the whole and its splits disagree"):
        assert len(ip.write_dataset(images(5), target.url, mode="append", **SYNC)) == len(target) + 5
    assert ids(store.get_training_dataset("digits", split=other)) == ids(untouched)
    with pytest.raises(AlreadyExistsError, match="cannot be replaced"):
        ip.write_dataset(images(5), target.url, mode="overwrite", **SYNC)


def test_a_split_is_guarded_behind_a_link_and_free_once_copied(tmp_path):
    store = ip.FeatureStore(tmp_path / "store")
    store.create_training_dataset("digits", images(), splits=SPLITS, **SYNC)
    train = store.get_training_dataset("digits", split="train").url
    (tmp_path / "link").symlink_to(train)
    with pytest.raises(AlreadyExistsError, match="share their files"):
        ip.write_dataset(images(5), tmp_path / "link", mode="overwrite")
    copy = shutil.copytree(train, tmp_path / "dataset_split=train")
    assert len(ip.write_dataset(images(5), copy, mode="overwrite")) == 5
    assert ids(store.get_training_dataset("digits")) == list(range(60))
