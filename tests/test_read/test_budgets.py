"""What a reader holds and fetches stays in proportion to the job, and the order stays as it is."""

import errno
import gc
import os
import subprocess
import sys
import tempfile
import threading
import tracemalloc
from contextlib import contextmanager
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support.far_storage import fetched
from support.numbered_datasets import assert_whole, ids_of, pixels, write_numbered, write_rows

import imgparquet as ip
from imgparquet._read import budgets
from imgparquet._read.io import loader, spill
from imgparquet.errors import ImgParquetWarning

pytestmark = pytest.mark.filterwarnings("ignore:.*poorly mixed")

MB = 2**20


@contextmanager
def watching_memory():
    """Give a function that returns the bytes which Python, NumPy and Arrow have taken since, and still hold."""
    gc.collect()
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - before
    finally:
        tracemalloc.stop()


def wait_for_idle_threads():
    while threads := [thread for thread in threading.enumerate() if thread.name == "imgparquet-reader"]:
        threads[0].join()


def mask(number):
    values = np.zeros((500 + number % 7, 500), np.uint8)
    values[number : number + 50, :50] = number % 20 + 1
    return values


@pytest.fixture(scope="module")
def masks(tmp_path_factory):
    """50 MB of masks that take 50 kB, so that any window holds them all."""
    rows = ({"id": n, "mask": mask(n), "note": None if n % 3 else "é" * n} for n in range(200))
    schema = [ip.UnischemaField("mask", np.uint8, (None, None))]
    return write_rows(tmp_path_factory.mktemp("masks"), rows, schema, compression="zstd", row_group_mb=1)


@pytest.mark.parametrize("shuffle", [False, True])
def test_compressed_rows_are_held_within_the_window_and_come_in_the_same_order(masks, shuffle):
    options = {"batch_size": 3, "shuffle": shuffle, "threads": 0}
    expected, ids = ids_of(masks.reader(**options)), []
    with watching_memory() as held:
        for batch in masks.reader(window_mb=2, **options):
            assert held() < 8 * MB
            for number, values, note in zip(*batch.values(), strict=True):
                assert np.array_equal(values, mask(number)) and note == (None if number % 3 else "é" * number)
                ids.append(number)
    assert ids == expected


def test_spilled_rows_serve_threads_ranks_crops_transforms_and_resumes(masks):
    def read(window_mb, state=None):
        return masks.subset([*range(200), 7, 7]).reader(
            batch_size=8,
            shuffle=True,
            rank=1,
            world_size=2,
            crop=ip.RandomCrop(400, column="mask"),
            transform=lambda row, rng: {"id": row["id"], "sum": row["mask"].sum(), "luck": rng.random()},
            window_mb=window_mb,
            threads=3,
            state=state,
        )

    with read(2) as reader:
        head = list(islice(reader, 5))
        np.testing.assert_equal([*head, *read(2, reader.state_dict())], list(read(512)))


def test_long_text_and_other_tools_lists_count_in_full(tmp_path):
    texts, lists = ["a" * 20_000, "b" * 20_000] * 600, np.repeat(np.arange(1200), 2000).reshape(1200, -1)
    table = pa.table({"id": np.arange(1200), "text": texts, "values": list(lists)})
    pq.write_table(table, tmp_path / "0.parquet", row_group_size=30, compression="zstd")
    for column, expected in (("text", texts), ("values", lists)):
        ds = ip.open_dataset(tmp_path).select(["id", column])
        with watching_memory() as held:
            for batch in ds.reader(batch_size=50, shuffle=True, window_mb=2, threads=0):
                assert held() < 8 * MB
                assert all(np.array_equal(v, expected[n]) for n, v in zip(*batch.values(), strict=True))


def test_remote_rows_far_above_the_average_size_do_not_swell_a_window(tmp_path):
    sides = [500] * 120 + [1] * 4000
    rows = ({"id": n, "image": pixels(n, side)} for n, side in enumerate(sides))
    write_rows(tmp_path, rows, [ip.UnischemaField("image", np.uint8, (None, None))], row_group_mb=1)
    ds = ip.open_dataset(f"far://{tmp_path}")
    with watching_memory() as held, ds.reader(window_mb=2, threads=0) as reader:
        for number, row in enumerate(islice(reader, 130)):
            assert np.array_equal(row["image"], pixels(number, sides[number])) and held() < 8 * MB


