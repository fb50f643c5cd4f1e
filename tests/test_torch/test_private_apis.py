"""What `_torch/ranks.py` and `_torch/trainers.py` assume of the insides of torch, Lightning and Accelerate.

A failure here names the assumption that a new release has broken, where a training job would only differ.
"""

import sys
from itertools import islice

import pytest
from support.numbered_datasets import ids_of, write_numbered

import imgparquet as ip

pytestmark = pytest.mark.framework


@pytest.fixture
def ds(tmp_path):
    return write_numbered(tmp_path / "ds", 20)


@pytest.fixture
def accelerator():
    return pytest.importorskip("accelerate").Accelerator(cpu=True)


def test_torch_hands_out_a_groups_store_and_counts_its_collective_calls(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    from imgparquet._torch.ranks import _collectives_so_far, _group_store

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        keys, calls = store.num_keys(), _collectives_so_far()
        _group_store().set("note", "1")
        assert (store.num_keys(), _collectives_so_far()) == (keys + 1, calls)
        torch.distributed.all_reduce(torch.zeros(1))
        assert _collectives_so_far() == calls + 1
    finally:
        torch.distributed.destroy_process_group()


def test_accelerate_prepares_a_loader_by_reading_one_attribute(ds, accelerator):
    loader = ip.torch.loader(ds, batch_size=8)
    assert not loader.sampler.is_accelerated
    assert accelerator.prepare(loader) is loader and loader.sampler.is_accelerated


def test_accelerate_learns_of_the_last_batch_and_of_the_end(ds, accelerator):
    loader, gradients = accelerator.prepare(ip.torch.loader(ds, batch_size=8)), accelerator.gradient_state
    seen = [(gradients.in_dataloader, gradients.end_of_dataloader, gradients.remainder) for _ in loader]
    assert seen == [(True, False, -1), (True, False, -1), (True, True, -1)]
    assert not gradients.in_dataloader


def test_accelerate_saves_and_loads_the_state_of_a_loader_that_says_it_has_one(ds, accelerator, tmp_path):
    loader = accelerator.prepare(ip.torch.loader(ds, batch_size=8))
    batches = iter(loader)
    next(batches)
    accelerator.save_state(tmp_path / "saved")
    list(batches)
    accelerator.load_state(tmp_path / "saved")
    assert ids_of(loader) == list(range(8, 20))


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
def test_accelerate_skips_batches_with_a_plain_loader_that_has_no_workers(ds, accelerator):
    skipping = accelerator.skip_first_batches(ip.torch.loader(ds, batch_size=8, num_workers=1), 2)
    assert skipping.num_workers == 0 and ids_of(skipping) == list(range(16, 20))


def test_lightning_tells_the_sampler_the_epoch(ds):
    data = pytest.importorskip("lightning.fabric.utilities.data")
    loader = ip.torch.loader(ds, batch_size=8, shuffle=True)
    data._set_sampler_epoch(loader, 2)
    assert ids_of(loader) == ids_of(ds.reader(shuffle=True, epochs=3))[40:]


@pytest.mark.parametrize("epochs", [1, None])
def test_lightning_fetches_a_batch_ahead_only_from_an_endless_loader(ds, epochs):
    fetchers = pytest.importorskip("lightning.pytorch.loops.fetchers")
    combined = fetchers.CombinedLoader(ip.torch.loader(ds, batch_size=4, epochs=epochs))
    fetcher = fetchers._PrefetchDataFetcher()
    fetcher.setup(combined)
    list(islice(fetcher, 2))
    assert combined._state_dicts()[0]["consumed"] == [[1, 8]]
    fetcher.teardown()
