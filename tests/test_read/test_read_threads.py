import gc
import signal
import subprocess
import sys
import threading
import time
from itertools import islice

import numpy as np
import pytest
from support.numbered_datasets import data_files, ids_of, pixels, write_numbered, write_rows

from imgparquet import errors


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("threads") / "ds", 200, per_group=20, num_files=2)


def reader_threads():
    return [thread for thread in threading.enumerate() if thread.name == "imgparquet-reader"]


def add_noise(row, rng):
    return {"id": row["id"], "image": row["image"].T, "noise": rng.integers(2**62), "text": "x"}


def test_a_transform_is_seeded_by_seed_epoch_and_row_alone(ds):
    def noise(**options):
        steps = list(ds.reader(transform=add_noise, **options))
        return sorted(zip(ids_of(steps), np.hstack([step["noise"] for step in steps]).tolist(), strict=True))

    expected = noise(seed=1, epochs=2)
    assert len({value for _, value in expected + noise(seed=2, epochs=2)}) == 800
    assert noise(seed=1, epochs=2, shuffle=True, batch_size=33, threads=4) == expected
    reader = ds.reader(seed=1, shuffle=True, batch_size=50)
    next(reader)
    assert set(noise(state=reader.state_dict(), rank=1, world_size=3, uneven_ranks="pad", epochs=2)) < set(
        expected
    )


def test_what_a_transform_returns_is_stacked(ds):
    batch = next(ds.reader(batch_size=40, transform=add_noise))
    assert np.array_equal(batch["image"], pixels(range(40)).transpose(0, 2, 1))
    assert batch["image"].flags.c_contiguous and batch["text"].dtype == object


def test_a_varying_field_is_stacked_only_once_a_transform_has_given_it_one_shape(tmp_path):
    ds = write_rows(
        tmp_path / "ds", [{"image": pixels(n, 4 + n), "boxes": np.ones((1 + n // 2, 4))} for n in range(4)]
    )
    crop = lambda row, rng: {"image": row["image"][:3, :3], "boxes": row["boxes"] * 2}  # noqa: E731
    batch = next(ds.reader(batch_size=2, transform=crop))
    assert batch["image"].shape == (2, 3, 3) and isinstance(batch["boxes"], list)


def test_transforms_of_one_batch_run_side_by_side(ds):
    together, seen = threading.Barrier(3, timeout=60), set()

    def meet(row, rng):
        if threading.get_ident() not in seen:
            seen.add(threading.get_ident())
            together.wait()
        return row

    with ds.subset(range(64)).reader(batch_size=64, transform=meet, threads=3) as reader:
        assert ids_of(reader) == list(range(64))
    assert len(seen) == 3 and threading.get_ident() not in seen


def test_prefetching_is_bounded_and_not_counted_in_the_state(ds):
    made = []
    reader = ds.reader(batch_size=4, epochs=None, threads=2, transform=lambda row, rng: made.append(1) or row)
    next(reader)
    for thread in reader_threads():
        thread.join(60)
    assert 4 < len(made) <= 24 and reader.state_dict()["consumed"] == [[1, 4]]
    assert reader_threads() == []  # although the reader is still open
    assert ids_of(islice(reader, 30)) == list(range(4, 124))
    reader.close()


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda row, rng: {"x": 1 // (int(row["id"]) - 150)}, "ZeroDivisionError"),
        (lambda row, rng: None if row["id"] == 150 else row, "must return the row"),
        (lambda row, rng: {} if row["id"] == 150 else row, "same keys"),
    ],
)
def test_a_failing_transform_names_row_and_file_after_the_good_batches(tmp_path, transform, message):
    reader = write_numbered(tmp_path / "ds", 200, num_files=2).reader(batch_size=20, transform=transform)
    assert len(list(islice(reader, 7))) == 7
    with pytest.raises(errors.UserFunctionError, match=message) as caught:
        next(reader)
    assert "row 150" in str(caught.value) and data_files(tmp_path)[1].name in str(caught.value)
    assert reader_threads() == [] and reader.state_dict()["consumed"] == [[1, 140]]


def test_a_reader_carries_on_after_an_error(tmp_path):
    reader = write_numbered(tmp_path / "ds", 40, num_files=2).reader(batch_size=10, window_mb=0.001)
    path = data_files(tmp_path)[1]
    path.rename(tmp_path / "away")
    head = ids_of(islice(reader, 2))
    with pytest.raises(errors.NotFoundError):
        next(reader)
    (tmp_path / "away").rename(path)
    assert head + ids_of(reader) == list(range(40))


def test_closing_or_dropping_a_reader_ends_its_threads_at_once(ds):
    options = {"batch_size": 8, "epochs": None, "transform": lambda row, rng: time.sleep(0.001) or row}
    with ds.reader(**options) as reader:
        next(reader)
        assert reader_threads()
    assert reader_threads() == []
    with pytest.raises(errors.OptionError, match="closed"):
        next(reader)
    gc.disable()
    try:
        for _ in ds.reader(**options):
            break
        assert reader_threads() == []
    finally:
        gc.enable()


SCRIPT = """
import sys, time
import imgparquet as ip

def slow(row, rng):
    time.sleep(float(sys.argv[2]) if row["id"] else 0)
    return row

reader = ip.open_dataset(sys.argv[1]).reader(epochs=None, transform=slow)
next(reader)
print("reading", flush=True)
"""


def test_a_reader_left_open_does_not_hold_up_the_exit(ds):
    done = subprocess.run([sys.executable, "-c", SCRIPT, ds.url, "0.01"], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"reading\n", b"")


def test_ctrl_c_stops_a_reader_whose_transform_hangs(ds):
    command = [sys.executable, "-c", SCRIPT + "next(reader)", ds.url, "600"]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=restore
    ) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[1].endswith(b"KeyboardInterrupt\n")
        finally:
            process.kill()


def test_a_forked_process_carries_on_reading(ds):
    script = """
import os
if os.fork():
    sys.exit(os.wait()[1] != 0)
print(*(next(reader)["id"] for _ in range(50)))
"""
    output = subprocess.check_output([sys.executable, "-c", SCRIPT + script, ds.url, "0.001"], timeout=60)
    assert list(map(int, output.split()[1:])) == list(range(1, 51))
