"""A weighted mix of datasets through the loader."""

from itertools import islice

import numpy as np
import pytest
from support.numbered_datasets import ids_of
from test_read.test_concat import write_pets

import imgparquet as ip

pytestmark = [
    pytest.mark.framework,
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork"),
]

MIXED = {"batch_size": 5, "shuffle": True, "balance": "source", "shares": {"web": 0.75, "own": 0.25}}
MIXED |= {"epoch_rows": 40, "crop": ip.RandomResizedCrop(16, flip=0.5)}


@pytest.fixture(scope="module")
def mix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mix")
    web = write_pets(folder / "web", 0, ["cat", "dog"], "jpeg", side=32)
    return ip.concat({"web": web, "own": write_pets(folder / "own", 100, ["fox", "cat"])})


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_loader_gives_the_readers_batches_and_resumes(mix, device, num_workers):
    options = MIXED | {"rank": 1, "world_size": 2}
    expected = list(mix.reader(epochs=2, **options))
    first = ip.torch.loader(mix, device=device, num_workers=num_workers, **options)
    assert len(first) == 4
    batches = list(islice(first, 3))
    second = ip.torch.loader(mix, device=device, num_workers=num_workers, **options)
    second.load_state_dict(first.state_dict())
    for batch, plain in zip([*batches, *second, *second], expected, strict=True):
        assert np.array_equal(batch["image"].cpu(), plain["image"])
        assert batch["label"].tolist() == plain["label"].tolist()
        assert list(batch["source"]) == list(plain["source"])


@pytest.mark.slow
def test_lightning_resumes_a_mix_in_the_middle_of_an_epoch(mix, tmp_path):
    torch, lightning = pytest.importorskip("torch"), pytest.importorskip("lightning")
    seen = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch, index):
            seen.extend(batch["id"].tolist())
            return self.weight * batch["image"].mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def fit(checkpoint=None, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=2, default_root_dir=tmp_path, **quiet, **options
        )
        trainer.fit(Module(), ip.torch.loader(mix, normalize="imagenet", **MIXED), ckpt_path=checkpoint)

    fit(
        max_steps=11,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "last", every_n_train_steps=11)],
    )
    fit(tmp_path / "last.ckpt")
    assert seen == ids_of(mix.reader(epochs=2, **MIXED))
