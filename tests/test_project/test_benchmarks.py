"""The benchmarks still run, and their check of the rows notices wrong ones. Nothing here judges speed."""

import subprocess
import sys
from argparse import Namespace
from importlib import import_module

import numpy as np
import pytest
from support import ROOT

from imgparquet._sample import FOLDER

BENCHMARKS = ROOT / "benchmarks"


def run_benchmark(script, work, shared_data, *options, python=sys.executable):
    folders = ["--work", work, "--photos", shared_data / "photos", "--fashion-mnist", FOLDER]
    command = [python, BENCHMARKS / script, *folders, "--scale=0.002", "--repeats=1", *options]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout


@pytest.mark.slow
def test_the_comparison_checks_the_rows_and_draws_its_chart(tmp_path, shared_data):
    pytest.importorskip("matplotlib")
    report = run_benchmark("peers.py", tmp_path, shared_data, "--only", "imgparquet")
    assert "Every contender gave the rows that Pillow gives" in report
    assert (tmp_path / "peers.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_core_benchmark_reads_both_workloads(tmp_path, shared_data):
    report = run_benchmark("core.py", tmp_path, shared_data, "--only", "reading")
    assert "1,200 digits" in report
    assert "10 photos" in report


@pytest.mark.slow
def test_the_simulated_build_runs(tmp_path, shared_data):
    assert "40,000" in run_benchmark("simulated.py", tmp_path, shared_data)


@pytest.mark.slow
def test_the_listing_benchmark_checks_both_commits(tmp_path, shared_data, minio):
    assert "400 keys" in run_benchmark("listing.py", tmp_path, shared_data, "--against=HEAD")


@pytest.mark.slow
def test_the_arrays_benchmark_checks_both_commits(tmp_path, shared_data):
    assert "1,200 digits" in run_benchmark("arrays.py", tmp_path, shared_data, "--against=HEAD")


@pytest.mark.slow
def test_the_coco_benchmark_loads_its_file_in_each_way(tmp_path, shared_data):
    pytest.importorskip("pycocotools")
    assert run_benchmark("coco_memory.py", tmp_path, shared_data).count("from_coco") == 2


@pytest.mark.slow
def test_the_cropping_benchmark_times_and_judges_each_store(tmp_path, shared_data):
    report = run_benchmark("cropping.py", tmp_path, shared_data, "--no-peers", "--only", "speed", "quality")
    assert report.count("256-pixel JPEGs") == 2
    assert report.count("≥ 40: met") == 3


@pytest.mark.slow
def test_the_near_duplicates_benchmark_judges_photos_and_times_the_index(tmp_path, shared_data):
    report = run_benchmark("near_duplicates.py", tmp_path, shared_data)
    assert "near_shared" in report and "2,000" in report


@pytest.mark.slow
def test_the_editing_benchmark_makes_each_edit(tmp_path, shared_data):
    report = run_benchmark("editing.py", tmp_path, shared_data, "--no-peers", "--only", "writing")
    assert report.count("of a synced copy's speed") == 4
    assert "opened 0 images: met" in report


@pytest.mark.slow
def test_the_sources_benchmark_builds_shards_and_urls(tmp_path, shared_data):
    report = run_benchmark("sources.py", tmp_path, shared_data, "--threads")
    assert "120 digits" in report
    assert "10 URLs" in report


@pytest.mark.slow
def test_the_sampling_benchmark_times_and_plans(tmp_path, shared_data):
    report = run_benchmark("sampling.py", tmp_path, shared_data, "--only", "speed", "planning")
    assert report.count("mixed") == 4
    assert "< 1 GB: met" in report


@pytest.mark.slow
def test_the_growth_benchmark_runs_a_read_and_a_build_at_both_sizes(tmp_path, shared_data):
    report = run_benchmark("growth.py", tmp_path, shared_data, "--only", "permuted", "originals")
    assert "A permuted subset" in report and "Originals" in report


@pytest.mark.slow
def test_the_snapshots_benchmark_appends_and_opens_its_simulated_dataset(tmp_path, shared_data):
    report = run_benchmark("snapshots.py", tmp_path, shared_data)
    assert "Metadata written" in report and "| 2,0" in report


@pytest.mark.slow
def test_the_gpu_benchmark_runs_every_feed(tmp_path, shared_data, vision_python):
    small = ["--device=cpu", "--batch-size=2", "--steps=1", "--models=resnet18"]
    assert "gpu_decode" in run_benchmark("gpu.py", tmp_path, shared_data, *small, python=vision_python)


@pytest.mark.parametrize("workload_name", ["digits", "photos"])
def test_the_row_check_takes_any_order_and_nothing_else(tmp_path, shared_data, monkeypatch, workload_name):
    monkeypatch.syspath_prepend(BENCHMARKS)
    harness, reference = import_module("harness"), import_module("reference")
    args = Namespace(work=tmp_path, photos=shared_data / "photos", fashion_mnist=FOLDER, scale=0.002)
    workload = getattr(harness, workload_name)(args)
    folder = reference.reference_folder(workload)
    images, labels = np.load(folder / "images.npy"), np.load(folder / "labels.npy")

    def check(images, labels):
        reference.check_rows(workload, reference.signatures(images), labels)

    check(images[::-1], labels[::-1])
    first_twice = [0, 0, *range(2, len(labels))]
    for wrong_rows in [
        (images[1:], labels[1:]),
        (images[first_twice], labels[first_twice]),
        (images, labels[::-1]),
        (np.roll(images, 4, axis=2), labels),
    ]:
        with pytest.raises(RuntimeError):
            check(*wrong_rows)
