import json
import os
import subprocess
import sys
from decimal import Decimal
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.sample_images import saved
from support.services import free_port

import imgparquet as ip
from imgparquet.errors import ImgParquetWarning, OptionError, SchemaError

SHUFFLED = {"batch_size": 16, "shuffle": True, "seed": 1}


@pytest.fixture
def tf():
    return pytest.importorskip("tensorflow")


@pytest.fixture
def dataset(tf):
    return ip.tensorflow.dataset


@pytest.fixture
def ds(tmp_path):
    labels = np.arange(40) % 2
    images = np.eye(2, dtype=np.float32)[labels].reshape(40, 2, 1)
    source = ip.from_arrays(id=np.arange(40), image=images, label=labels)
    return ip.write_dataset(source, tmp_path / "ds", scheduler="sync")


@pytest.fixture
def varied(tmp_path):
    rows = [
        {
            "image": np.full((n + 1, 3 - n, 3), n, np.uint8),
            "boxes": np.ones((n, 4), np.float32),
            "words": np.array(["é"] * (n + 1)),
            "name": f"é{n}",
            "raw": b"a\0",
            "day": np.datetime64(n, "D"),
            "price": Decimal("1.5"),
            "age": n or None,
        }
        for n in range(3)
    ]
    return ip.write_dataset(rows, tmp_path / "varied", scheduler="sync")


def ids(batches):
    return [np.asarray(batch["id"]).tolist() for batch in batches]


@pytest.mark.parametrize(
    ("options", "leading", "length"),
    [
        ({}, [], 40),
        ({"batch_size": 16}, [None], 3),
        ({"batch_size": 8}, [8], 5),
        ({"batch_size": 16, "drop_last": True, "epochs": 2}, [16], 4),
        ({"batch_size": 8, "rank": 1, "world_size": 3}, [None], 2),
    ],
)
def test_shapes_and_cardinality_are_static(tf, dataset, ds, options, leading, length):
    data = dataset(ds, **options)
    assert data.element_spec["image"] == tf.TensorSpec([*leading, 2, 1], tf.float32)
    assert len(data) == length
    np.testing.assert_equal(list(data.as_numpy_iterator()), list(ds.reader(**options)))


def test_each_pass_is_the_next_epoch(tf, dataset, ds):
    data, expected = dataset(ds, **SHUFFLED), ids(ds.reader(epochs=3, **SHUFFLED))
    assert ids(data) + ids(data.repeat(2)) == expected
    endless = dataset(ds, epochs=None, **SHUFFLED)
    assert endless.cardinality() == tf.data.INFINITE_CARDINALITY
    assert ids(islice(endless, 9)) == expected


@pytest.mark.parametrize(("consumed", "batches_left"), [(1, 3), (16, 2)])
def test_a_state_gives_what_is_left(dataset, ds, consumed, batches_left):
    reader = ds.reader(batch_size=consumed, shuffle=True, seed=1)
    next(reader)
    data = dataset(ds, state=reader.state_dict(), **SHUFFLED)
    assert len(data) == batches_left
    assert np.concatenate(ids(data)).tolist() == np.concatenate(ids(reader)).tolist()
    with pytest.warns(ImgParquetWarning, match="only what was left"):
        ids(data)


