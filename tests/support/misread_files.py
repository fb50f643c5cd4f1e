"""Files that the first release gave another layout, and the datasets that it made of them."""

import io

import imagecodecs
import numpy as np
import tifffile
from PIL import PngImagePlugin

from support.sample_images import gradient, netpbm, saved, saved_tiff, xmp

RGB = gradient(6, 8)
DEEP = RGB * np.uint16(257)


def misread_files():
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", xmp(3).decode())
    with_thumbnail = io.BytesIO()
    with tifffile.TiffWriter(with_thumbnail) as writer:
        writer.write(RGB[::2, ::2], subfiletype=1, photometric="rgb", metadata=None)
        writer.write(RGB, metadata=None)
    inks = np.dstack([RGB, RGB[..., :1] // 2, np.full((6, 8), 255, np.uint8)])
    return {
        "xmp.jpg": saved(RGB, "JPEG", xmp=xmp(6)),
        "text.png": saved(RGB, "PNG", pnginfo=text),
        "turned.webp": saved(RGB, "WEBP", xmp=xmp(8), lossless=True),
        "thumbnail.tif": with_thumbnail.getvalue(),
        "inks.tif": saved_tiff(inks, photometric="separated", planarconfig="contig", extrasamples=[2]),
        "deep.ppm": netpbm(DEEP, 65535),
        "wavelet.jp2": imagecodecs.jpeg2k_encode(DEEP & 0xFF00),
        "bands.tif": saved_tiff(np.dstack([RGB, RGB[..., :2]])),
    }
