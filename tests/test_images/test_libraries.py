"""What decoding and resizing assume about their libraries. These fail when a new release differs."""

import io

import numpy as np
import pytest
import simplejpeg
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from imgparquet._images import crop
from imgparquet._images.formats import jpeg
from imgparquet._images.resize import resize


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def noisy_jpeg(**options):
    file = io.BytesIO()
    Image.fromarray(noise(64, 64, 3)).save(file, "JPEG", **options)
    return file.getvalue()


def complaint(data):
    with pytest.raises(ValueError) as caught:
        simplejpeg.decode_jpeg(data)
    return str(caught.value)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda: noisy_jpeg()[:-500], "premature end"),
        (lambda: noisy_jpeg()[:-500] + b"\xff\xd9", "premature end"),
        (lambda: noisy_jpeg()[:-100] + b"\xff\0" * 49 + b"\xff\xd9", "bad huffman code"),
        (lambda: noisy_jpeg(restart_marker_rows=1).replace(b"\xff\xd1", b"\xff\xd5"), "instead of rst"),
    ],
)
def test_libjpeg_reports_lost_pixels_in_the_known_words(damage, words):
    message = complaint(damage())
    assert words in message.lower()
    assert jpeg._LOST_PIXELS.search(message)


def test_libjpeg_reports_bytes_left_over_in_the_known_words():
    message = complaint(noisy_jpeg()[:-2] + b"\x55" * 100 + b"\xff\xd9")
    assert 90 <= int(jpeg._LEFT_OVER.search(message)[1]) <= 100
    assert message.endswith(crop._ROWS_LEFT_OVER)
    assert not jpeg._LOST_PIXELS.search(message)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("size", [(90, 70), (224, 224), (500, 410)])
def test_libstb_has_pillows_filter(size, channels):
    pixels = noise(300, 333, channels)
    resized = resize(pixels, (0, 0), (300, 333), size, has_alpha=False).squeeze()
    expected = np.asarray(Image.fromarray(pixels.squeeze()).resize(size[::-1], Image.BILINEAR))
    assert np.abs(resized.astype(int) - expected)[1:-1, 1:-1].max() <= 1


@given(st.floats(0, 50), st.floats(60, 200), st.integers(81, 300), st.booleans(), st.booleans())
def test_any_window_lands_within_a_tenth_of_a_pixel(start, length, side, reaches_edge, flip):
    ramp = np.tile(np.arange(256, dtype=np.uint8), (100, 1))
    start = 256 - length if reaches_edge else start
    row = resize(ramp, (0, start), (100, length), (100, side), has_alpha=False, flip=flip)[50]
    centres = start + (np.arange(side) + 0.5) * length / side - 0.5
    errors = ((row[::-1] if flip else row) - centres)[4:-4]
    # Rounding to bytes adds half a level, and the filter's own ripple a little more.
    assert np.abs(errors).max() <= 0.6 + 0.1 * length / side


def test_a_large_image_shows_no_color_from_under_transparent_pixels():
    pixels = np.zeros((300, 300, 4), np.uint8)
    pixels[:, ::2], pixels[:, 1::2] = (255, 0, 0, 255), (0, 255, 0, 0)
    resized = resize(pixels, (0, 0), (300, 300), (100, 100), has_alpha=True)
    assert (resized[..., :3] == (255, 0, 0)).all()
    assert resize(pixels, (0, 0), (300, 300), (100, 100), has_alpha=False)[..., 1].min() > 50
