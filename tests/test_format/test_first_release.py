"""What the first release stored still opens and resumes: readers' states, a feature store and builds."""

import json
import shutil
from itertools import islice

import numpy as np
import pytest
from support import TESTS
from support.faults import staged_by
from support.first_release import (
    READINGS,
    ROWS,
    SHUFFLED,
    append,
    create_training_dataset,
    digits,
    ids_of,
    image_of,
)

import imgparquet as ip
from imgparquet.errors import AlreadyExistsError, ImgParquetWarning

STORED = TESTS / "formats/first-release"
RECORDED = json.loads((STORED / "recorded.json").read_text())


@pytest.fixture
def store(tmp_path):
    return ip.FeatureStore(shutil.copytree(STORED / "store", tmp_path / "store"))


@pytest.fixture
def ds(store):
    return store.get_feature_group("digits", 1)


@pytest.mark.parametrize("name", READINGS)
def test_a_readers_state_gives_the_rows_that_it_had_left(ds, name):
    (view_of, options, taken), recorded = READINGS[name], RECORDED["readers"][name]
    assert ids_of(view_of(ds).reader(batch_size=4, state=recorded["state"], **options)) == recorded["unread"]
    with view_of(ds).reader(batch_size=4, **options) as reader:
        list(islice(reader, taken))
        assert reader.state_dict() == recorded["state"]


def test_a_state_resumes_at_another_world_size(ds):
    state = RECORDED["readers"]["one of three ranks"]["state"]
    before = [islice(ds.reader(batch_size=4, rank=rank, world_size=3, **SHUFFLED), 2) for rank in range(3)]
    after = [ds.reader(batch_size=3, rank=rank, world_size=2, state=state) for rank in range(2)]
    assert sorted(number for batches in before + after for number in ids_of(batches)) == list(range(ROWS))


@pytest.mark.framework
@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_loaders_state_finishes_its_epoch_and_goes_on_to_the_next(ds, num_workers):
    pytest.importorskip("torch")
    recorded = RECORDED["loader"]
    train = ip.torch.loader(ds, batch_size=4, num_workers=num_workers, **SHUFFLED)
    train.load_state_dict(recorded["state"])
    assert sorted(recorded["read"] + recorded["unread"]) == list(range(ROWS))
    assert ids_of(train) == recorded["unread"]
    assert ids_of(train) == recorded["next epoch"]


@pytest.mark.framework
def test_tensorflow_resumes_from_a_loaders_state(ds):
    pytest.importorskip("tensorflow")
    recorded = RECORDED["loader"]
    assert ids_of(ip.tensorflow.dataset(ds, batch_size=4, state=recorded["state"])) == recorded["unread"]


def test_a_feature_store_lists_all_that_it_was_given(store):
    first, second, parity = store.list()
    assert (first["description"], first["primary_key"], first["rows"]) == ("Größe 2×2", ["id"], ROWS)
    assert first["statistics"] == RECORDED["statistics"]
    assert (second["name"], second["version"], second["statistics"]) == ("digits", 2, None)
    assert parity["sources"] == [{"kind": "feature_group", "name": "digits", "version": 1, "snapshot": 1}]
    assert {name: split["rows"] for name, split in parity["splits"].items()} == {"train": 32, "test": 16}


def test_each_version_and_split_of_a_feature_store_opens_whole(store, ds):
    test = RECORDED["test split"]
    train = [number for number in range(ROWS) if number not in test]
    for opened, ids in [
        (ds, list(range(ROWS))),
        (store.get_feature_group("digits"), [0, 1, 2, 3]),
        (store.get_training_dataset("parity", split="train"), train),
        (store.get_training_dataset("parity", split="test"), test),
        (store.get_training_dataset("parity"), test + train),
    ]:
        expected = [{"id": number, "image": image_of(number), "label": number % 2} for number in ids]
        np.testing.assert_equal(list(opened.reader(verify=True)), expected)


def test_a_feature_store_takes_new_versions_and_keeps_its_old_ones(store):
    create_training_dataset(store, 2)
    assert ids_of([store.get_training_dataset("parity", 2, "test")[:]]) == RECORDED["test split"]
    with pytest.raises(AlreadyExistsError):
        create_training_dataset(store, 1)
    with pytest.raises(AlreadyExistsError):
        ip.write_dataset(digits(1), store.get_training_dataset("parity", 1, "test").url, mode="overwrite")


def test_a_committed_build_is_known_and_an_unfinished_one_is_finished(tmp_path):
    folder = shutil.copytree(STORED / "builds", tmp_path / "builds")
    with pytest.warns(ImgParquetWarning, match="Nothing was written"):
        assert len(append(folder, [0, 1])) == 2
    assert staged_by(lambda: append(folder, [2, 3])) == 1
    assert ip.open_dataset(folder)[:]["id"].tolist() == [0, 1, 2, 3]
