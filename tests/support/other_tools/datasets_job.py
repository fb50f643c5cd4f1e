"""Runs beside Hugging Face `datasets`: `python datasets_job.py FOLDER`.

It writes Parquet files into FOLDER, loads the exports in FOLDER/exported, and pickles what it saw.
"""

import pickle
import sys
from pathlib import Path

import datasets
import numpy as np
from PIL import Image


def plain(value):
    if isinstance(value, dict):
        return {name: plain(cell) for name, cell in value.items()}
    if isinstance(value, list):
        return [plain(cell) for cell in value]
    return np.asarray(value).tolist() if isinstance(value, Image.Image) else value


def write_theirs(path):
    rng = np.random.default_rng(0)
    columns = {
        "image": [Image.fromarray(rng.integers(0, 256, (4 + i, 5, 3), np.uint8)) for i in range(6)],
        "digit": [Image.fromarray(rng.integers(0, 256, (8, 8), np.uint8)) if i else None for i in range(6)],
        "label": [i % 2 for i in range(6)],
        "tags": [[0, 1, 1][: i % 4] for i in range(6)],
        "grid": [[[i, 1, 2], [3, 4, 5]] for i in range(6)],
    }
    features = {
        "image": datasets.Image(),
        "digit": datasets.Image(),
        "label": datasets.ClassLabel(names=["cat", "dog"]),
        "tags": datasets.List(datasets.ClassLabel(names=["indoor", "night"])),
        "grid": datasets.Array2D((2, 3), "int32"),
    }
    theirs = datasets.Dataset.from_dict(columns, datasets.Features(features))
    theirs.to_parquet(path)
    return [plain(row) for row in theirs]


def write_masks_and_lists(path):
    rng = np.random.default_rng(1)

    def picture(height):
        return Image.fromarray(rng.integers(0, 256, (height, 5, 3), np.uint8))

    def mask(mode):
        image = Image.fromarray(rng.choice(np.array([0, 1, 20, 255], np.uint8), (4, 5)))
        if mode == "P":
            image.putpalette(rng.bytes(768))
        return image

    image = datasets.Image()
    columns = {
        "annotation": (image, [mask(mode) for mode in "PPLP"]),
        "binary": (image, [Image.fromarray(rng.random((4, 5)) > 0.5) for _ in range(4)]),
        "depth": (image, [Image.fromarray(rng.random((4, 5), np.float32) * 900) for _ in range(4)]),
        "instances": (image, [Image.fromarray(rng.integers(0, 10**6, (4, 5), np.int32)) for _ in range(4)]),
        "looked_up": (datasets.Image(mode="RGB"), [mask("P") for _ in range(4)]),
        "images": (datasets.List(image), [[picture(2), picture(3)], [], None, [picture(2), picture(2)]]),
        "masks": (datasets.LargeList(image), [[mask("P")] * count for count in range(4)]),
        "pair": (datasets.List(image, length=2), [[picture(2), None]] * 4),
        "pages": (datasets.List(datasets.List(image)), [[[picture(2)], [picture(2), picture(3)]]] * 4),
        "inner": ({"views": datasets.List(image)}, [{"views": [picture(3)]}] * 4),
    }
    features = datasets.Features({name: feature for name, (feature, _) in columns.items()})
    datasets.Dataset.from_dict({name: rows for name, (_, rows) in columns.items()}, features).to_parquet(path)
    return [plain(row) for row in datasets.Dataset.from_parquet(str(path)).flatten()]


def main(folder):
    seen = {"theirs": write_theirs(folder / "theirs.parquet")}
    seen["masks_and_lists"] = write_masks_and_lists(folder / "masks_and_lists.parquet")
    for path in (folder / "exported").iterdir():
        loaded = datasets.load_dataset(str(path), split="train")
        seen[path.name] = {"features": loaded.features.to_dict(), "rows": [plain(row) for row in loaded]}
    (folder / "seen.pickle").write_bytes(pickle.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
