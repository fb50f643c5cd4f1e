import shutil
import unicodedata

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image, ImageDraw

import imgparquet as ip
from imgparquet._cli import main

CLASSES = ["chat", "bête, sauvage", "Größe"]
COLORS = [(200, 10, 10), (10, 200, 10), (10, 10, 200)]
SIZE = 96


def write(url, schema=None, **columns):
    return ip.write_dataset(ip.from_arrays(**columns), url, schema, scheduler="sync").url


@pytest.fixture
def colors(tmp_path):
    """Twelve rows, whose image is the colour of their class."""
    labels = np.arange(12) % 3
    images = np.broadcast_to(np.uint8(COLORS)[labels, None, None], (12, 8, 8, 3))
    label = ip.UnischemaField("label", np.int64, (), classes=CLASSES)
    extra = {"score": np.arange(12, dtype=np.float32) / 10, "name": np.array([f"n{n}" for n in range(12)])}
    return write(tmp_path / "colors", [label], image=images, label=labels, **extra)


@pytest.fixture
def show(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def show(*words, fails=False):
        result = CliRunner().invoke(
            main, ["show", "--size", str(SIZE), *map(str, words)], catch_exceptions=False
        )
        assert bool(result.exit_code) == fails, result.output
        return result.stderr if fails else np.array(Image.open(result.stdout.strip()))

    return show


@pytest.fixture
def captions(monkeypatch):
    drawn, draw = {}, ImageDraw.ImageDraw.text

    def record(self, place, text, fill, font):
        drawn[text] = font
        draw(self, place, text, fill, font)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", record)
    return drawn


def tiles_of(sheet, color):
    """How many tiles' worth of the sheet has this colour."""
    return round((sheet == color).all(axis=2).sum() / SIZE**2, 1)


@pytest.mark.parametrize(
    ("options", "tiles"),
    [
        ([], [4, 4, 4]),
        (["--first", "-n", 4], [2, 1, 1]),
        (["--where", "label=chat"], [4, 0, 0]),
        (["--where", " Label == 'CHAT' "], [4, 0, 0]),
        (["--where", "label=bête, sauvage"], [0, 4, 0]),
        (["--where", unicodedata.normalize("NFD", "label=chat,größe")], [4, 0, 4]),
        (["--where", "label not in (0, 2)"], [0, 4, 0]),
        (["--where", "label!=chat", "--where", "score >= 0.8"], [0, 1, 2]),
        (["--where", "score=0.1"], [0, 1, 0]),
        (["--where", "name=n0,n3"], [2, 0, 0]),
    ],
)
def test_the_sheet_shows_the_rows_that_match(show, colors, options, tiles):
    sheet = show(colors, *options)
    assert [tiles_of(sheet, color) for color in COLORS] == tiles


def test_the_seed_picks_the_rows(show, colors):
    first, again, other = (show(colors, "-n", 4, "--seed", seed) for seed in (0, 0, 1))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_captions_have_class_names_with_their_accents_and_the_datasets_row_numbers(show, colors, captions):
    show(colors, "--where", "label!=chat")
    assert {"bête, sauvage", "Größe", "row 11"} <= set(captions)
    font = captions["Größe"]
    missing_glyph = bytes(font.getmask("\uffff"))
    assert all(bytes(font.getmask(letter)) != missing_glyph for letter in "êößłžЖλ")


def test_the_title_names_the_dataset_and_not_the_folders_above_it(colors, captions, tmp_path):
    ds = ip.open_dataset(colors)
    ds.show()
    ip.concat([ds, ip.open_dataset(shutil.copytree(colors, tmp_path / "more"))]).show()
    assert {"colors · 12 of 12 rows", "colors + more · 24 of 24 rows"} <= set(captions)


@pytest.mark.parametrize(("rows", "across"), [(1, 1), (3, 3), (7, 3), (9, 3), (16, 4), (24, 6), (40, 8)])
def test_the_last_line_is_full_where_the_rows_allow(colors, rows, across):
    sheet = ip.open_dataset(colors).subset([0] * rows).show(rows, size=SIZE)
    assert (np.asarray(sheet)[50] == COLORS[0]).all(axis=1).sum() == across * SIZE


def test_masks_tint_their_own_pixels_and_not_the_padding(show, tmp_path, captions):
    masks = np.zeros((2, 8, 8), np.uint8)
    masks[0, :4], masks[:, 6:] = 1, 255
    mask = ip.UnischemaField("mask", np.uint8, (8, 8), classes=["background", "road"])
    url = write(tmp_path / "masked", [mask], image=np.full((2, 8, 8), 77, np.uint8), mask=masks)
    assert tiles_of(show(url), 77) == 1.5
    assert "road" in captions
    assert tiles_of(show(url, "--no-masks"), 77) == 2


def test_a_black_and_white_mask_tints_its_white(show, tmp_path):
    masks = np.zeros((1, 8, 8), np.uint8)
    masks[:, :4] = 255
    assert (
        tiles_of(show(write(tmp_path / "d", image=np.full((1, 8, 8), 77, np.uint8), mask=masks)), 77) == 0.5
    )


@pytest.mark.parametrize(
    ("image", "color"),
    [
        (np.full((1, 28, 28), 0.2, np.float32), 51),
        (np.uint8([9, 99, 199]).reshape(3, 1, 1).repeat(8, 1).repeat(8, 2), (9, 99, 199)),
        (np.tile(np.uint8([0, 0, 0, 51]), (8, 8, 1)), 204),
        (np.pad(np.full((90, 90), 2000, np.uint16), 1, constant_values=(1000, 6000)), 51),
    ],
    ids=["floats, channels first", "colour, channels first", "alpha on white", "16 bits, stretched"],
)
def test_other_layouts_and_depths_show_as_they_look(show, tmp_path, image, color):
    assert tiles_of(show(write(tmp_path / "d", image=image[np.newaxis])), color) >= 0.9


def test_a_null_image_leaves_an_empty_tile(show, tmp_path, captions):
    rows = [{"image": None}, {"image": np.full((8, 16), 77, np.uint8)}]
    assert tiles_of(show(ip.write_dataset(rows, tmp_path / "d", scheduler="sync").url), 77) == 0.5
    assert {"row 0", "row 1"} <= set(captions)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--where", "label=chats"], "Did you mean 'chat'?"),
        (["--where", "colour=red"], "There are 'image', 'label'"),
        (["--where", "label"], "COLUMN=VALUE"),
        (["--where", "score>high"], "holds float32"),
        (["--where", "image=1"], "scalars"),
        (["--where", "score>9"], "No row"),
        (["--column", "label"], "It has 'image'"),
        (["-o", "sheet.pdf"], ".png or .jpg"),
        (["--font", __file__], "not a TrueType"),
    ],
)
def test_a_mistake_gets_a_message_and_no_file(show, colors, tmp_path, options, words):
    assert words in show(colors, *options, fails=True)
    assert not list(tmp_path.glob("sheet.*"))


def test_a_dataset_without_images_says_so(show, tmp_path):
    assert "no column of images" in show(write(tmp_path / "d", x=np.arange(3)), fails=True)
