"""`imgparquet.petastorm` and `petastorm=True`, without Petastorm. test_petastorm_real.py compares with it."""

import pickle
import threading
from decimal import Decimal
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import imgparquet as ip
from imgparquet import errors
from imgparquet.petastorm import NoDataAvailableError, TransformSpec, make_batch_reader, make_reader
from imgparquet.petastorm.ngram import NGram
from imgparquet.petastorm.predicates import in_lambda, in_set
from imgparquet.petastorm.selectors import SingleIndexSelector

ALL = list(range(50))
ROWS = [
    {
        "id": i,
        "image": np.full((2, 3), i, np.uint16),
        "even": i % 2 == 0,
        "name": f"n{i}",
        "price": Decimal(i) / 4,
    }
    for i in ALL
]
NUMBERS = ["id", "image", "even"]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ours")
    for part in (ROWS[:20], ROWS[20:40], ROWS[40:]):
        ip.write_dataset(part, folder, mode="append", num_files=1, scheduler="sync")
    return folder.as_uri()


def ids(reader):
    return [int(number) for item in reader for number in np.ravel(item.id)]


@pytest.fixture(params=[make_reader, make_batch_reader])
def make(request):
    return request.param


def test_readers_shuffle_by_default_and_a_seed_fixes_the_order(url, make):
    assert sorted(ids(make(url))) == ALL == ids(make(url, shuffle_row_groups=False))
    assert ids(make(url)) != ids(make(url))
    assert ids(make(url, seed=1)) == ids(make(url, seed=1)) != ids(make(url, seed=2))


def test_rows_are_named_tuples_that_pickle(url):
    with make_reader(url, ["name|id", "im"], shuffle_row_groups=False) as reader:
        assert list(reader.schema.fields) == ["id", "name"]
        assert pickle.loads(pickle.dumps(reader.next()))._asdict() == {"id": 0, "name": "n0"}


@pytest.mark.parametrize("count", [2, 3, 7])
def test_shards_are_even_and_disjoint_whatever_their_seeds(url, make, count):
    shards = [ids(make(url, cur_shard=n, shard_count=count, seed=n, num_epochs=2)) for n in range(count)]
    assert sorted(number for shard in shards for number in shard) == sorted(ALL * 2)
    assert max(map(len, shards)) - min(map(len, shards)) <= 2


def test_reset_starts_a_new_order_and_stop_ends_the_threads(url, make):
    before = set(threading.enumerate())
    reader = make(url, seed=0)
    with pytest.raises(NotImplementedError, match="after its last row"):
        reader.reset()
    first = ids(reader)
    reader.reset()
    second = ids(reader)
    assert first != second and sorted(second) == ALL
    endless = make(url, num_epochs=None)
    assert len(list(islice(endless, 120))) == 120
    endless.stop()
    endless.join()
    assert set(threading.enumerate()) <= before
    with pytest.raises(RuntimeError, match="has stopped"):
        next(endless)


def test_predicates_and_filters_may_use_fields_that_are_not_read(url, make):
    options = {"predicate": in_set({"n1", "n2", "n4"}, "name"), "filters": [("even", "=", True)]}
    assert sorted(ids(make(url, ["id"], **options))) == [2, 4]
    assert ids(make(url, predicate=in_lambda(["id"], lambda number: number < 0))) == []


def test_a_transform_may_only_select_fields(url, make):
    reader = make(url, transform_spec=TransformSpec(selected_fields=["name", "id"]))
    assert next(reader)._fields == ("name", "id")


def test_a_transform_that_fails_or_loses_a_field_is_explained(url, make):
    pytest.importorskip("pandas")
    with pytest.raises(errors.UserFunctionError, match="KeyError"):
        next(make(url, transform_spec=TransformSpec(lambda row: row["missing"])))
    with pytest.raises(errors.SchemaError, match="lacks 'new'"):
        next(make(url, transform_spec=TransformSpec(lambda row: row, [("new", np.int64, (), False)])))


