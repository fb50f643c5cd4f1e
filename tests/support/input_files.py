"""Tiny inputs for the tests of sources, and short ways to see what a source gives."""

import io
import warnings

from PIL import Image

import imgparquet as ip


def png(value):
    """Return a PNG, 6 wide and 4 high, whose every byte is `value`."""
    Image.new("RGB", (6, 4), (value,) * 3).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def rows_of(source):
    with warnings.catch_warnings(action="ignore"):
        return source.to_bag().compute(scheduler="sync")


def build(source, tmp_path, **options):
    return ip.write_dataset(source, tmp_path / "out", **{"scheduler": "sync", "max_rejected": 100, **options})


def class_names(ds):
    return {row["path"]: ds.classes[row["label"]] for row in ds.select(["path", "label"]).reader()}
