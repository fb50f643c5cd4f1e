"""Making and comparing images, for the tests of decoding."""

import io

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

import imgparquet as ip

FITS = ("crop", "pad", "stretch", "inside", "cover")


def odd_images(shared_data):
    pytest.importorskip("pillow_heif")
    paths = sorted((shared_data / "odd-images").iterdir())
    return {path.name: path.read_bytes() for path in paths if path.suffix != ".tsv"}


def gradient(height, width):
    """RGB pixels that no turn, mirror or channel swap leaves alike."""
    y, x = np.meshgrid(np.linspace(0, 1, height), np.linspace(0, 1, width), indexing="ij")
    return np.rint(np.dstack([x * 250, y * 200, x * y * 100])).astype(np.uint8)


def saved(image, image_format, *, orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = orientation
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, image_format, **options)
    return file.getvalue()


def saved_tiff(pixels, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, **options)
    return file.getvalue()


def netpbm(values, white, *, as_text=False):
    kind = (2 if values.ndim == 2 else 3) + 3 * (not as_text)
    header = b"P%d\n# a comment\n%d %d\n%d\n" % (kind, values.shape[1], values.shape[0], white)
    if as_text:
        return header + " ".join(map(str, values.flat)).encode()
    return header + values.astype(">u2" if white > 255 else "u1").tobytes()


def xmp(orientation):
    return b'<rdf:Description tiff:Orientation="%d"/>' % orientation


def psnr(actual, expected):
    expected = np.asarray(expected, float)
    assert actual.shape == expected.shape
    return 10 * np.log10(255**2 / max(np.mean((actual - expected) ** 2), 1e-9))


def build(folder, **options):
    source = ip.from_images(folder, **options)
    return ip.write_dataset(source, folder.with_name("dataset"), max_rejected=10, scheduler="sync")