def test_reading_goes_on_with_a_warning_where_nothing_can_be_spilled(masks, monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.warns(ImgParquetWarning, match=r"No space left.*TMPDIR.*window_mb"):
        assert ids_of(masks.reader(window_mb=2, threads=0)) == list(range(200))


@pytest.mark.parametrize("seed", range(4))
def test_any_delivery_comes_back_from_a_spill(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    ds = write_numbered(tmp_path, 300, side=30, per_group=11, compression="lz4")
    view = ds.subset(rng.integers(0, 300, 500))
    options = {
        "batch_size": int(rng.integers(1, 90)),
        "shuffle": seed % 2 == 0,
        "seed": seed,
        "window_mb": 0.1,
    }
    expected = list(view.reader(**options))
    monkeypatch.setattr(budgets, "_LEAST_WINDOW_BYTES", 1)
    monkeypatch.setattr(budgets, "_WINDOW_SLACK", rng.uniform(0.01, 0.5))
    monkeypatch.setattr(spill, "_LEAST_BLOCK_BYTES", int(rng.integers(1, 5000)))
    np.testing.assert_equal(list(view.reader(**options)), expected)


def test_a_cold_cache_holds_only_the_rows_of_a_filtered_view(tmp_path, monkeypatch):
    write_numbered(tmp_path / "ds", 500, side=270, per_group=25, labels=np.arange(500) % 25)
    ds = ip.open_dataset(f"far://{tmp_path}/ds", cache_dir=tmp_path / "cache").where([("label", "==", 3)])
    monkeypatch.setattr(loader, "_LEAST_BYTES_ON_THE_WAY", MB)
    with watching_memory() as held, ds.reader(batch_size=4, shuffle=True, window_mb=2) as reader:
        assert_whole(next(reader))
        wait_for_idle_threads()
        assert held() < 4 * MB and tracemalloc.get_traced_memory()[1] < 12 * MB  # of 36


@pytest.mark.parametrize("kind", ["jpg", "png", "tif", "transformed"])
def test_decoding_ahead_keeps_to_its_bytes_on_many_threads(tmp_path, monkeypatch, kind):
    (tmp_path / "in").mkdir()
    for number in range(70):
        side = 8 if number < 3 or kind == "transformed" else 600
        name = f"{number:02d}.{'png' if kind == 'transformed' else kind}"
        Image.new("RGB", (side, side), "teal").save(tmp_path / "in" / name, compression="packbits")
    source = ip.from_images(tmp_path / "in", store="original", shuffle=False)
    ds = ip.write_dataset(source, tmp_path / "ds", scheduler="sync", compression="lz4", row_group_mb=1)
    transform = (lambda row, _: {"image": np.ones((600, 600, 3), "u1")}) if kind == "transformed" else None
    monkeypatch.setattr(budgets, "_AHEAD_BYTES", 8 * MB)
    monkeypatch.setattr(budgets, "_LEAST_WINDOW_BYTES", 1)
    with (
        watching_memory() as held,
        ds.reader(batch_size=2, threads=32, window_mb=2, transform=transform) as r,
    ):
        list(islice(r, 3))
        wait_for_idle_threads()
        assert 4 * MB < held() < 26 * MB  # of 70


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_image_files_in_storage_order_are_mapped_only_in_passing(tmp_path, monkeypatch):
    def mapped_files():
        with open("/proc/self/maps") as maps:
            return {line.split()[-1] for line in maps if str(tmp_path) in line}

    images = np.random.default_rng(0).integers(0, 256, (240, 100, 100), np.uint8)
    field = ip.UnischemaField("image", np.uint8, (100, 100), ip.CompressedImageCodec("png"))
    ip.write_dataset(ip.from_arrays(image=images), tmp_path, [field], num_files=12, scheduler="sync")
    monkeypatch.setattr(budgets, "_PASSING_WINDOW_BYTES", 2**17)
    ds = ip.open_dataset(tmp_path)
    for row, image in zip(ds.reader(threads=0), images, strict=True):
        assert np.array_equal(row["image"], image) and len(mapped_files()) <= 2


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_permuted_subset_fetches_the_dataset_once(tmp_path, compression):
    images = np.random.default_rng(0).integers(0, 256, (3000, 32, 96), np.uint8)
    source = ip.from_arrays(id=np.arange(3000), image=images)
    ip.write_dataset(source, tmp_path, compression=compression, row_group_mb=0.25, scheduler="sync")
    order = np.random.default_rng(1).permutation(3000)
    view = ip.open_dataset(f"far://{tmp_path}").subset(order)
    fetched()
    with view.reader(batch_size=64, window_mb=0.5) as reader:
        batches = list(islice(reader, 20))
        assert fetched() < 1.1 * images.nbytes
        batches += view.reader(batch_size=64, state=reader.state_dict())
    assert fetched() < 1.1 * images.nbytes
    assert ids_of(batches) == order.tolist()
    assert np.array_equal(np.concatenate([batch["image"] for batch in batches]), images[order])


@pytest.fixture(scope="module")
def small_images(tmp_path_factory):
    """12 MB in rows of 3 kB."""
    folder = tmp_path_factory.mktemp("small")
    write_numbered(folder, 4000, side=55, per_group=500)
    return folder


def test_random_access_through_a_small_cache_fetches_only_its_rows(small_images, tmp_path):
    ds = ip.open_dataset(f"far://{small_images}", cache_dir=tmp_path, cache_mb=5)
    fetched()
    for row in np.random.default_rng(0).integers(0, 4000, 50).tolist():
        assert_whole(ds[row])
    assert fetched() < 0.3 * MB


def test_a_small_cache_keeps_a_filtered_view_for_its_second_epoch(tmp_path):
    write_numbered(tmp_path / "ds", 100, side=270, per_group=25, labels=np.arange(100) % 10)
    ds = ip.open_dataset(f"far://{tmp_path}/ds", cache_dir=tmp_path / "cache", cache_mb=1.5)
    view = ds.where([("label", "==", 3)])
    for most in (MB, 0):
        fetched()
        assert_whole(next(view.reader(batch_size=10, shuffle=True, seed=most)))
        assert fetched() <= most


def test_a_driver_that_reads_ahead_fetches_only_what_is_asked(small_images):
    ds = ip.open_dataset(f"ahead://{small_images}")
    fetched()
    assert_whole(ds[[5, 2000]])
    assert 6000 < fetched() < 0.1 * MB


@pytest.mark.slow
@pytest.mark.framework
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("has_cache", [False, True])
def test_loader_workers_fetch_the_dataset_once_between_them(small_images, tmp_path, monkeypatch, has_cache):
    pytest.importorskip("torch")
    from imgparquet.torch import loader

    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    cache = {"cache_dir": tmp_path / "cache", "cache_mb": 11} if has_cache else {}
    ds, options = ip.open_dataset(f"far://{small_images}", **cache), {"shuffle": True, "window_mb": 3}
    fetched()
    batches = list(loader(ds, batch_size=64, num_workers=4, multiprocessing_context="fork", **options))
    assert 11 * MB < fetched() < 13 * MB
    assert ids_of(batches) == ids_of(ds.reader(**options))
    gc.collect()
    assert list((tmp_path / "temporary").glob("imgparquet-*")) == []


@pytest.mark.slow
def test_a_dataset_larger_than_the_address_space_is_read(tmp_path):
    image = np.broadcast_to(np.uint8(7), (1000, 400, 400))
    ip.write_dataset(ip.from_arrays(image=image), tmp_path, num_files=1, row_group_mb=4, scheduler="sync")
    script = """if True:
        import resource, sys, psutil, imgparquet as ip
        ds = ip.open_dataset(sys.argv[1])
        import pyarrow
        pyarrow.allocate_buffer(1)  # its allocator reserves a large range at first use
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 100 * 2**20, -1))
        print(sum(int(ds[row]["image"][0, 0]) for row in range(0, 1000, 100)))
        print(sum(len(batch["image"]) for batch in ds.reader(batch_size=8, window_mb=8, threads=0)))
    """
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path]).split() == [b"70", b"1000"]


@pytest.mark.parametrize("prefix", ["", "far://"])
def test_a_concatenation_of_other_codecs_keeps_to_its_window_too(masks, tmp_path, prefix):
    field = ip.UnischemaField("mask", np.uint8, (500, 500), ip.CompressedImageCodec("png"))
    write_rows(tmp_path, [{"id": 7 * n, "mask": mask(7 * n)} for n in range(9)], [field])
    members = [ip.open_dataset(f"{prefix}{url}").select(["id", "mask"]) for url in (masks.url, tmp_path)]
    ds, options = ip.concat({"arrays": members[0], "files": members[1]}), {"batch_size": 3, "shuffle": True}
    batches = list(ds.reader(window_mb=60, threads=0, **options))
    with pytest.MonkeyPatch.context() as patch, watching_memory() as held:
        patch.setattr(budgets, "_WINDOW_SLACK", 0.05)
        patch.setattr(loader, "_LEAST_BYTES_ON_THE_WAY", MB)
        for batch, expected in zip(ds.reader(window_mb=60, threads=0, **options), batches, strict=True):
            assert held() < 10 * MB
            np.testing.assert_equal(batch, expected)
