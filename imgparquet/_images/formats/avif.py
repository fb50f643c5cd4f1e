"""AVIF, through libavif: Pillow's plugin knows the orientation, and imagecodecs keeps 10 and 12 bits."""

import io

import numpy as np
from PIL.AvifImagePlugin import AvifImageFile

from imgparquet._images.geometry import exif_orientation, revise_orientation, xmp_orientation
from imgparquet._images.options import DecodeOptions
from imgparquet._images.raster import Raster, check_pixel_limit

_HIGH_BIT_DEPTH = 0x40


def read(data: bytes, options: DecodeOptions, as_mask: bool) -> Raster:
    with AvifImageFile(io.BytesIO(data)) as image:
        check_pixel_limit(image.height, image.width, options.max_pixels)
        # Pillow reports the container's rotation and mirror boxes as EXIF.
        orientation = exif_orientation(image.info.get("exif", b""))
        if options.color == "native" and data[data.index(b"av1C") + 6] & _HIGH_BIT_DEPTH:
            from imagecodecs import avif_decode

            pixels = avif_decode(data, index=0)
        else:
            pixels = np.asarray(image)
        raster = Raster(pixels, orientation or 1, is_lossy=True)
        if orientation is None:
            revise_orientation(raster, xmp_orientation(image.info.get("xmp", b"")), options)
    return raster
