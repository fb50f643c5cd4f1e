import json
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import threading
from itertools import islice

import numpy as np
import pytest
from support import SCRIPTS

import imgparquet as ip
from imgparquet.errors import MissingExtraError, OptionError, StorageError, UserFunctionError

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")

SHUFFLED = {"batch_size": 7, "shuffle": True, "seed": 5}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def loader(torch):
    def make(ds, **options):
        if options.get("num_workers"):
            options = {"multiprocessing_context": "fork", "timeout": 90, **options}
        return ip.torch.loader(ds, **options)

    return make


def write(url, side=2, **options):
    images = np.arange(60, dtype=np.uint8).repeat(side * side).reshape(60, side, side)
    source = ip.from_arrays(id=np.arange(60), image=images)
    return ip.write_dataset(source, url, num_files=4, scheduler="sync", **options)


@pytest.fixture
def ds(tmp_path):
    return write(tmp_path / "ds")


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def epoch_of(ds, epoch, **options):
    return ids(ds.reader(**SHUFFLED, **options, epochs=epoch + 1))[-len(ds.reader(**SHUFFLED, **options)) :]


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"num_workers": 3}, {"num_workers": 2, "persistent_workers": True}]
)
def test_each_pass_is_the_readers_next_epoch(torch, loader, ds, options):
    batches = loader(ds, **SHUFFLED, **options)
    assert isinstance(batches, torch.utils.data.DataLoader)
    assert (len(batches), len(batches.dataset)) == (9, 60)
    assert ids(batches) == epoch_of(ds, 0)
    assert ids(islice(batches, 2)) == epoch_of(ds, 1)[:2]
    assert ids(batches) == epoch_of(ds, 2) != epoch_of(ds, 0)
    batches.set_epoch(1)
    assert ids(batches) == epoch_of(ds, 1)


@pytest.mark.parametrize("start_method", ["fork", "forkserver", "spawn"])
def test_workers_start_any_way_and_take_a_lambda(loader, ds, start_method):
    options = {**SHUFFLED, "transform": lambda row, rng: {"id": row["id"] + rng.random()}}
    batches = loader(
        ds, num_workers=2, multiprocessing_context=start_method, persistent_workers=True, **options
    )
    assert ids(batches) + ids(batches) == ids(ds.reader(epochs=2, **options))


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("stop_after", [0, 4, 9])
def test_a_checkpoint_counts_what_was_delivered(loader, ds, num_workers, stop_after):
    batches = loader(ds, num_workers=num_workers, **SHUFFLED)
    batches.set_epoch(1)
    running = iter(batches)
    seen = ids(islice(running, stop_after))
    state = json.loads(json.dumps(batches.state_dict()))

    resumed = loader(ds, num_workers=2 - num_workers, batch_size=7)
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state
    for epoch in range(3):  # a loop that starts too early replays nothing
        resumed.set_epoch(epoch)
        expected = len(resumed)
        seen += (delivered := ids(resumed))
        assert len(delivered) == expected
    assert seen == epoch_of(ds, 1) + epoch_of(ds, 2)


def test_states_pass_between_readers_and_loaders(loader, ds):
    reader = ds.reader(**SHUFFLED, epochs=2)
    next(reader)
    batches = loader(ds, **SHUFFLED, state=reader.state_dict())
    assert ids(batches) + ids(batches) == ids(reader)
    assert batches.state_dict() == reader.state_dict()
    batches.set_epoch(0)
    assert ids(batches) == epoch_of(ds, 0)
    with pytest.raises(OptionError, match="another view"):
        loader(ds.subset([1])).load_state_dict(reader.state_dict())


def test_epochs_makes_one_long_pass(loader, ds):
    batches = loader(ds, num_workers=2, epochs=3, **SHUFFLED)
    assert ids(batches) == ids(ds.reader(epochs=3, **SHUFFLED))
    assert ids(loader(ds, epochs=3, state=batches.state_dict(), **SHUFFLED)) == []
    endless = loader(ds, num_workers=2, epochs=None, **SHUFFLED)
    assert ids(islice(endless, 20)) == ids(islice(ds.reader(epochs=None, **SHUFFLED), 20))
    with pytest.raises(TypeError, match="never ends"):
        len(endless)


def test_evaluation_reads_each_row_once_on_every_pass(loader, ds):
    ranks = [loader(ds.subset(range(5)), batch_size=2, rank=rank, world_size=7) for rank in range(7)]
    for _ in range(2):
        assert [row for batches in ranks for batch in ids(batches) for row in batch] == list(range(5))


