"""What tests/formats/first-release holds, and the script that wrote it.

It was run once, with release 673b53b on the path: python tests/support/first_release.py tests/formats/first-release
Running it with later code would defeat the tests.
"""

import json
import os
import sys
from itertools import islice
from pathlib import Path

import numpy as np

import imgparquet as ip

ROWS = 48
SHUFFLED = {"shuffle": True, "seed": 7, "window_mb": 0.005}
# Each has the view that it reads, a reader's options, and the batches taken before the state was saved.
READINGS = {
    "in order": (lambda ds: ds, {}, 3),
    "shuffled": (lambda ds: ds, SHUFFLED | {"epochs": 2}, 3),
    "second epoch": (lambda ds: ds, SHUFFLED | {"epochs": 2}, 14),
    "one of three ranks": (lambda ds: ds, SHUFFLED | {"rank": 1, "world_size": 3}, 2),
    "where": (lambda ds: ds.where([("label", "==", 1)]).select("id"), SHUFFLED, 2),
    "split": (lambda ds: ds.split({"train": 0.75, "val": 0.25}, seed=3)["train"], SHUFFLED, 2),
    "subset": (lambda ds: ds.subset([40, 3, 3, *range(10, 30)]), SHUFFLED, 2),
}


def image_of(number):
    return (np.arange(12).reshape(2, 2, 3) + number).astype(np.uint8)


def digits(count=ROWS):
    ids = np.arange(count)
    return ip.from_arrays(id=ids, image=np.stack([image_of(number) for number in ids]), label=ids % 2)


def create_training_dataset(store, version):
    source = ip.from_dataset(store.get_feature_group("digits", 1))
    splits = {"train": 0.75, "test": 0.25}
    return store.create_training_dataset("parity", source, version=version, splits=splits, num_files=1)


def append(folder, ids):
    source = ip.from_arrays(id=ids)
    return ip.write_dataset(source, folder, mode="append", resume=True, num_files=2, scheduler="sync")


def ids_of(batches):
    return [number for batch in batches for number in np.asarray(batch["id"]).tolist()]


def write_store(folder):
    store = ip.FeatureStore(folder)
    small_groups = {"num_files": 2, "row_group_mb": 0.0004}
    store.create_feature_group("digits", digits(), description="Größe 2×2", primary_key="id", **small_groups)
    store.create_feature_group("digits", digits(4), version=2, statistics=False, num_files=1)
    create_training_dataset(store, 1)
    return store


def reader_states(ds):
    for name, (view_of, options, taken) in READINGS.items():
        with view_of(ds).reader(batch_size=4, **options) as reader:
            list(islice(reader, taken))
            yield name, {"state": reader.state_dict(), "unread": ids_of(reader)}


def loader_state(ds):
    from imgparquet.torch import loader

    train = loader(ds, batch_size=4, num_workers=2, **SHUFFLED)
    train.set_epoch(1)
    batches = iter(train)
    read = ids_of(islice(batches, 5))
    return {"state": train.state_dict(), "read": read, "unread": ids_of(batches), "next epoch": ids_of(train)}


def write_builds(folder):
    """Commit one append, and stop a second after the first of its two tasks."""
    from support.faults import is_receipt, kill

    append(folder, [0, 1])
    kill(lambda: append(folder, [2, 3]), is_receipt, 1)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    written = write_store("store")
    group = written.get_feature_group("digits", 1)
    recorded = {
        "readers": dict(reader_states(group)),
        "loader": loader_state(group),
        "test split": ids_of([written.get_training_dataset("parity", split="test")[:]]),
        "statistics": written.list()[0]["statistics"],
    }
    Path("recorded.json").write_text(json.dumps(recorded) + "\n")
    write_builds("builds")
