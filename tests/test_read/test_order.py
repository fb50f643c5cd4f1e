import json
import warnings
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support.numbered_datasets import assert_whole, ids_of, write_numbered, write_rows

import imgparquet as ip
from imgparquet import errors
from imgparquet._read.dataset import plan_of
from imgparquet._read.order import Draw, Window
from imgparquet._read.plan import Plan
from imgparquet._read.reader import stream

pytestmark = pytest.mark.filterwarnings("ignore:.*poorly mixed")

VIEWS = {
    "all": lambda ds: ds,
    "where": lambda ds: ds.where([("label", "in", [0, 3])]),
    "split": lambda ds: ds.split({"a": 0.7, "b": 0.3})["a"],
    "reordered": lambda ds: ds.subset(np.random.default_rng(0).permutation(len(ds))[1:]),
    "empty": lambda ds: ds.subset([]),
}


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("order")
    return [
        write_numbered(folder / "tiny", 3),
        write_numbered(folder / "one-group", 37),
        write_numbered(folder / "groups", 61, per_group=6, num_files=3),
        write_numbered(folder / "partitioned", 48, per_group=7, partition_by=["label"]),
    ]


@pytest.fixture(scope="module")
def ds(layouts):
    return layouts[2]


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    """Four row groups of six rows."""
    url = tmp_path_factory.mktemp("golden") / "ds"
    ip.write_dataset(ip.from_arrays(id=np.arange(24)), url, num_files=4, scheduler="sync")
    return ip.open_dataset(url)


def test_the_order_never_changes(golden):
    def order(state=None, **options):
        state = {**golden.reader(shuffle=True, seed=7).state_dict(), "window": 24, **(state or {})}
        return ids_of(golden.reader(state=state, **options))

    assert order() == [9, 17, 4, 7, 23, 22, 6, 20, 18, 2, 0, 14, 3, 1, 12, 13, 8, 15, 19, 10, 5, 11, 21, 16]
    assert order({"epoch": 1, "window": 12}, epochs=2) == [
        7,
        11,
        22,
        9,
        10,
        6,
        19,
        21,
        18,
        8,
        20,
        23,
        12,
        14,
        1,
        4,
        2,
        0,
        3,
        5,
        13,
        15,
        17,
        16,
    ]
    assert order(rank=1, world_size=3) == [12, 13, 15, 16, 9, 7, 6, 8]
    assert order({"consumed": [[3, 2]]}, rank=1, world_size=2) == [10, 20, 7, 6, 11, 18, 19, 8, 21]
    assert ids_of(golden.split({"a": 0.7, "b": 0.3}, seed=7)["b"]) == [6, 14, 21, 23]


def test_seeds_and_epochs_do_not_overlap(ds):
    orders = [ids_of(ds.reader(shuffle=True, seed=seed, epochs=2)) for seed in (0, 1, -1, 2**63)]
    assert len({tuple(order[start : start + 61]) for order in orders for start in (0, 61)}) == 8


def test_the_order_depends_on_nothing_else(ds):
    expected = ids_of(ds.reader(shuffle=True, window_mb=0.01))
    for options in ({"batch_size": 7}, {"threads": 0}, {"threads": 5, "transform": lambda row, rng: row}):
        assert ids_of(ds.select("id").reader(shuffle=True, window_mb=0.01, **options)) == expected


@settings(max_examples=120)
@given(
    layout=st.integers(0, 3),
    view=st.sampled_from(list(VIEWS)),
    batch_size=st.none() | st.integers(1, 9),
    world_size=st.integers(1, 5),
    epochs=st.integers(1, 3),
    uneven_ranks=st.sampled_from(["drop", "pad", "exact"]),
    shuffle=st.booleans(),
    drop_last=st.booleans(),
    window_mb=st.sampled_from([0.001, 0.008, 512]),
    stop=st.integers(0, 25),
)
def test_ranks_share_each_epoch_and_resume_where_they_stopped(layouts, layout, view, stop, **options):
    ds = VIEWS[view](layouts[layout]).select("id")
    world_size, uneven, step_rows = options["world_size"], options["uneven_ranks"], options["batch_size"] or 1
    if uneven == "exact" and world_size > 1:
        options["epochs"] = 1
    everything, by_rank, states = ids_of(ds), [], []
    for rank in range(world_size):
        reader = ds.reader(rank=rank, threads=0, **options)
        length, head = len(reader), [ids_of([step]) for step in islice(reader, stop)]
        states.append(json.dumps(reader.state_dict()))
        assert len(reader) == length - len(head)
        tail = [ids_of([step]) for step in reader]
        assert len(head + tail) == length
        resumed = ds.reader(rank=rank, threads=0, state=json.loads(states[0]), **options)
        assert len(resumed) == len(tail) and [ids_of([step]) for step in resumed] == tail
        by_rank.append(head + tail)

    assert len(set(states)) == 1
    if uneven != "exact":
        assert len({tuple(map(len, steps)) for steps in by_rank}) == 1
    each, extra = divmod(len(ds), world_size)
    sizes = [
        each + {"drop": 0, "pad": extra > 0, "exact": rank < extra}[uneven] for rank in range(world_size)
    ]
    sizes = [size - size % step_rows * options["drop_last"] for size in sizes]
    for epoch in range(options["epochs"]):
        seen = []
        for steps, size in zip(by_rank, sizes, strict=True):
            per_epoch = len(steps) // options["epochs"]
            own = steps[epoch * per_epoch : (epoch + 1) * per_epoch]
            assert list(map(len, own)) == [min(step_rows, size - done) for done in range(0, size, step_rows)]
            seen += [number for step in own for number in step]
        assert set(seen) <= set(everything)
        if uneven != "pad":
            assert len(set(seen)) == len(seen)
        elif not options["drop_last"]:
            assert set(seen) == set(everything)
        if uneven == "exact" and not options["shuffle"] and not options["drop_last"]:
            assert seen == everything


