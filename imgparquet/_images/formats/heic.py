"""HEIC, through the optional pillow-heif."""

import io

import numpy as np

from imgparquet._images.color import unpremultiply
from imgparquet._images.options import DecodeOptions
from imgparquet._images.raster import MissingDecoderError, Raster, Revised, check_pixel_limit


def read(data: bytes, options: DecodeOptions, as_mask: bool) -> Raster:
    try:
        import pillow_heif
    except ModuleNotFoundError:
        raise MissingDecoderError('HEIC files need an extra: pip install "imgparquet[heif]"') from None

    image = pillow_heif.open_heif(io.BytesIO(data), convert_hdr_to_8bit=False, hdr_to_16bit=False)
    width, height = image.size
    check_pixel_limit(height, width, options.max_pixels)
    # libheif has applied the container's rotation, which an EXIF tag only repeats.
    pixels = np.array(image)
    raster = Raster(
        pixels, white=2 ** image.info["bit_depth"] - 1 if pixels.itemsize > 1 else None, is_lossy=True
    )
    if image.premultiplied_alpha:
        unpremultiply(pixels[..., :-1], pixels[..., -1], raster.white or 255)
        raster.revised = Revised.VALUES
    return raster
