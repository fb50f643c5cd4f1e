"""`normalize`, `dtype` and `device`. The tests of `gpu_decode` run where torchvision imports."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.numbered_datasets import write_rows

import imgparquet as ip
from imgparquet.errors import MissingExtraError, OptionError

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def ds(photos, tmp_path):
    return ip.write_dataset(
        ip.from_images(photos, labels="folder", size=32), tmp_path / "ds", scheduler="sync"
    )


@pytest.mark.parametrize("num_workers", [0, 2])
def test_batches_arrive_cropped_and_normalised(torch, ds, device, num_workers):
    options = {"batch_size": 16, "shuffle": True, "epochs": 2, "crop": ip.RandomResizedCrop(24, flip=0.5)}
    loader = ip.torch.loader(ds, normalize="imagenet", device=device, num_workers=num_workers, **options)
    for batch, plain in zip(list(loader), ds.reader(**options), strict=True):
        images = batch["image"]
        assert (images.shape, images.dtype) == ((len(plain["label"]), 3, 24, 24), torch.float32)
        assert images.is_contiguous(memory_format=torch.channels_last)
        assert images.device.type == batch["label"].device.type == device
        pixels = (images.permute(0, 2, 3, 1).cpu().numpy() * STD + MEAN) * 255
        assert np.abs(pixels - plain["image"]).max() < (1e-3 if device == "cpu" else 1.5)
        assert (batch["label"].tolist(), batch["path"]) == (plain["label"].tolist(), plain["path"].tolist())


def test_a_checkpoint_leaves_out_what_was_sent_ahead(torch, ds, device):
    loader = ip.torch.loader(ds, batch_size=4, device=device)
    first = next(iter(loader))
    assert (first["image"].dtype, first["image"].shape) == (torch.uint8, (4, 32, 32, 3))
    assert next(ds.reader(state=loader.state_dict()))["path"] == ds[4]["path"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        (np.full((9, 10), 51, "u1"), (2, 1, 9, 10)),
        (np.full((9, 10, 4), 13107, "u2"), (2, 4, 9, 10)),
        (np.full((3, 9, 10), 0.2, "f4"), (2, 3, 9, 10)),
    ],
)
def test_any_image_becomes_channels_first_on_a_scale_of_0_to_1(
    torch, tmp_path, device, pixels, expected, dtype
):
    ds = write_rows(tmp_path / "ds", [{"photo": pixels}] * 2)
    for normalize, value in ((None, 0.2), ((0.1, 0.5), 0.2), (([0.3], [0.25]), -0.4)):
        (batch,) = ip.torch.loader(ds, batch_size=2, dtype=dtype, normalize=normalize, device=device)
        assert (batch["photo"].shape, batch["photo"].dtype) == (expected, getattr(torch, dtype))
        assert np.allclose(batch["photo"].double().cpu(), value, atol=2e-3)


def test_rows_and_lists_of_images_are_normalised_one_by_one(torch, tmp_path, device):
    ds = write_rows(
        tmp_path / "ds", [{"image": np.full((9, n, 3), 255, "u1") if n else None} for n in (10, 0, 11)]
    )
    (batch,) = ip.torch.loader(ds, batch_size=3, dtype=torch.float32, device=device)
    rows = [row["image"] for row in ip.torch.loader(ds, dtype=torch.float32, device=device)]
    for first, null, last in (batch["image"], rows):
        assert (first.shape, null, last.shape, last.mean()) == ((3, 9, 10), None, (3, 9, 11), 1)


def test_normalize_finds_the_images_that_a_transform_returns(torch, ds):
    def first(transform):
        return next(iter(ip.torch.loader(ds, batch_size=4, normalize="imagenet", transform=transform)))

    expected = first(None)["image"]
    renamed = first(lambda row, rng: {"pixel_values": row["image"], "labels": row["label"]})
    assert torch.equal(renamed["pixel_values"], expected)
    assert torch.equal(first(lambda row, rng: {"image": row["image"].transpose(2, 0, 1)})["image"], expected)
    with pytest.raises(OptionError, match="Return them as 'image'"):
        first(lambda row, rng: {"one": row["image"], "other": row["image"]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"normalize": "cifar"}, "normalize must be"),
        ({"normalize": (0.5, 0)}, "std above 0"),
        ({"normalize": (0.5, 0.5, 0.5)}, "normalize must be"),
        ({"normalize": ([0.5] * 4, [0.5] * 4)}, "for 4 channels, but the images in 'image' have 3"),
        ({"dtype": "int8"}, "float type"),
        ({"device": "gpu"}, "device must be"),
        ({"device": "cuda:99"}, "GPU"),
        ({"gpu_decode": True, "transform": lambda row, rng: row}, "cannot be combined with a transform"),
        ({"gpu_decode": True, "batch_size": None}, "batch_size"),
    ],
)
def test_options_are_checked_at_once(torch, ds, options, message):
    with pytest.raises(OptionError, match=message):
        ip.torch.loader(ds, **{"batch_size": 4} | options)


def test_what_is_missing_is_named_at_once(torch, ds, monkeypatch):
    with pytest.raises(OptionError, match="normalize needs a column of images"):
        ip.torch.loader(ds.select("label"), normalize="imagenet")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(OptionError, match=r"device='cuda' needs a GPU.*Pass device='cpu'"):
        ip.torch.loader(ds, device="cuda")
    monkeypatch.setitem(sys.modules, "torchvision.io", None)
    with pytest.raises(MissingExtraError, match="pip install torchvision"):
        ip.torch.loader(ds, batch_size=4, gpu_decode=True)


@pytest.mark.slow
@pytest.mark.parametrize("chosen", ["not gpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_with_torchvision(torch, vision_python, chosen):
    if chosen == "gpu" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    tests = Path(__file__).with_name("with_torchvision.py")
    command = [vision_python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", chosen, tests]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