def test_keras_learns_from_it(tf, dataset, ds):
    data = dataset(ds, **SHUFFLED).map(lambda batch: (batch["image"], batch["label"]))
    model = tf.keras.Sequential([tf.keras.layers.Flatten(), tf.keras.layers.Dense(2, "softmax")])
    model.compile(tf.keras.optimizers.SGD(2.0), "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(data, epochs=4, verbose=0, shuffle=False).history
    assert history["accuracy"][-1] == 1
    assert model.optimizer.iterations == 12


def test_varying_shapes_are_ragged_and_text_is_bytes(dataset, varied):
    complete = varied.select([name for name in varied.schema.fields if name != "age"])
    data = dataset(complete, batch_size=3)
    assert data.element_spec["image"].shape.as_list() == [3, None, None, 3]
    (batch,) = data
    for name in ("image", "boxes"):
        assert batch[name].to_list() == [value.tolist() for value in varied[:][name]]
    assert batch["words"].to_list()[1] == ["é".encode()] * 2
    assert batch["name"][2] == "é2".encode()
    assert batch["raw"].numpy()[0] == b"a\0"
    assert batch["day"].numpy().tolist() == [0, 1, 2]
    assert Decimal(batch["price"].numpy()[0].decode()) == Decimal("1.5")
    assert [row["boxes"].shape for row in dataset(complete)] == [(0, 4), (1, 4), (2, 4)]


@pytest.mark.parametrize("batch_size", [None, 3])
def test_a_transform_sets_the_shapes(tf, dataset, varied, batch_size):
    def transform(row, rng):
        return {
            "pixel": row["image"][0, 0] / np.float32(2),
            "boxes": row["boxes"],
            "name": row["name"],
            "n": 1,
        }

    data = dataset(varied, batch_size=batch_size, transform=transform)
    leading = [3] if batch_size else []
    assert data.element_spec["pixel"] == tf.TensorSpec([*leading, 3], tf.float32)
    assert data.element_spec["boxes"].shape.as_list() == [*leading, None, 4]
    assert np.ravel([step["pixel"] for step in data]).tolist() == [0] * 3 + [0.5] * 3 + [1] * 3


def test_what_fits_no_tensor_is_named(tf, dataset, ds, varied):
    with pytest.raises(tf.errors.OpError, match="Column 'age' holds None"):
        list(dataset(varied, batch_size=3))
    with pytest.raises(SchemaError, match="'x' that make no tensor"):
        dataset(ds, transform=lambda row, rng: {"x": {}})
    with pytest.raises(tf.errors.OpError, match=r"\(2,\) for 'x', but the first rows made it float64 \(1,\)"):
        list(dataset(ds, transform=lambda row, rng: {"x": np.zeros(1 + row["id"] // 39)}))
    with pytest.raises(OptionError, match="no option 'num_workers'"):
        dataset(ds, num_workers=2)


@pytest.mark.slow
@pytest.mark.usefixtures("tf")
def test_a_program_that_leaves_an_endless_loop_exits(ds):
    program = (
        "import sys, imgparquet as ip\n"
        "data = ip.tensorflow.dataset(ip.open_dataset(sys.argv[1]), epochs=None, transform=lambda row, rng: row)\n"
        "running = iter(data.prefetch(2))\n"
        "print(int(next(running)['id']))\n"
    )
    assert subprocess.check_output([sys.executable, "-c", program, ds.url], timeout=120).split() == [b"0"]


def test_a_crop_gives_varying_images_a_static_shape(tf, dataset, varied):
    options = {"batch_size": 3, "crop": ip.RandomResizedCrop(4, flip=0.5)}
    view = varied.select(["image", "boxes"])
    for transform in (None, lambda row, rng: row):
        data = dataset(view, transform=transform, **options)
        assert data.element_spec["image"] == tf.TensorSpec([3, 4, 4, 3], tf.uint8)
        assert np.array_equal(next(iter(data))["image"], next(view.reader(**options))["image"])


def test_lists_of_images_that_can_differ_in_size_are_left_out(dataset, tmp_path):
    small, large = ({"bytes": saved(np.zeros((side, side, 3), "u1"), "PNG"), "path": None} for side in (4, 5))
    pq.write_table(pa.table({"id": [0, 1], "images": [[small, large], [small]]}), tmp_path / "0.parquet")
    ds = ip.open_dataset(tmp_path)
    with pytest.warns(ImgParquetWarning, match="is left out"):
        data = dataset(ds)
    assert [row["id"] for row in data] == [0, 1]


@pytest.mark.slow
@pytest.mark.usefixtures("tf")
def test_two_workers_of_a_strategy_read_every_row_once(ds):
    program = (
        "import sys, imgparquet as ip, tensorflow as tf\n"
        "strategy = tf.distribute.MultiWorkerMirroredStrategy()\n"
        "ds, rank = ip.open_dataset(sys.argv[1]), int(sys.argv[2])\n"
        "data = ip.tensorflow.dataset(ds, batch_size=4, rank=rank, world_size=2)\n"
        "for batch in strategy.experimental_distribute_dataset(data):\n"
        "    print(*strategy.experimental_local_results(batch['id'])[0].numpy())\n"
        "strategy.reduce('sum', strategy.run(lambda: tf.ones(1)), None)\n"
    )
    cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", program, ds.url, str(rank)],
            stdout=subprocess.PIPE,
            env=os.environ
            | {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})},
        )
        for rank in range(2)
    ]
    try:
        seen = [int(row) for worker in workers for row in worker.communicate(timeout=200)[0].split()]
    finally:
        for worker in workers:
            worker.kill()
    assert sorted(seen) == list(range(40))


def test_a_weighted_mix_has_the_readers_rows_and_length(dataset, ds):
    mix = ip.concat({"few": ds.subset([0, 1]), "many": ds})
    options = SHUFFLED | {"balance": "source", "shares": {"few": 3, "many": 1}, "epoch_rows": 64}
    made = dataset(mix, **options)
    batches = [*made.as_numpy_iterator(), *made.as_numpy_iterator()]
    assert len(made) == 4 and sum(list(batch["source"]).count(b"few") for batch in batches) == 96
    assert [b["id"].tolist() for b in batches] == [b["id"].tolist() for b in mix.reader(epochs=2, **options)]
