"""What decoding should produce. Imports no decoder, so schemas can hold these options cheaply."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from imgparquet._check import flag, is_whole, one_of, whole_number
from imgparquet.errors import OptionError

# A 200 MP phone photo fits, and so does a 400 MP pixel-shift composite.
DEFAULT_MAX_PIXELS = 500_000_000

IMAGE_EXTENSIONS = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"}
    | {".png", ".apng", ".gif", ".webp", ".bmp", ".tif", ".tiff"}
    | {".avif", ".heic", ".heif", ".hif"}
    | {".jp2", ".pbm", ".pgm", ".ppm", ".pnm"}
)
FITS = ("crop", "pad", "stretch", "inside", "cover")
COLORS = ("rgb", "gray", "rgba", "native")


@dataclass(frozen=True)
class DecodeOptions:
    """Checked options; make them with `decode_options`. `size` is (height, width)."""

    size: tuple[int, int] | None
    fit: str
    color: str
    exif: bool
    max_pixels: int
    # Keep the shape, dtype and orientation that the first release gave. Fingerprints hash the repr.
    first_layout: bool = field(default=False, repr=False)


def decode_options(
    *,
    size: int | Sequence[int] | None = None,
    fit: str = "crop",
    color: str = "rgb",
    exif: bool = True,
    max_pixels: int = DEFAULT_MAX_PIXELS,
) -> DecodeOptions:
    """Check a user's options, and turn `size` into (height, width)."""
    return DecodeOptions(
        fit=one_of("fit", fit, FITS),
        color=one_of("color", color, COLORS),
        exif=flag("exif", exif, takes_numbers=False),
        max_pixels=whole_number("max_pixels", max_pixels, 1),
        size=None if size is None else _height_and_width(size),
    )


def _height_and_width(size: int | Sequence[int]) -> tuple[int, int]:
    sides: Sequence = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(is_whole(side) and side > 0 for side in sides):
        raise OptionError(f"size must be a positive integer or (height, width), not {size!r}.")
    height, width = map(int, sides)
    if height * width > DEFAULT_MAX_PIXELS:
        raise OptionError(
            f"size={size!r} asks for more than {DEFAULT_MAX_PIXELS:,} pixels. Choose a smaller size."
        )
    return height, width
