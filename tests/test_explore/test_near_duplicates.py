import io

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from support.shortcuts import run, write

import imgparquet as ip
from imgparquet._sample import FOLDER
from imgparquet.errors import ImgParquetWarning

FINDINGS_ONLY = {"summary": False, "histograms": False, "correlation": False, "clusters": False}


def recompressed(image):
    image.save(buffer := io.BytesIO(), "jpeg", quality=30)
    return Image.open(buffer)


def trimmed(image):
    across, down = (max(1, round(side / 100)) for side in image.size)
    return image.crop((across, down, image.width - across, image.height - down))


ALTERATIONS = {
    "halved": lambda image: image.resize((image.width // 2, image.height // 2)),
    "recompressed": recompressed,
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "grey": lambda image: image.convert("L").convert("RGB"),
    "trimmed": trimmed,
}


def scene(seed, size=(131, 100)):
    colors = np.random.default_rng(seed).integers(0, 200, (7, 9, 3), np.uint8)
    return Image.fromarray(colors).resize(size, Image.Resampling.BICUBIC)


def dataset_of(images, url, **options):
    return write(
        [{"image": image if image is None else np.asarray(image)} for image in images], url, **options
    )


def findings(ds, **options):
    return ip.describe(ds, **FINDINGS_ONLY, **options)["findings"]


def rows_of(finding):
    return [group["rows"] for group in finding["groups"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "fit", [lambda image: image, lambda image: ImageOps.pad(image, (96, 96))], ids=["whole", "padded"]
)
def test_altered_photos_are_found_and_different_ones_are_never_paired(shared_data, tmp_path, fit):
    photos = []
    for file in sorted((shared_data / "photos").glob("*.JPEG")):
        with Image.open(file) as photo:
            photo.thumbnail((200, 200))
            photos.append(photo.convert("RGB"))
    originals = dataset_of(map(fit, photos), tmp_path / "originals")
    for name, alter in ALTERATIONS.items():
        found = findings(dataset_of(map(fit, map(alter, photos)), tmp_path / name), against=originals)
        groups = found["shared"]["groups"] + found["near_shared"]["groups"]
        assert len(groups) >= 0.95 * len(photos), name
        assert all(group["rows"] == group["other_rows"] for group in groups)
        assert not found["near_duplicates"]["count"]


def test_all_versions_of_an_image_form_one_group_that_is_shaped_like_duplicates(tmp_path):
    others = [scene(seed) for seed in range(1, 100)]
    versions = [alter(scene(0)) for alter in ALTERATIONS.values()]
    ds = dataset_of([scene(0), *others, *versions, scene(0), scene(1)], tmp_path / "d", num_files=3)
    found = findings(ds)
    assert rows_of(found["duplicates"]) == [[0, 105], [1, 106]]
    assert rows_of(found["near_duplicates"]) == [[0, *range(100, 106)]]
    assert found["near_duplicates"]["count"] == 7
    assert found["near_duplicates"].keys() == found["duplicates"].keys()
    assert found["near_duplicates"]["groups"][0].keys() == found["duplicates"]["groups"][0].keys()
    assert rows_of(findings(ds.subset([101, 7, 104]))["near_duplicates"]) == [[0, 2]]
    assert rows_of(findings(ds, max_listed=2)["near_duplicates"]) == [[0, 100]]
    assert "Near-duplicate images: 7\n  row 0, row 100" in run("stats", ds.url).stdout


@pytest.mark.parametrize(
    "stored",
    [
        lambda pixels: pixels.transpose(2, 0, 1) / np.float32(255),
        lambda pixels: pixels.astype(np.uint16) * 257,
        lambda pixels: np.dstack([pixels, np.full(pixels.shape[:2], 255, np.uint8)]),
        lambda pixels: np.asarray(Image.fromarray(pixels).convert("L").resize((28, 28))),
        lambda pixels: np.where(np.arange(131)[:, None] + np.arange(100)[:, None, None], pixels, np.nan),
    ],
    ids=["floats, channels first", "16 bits", "alpha", "small and grey", "a NaN"],
)
def test_a_leak_is_found_however_the_other_dataset_is_stored(tmp_path, stored):
    ours = dataset_of([scene(0), scene(1), scene(2)], tmp_path / "ours")
    theirs = dataset_of([stored(np.asarray(scene(seed))) for seed in (7, 8, 1)], tmp_path / "theirs")
    with pytest.warns(ImgParquetWarning, match="near_shared"):
        near = findings(ours, against=theirs)["near_shared"]
    assert [(group["rows"], group["other_paths"]) for group in near["groups"]] == [([1], ["row 2"])]


def test_an_exact_leak_is_not_also_a_near_one_and_our_own_copies_are_no_leak(tmp_path):
    ours = dataset_of([scene(0), recompressed(scene(0)), scene(1), recompressed(scene(1))], tmp_path / "ours")
    found = findings(ours, against=dataset_of([scene(0), scene(5)], tmp_path / "theirs"))
    assert (rows_of(found["shared"]), rows_of(found["near_shared"])) == ([[0]], [[1]])
    assert rows_of(found["near_duplicates"]) == [[0, 1], [2, 3]]


def test_blank_empty_and_null_images_resemble_nothing(tmp_path):
    blanks = [np.full((side, 101, 3), value, np.uint8) for side in (0, 1, 67, 203) for value in (0, 9, 255)]
    assert not findings(dataset_of([*blanks, None, None], tmp_path / "d"))["near_duplicates"]["count"]


def test_a_slow_pan_is_not_chained_into_one_group(tmp_path):
    panorama = np.hstack([scene(seed, (512, 16)).convert("L") for seed in range(2)])
    frames = dataset_of([panorama[:, left : left + 512] for left in range(400)], tmp_path / "d")
    groups = rows_of(findings(frames)["near_duplicates"])
    assert len(groups) > 5 and sum(map(len, groups)) > 300
    assert max(rows[-1] - rows[0] for rows in groups) < 80


def test_fashion_mnist_gives_few_groups_and_its_real_copies_are_among_them(tmp_path):
    files = FOLDER / "train-images-idx3-ubyte.gz", FOLDER / "train-labels-idx1-ubyte.gz"
    images = write(ip.from_idx(*files), tmp_path / "idx")[:]["image"]
    assert findings(ip.open_dataset(tmp_path / "idx"))["near_duplicates"]["count"] < 0.02 * len(images)
    both = write(ip.from_arrays(image=np.concatenate([images, images[:100] // 5 * 4])), tmp_path / "both")
    groups = rows_of(findings(both)["near_duplicates"])
    assert sum(any({row, len(images) + row} <= set(rows) for rows in groups) for row in range(100)) >= 95
