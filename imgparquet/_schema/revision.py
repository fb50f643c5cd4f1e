"""Keeping stored image files true to their schema, though decoding has been corrected since the first release.

A plain `ImageFileCodec` gives each file the shape, dtype and orientation that the first release gave, because
masks and `affine` may have been built for them. A new dataset gets `RevisedImageFileCodec` when it meets a file
that the first release would misread. An append cannot change the codec, so it rewrites such a file.
"""

from contextlib import suppress
from dataclasses import replace

from imgparquet._images.options import DecodeOptions
from imgparquet._images.raster import Revised
from imgparquet._schema.codecs import Codec, ImageFileCodec, RevisedImageFileCodec, options_of
from imgparquet._schema.unischema import UnischemaField
from imgparquet.errors import ImageError


def revised(field: UnischemaField) -> UnischemaField:
    """Return the field with the codec that reads any file as `decode_image` does."""
    if type(field.codec) is not ImageFileCodec:
        return field
    return replace(field, codec=RevisedImageFileCodec(**vars(field.codec)))


def revision_of(value: object, codec: Codec | None) -> Revised:
    """Return what a plain `ImageFileCodec` must know of a value: pixels that remember their file, or bytes."""
    if type(codec) is not ImageFileCodec:
        return Revised.NOTHING
    if isinstance(value, bytes):
        from imgparquet._images.formats.dispatch import read_raster

        with suppress(ImageError):  # encoding reports it
            return read_raster(value, replace(options_of(codec), first_layout=False)).revised
    return getattr(value, "revised", None) or Revised.NOTHING


def file_for(
    options: DecodeOptions, data: bytes, decoded_with: DecodeOptions, known: Revised | None
) -> bytes:
    """Return a file that has, under `options`, the layout that `data` has under `decoded_with`."""
    if options.first_layout == decoded_with.first_layout:
        return data
    if known is None:
        from imgparquet._images.formats.dispatch import read_raster

        known = read_raster(data, replace(options, first_layout=False)).revised
    if known < Revised.LAYOUT:
        return data
    from imgparquet._images.encode import rewrite_plainly

    return rewrite_plainly(data, decoded_with)
