"""From pixels to an image file's bytes, and from a file to one that has the same layout in every release."""

import io
import struct
from typing import Any

import numpy as np

from imgparquet._images.color import has_alpha, reduce_color
from imgparquet._images.formats.dispatch import format_of, read_raster
from imgparquet._images.geometry import ORIENTATION_TAG
from imgparquet._images.no_data import NO_DATA_TAG
from imgparquet._images.options import DecodeOptions
from imgparquet.errors import ImageError

# By codec: dtypes, numbers of channels, and the longest side that its library handles.
_SUPPORTED = {
    "png": (("uint8", "uint16"), (1, 2, 3, 4), 1_000_000),
    "jpeg": (("uint8",), (1, 3), 65_500),
}


def encode_image(pixels: np.ndarray, image_codec: str, quality: int = 80) -> bytes:
    """Encode (H, W) or (H, W, channels) pixels. PNG is lossless, and ignores `quality`."""
    _check(pixels, image_codec)
    pixels = np.ascontiguousarray(np.atleast_3d(pixels), pixels.dtype.newbyteorder("="))
    is_gray = pixels.shape[2] == 1
    if image_codec == "jpeg":
        import simplejpeg

        colorspace, subsampling = ("GRAY", "Gray") if is_gray else ("RGB", "420")
        return simplejpeg.encode_jpeg(pixels, quality, colorspace, subsampling, fastdct=False)

    from imagecodecs import PNG, png_encode

    # On photos this is several times faster than libpng's defaults, and no larger.
    pixels = pixels[..., 0] if is_gray else pixels
    return bytes(png_encode(pixels, level=1, strategy=PNG.STRATEGY.RLE, filter=PNG.FILTER.PAETH))


def _check(pixels: np.ndarray, image_codec: str) -> None:
    dtypes, channels, longest_side = _SUPPORTED[image_codec]
    name, shape = image_codec.upper(), pixels.shape
    if pixels.dtype.name not in dtypes:
        problem = f"holds {' or '.join(dtypes)} pixels, not {pixels.dtype.name}"
    elif pixels.ndim not in (2, 3) or (pixels.ndim == 3 and shape[2] not in channels):
        problem = f"holds (height, width) or (height, width, {' or '.join(map(str, channels))}), not {shape}"
    elif not all(1 <= side <= longest_side for side in shape[:2]):
        problem = f"has sides of 1 to {longest_side:,} pixels, not {shape[:2]}"
    else:
        return
    raise ImageError(f"a {name} {problem}; store such pixels as an array")


def rewrite_plainly(data: bytes, options: DecodeOptions) -> bytes:
    """A JPEG gets its orientation as EXIF. Any other file becomes a TIFF of its full-size pixels in `color`."""
    if format_of(data) == "JPEG":
        from imgparquet._images.formats.jpeg import read_header

        orientation = read_header(data, options).orientation
        exif = b"Exif\0\0MM\0*" + struct.pack(">IHHHIHHI", 8, 1, ORIENTATION_TAG, 3, 1, orientation, 0, 0)
        # The first EXIF segment counts, and a JFIF segment must stay ahead of it.
        start = 4 + int.from_bytes(data[4:6]) if data.startswith(b"\xff\xe0", 2) else 2
        return data[:start] + b"\xff\xe1" + (len(exif) + 2).to_bytes(2) + exif + data[start:]
    return _as_tiff(data, options)


def _as_tiff(data: bytes, options: DecodeOptions) -> bytes:
    import tifffile

    raster, is_native = read_raster(data, options), options.color == "native"
    pixels = np.atleast_3d(raster.pixels if is_native else reduce_color(raster, options.color))
    alpha = ["unassalpha"] * (has_alpha(pixels, "light") and (raster.model == "light" or not is_native))
    colors = 3 if pixels.shape[2] - len(alpha) == 3 else 1
    tags: list[Any] = [(ORIENTATION_TAG, "H", 1, raster.orientation, False)]
    if is_native and raster.no_data is not None:
        tags.append((NO_DATA_TAG, "s", 0, str(raster.no_data), False))
    file = io.BytesIO()
    tifffile.imwrite(
        file,
        pixels if pixels.shape[2] > 1 else pixels[..., 0],
        photometric="rgb" if colors == 3 else "minisblack",
        planarconfig="contig" if pixels.shape[2] > 1 else None,
        extrasamples=alpha or ["unspecified"] * (pixels.shape[2] - colors),
        extratags=tags,
        compression="zlib",
        metadata=None,
    )
    return file.getvalue()