def test_a_batch_transform_may_drop_rows(url):
    pytest.importorskip("pandas")
    spec = TransformSpec(lambda frame: frame[frame["id"] > 44])
    (batch,) = make_batch_reader(url, transform_spec=spec, shuffle_row_groups=False)
    assert (batch.id.tolist(), batch.image.shape) == (ALL[45:], (5, 2, 3))


def test_batches_mark_missing_numbers_without_rounding_any(tmp_path):
    pq.write_table(pa.table({"small": [1, None], "huge": [2**60 + 1, None]}), tmp_path / "a.parquet")
    (batch,) = make_batch_reader(tmp_path, shuffle_row_groups=False)
    np.testing.assert_array_equal(batch.small, [1, np.nan])
    assert batch.huge.tolist() == [2**60 + 1, None]


def test_a_list_of_urls_keeps_schema_and_partitions(shared_data):
    folder = shared_data / "spark-written/codecs-petastorm"
    rows = list(make_reader([f"file://{path}" for path in folder.glob("split=val/*.parquet")]))
    assert [(row.split, row.png_rgb.shape) for row in rows] == [("val", (28, 20, 3))] * 8
    assert len(list(make_reader([folder / "split=val", folder / "split=test"]))) == 16
    assert len(list(make_reader([folder]))) == 24


def test_the_disk_cache_fills_from_remote_storage(s3_place, tmp_path):
    ip.write_dataset(ROWS, s3_place.url, storage_options=s3_place.storage_options, scheduler="sync")
    cache = {"cache_type": "local-disk", "cache_location": tmp_path, "cache_size_limit": 10**8}
    reader = make_reader(s3_place.url, storage_options=s3_place.storage_options, **cache)
    assert sorted(ids(reader)) == ALL
    assert any(path.is_file() and path.stat().st_size for path in tmp_path.rglob("*"))
    assert sorted(ids(make_reader(s3_place.path, filesystem=s3_place.fs))) == ALL


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rowgroup_selector": object()}, errors.UnsupportedError, "rowgroup_selector"),
        ({"schema_fields": object()}, errors.UnsupportedError, "NGram"),
        ({"schema_fields": ["ima"]}, errors.OptionError, "No field's whole name matches"),
        ({"schema_fields": ["("]}, errors.OptionError, "not a regular expression"),
        ({"cur_shard": 0}, errors.OptionError, "shard_count"),
        ({"cur_shard": 2, "shard_count": 2}, errors.OptionError, "from 0 to 1"),
        ({"cur_shard": 0, "shard_count": 51}, NoDataAvailableError, "50 rows"),
        ({"num_epochs": 0}, errors.OptionError, "num_epochs"),
        ({"cache_type": "disk"}, errors.OptionError, "local-disk"),
        ({"predicate": len}, errors.OptionError, "PredicateBase"),
    ],
)
def test_bad_options_fail_before_reading(url, options, error, message):
    with pytest.raises(error, match=message):
        make_reader(url, **options)


@pytest.mark.parametrize("feature", [NGram, SingleIndexSelector])
def test_unsupported_features_say_so(feature):
    with pytest.raises(errors.UnsupportedError, match="not supported"):
        feature("a", ["b"])


@pytest.mark.framework
@pytest.mark.parametrize("capacity", [0, 5, 100])
@pytest.mark.parametrize("kind", ["DataLoader", "BatchedDataLoader"])
def test_pytorch_loaders_yield_every_row_on_each_pass(url, make, kind, capacity):
    torch = pytest.importorskip("torch")
    from imgparquet.petastorm import pytorch

    reader = make(url, NUMBERS, shuffle_row_groups=False)
    with getattr(pytorch, kind)(reader, batch_size=8, shuffling_queue_capacity=capacity) as loader:
        for _ in range(2):
            batches = list(loader)
            assert [len(batch["id"]) for batch in batches] == [8] * 6 + [2]
            numbers, images, evens = (torch.cat([batch[name] for batch in batches]) for name in NUMBERS)
            assert sorted(numbers.tolist()) == ALL
            assert (numbers.tolist() == ALL) == (capacity == 0)
            assert images[:, 0, 0].tolist() == numbers.tolist()
            assert (images.dtype, evens.dtype) == (torch.int32, torch.uint8)
    assert reader.stopped


