"""The limits: the fastest decoders on all cores with nothing written, and a gather from `np.memmap`."""

from functools import partial
from multiprocessing import Pool
from pathlib import Path

import imagecodecs
import libstb
import numpy as np
import simplejpeg
from common import CORES, Batches, File, Job, serve

BILINEAR = libstb.Resizer("linear", srgb=False)


def decode_photo(data: bytes, size: int) -> np.ndarray:
    pixels = simplejpeg.decode_jpeg(data, min_height=size, min_width=size)
    height, width, _ = pixels.shape
    side = min(height, width)
    centre = libstb.Image(pixels).crop((width - side) // 2, (height - side) // 2, side, side)
    return BILINEAR.resize(centre, size, size).numpy()


def decode_files(job: Job, files: list[File]) -> None:
    for path, _ in files:
        with open(path, "rb", buffering=0) as file:
            data = file.read()
        if job.size:
            decode_photo(data, job.size)
        else:
            imagecodecs.png_decode(data)


def decode_all(job: Job) -> None:
    with Pool(CORES) as pool:
        pool.map(partial(decode_files, job), job.file_chunks(), chunksize=1)


def read(job: Job) -> Batches:
    """Read the arrays that `reference.py` wrote."""
    images = np.load(Path(job.dataset, "images.npy"), mmap_mode="r")
    labels = np.load(Path(job.dataset, "labels.npy"))
    for indices in job.shuffled_indices(len(labels)):
        yield images[indices], labels[indices]


if __name__ == "__main__":
    serve(
        ["imagecodecs", "simplejpeg", "libstb", "numpy"],
        builders={"process pool": decode_all},
        readers={"one thread": read},
    )