@settings(max_examples=100)
@given(
    layout=st.integers(0, 3),
    view=st.sampled_from(list(VIEWS)),
    shuffle=st.booleans(),
    window_mb=st.sampled_from([0.001, 0.008, 512]),
    stages=st.lists(st.tuples(st.integers(1, 6), st.integers(1, 4), st.integers(0, 3)), max_size=4),
    last_world_size=st.integers(1, 7),
    uneven_ranks=st.sampled_from(["drop", "pad", "exact"]),
)
def test_an_epochs_rows_come_once_across_changes_of_world_size(
    layouts, layout, view, stages, last_world_size, **options
):
    ds = VIEWS[view](layouts[layout]).select("id")
    seen, state = [], None
    for world_size, batch_size, steps in [*stages, (last_world_size, 3, None)]:
        readers = [
            ds.reader(
                rank=rank, world_size=world_size, batch_size=batch_size, state=state, threads=0, **options
            )
            for rank in range(world_size)
        ]
        seen += [number for reader in readers for number in ids_of(islice(reader, steps))]
        state = readers[-1].state_dict()
        if state["epoch"]:
            break
    repeats, missing = len(seen) - len(set(seen)), len(set(ids_of(ds)) - set(seen))
    assert repeats < (world_size if options["uneven_ranks"] == "pad" else 1)
    assert missing < (world_size if options["uneven_ranks"] == "drop" else 1)


@settings(max_examples=25)
@given(
    workers=st.integers(1, 4),
    batch_size=st.none() | st.integers(1, 25),
    window_mb=st.sampled_from([0.001, 0.008, 512]),
    rank=st.integers(0, 2),
)
def test_loader_workers_together_make_the_readers_batches(ds, workers, **options):
    options |= {"shuffle": True, "epochs": 3, "world_size": 3, "uneven_ranks": "pad"}
    expected = [ids_of([step]) for step in ds.reader(**options)]
    plan = plan_of(ds, **options)
    for worker in range(workers):
        assert [ids_of([step]) for step in stream(plan, first=worker, stride=workers)] == expected[
            worker::workers
        ]


def test_an_endless_reader_has_no_length_and_resumes_in_any_epoch(ds):
    reader = ds.reader(batch_size=50, shuffle=True, epochs=None)
    assert [len(batch["id"]) for batch in islice(reader, 7)] == [50, 11, 50, 11, 50, 11, 50]
    with pytest.raises(TypeError, match="never ends"):
        len(reader)
    state = reader.state_dict()
    assert (state["epoch"], state["consumed"]) == (3, [[1, 50]]) and len(json.dumps(state)) < 1024
    assert ids_of(ds.reader(epochs=5, state=state)) == ids_of(islice(reader, 3))
    assert list(ds.reader(epochs=3, state=state)) == []


def test_a_state_fits_only_what_it_was_saved_on(tmp_path, ds):
    first = write_numbered(tmp_path / "ds", 20)
    state = first.reader(shuffle=True, seed=3).state_dict()
    appended = write_numbered(tmp_path / "ds", 5, mode="append")
    for other, options, message in [
        (appended, {}, r"snapshot=1\)"),
        (ds, {}, "another dataset or snapshot"),
        (first.subset(range(19)), {}, "another view"),
        (first.select("id"), {}, "another view"),
        (first, {"seed": 4}, "seed=4"),
        (first, {"window_mb": 1}, "window_mb=1"),
    ]:
        with pytest.raises(errors.OptionError, match=message):
            other.reader(state=state, **options)
    for change in ({"epoch": -1}, {"consumed": [[0, 1]]}, {"consumed": 3}, {"window": 0}, {"seed": "3"}):
        with pytest.raises(errors.OptionError, match="not a reader's state"):
            first.reader(state=state | change)
    with pytest.raises(errors.FormatVersionError, match="newer release"):
        first.reader(state=state | {"version": 2})
    assert len(ip.open_dataset(tmp_path / "ds", snapshot=1).reader(state=state)) == 20


