"""TIFF, through tifffile, which keeps every depth; Pillow and libtiff convert the colour spaces that it leaves raw."""

import io
import math
import struct

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TIFF, TiffFile, TiffPage

from imgparquet._images.color import to_uint8, unpremultiply
from imgparquet._images.formats.tiff_pages import (
    FIRST_PAGE,
    Stack,
    check_whole,
    declared_end,
    main_page,
    read_stack,
    recorded_stack,
)
from imgparquet._images.geometry import (
    ORIENTATION_TAG,
    revise_orientation,
    turn_back,
    turn_upright,
    valid_orientation,
    xmp_orientation,
)
from imgparquet._images.no_data import NO_DATA_TAG, note_no_data
from imgparquet._images.options import DecodeOptions
from imgparquet._images.raster import TRUNCATED, Raster, Revised, check_pixel_limit
from imgparquet.errors import ImageError

_COLOR_CHANNELS = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.SEPARATED: 4,
    PHOTOMETRIC.CIELAB: 3,
    PHOTOMETRIC.ICCLAB: 3,
}
_LIGHT = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
_INKS = PHOTOMETRIC.SEPARATED
_LOSSY = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.JPEG_LOSSY, COMPRESSION.JPEG_2000_LOSSY)
_XMP_TAG = 700


def read(data: bytes, options: DecodeOptions, as_mask: bool) -> Raster:
    with TiffFile(io.BytesIO(data)) as file:
        if not file.pages:
            raise ImageError(TRUNCATED)
        first = file.pages.first
        page = first if options.first_layout else main_page(file, data)
        stack = FIRST_PAGE if options.first_layout or page is not first else recorded_stack(file, data)
        _check(page, stack, options.max_pixels)
        check_whole(page, data)
        if len(stack.pages) > 1:
            raster = Raster(_checked(read_stack(file, data, stack)), model="bands", white=_white(page))
        else:
            raster = _read_page(page, data, options, as_mask)
        if len(stack.pages) > 1 or page is not first:
            raster.revised = Revised.LAYOUT
        elif declared_end(page) > len(data):
            raster.revised = max(raster.revised, Revised.VALUES)
        # Only a native image promises all of its channels.
        if len(stack.pages) > 1 or options.color == "native":
            raster.doubt = stack.doubt
        if raster.pixels.shape[2:] == (1,):
            raster.pixels = raster.pixels[..., 0]
        if not as_mask:
            note_no_data(raster, page.tags.valueof(NO_DATA_TAG), options)
        raster.is_lossy = page.compression in _LOSSY
        orientation = page.tags.valueof(ORIENTATION_TAG, first.tags.valueof(ORIENTATION_TAG))
        raster.orientation = valid_orientation(orientation)
        if orientation is None and isinstance(xmp := first.tags.valueof(_XMP_TAG), bytes | str):
            revise_orientation(
                raster, xmp_orientation(xmp.encode() if isinstance(xmp, str) else xmp), options
            )
    return raster


def _check(page: TiffPage, stack: Stack, max_pixels: int) -> None:
    count, lengths = len(stack.pages), stack.lengths(page)
    check_pixel_limit(lengths["Y"], lengths["X"], max_pixels)
    # Tiles, bands and slices are allocated too. A tile may overhang a small image.
    if max(count * math.prod(page.shaped), math.prod(page.chunks)) > 4 * max(max_pixels, 4096**2):
        raise ImageError(
            f"the TIFF's bands or tiles are over the limit of {max_pixels:,} pixels; "
            "raise max_pixels if it is genuine"
        )


def _read_page(page: TiffPage, data: bytes, options: DecodeOptions, as_mask: bool) -> Raster:
    photometric = page.photometric
    is_interleaved = page.planarconfig == PLANARCONFIG.CONTIG
    if photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG and is_interleaved:
        photometric = PHOTOMETRIC.RGB  # The JPEG decoder converts it.
    is_known = photometric in _COLOR_CHANNELS and page.compression in TIFF.DECOMPRESSORS
    if (not is_known or photometric == PHOTOMETRIC.CIELAB) and (
        raster := _read_with_pillow(page, data, options)
    ):
        return raster
    if not is_known or page.dtype is None:
        return _read_with_libtiff(page, data)
    # Five axes: planes, depth, height, width, interleaved samples.
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    samples = _checked(np.moveaxis(planes, 0, 2).reshape(*planes.shape[1:3], -1))
    return Raster(samples) if as_mask else _interpret(samples, page, PHOTOMETRIC(photometric), options)


def _checked(samples: np.ndarray) -> np.ndarray:
    if samples.dtype.kind not in "buif":
        raise ImageError(f"the TIFF holds {samples.dtype} values, which are not pixels")
    return samples


def _white(page: TiffPage) -> int | None:
    depth, dtype = page.bitspersample, np.dtype(page.dtype)
    is_partial = dtype.kind == "u" and isinstance(depth, int) and depth < 8 * dtype.itemsize <= 16
    return 2**depth - 1 if is_partial else None