@pytest.mark.framework
def test_only_the_row_loader_passes_text_and_decimals_on(url):
    pytest.importorskip("torch")
    from imgparquet.petastorm.pytorch import BatchedDataLoader, DataLoader

    batch = next(iter(DataLoader(make_reader(url, shuffle_row_groups=False), 2)))
    assert (batch["name"], batch["price"]) == (["n0", "n1"], [0, Decimal("0.25")])
    with pytest.raises(TypeError, match="'name' holds"):
        next(iter(BatchedDataLoader(make_reader(url))))


@pytest.mark.framework
def test_a_tensorflow_dataset_has_static_shapes_and_repeats(url, make):
    tf = pytest.importorskip("tensorflow")
    from imgparquet.petastorm.tf_utils import make_petastorm_dataset

    with make(url, shuffle_row_groups=False) as reader:
        dataset = make_petastorm_dataset(reader)
        dataset = dataset.unbatch() if reader.batched_output else dataset
        assert dataset.element_spec.image == tf.TensorSpec((2, 3), tf.int32)
        rows = list(dataset.repeat(2).map(lambda row: (row.id, row.name, row.price)).as_numpy_iterator())
    assert [row[0] for row in rows] == ALL * 2
    assert rows[1] == (1, b"n1", b"0.25")


@pytest.mark.parametrize(
    ("field", "partition_by", "message"),
    [
        (ip.UnischemaField("a b", np.int64, ()), None, "identifier"),
        (ip.UnischemaField("class", np.int64, ()), None, "identifier"),
        (ip.UnischemaField("a", np.float16, ()), None, "float16"),
        (ip.UnischemaField("a", "datetime64[ns]", ()), None, "microseconds"),
        (ip.UnischemaField("a", np.uint8, (2, 2, 4), ip.CompressedImageCodec()), None, r"not \(2, 2, 4\)"),
        (ip.UnischemaField("a", np.uint8, (2, 2, 3), ip.ImageFileCodec()), None, "original files"),
        (ip.UnischemaField("a", np.bool_, ()), ["a"], "boolean folder"),
    ],
)
def test_a_schema_that_petastorm_cannot_read_is_refused_before_the_build(
    tmp_path, field, partition_by, message
):
    schema = ip.Unischema("Rows", [ip.UnischemaField("id", np.int64, ()), field])
    rows = iter(ROWS)
    with pytest.raises(errors.SchemaError, match=message):
        ip.write_dataset(rows, tmp_path / "out", schema, partition_by=partition_by, petastorm=True)
    assert not (tmp_path / "out").exists()


def test_original_files_are_refused_for_petastorm(tmp_path, photos):
    with pytest.raises(errors.SchemaError, match="original files"):
        ip.write_dataset(ip.from_images(photos, store="original"), tmp_path / "out", petastorm=True)


@pytest.mark.parametrize("value", ["007", "a/b"])
def test_partition_values_that_petastorm_would_misread_are_named(tmp_path, value):
    with pytest.warns(errors.ImgParquetWarning, match=value):
        ip.write_dataset(
            [{"id": 1, "k": value}], tmp_path, partition_by=["k"], petastorm=True, scheduler="sync"
        )


def test_an_overwrite_without_the_option_leaves_no_stale_metadata(tmp_path):
    ip.write_dataset(ROWS, tmp_path, petastorm=True, scheduler="sync")
    assert (tmp_path / "_common_metadata").exists()
    ip.write_dataset(ROWS, tmp_path, mode="overwrite", scheduler="sync")
    assert not (tmp_path / "_common_metadata").exists()
