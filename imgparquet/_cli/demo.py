"""`imgparquet demo`."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import click

from imgparquet._cli.build import print_summary
from imgparquet._cli.console import say

if TYPE_CHECKING:
    import numpy as np

_SHADES = " .:-=+*#%@"
_SHOWN = 3


@click.command()
@click.argument("dest", required=False)
def demo(dest: str | None) -> None:
    """Build and read a small sample of real images, offline.

    The dataset is kept if you name a DEST.
    """
    import imgparquet as ip
    from imgparquet._build.plan import write_options
    from imgparquet._build.write import run_build
    from imgparquet._dask.runner import Runner
    from imgparquet._fs.urls import open_folder

    with TemporaryDirectory(prefix="imgparquet-demo-") as scratch:
        images, url = Path(scratch, "images"), dest or str(Path(scratch, "dataset"))
        originals = _save_sample(images)
        say(
            f"1. Saved {len(originals):,} Fashion-MNIST images (Zalando Research, MIT licence) as PNG class folders."
        )

        say(
            "\n2. Building with Dask, as in: imgparquet build images/ dataset/ --labels folder --color gray\n"
        )
        started, folder = time.monotonic(), open_folder(url)
        with Runner() as runner:
            source = ip.from_images(images, labels="folder", color="gray")
            outcome = run_build(source, folder, write_options(None, num_files=4), runner, None)
        print_summary(outcome, folder, time.monotonic() - started)

        matching = _read_back(url, originals)
    if matching != len(originals):
        raise SystemExit(1)
    if dest is None:
        say("The demo's files are deleted. To keep the dataset, run: imgparquet demo DEST")


def _read_back(url: str, originals: dict[str, "np.ndarray"]) -> int:
    """Return how many rows are right. The dataset goes with this call, since Windows deletes no open file."""
    import numpy as np

    import imgparquet as ip

    ds = ip.open_dataset(url)
    classes = ds.classes or []
    with ds.reader(batch_size=64, shuffle=True) as reader:
        batches = list(reader)
    matching = sum(
        np.array_equal(image, originals[path]) and path.startswith(f"{classes[label]}/")
        for batch in batches
        for image, label, path in zip(batch["image"], batch["label"], batch["path"], strict=True)
    )
    first = batches[0]
    say(
        f"\n3. Read {len(batches)} shuffled batches. The first holds images of shape {np.shape(first['image'])}:\n"
    )
    pictures = [_as_text(first["image"][n], classes[first["label"][n]]) for n in range(_SHOWN)]
    say("\n".join("".join(parts).rstrip() for parts in zip(*pictures, strict=True)))
    say(f"\n{matching:,} of {len(originals):,} rows have the pixels and label of their file.")
    return matching


def _save_sample(folder: Path) -> dict[str, "np.ndarray"]:
    import imgparquet as ip
    from imgparquet._images.encode import encode_image
    from imgparquet._sample import CLASS_NAMES, FOLDER

    sample = ip.from_idx(FOLDER / "train-images-idx3-ubyte.gz", FOLDER / "train-labels-idx1-ubyte.gz")
    originals = {}
    for number, row in enumerate(sample.to_bag().compute(scheduler="sync")):
        path = f"{CLASS_NAMES[row['label']].replace('/', ' or ')}/{number:04d}.png"
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(encode_image(row["image"], "png"))
        originals[path] = row["image"]
    return originals


def _as_text(image: "np.ndarray", title: str) -> list[str]:
    # A character is twice as tall as it is wide, so each shows two rows of pixels.
    levels = (image[::2].astype(int) + image[1::2]) * len(_SHADES) // 512
    return ["".join(_SHADES[level] for level in row[1:-1]) for row in levels] + [
        title.center(image.shape[1] - 2)
    ]
