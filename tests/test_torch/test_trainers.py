"""Loaders under Lightning, Accelerate and Hugging Face's Trainer, and on ranks that lose step."""

import json
import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
from support import SCRIPTS
from support.numbered_datasets import ids_of
from support.services import free_port

import imgparquet as ip
from imgparquet.errors import ImgParquetWarning, OptionError

pytestmark = pytest.mark.framework

TRAINING_JOBS = [
    *(f"lightning{kind}" for kind in ("", "-reloading", "-step-7", "-step-10", "-step-13", "-epoch")),
    "lightning-reloading-step-13",
    "fabric-step-13",
    *(f"accelerate{kind}" for kind in ("", "-step-10", "-step-13", "-skipping")),
    *(f"trainer{kind}" for kind in ("", "-step-10", "-step-13", "-unprepared-step-13")),
]


def write(folder):
    source = ip.from_arrays(id=np.arange(100), image=np.zeros((100, 8, 8), np.uint8))
    return ip.write_dataset(source, folder / "ds", num_files=4, scheduler="sync")


def run_ranks(script, folder, world_size):
    """Start the ranks as torchrun does, and return what each wrote."""
    shared = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }
    if world_size > 1:
        sizes = dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(world_size))
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), **sizes}
    ranks = [
        subprocess.Popen(
            [sys.executable, SCRIPTS / script, folder],
            env=os.environ
            | shared
            | (dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)) if world_size > 1 else {}),
            cwd=folder,
        )
        for rank in range(world_size)
    ]
    try:
        assert [process.wait(timeout=280) for process in ranks] == [0] * world_size
    finally:
        for process in ranks:
            process.kill()
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(world_size)]


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 2])
def test_trainers_get_each_row_once_an_epoch_in_the_readers_order_across_a_resume(tmp_path, world_size):
    for name in ("lightning", "accelerate", "transformers"):
        pytest.importorskip(name)
    ds = write(tmp_path)
    ranks = run_ranks("train_with_trainers.py", tmp_path, world_size)
    for rank, seen in enumerate(ranks):
        share = {"rank": rank, "world_size": world_size}
        order = ids_of(ds.reader(shuffle=True, seed=5, epochs=3, **share))
        epochs, unshuffled = np.reshape(order, (3, -1)).tolist(), ids_of(ds.reader(**share))
        assert seen == dict.fromkeys(TRAINING_JOBS, epochs) | {
            "lightning-endless": [order],
            "lightning-validation": [unshuffled] * 3,
            "lightning-prediction": [unshuffled] * 2,
        }
    for epoch in range(3):
        assert sorted(row for seen in ranks for row in seen["trainer"][epoch]) == list(range(100))


@pytest.mark.slow
def test_ranks_on_different_epochs_raise(tmp_path):
    pytest.importorskip("torch")
    write(tmp_path)
    first, second = run_ranks("peek_on_one_rank.py", tmp_path, 2)
    for case in ("peek", "two peeks", "long peek", "peek after set_epoch", "whole pass"):
        assert "set_epoch" in first.pop(case) and "set_epoch" in second.pop(case), case
    assert "set_epoch" in f"{first.pop('peek, out of step')}{second.pop('peek, out of step')}"
    assert list(first) == ["set_epoch", "mended alone", "all peek", "short epochs", "own pace"]
    for case, epochs in first.items():
        for one, other in zip(epochs, second[case], strict=True):
            assert len({*one, *other}) == (40 if case == "short epochs" else 100), case


def test_lightning_on_more_ranks_warns_of_the_rows_that_it_will_leave(tmp_path):
    combined = pytest.importorskip("lightning.pytorch.utilities").CombinedLoader
    ds = write(tmp_path)
    reader = ds.reader(batch_size=10, shuffle=True)
    for _ in range(4):
        next(reader)
    loader = ip.torch.loader(ds, batch_size=10, shuffle=True, rank=0, world_size=2)
    with pytest.warns(ImgParquetWarning, match="fewer ranks"):
        combined(loader)._load_state_dicts([reader.state_dict()])


def test_accelerate_warns_of_batches_that_it_cannot_gather(tmp_path):
    prepare, ds = pytest.importorskip("accelerate").Accelerator(cpu=True).prepare, write(tmp_path)
    with pytest.warns(ImgParquetWarning, match="100 rows do not divide among 3"):
        prepare(ip.torch.loader(ds, world_size=3))
    with warnings.catch_warnings():
        warnings.simplefilter("error", ImgParquetWarning)
        for options in ({"world_size": 4}, {"shuffle": True}, {"uneven_ranks": "exact"}):
            prepare(ip.torch.loader(ds, **{"world_size": 3} | options))


def test_a_loader_given_as_a_dataset_says_what_to_do(tmp_path):
    torch = pytest.importorskip("torch")
    loader = ip.torch.loader(write(tmp_path), batch_size=10)
    for dataset in (loader, loader.dataset):
        with pytest.raises(OptionError, match="get_train_dataloader"):
            next(iter(torch.utils.data.DataLoader(dataset, 2)))


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_sampler_that_is_dealt_out_again_raises(tmp_path):
    torch = pytest.importorskip("torch")
    loader = ip.torch.loader(write(tmp_path), batch_size=10)
    halved = {"batch_sampler": list(loader.sampler)[::2]}
    for options in (halved, {"batch_sampler": loader.sampler, "num_workers": 1, "timeout": 60}):
        with pytest.raises(OptionError, match="no other sampler"):
            list(torch.utils.data.DataLoader(loader.dataset, collate_fn=dict, **options))
