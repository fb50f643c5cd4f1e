"""After each step of a random history, the dataset and all that it keeps equal lists of dicts."""

import os
import tempfile
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support.edited import SYNC, column, contents, globbed, plain
from support.shortcuts import write

import imgparquet as ip
from imgparquet.errors import ConflictError, NotFoundError

FRACTIONS = {"train": 0.5, "val": 0.5}
MOST_ROWS = 512
picks = st.lists(st.integers(0, 99), min_size=1, max_size=3)
names = st.sampled_from(["cat", "dog", "owl", "fox"])


def made(key):
    """A row whose bytes and path occur in no other."""
    image = np.random.default_rng(key).integers(0, 256, 24, np.uint8)
    return {"key": key, "path": f"photo-{key:04d}.jpg", "image": image.tolist(), "label": "cat"}


@cache
def training_ids():
    """The split of a dataset that was never edited, where a row's id is its position."""
    with tempfile.TemporaryDirectory() as folder:
        return set(
            column(write(ip.from_arrays(id=np.arange(MOST_ROWS)), folder).split(FRACTIONS)["train"], "id")
        )


@dataclass
class State:
    rows: list = field(default_factory=list)
    added: list = field(default_factory=list)
    folded: list = field(default_factory=list)
    deleted: set = field(default_factory=set)


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scratch = tempfile.TemporaryDirectory()
        self.url = self.scratch.name
        self.state, self.kept, self.ended, self.tags = State(), {}, set(), {}
        self.id_of, self.purged, self.keys, self.next_id = {}, set(), 0, 0

    def teardown(self):
        self.scratch.cleanup()

    def committed(self, ds):
        self.ds = ds
        self.kept[ds.snapshot] = deepcopy(self.state)

    def end(self, numbers):
        self.ended |= set(numbers)
        self.kept = {number: state for number, state in self.kept.items() if number not in self.ended}

    def picked(self, ds, picks):
        keys = column(ds, "key")
        positions = [pick % len(keys) for pick in picks]
        return ds.subset(positions), [keys[position] for position in positions]

    def add_rows(self, keys, new, **options):
        rows = [made(key) | {"image": np.array(made(key)["image"], np.uint8), "label": 0} for key in keys]
        ds = write(rows, self.url, row_group_mb=400 / 2**20, **options)
        self.state.rows += [made(key) | dict.fromkeys(self.state.added + self.state.folded) for key in new]
        for key in new:
            self.id_of[key], self.next_id = self.next_id, self.next_id + 1
        self.committed(ds)

    @initialize(partitioned=st.booleans(), petastorm=st.sampled_from([False, False, True]))
    def create(self, partitioned, petastorm):
        self.partitioned, self.petastorm, self.keys = partitioned, petastorm, 8
        label = ip.UnischemaField("label", np.int64, (), classes=["cat"])
        options = {"partition_by": "label" if partitioned else None, "petastorm": petastorm, "num_files": 2}
        self.add_rows(range(8), range(8), schema=[label], **options)

    @rule(count=st.integers(0, 3))
    def append_what_is_new(self, count):
        known = sorted({row["key"] for row in self.state.rows} | self.state.deleted | self.purged)
        new = range(self.keys, self.keys + count)
        self.keys += count
        self.add_rows([*known, *new], new, mode="append", skip_existing=True, num_files=1)

    @precondition(lambda self: self.state.rows)
    @rule(picks=picks)
    def delete(self, picks):
        view, keys = self.picked(self.ds, picks)
        self.state.rows = [row for row in self.state.rows if row["key"] not in keys]
        self.state.deleted |= set(keys)
        self.committed(ip.delete_rows(view, **SYNC))

    @precondition(lambda self: self.state.rows)
    @rule(picks=picks, name=names, which=st.integers(0, 3))
    def update(self, picks, name, which):
        view, keys = self.picked(self.ds, picks)
        extra = (self.state.added + self.state.folded)[:1]
        values = dict.fromkeys(extra, -which) if which else {}
        values |= {"label": name} if which < 2 or not extra else {}
        self.state.rows = [row | values if row["key"] in keys else row for row in self.state.rows]
        self.committed(ip.update_rows(view, values, **SYNC))

    @precondition(lambda self: self.state.rows)
    @rule(picks=st.none() | picks, name=st.sampled_from("ab"), computed=st.booleans())
    def add_or_drop_a_column(self, picks, name, computed):
        state = self.state
        for holder in (holder for holder in (state.added, state.folded) if name in holder):
            holder.remove(name)
            state.rows = [{key: value for key, value in row.items() if key != name} for row in state.rows]
            return self.committed(ip.drop_columns(self.ds, name, **SYNC))
        view, keys = self.picked(self.ds, picks or range(len(self.ds)))
        values = (lambda batch: {name: batch["key"] * 3}) if computed else {name: [key * 3 for key in keys]}
        (state.folded if self.petastorm else state.added).append(name)
        state.rows = [row | {name: row["key"] * 3 if row["key"] in keys else None} for row in state.rows]
        self.committed(ip.add_columns(view, values, batch_size=2, **SYNC))

    @rule()
    def compact(self):
        before = self.keys_by_partition()
        self.state.added, self.state.folded = [], self.state.folded + self.state.added
        self.committed(ip.compact(self.ds, **SYNC))
        assert self.keys_by_partition() == before

    def keys_by_partition(self):
        pairs = zip(column(self.ds, "label"), column(self.ds, "key"), strict=True)
        return sorted(pairs, key=lambda pair: pair[0] * self.partitioned)

    @rule(name=st.sampled_from(["x", "y"]), pick=st.integers(0, 99))
    def tag_or_free(self, name, pick):
        if self.tags.pop(name, None):
            ip.tag(self.ds, name, remove=True)
        else:
            self.tags[name] = sorted(self.kept)[pick % len(self.kept)]
            ip.tag(ip.open_dataset(self.url, snapshot=self.tags[name]), name)
        self.committed(ip.open_dataset(self.url))

    @rule(pick=st.integers(0, 99))
    def restore(self, pick):
        number = sorted(self.kept)[pick % len(self.kept)]
        self.state = deepcopy(self.kept[number])
        self.committed(ip.restore(ip.open_dataset(self.url, snapshot=number)))

    @rule(ends_history=st.booleans())
    def vacuum(self, ends_history):
        ip.vacuum(self.ds, older_than=0, keep_history=0 if ends_history else None)
        if ends_history:
            self.end(self.kept.keys() - {self.ds.snapshot, *self.tags.values()})
        self.committed(ip.open_dataset(self.url))

    @rule(pick=st.integers(0, 99), picks=picks)
    def purge(self, pick, picks):
        number = sorted(self.kept)[pick % len(self.kept)]
        if not self.kept[number].rows:
            return
        view, keys = self.picked(ip.open_dataset(self.url, snapshot=number), picks)
        holders = [n for n, state in self.kept.items() if any(row["key"] in keys for row in state.rows)]
        if set(holders) & set(self.tags.values()):
            with pytest.raises(ConflictError, match="tag"):
                ip.delete_rows(view, purge=True, **SYNC)
            return
        self.state.rows = [row for row in self.state.rows if row["key"] not in keys]
        self.purged |= set(keys)
        self.end(holders)
        self.committed(ip.delete_rows(view, purge=True, **SYNC))

    @invariant()
    def every_snapshot_that_is_kept_has_its_rows_and_their_split(self):
        assert ip.open_dataset(self.url).snapshot == self.ds.snapshot
        for wanted, number in {**{number: number for number in self.kept}, **self.tags}.items():
            ds, expected = ip.open_dataset(self.url, snapshot=wanted), self.kept[number].rows
            batch = {name: list(map(plain, values)) for name, values in ds[:].items()}
            batch["label"] = [ds.classes[label] for label in batch["label"]]
            rows = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
            assert (sorted(rows, key=lambda row: row["key"]) if self.partitioned else rows) == expected
        assert set(column(self.ds.split(FRACTIONS)["train"], "key")) == {
            row["key"] for row in self.state.rows if self.id_of[row["key"]] in training_ids()
        }
        for number in self.ended:
            with pytest.raises(NotFoundError):
                ip.open_dataset(self.url, snapshot=number)

    @invariant()
    def a_glob_sees_the_rows_and_only_the_folded_columns(self):
        others = self.state.folded
        found = globbed(self.url, "key", "path", "label", "image", "* EXCLUDE (key, path, label)")
        assert [
            (key, path, self.ds.classes[label], list(image[-24:])) for key, path, label, image, *_ in found
        ] == [(row["key"], row["path"], row["label"], row["image"]) for row in self.state.rows]
        assert [row[5:] for row in found] == [tuple(row[name] for name in others) for row in self.state.rows]

    @invariant()
    def a_purged_row_is_nowhere(self):
        files = contents(self.url) if self.purged else {}
        for row in map(made, self.purged):
            traces = (row["path"].encode(), bytes(row["image"]))
            assert not [name for name, data in files.items() if any(trace in data for trace in traces)]


@pytest.mark.slow
def test_any_history_agrees_with_lists_of_dicts(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    examples = int(os.environ.get("IMGPARQUET_HISTORIES", "15"))
    limits = settings(max_examples=examples, stateful_step_count=16, suppress_health_check=list(HealthCheck))
    run_state_machine_as_test(History, settings=limits)
