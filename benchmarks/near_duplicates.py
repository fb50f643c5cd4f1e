"""Judge `describe`'s near-duplicates on altered photos and on Fashion-MNIST, and time it on a million rows.

The million are tiles cut from the photos. The photos and their altered copies hide among them.
"""

import io
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
from harness import argument_parser, hardware, note, print_table, seconds
from PIL import Image, ImageEnhance

import imgparquet as ip
from imgparquet._explore.signatures import signatures_of

FINDINGS_ONLY = {"summary": False, "histograms": False, "correlation": False, "clusters": False}
STORED = {
    "as they are": {"store": "original"},
    "at 224×224": {"size": 224},
    "padded to 224×224": {"size": 224, "fit": "pad"},
    "at 32×32": {"size": 32},
}
TILE = 32


def recompressed(image: Image.Image) -> Image.Image:
    image.save(buffer := io.BytesIO(), "jpeg", quality=30)
    return Image.open(buffer)


def trimmed(image: Image.Image) -> Image.Image:
    width, height = image.size
    return image.resize(image.size, box=(0.01 * width, 0.01 * height, 0.99 * width, 0.99 * height))


ALTERATIONS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "halved": lambda image: image.resize((image.width // 2, image.height // 2)),
    "JPEG 30": recompressed,
    "30% brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "grey": lambda image: image.convert("L"),
    "1% off each side": trimmed,
}


def photo_rows(photos: list[Image.Image], scratch: Path) -> list[list[str]]:
    for name, alter in {"original": lambda image: image, **ALTERATIONS}.items():
        (folder := scratch / "photos" / name).mkdir(parents=True)
        for number, photo in enumerate(photos):
            alter(photo).save(folder / f"{number}.jpg", quality=95)
    rows = []
    for number, (stored, options) in enumerate(STORED.items()):
        ds = ip.write_dataset(ip.from_images(scratch / "photos", **options), scratch / str(number))
        findings = ip.describe(ds, **FINDINGS_ONLY)["findings"]
        groups = [g["paths"] for kind in ("duplicates", "near_duplicates") for g in findings[kind]["groups"]]
        found = {path for group in groups for path in group if f"original/{Path(path).name}" in group}
        shares = [sum(path.startswith(f"{name}/") for path in found) / len(photos) for name in ALTERATIONS]
        mixed = sum(len({Path(path).name for path in group}) > 1 for group in groups)
        rows.append([stored, *(f"{share:.1%}" for share in shares), str(mixed)])
    return rows


def fashion_rows(folder: Path, scratch: Path) -> list[list[str]]:
    train, test = (
        ip.write_dataset(
            ip.from_idx(folder / f"{part}-images-idx3-ubyte.gz", folder / f"{part}-labels-idx1-ubyte.gz"),
            scratch / part,
        )
        for part in ("train", "t10k")
    )
    rows = []
    for ds, against, kind in ((train, None, "near_duplicates"), (test, train, "near_shared")):
        found = ip.describe(ds, against=against, max_listed=None, **FINDINGS_ONLY)["findings"][kind]
        labels = [group["labels"] + group.get("other_labels", []) for group in found["groups"]]
        figures = [len(ds), found["count"], len(labels), max(map(len, labels), default=0)]
        rows.append([kind, *(f"{n:,}" for n in figures), str(sum(len(set(each)) > 1 for each in labels))])
    return rows


def tiles_of(photos: list[Image.Image], count: int) -> np.ndarray:
    rng, tiles, scales = np.random.default_rng(0), [], range(2, 9)
    each = count // (len(photos) * len(scales)) + 1
    for photo in photos:
        for scale in scales:
            turned = photo.convert("L").resize((TILE * scale,) * 2).rotate(rng.uniform(0, 360))
            windows = np.lib.stride_tricks.sliding_window_view(np.asarray(turned), (TILE, TILE))
            tiles.append(windows[tuple(rng.integers(len(windows), size=(2, each)))])
    return rng.permutation(np.concatenate(tiles))[:count]


def speed_rows(photos: list[Image.Image], most: int, scratch: Path) -> list[list[str]]:
    originals, tiles, rows = (
        [photo.convert("L").resize((128, 128)) for photo in photos],
        tiles_of(photos, most),
        [],
    )
    # Each photo has one kind of copy, so that no third version can link the two.
    copies = [alter(image) for image, alter in zip(originals, cycle(ALTERATIONS.values()))]
    hidden = np.stack([image.resize((TILE, TILE)) for image in originals + copies])
    for count in (most // 10, most):
        source = ip.from_arrays(image=np.concatenate([hidden, tiles[:count]]))
        ds, start = ip.write_dataset(source, scratch / f"tiles-{count}"), time.perf_counter()
        findings = ip.describe(ds, max_listed=None, **FINDINGS_ONLY)["findings"]
        spent = time.perf_counter() - start
        groups = [
            set(g["rows"]) for kind in ("duplicates", "near_duplicates") for g in findings[kind]["groups"]
        ]
        found = {row for group in groups for row in group if row < len(photos) and row + len(photos) in group}
        rows.append([f"{count:,}", f"{spent:.1f}", f"{len(found) / len(photos):.1%}"])
    return rows


def hashing_rows(photos: list[Image.Image]) -> list[list[str]]:
    rows = []
    for side, mode, times in ((28, "L", 100), (224, "RGB", 1)):
        images = np.stack([photo.convert(mode).resize((side, side)) for photo in photos] * times)
        hash_all = partial(signatures_of, ip.UnischemaField("image", np.uint8, images.shape[1:]), images)
        spent = min(seconds(hash_all) for _ in range(5))
        rows.append([f"{side}×{side} {mode}", f"{spent / len(images) * 1e6:.1f}"])
    return rows


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=["photos", "fashion", "speed"])
    args = parser.parse_args()
    wanted = args.only or ["photos", "fashion", "speed"]
    files = sorted(path for path in args.photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    photos = [Image.open(file).convert("RGB") for file in files[: max(10, round(len(files) * args.scale))]]
    print(hardware(), end="\n\n")
    args.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.work) as scratch:
        if "photos" in wanted:
            note("Altering the photos")
            header = ["Stored", *ALTERATIONS, "Groups of different photos"]
            print_table(header, photo_rows(photos, Path(scratch)))
        if "fashion" in wanted:
            header = ["Fashion-MNIST", "Rows", "Found", "Groups", "Largest", "Groups of several classes"]
            print_table(header, fashion_rows(args.fashion_mnist, Path(scratch)))
        if "speed" in wanted:
            print_table(["Images", "Seconds to hash a million"], hashing_rows(photos))
            rows = speed_rows(photos, round(1_000_000 * args.scale), Path(scratch))
            print_table(["Tiles", "Seconds for the findings", "Altered photos found among them"], rows)


if __name__ == "__main__":
    main()