def _interpret(
    samples: np.ndarray, page: TiffPage, photometric: PHOTOMETRIC, options: DecodeOptions
) -> Raster:
    """Turn (H, W, samples) into colours, as the page's tags say."""
    channels, white, is_native = _COLOR_CHANNELS[photometric], _white(page), options.color == "native"
    if samples.shape[2] < channels:
        raise NotImplementedError(f"{photometric.name} with {samples.shape[2]} of {channels} channels")
    largest = white or (np.iinfo(samples.dtype).max if samples.dtype.kind == "u" else 1)
    if photometric == PHOTOMETRIC.MINISWHITE:
        samples[..., 0] = largest - samples[..., 0]

    kinds = list(page.extrasamples[: samples.shape[2] - channels])
    if not kinds and samples.shape[2] == channels + 1 and photometric in _LIGHT:
        kinds = [EXTRASAMPLE.UNASSALPHA]
    alpha = next((channels + n for n, kind in enumerate(kinds) if kind != EXTRASAMPLE.UNSPECIFIED), None)
    is_premultiplied = alpha is not None and kinds[alpha - channels] == EXTRASAMPLE.ASSOCALPHA
    if is_premultiplied and photometric in (*_LIGHT, _INKS):
        unpremultiply(samples[..., :channels], samples[..., alpha], largest)
    if photometric in _LIGHT:
        if samples.shape[2] == channels + bool(alpha):
            return Raster(samples, white=white)
        if alpha and not is_native:
            return Raster(_shown_bands(samples, alpha), white=white, revised=Revised.VALUES)
        revised = Revised.VALUES if is_premultiplied else Revised.NOTHING
        return Raster(samples, model="bands", white=white, revised=revised)

    if options.first_layout and is_native and photometric in (_INKS, PHOTOMETRIC.PALETTE):
        alpha = None
    if photometric == _INKS:
        raster = Raster(
            samples[..., [0, 1, 2, 3, alpha]] if alpha else samples[..., :4], model="cmyk", white=white
        )
    else:
        colors = _look_up(samples, page) if channels == 1 else _lab_to_rgb(samples, photometric, white)
        raster = Raster(np.dstack([colors, to_uint8(samples[..., alpha], white)]) if alpha else colors)
    is_lab = channels == 3
    if alpha or is_lab:
        raster.revised = Revised.LAYOUT if is_native and not is_lab else Revised.VALUES
    return raster


def _shown_bands(samples: np.ndarray, alpha: int) -> np.ndarray:
    """Return the first three bands, or the first if there are fewer, and then alpha."""
    others = [band for band in range(samples.shape[2]) if band != alpha]
    return samples[..., [*others[: 3 if len(others) >= 3 else 1], alpha]]


def _look_up(samples: np.ndarray, page: TiffPage) -> np.ndarray:
    if page.colormap is None:
        raise ValueError("its palette is missing")
    # The standard asks for 16-bit entries, but some programs write 8.
    palette = page.colormap >> 8 if page.colormap.max() > 255 else page.colormap
    return palette.T.astype(np.uint8).take(samples[..., 0], axis=0)


def _lab_to_rgb(samples: np.ndarray, photometric: PHOTOMETRIC, white: int | None) -> np.ndarray:
    from PIL import Image

    if samples.dtype.kind not in "ui" or samples.itemsize > 2 or white:
        raise NotImplementedError("Lab that is not 8 or 16 bits deep")
    lab = (samples[..., :3] >> (8 * samples.itemsize - 8)).astype(np.uint8)
    if photometric == PHOTOMETRIC.ICCLAB:
        lab[..., 1:] ^= 0x80  # Pillow takes a and b with a sign, as CIELAB stores them.
    return np.asarray(Image.frombytes("LAB", lab.shape[1::-1], lab.tobytes()).convert("RGB"))


def _read_with_pillow(page: TiffPage, data: bytes, options: DecodeOptions) -> Raster | None:
    """Return None for the kinds that Pillow does not know, or would misread."""
    from PIL.TiffImagePlugin import TiffImageFile

    is_subsampled = page.subsampling not in (None, (1, 1)) and page.compression == COMPRESSION.NONE
    if page is not page.parent.pages.first or page.shaped[0] > 1 or is_subsampled:
        return None
    try:
        image = TiffImageFile(io.BytesIO(data))
    except SyntaxError:
        return None
    with image:
        tags = image.tag_v2 if options.first_layout else image.getexif()
        orientation = valid_orientation(tags.get(ORIENTATION_TAG))
        is_bilevel = image.mode == "1"
        pixels = np.asarray(image.convert("L" if is_bilevel else "RGB"))
    # Pillow always turns a TIFF upright.
    return Raster(turn_back(pixels != 0 if is_bilevel else pixels, orientation))


def _read_with_libtiff(page: TiffPage, data: bytes) -> Raster:
    from imagecodecs import tiff_decode

    if page.photometric not in (*_COLOR_CHANNELS, PHOTOMETRIC.YCBCR, PHOTOMETRIC.LOGL, PHOTOMETRIC.LOGLUV):
        raise NotImplementedError(f"its photometric interpretation is {page.photometric!r}")
    if page.photometric == PHOTOMETRIC.YCBCR and page.samplesperpixel > 3:
        raise NotImplementedError("YCbCr with further channels")
    if page is not page.parent.pages.first:
        layout = page.parent.tiff
        start = layout.offsetsize  # where the header points to the first page
        data = data[:start] + struct.pack(layout.offsetformat, page.offset) + data[2 * start :]
    # libtiff applies the mirroring of an orientation, but not its transposition.
    mirroring = (valid_orientation(page.tags.valueof(ORIENTATION_TAG)) - 1) % 4 + 1
    return Raster(turn_upright(tiff_decode(data, asrgb=True)[..., :3], mirroring), revised=Revised.VALUES)