@pytest.mark.parametrize("num_workers", [0, 1])
def test_numbers_become_tensors_and_the_rest_stays_usable(torch, loader, tmp_path, num_workers):
    rows = [
        {"image": np.eye(2, dtype=np.uint16), "boxes": np.ones((n, 4), "f4"), "name": "é", "age": n or None}
        for n in range(2)
    ]
    ds = ip.write_dataset(rows, tmp_path / "ds", scheduler="sync")
    (batch,) = loader(ds, batch_size=2, num_workers=num_workers)
    assert (batch["image"].dtype, batch["image"].shape) == (torch.uint16, (2, 2, 2))
    assert [boxes.size() for boxes in batch["boxes"]] == [(0, 4), (1, 4)]
    assert batch["name"] == ["é", "é"]
    assert batch["age"] == [None, torch.tensor(1)]
    flipped = loader(ds, num_workers=num_workers, transform=lambda row, rng: {"image": row["image"][::-1]})
    assert [row["image"].numpy().tolist() for row in flipped] == [[[0, 1], [1, 0]]] * 2


@pytest.mark.parametrize("transform", [None, lambda row, rng: row])
def test_workers_reuse_memory_but_never_while_it_is_held(loader, tmp_path, transform):
    ds = write(tmp_path / "ds", side=300)
    addresses, held = set(), []
    for step, batch in enumerate(loader(ds, num_workers=1, epochs=8, transform=transform, **SHUFFLED)):
        addresses.add(batch["image"].data_ptr())
        assert (batch["image"] == batch["id"][:, None, None]).all()
        if step == 39:
            assert len(addresses) <= 16
        if step < 2 or step >= 40:  # in the end, more than a worker has buffers
            held.append((batch["id"], batch["image"][:, -1].numpy()))
    assert len(held) == 34
    for row_ids, view in held:
        assert view[:, -1].tolist() == row_ids.tolist()


def test_persistent_workers_send_large_batches_after_a_pass_was_left(loader, tmp_path):
    ds = write(tmp_path / "ds", side=300)
    batches = loader(ds, num_workers=2, persistent_workers=True, **SHUFFLED)
    first = next(iter(batches))
    assert [batch["image"][:, 9, 9].tolist() for batch in batches] == epoch_of(ds, 1)
    assert first["image"][:, 9, 9].tolist() == epoch_of(ds, 0)[0]


def test_a_workers_error_names_the_row_and_leaves_the_state_right(loader, ds):
    def fail_on_20(row, rng):
        return {"id": 1 // (int(row["id"]) - 20)}

    batches = loader(ds, batch_size=7, num_workers=2, transform=fail_on_20)
    with pytest.raises(UserFunctionError, match=r"ZeroDivisionError on row 20 \(in .*parquet"):
        list(batches)
    assert next(ds.reader(state=batches.state_dict()))["id"] == 14


def test_leaving_a_loop_ends_the_workers(loader, ds):
    others = set(multiprocessing.active_children())
    batches = loader(ds, num_workers=2, epochs=None)
    for _ in batches:
        assert len(set(multiprocessing.active_children()) - others) == 2
        break
    assert set(multiprocessing.active_children()) <= others


def test_a_dataset_is_also_map_style(torch, ds):
    plain = torch.utils.data.DataLoader(
        ds, 8, shuffle=True, num_workers=2, multiprocessing_context="fork", timeout=90
    )
    batches = list(plain)
    assert sorted(torch.cat([batch["image"][:, 0, 0] for batch in batches]).tolist()) == list(range(60))


def test_workers_read_remote_storage_that_the_parent_has_used(torch, loader, ds, place):
    remote = write(place.join("ds"), storage_options=place.storage_options)
    assert remote[3]["id"] == 3
    assert ids(ip.torch.loader(remote, num_workers=1, timeout=90, **SHUFFLED)) == epoch_of(remote, 0)
    assert ids(loader(ds, num_workers=1, **SHUFFLED)) == epoch_of(ds, 0)

    plain = torch.utils.data.DataLoader(remote, 60, num_workers=1, multiprocessing_context="fork", timeout=90)
    if place.url.startswith("hdfs"):
        with pytest.raises(StorageError, match='multiprocessing_context="spawn"'):
            list(plain)
    else:
        assert ids(plain) == [list(range(60))]


@pytest.mark.slow
@pytest.mark.usefixtures("torch", "ds")
def test_a_gloo_job_trains_on_two_processes_and_resumes_on_three(tmp_path):
    def job(world_size, steps):
        script = SCRIPTS / "train_with_gloo.py"
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        ranks = [
            subprocess.Popen(
                [sys.executable, script, tmp_path, *map(str, (rank, world_size, steps))],
                stdout=subprocess.PIPE,
                env=environment,
            )
            for rank in range(world_size)
        ]
        try:
            outputs = [process.communicate(timeout=120)[0] for process in ranks]
        finally:
            for process in ranks:
                process.kill()
        assert [process.returncode for process in ranks] == [0] * world_size
        return [json.loads(output.splitlines()[-1]) for output in outputs]

    before, after = job(2, 3), job(3, -1)
    assert [len(rank["seen"][0]) for rank in before + after] == [15, 15, 10, 10, 10]
    for epoch in range(2):
        assert sorted(row for rank in before + after for row in rank["seen"][epoch]) == list(range(60))
    (early,), (late,) = ({rank["weight"] for rank in ranks} for ranks in (before, after))
    assert abs(late - 2) < abs(early - 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batchsize": 2}, "no option 'batchsize'"),
        ({"batch_size": 0}, "batch_size"),
        ({"rank": 2, "world_size": 2}, "rank"),
        ({"num_workers": -1}, "num_workers"),
        ({"prefetch_factor": 2}, "prefetch_factor"),
        ({"collate_fn": list}, "use transform"),
    ],
)
def test_options_are_checked_at_once(loader, ds, options, message):
    with pytest.raises(OptionError, match=message):
        loader(ds, **options)