def mixing(ds, batch_size, **options):
    """Distinct classes in a batch, as a share of those under a uniform shuffle."""
    labels = ds.select("label")
    with warnings.catch_warnings(action="error"):
        batches = labels.reader(batch_size=batch_size, shuffle=True, drop_last=True, epochs=5, **options)
        found = np.mean([len(set(batch["label"].tolist())) for batch in batches])
    rng, everything = np.random.default_rng(0), labels[:]["label"]
    return found / np.mean([len(set(rng.choice(everything, batch_size, replace=False))) for _ in range(2000)])


@pytest.fixture(scope="module")
def class_sorted(tmp_path_factory):
    labels = np.arange(6000) // 60
    return write_numbered(tmp_path_factory.mktemp("sorted") / "ds", 6000, per_group=100, labels=labels)


def test_a_class_sorted_dataset_that_fits_the_window_mixes_like_a_uniform_shuffle(class_sorted):
    assert mixing(class_sorted, 64) == pytest.approx(1, abs=0.03)


def test_a_dataset_from_images_mixes_well_in_a_small_window(tmp_path):
    for number in range(800):
        (tmp_path / "in" / str(number % 20)).mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4)).save(tmp_path / "in" / str(number % 20) / f"{number}.png")
    source = ip.from_images(tmp_path / "in", labels="folder")
    ds = ip.write_dataset(source, tmp_path / "ds", num_files=16, scheduler="sync")
    assert mixing(ds, 16, window_mb=0.05) == pytest.approx(1, abs=0.03)
    assert mixing(ds, 16, rank=1, world_size=2) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("options", [{"window_mb": 0.15}, {"window_mb": 0.001}, {"world_size": 8}], ids=str)
def test_poor_mixing_gets_one_warning_that_says_what_to_change(class_sorted, options):
    with pytest.warns(errors.ImgParquetWarning, match="grouped by 'label'.*window_mb") as caught:
        list(class_sorted.reader(batch_size=64, shuffle=True, epochs=2, **options))
    assert len(caught) == 1 and caught[0].filename == __file__


def test_one_class_warns_only_where_the_view_has_others(tmp_path):
    halves = write_numbered(tmp_path / "ds", 400, per_group=50, labels=np.arange(400) // 200)
    with warnings.catch_warnings(action="error"):
        next(halves.where([("label", "==", 1)]).reader(shuffle=True, window_mb=0.001))
    with pytest.warns(errors.ImgParquetWarning, match="poorly mixed"):
        next(halves.reader(shuffle=True, window_mb=0.001))


def test_every_row_is_as_likely_in_every_place(tmp_path):
    ds = write_rows(tmp_path / "ds", [{"id": number} for number in range(4)], num_files=2)
    orders = Counter(
        tuple(batch["id"]) for batch in ds.reader(batch_size=4, shuffle=True, epochs=720, threads=0)
    )
    assert len(orders) == 24 and min(orders.values()) > 12


def test_a_stream_carries_out_any_order_over_several_sources(tmp_path):
    first, second = write_numbered(tmp_path / "a", 6), write_numbered(tmp_path / "b", 6, start=100)

    def window(edges, rows, delivery, repeats):
        draw = Draw(np.array(rows), np.array(delivery), lambda: np.array(repeats))
        return Window(0, len(delivery), iter(edges), lambda: draw, False)

    class Mixed(Plan):
        order = property(lambda self: self)

        def windows(self, first, stride):
            yield window([0, 1, 5], [4, 1, 11, 6], [2, 0, 3, 1], [0, 0, 0, 0])
            yield window([-3, 1, 3], [8, 4, 3], [1, 2, 0], [1, 0, 0])

    both = ip.concat([first, second])
    batches = list(stream(Mixed(**vars(plan_of(both, batch_size=4)))))
    assert [batch["id"].tolist() for batch in batches] == [[105], [4, 100, 1, 4], [3, 102]]
    for batch in batches:
        assert_whole(batch)

    def drawing(row, rng):
        return {"drawn": rng.random()}

    drawn = list(stream(Mixed(**vars(plan_of(both, batch_size=4, transform=drawing)))))[1]["drawn"]
    assert drawn[[0, 3]].tolist() == [row["drawn"] for row in first.subset([4, 4]).reader(transform=drawing)]
