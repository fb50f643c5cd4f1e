"""Tests that need torchvision. test_devices.py runs them in an environment that has it."""

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from support.numbered_datasets import write_rows
from support.sample_images import psnr
from test_read.test_crops import CROPS, blank, box_of, build, objects, scene

import imgparquet as ip
from imgparquet.errors import DamagedDatasetError, ImgParquetWarning

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        scene(40 + orientation, 70, orientation).save(
            folder / f"{orientation}.jpg", quality=95, subsampling=0, exif=exif
        )
    for name, mode in (("grey.jpg", "L"), ("cmyk.jpg", "CMYK"), ("other.png", "RGB")):
        scene(60, 50).convert(mode).save(folder / name)
    return folder


def assert_like_the_reader(ds, device, num_workers=0, **options):
    options |= {"batch_size": 8, "shuffle": True, "epochs": 2}
    loader = ip.torch.loader(ds, gpu_decode=True, device=device, num_workers=num_workers, **options)
    for batch, plain in zip(list(loader), ds.reader(**options), strict=True):
        assert list(batch) == list(plain)
        assert isinstance(batch["image"], list) == isinstance(plain["image"], list)
        for name in batch.keys() - {"path"}:
            for found, expected in zip(batch[name], plain[name], strict=True):
                if expected is None:
                    assert found is None
                    continue
                assert (found.device.type, found.shape) == (device, expected.shape) and found.is_contiguous()
                found = found.cpu().numpy()
                assert found.dtype == expected.dtype
                assert psnr(found, expected) > 40 if name == "image" else np.array_equal(found, expected)


@pytest.mark.parametrize("crop", [*CROPS, None], ids=lambda crop: type(crop).__name__)
@pytest.mark.parametrize(
    "options",
    [
        {"size": 44},
        {"size": 44, "color": "gray"},
        {"size": 56, "store": "jpeg"},
        {"size": 56, "fit": "cover", "store": "jpeg"},
        {"store": "original"},
        {"store": "original", "color": "gray"},
        {"store": "original", "color": "rgba"},
        *(
            {"store": "original", "size": 48, "fit": fit}
            for fit in ("crop", "pad", "stretch", "inside", "cover")
        ),
    ],
    ids=str,
)
def test_the_device_gives_what_the_reader_gives(folder, device, options, crop):
    assert_like_the_reader(build(folder, **options), device, crop=crop)


def test_workers_pass_jpegs_on(folder, device):
    assert_like_the_reader(build(folder, store="original"), device, num_workers=2, crop=CROPS[0])


def test_annotations_nulls_and_planes_come_through(tmp_path, device):
    rows = [objects(0) | {"image": np.stack([objects(0)["image"]] * 3)} for _ in range(12)]
    rows[3]["image"] = None
    assert_like_the_reader(write_rows(tmp_path / "ds", rows), device, crop=CROPS[0])


def test_real_photos_match(shared_data, tmp_path, device):
    source = ip.from_images(shared_data / "photos", store="original")
    ds = ip.write_dataset(source, tmp_path / "ds", scheduler="sync").subset(range(64))
    options = {"batch_size": 64, "crop": ip.RandomResizedCrop(224, flip=0.5)}
    ((batch,), (plain,)) = (
        ip.torch.loader(ds, gpu_decode=True, device=device, **options),
        ds.reader(**options),
    )
    assert np.percentile(list(map(psnr, batch["image"].cpu().numpy(), plain["image"])), 5) > 38


def test_a_jpeg_that_the_device_refuses_goes_to_the_cpu(folder, device, monkeypatch):
    decode = torchvision.io.decode_jpeg

    def refusing(files, *arguments):
        if any(len(file) % 2 for file in files):
            raise RuntimeError("JPEG not supported")
        return decode(files, *arguments)

    monkeypatch.setattr(torchvision.io, "decode_jpeg", refusing)
    assert {path.stat().st_size % 2 for path in folder.glob("?.jpg")} == {0, 1}
    assert_like_the_reader(build(folder, store="original", size=48), device, crop=CROPS[0])


def test_a_device_that_refuses_every_jpeg_is_named(folder, device, monkeypatch):
    def refusing(*arguments):
        raise RuntimeError("torchvision not compiled with nvJPEG support")

    monkeypatch.setattr(torchvision.io, "decode_jpeg", refusing)
    with pytest.warns(ImgParquetWarning, match="built with nvJPEG"):
        assert_like_the_reader(build(folder, store="original"), device, crop=CROPS[0])


def test_a_batch_of_many_pixels_is_decoded_in_groups(tmp_path, device):
    (folder := tmp_path / "in").mkdir()
    for number in range(3):
        scene(3000, 4000, number).save(folder / f"{number}.jpg", quality=95, subsampling=0)
    ds, crop = build(folder, store="original"), ip.RandomCrop(64)
    (batch,) = ip.torch.loader(ds, batch_size=3, crop=crop, gpu_decode=True, device=device)
    assert psnr(batch["image"].cpu().numpy(), next(ds.reader(batch_size=3, crop=crop))["image"]) > 40


def test_a_damaged_jpeg_raises(folder, device):
    ds = build(folder, store="original")
    path = next(folder.with_name("ds").glob("*.parquet"))
    data = bytearray(path.read_bytes())
    table = data.index(b"\xff\xc4") + 5
    data[table : table + 16] = b"\xfe" * 16
    path.write_bytes(data)
    with pytest.raises(DamagedDatasetError, match="row 0"):
        list(ip.torch.loader(ds, batch_size=8, gpu_decode=True, device=device))


@pytest.mark.parametrize("size", [(375, 500), (500, 120)])
def test_boxes_have_torchvisions_distribution(tmp_path, size):
    ds = blank(tmp_path / "ds", 3, size).subset([0] * 3000)
    ours = np.array([box_of(row["affine"], (8, 8))[0] for row in ds.reader(crop=ip.RandomResizedCrop(8))])
    ours[:, 2:] -= ours[:, :2]
    torch.manual_seed(0)
    choose = torchvision.transforms.RandomResizedCrop.get_params
    theirs = np.array([choose(torch.empty(size), (0.08, 1), (3 / 4, 4 / 3)) for _ in ours])[:, [1, 0, 3, 2]]
    # Kolmogorov and Smirnov's statistic, which is above 0.05 once in a thousand for equal distributions.
    shares = [(boxes[..., None] <= np.arange(501)).mean(axis=0) for boxes in (ours, theirs)]
    assert np.abs(shares[0] - shares[1]).max() < 0.05


def test_a_concatenation_is_decoded_by_each_members_own_codec(folder, tmp_path, device):
    stores = [
        {"store": "original"},
        {"store": "jpeg", "size": 56},
        {"store": "original", "size": 48},
        {"size": 44},
    ]
    members = [
        ip.write_dataset(ip.from_images(folder, **options), tmp_path / f"{number}", scheduler="sync")
        for number, options in enumerate(stores)
    ]
    assert_like_the_reader(ip.concat(members), device, crop=ip.CenterCrop(32))