@pytest.mark.parametrize("framework", ["torch", "tensorflow"])
def test_a_missing_framework_names_its_extra(monkeypatch, framework):
    monkeypatch.setitem(sys.modules, framework, None)
    monkeypatch.delitem(sys.modules, f"imgparquet.{framework}", raising=False)
    with pytest.raises(MissingExtraError, match=rf"pip install 'imgparquet\[{framework}\]'"):
        __import__(f"imgparquet.{framework}")


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("taken_before", [0, 2])
def test_an_open_iterator_follows_a_loaded_state(loader, ds, num_workers, taken_before):
    reader = ds.reader(**SHUFFLED)
    ids(islice(reader, 3))
    batches = loader(ds, num_workers=num_workers, **SHUFFLED)
    running = iter(batches)
    ids(islice(running, taken_before))
    batches.load_state_dict(reader.state_dict())
    assert ids(islice(running, 2)) == ids(islice(reader, 2))
    assert batches.state_dict() == reader.state_dict()


def test_set_epoch_moves_an_iterator_only_before_its_first_batch(loader, ds):
    batches = loader(ds, **SHUFFLED)
    running = iter(batches)
    batches.set_epoch(2)
    seen = ids(islice(running, 2))
    batches.set_epoch(5)
    seen += ids(islice(running, 2))
    assert seen + ids(ds.reader(**SHUFFLED, epochs=3, state=batches.state_dict())) == epoch_of(ds, 2)
    assert ids(batches) == epoch_of(ds, 5)


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}])
def test_two_iterators_over_persistent_workers_keep_their_own_batches(loader, ds, options):
    batches = loader(ds, num_workers=2, persistent_workers=True, **SHUFFLED, **options)
    older = iter(batches)
    first = ids([next(older)])
    rest, newer = zip(*zip(older, batches, strict=False), strict=True)
    assert first + ids(rest) == epoch_of(ds, 0)
    assert ids(newer) == epoch_of(ds, 1)[:8]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"device": "cpu"}])
def test_after_an_error_the_same_batch_is_tried_again(loader, ds, tmp_path, options):
    def fail_during_outage(row, rng):
        if row["id"] == 20 and (tmp_path / "outage").exists():
            raise OSError("no network")
        return row

    (tmp_path / "outage").touch()
    running = iter(loader(ds, batch_size=7, transform=fail_during_outage, **options))
    seen = ids(islice(running, 2))
    with pytest.raises(UserFunctionError, match="no network"):
        next(running)
    (tmp_path / "outage").unlink()
    assert seen + ids(running) == ids(ds.reader(batch_size=7))


def test_a_batch_that_a_worker_cannot_send_raises(loader, ds):
    batches = loader(ds, batch_size=7, num_workers=1, transform=lambda row, rng: {"lock": threading.Lock()})
    with pytest.raises(TypeError, match="pickle"):
        list(batches)


def test_a_used_loader_pickles(loader, ds):
    batches = loader(ds, num_workers=1, persistent_workers=True, multiprocessing_context=None, **SHUFFLED)
    ids(batches)
    assert ids(pickle.loads(pickle.dumps(batches))) == epoch_of(ds, 1)


def test_lists_of_large_arrays_are_shared_but_never_while_held(loader, tmp_path):
    rows = ({"id": n, "image": np.full((300 + n, 300), n, np.uint8)} for n in range(60))
    ds = ip.write_dataset(rows, tmp_path / "ds", scheduler="sync")
    addresses, held = set(), []
    for step, batch in enumerate(loader(ds, num_workers=1, epochs=4, **SHUFFLED)):
        addresses.add(batch["image"][0].data_ptr())
        if step % 9 == 0:
            held.append((batch["id"][-1], batch["image"][-1]))
    assert len(addresses) <= 16
    assert all(image.shape == (300 + row, 300) and (image == row).all() for row, image in held)


@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("shortage", ["memory", "descriptors"])
def test_workers_short_of_shared_memory_deliver_everything_and_warn(tmp_path, shortage):
    command = [sys.executable, SCRIPTS / "read_with_little_shared.py", tmp_path, shortage]
    if shortage == "memory":
        # As in Docker, but with 2 MB. Only this process sees the mount.
        mount = 'mount -t tmpfs -o size=2m none /dev/shm && exec "$@"'
        if not shutil.which("unshare") or subprocess.call(
            ["unshare", "-rm", "sh", "-c", mount, "sh", "true"]
        ):
            pytest.skip("needs a private mount")
        command = ["unshare", "-rm", "sh", "-c", mount, "sh", *command]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.stdout.split() == ["whole"] * 3, result.stderr
    assert "--shm-size" in result.stderr
