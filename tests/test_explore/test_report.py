import base64
import html
import io
import json
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from support.shortcuts import write

import imgparquet as ip
from imgparquet._cli import main
from imgparquet.errors import ImgParquetWarning

MARKUP = '"><img src=x onerror=alert(1)>{{ 7*7 }}&amp;'


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source, self.tags, self.pieces = source, [], []
        self.feed(source)
        self.text = " ".join(" ".join(self.pieces).split())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.pieces.append(data)

    def all(self, wanted):
        return [attrs for tag, attrs in self.tags if tag == wanted]

    def section(self, name):
        return Page(self.source.partition(f'<h2 id="{name}">')[2].partition("<h2")[0])


def report(url, *options):
    output = Path(url).with_suffix(".html")
    result = CliRunner().invoke(main, ["report", url, "-o", str(output), *options], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return Page(output.read_text(encoding="utf-8"))


def picture_of(img):
    return Image.open(io.BytesIO(base64.b64decode(img["src"].partition(",")[2])))


@pytest.fixture
def messy(photos, tmp_path):
    (photos / MARKUP).mkdir()
    shutil.copy(photos / "cat/cat-003.jpg", photos / MARKUP / f"{'long' * 40}.jpg")
    Image.new("RGB", (30, 30), "red").save(photos / "dog/red.png")
    (photos / f"dog/{MARKUP}.jpg").write_text("<script>alert(1)</script>")
    source = ip.from_images(photos, labels="folder").map(lambda row: {**row, MARKUP: row["image"].mean()})
    with pytest.warns(ImgParquetWarning):
        return write(source, tmp_path / "messy")


def test_the_report_holds_the_figures_pictures_and_findings(messy, photos, tmp_path):
    other = write(ip.from_images([photos / "dog/dog-007.jpg"]), tmp_path / "val")
    page = report(messy.url, "--against", other.url)
    assert "(None, None, 3)" in page.section("schema").text
    samples = [img["alt"].partition("/")[0] for img in page.section("samples").all("img")]
    assert samples == [MARKUP] + ["cat"] * 8 + ["dog"] * 8
    findings = page.section("findings").text
    assert re.search(
        r"different labels 2 .*cat/cat-003\.jpg.*Blank images 1 .*dog/red\.png.*dog/dog-007", findings
    )
    mean = np.concatenate([image[..., 0] for image in messy[:]["image"]], axis=None).mean()
    assert f"{mean / 255:.4f}" in page.section("values").text
    assert "1.00" in page.section("correlation").text
    assert len(page.section("clusters").all("circle")) == len(messy)
    (rejection,) = messy.rejected()
    assert f"{rejection['path']} {rejection['reason']}" in page.section("rejected").text


def test_names_stay_text_and_nothing_is_fetched(messy):
    for page in (report(messy.url), Page(messy._repr_html_())):
        assert MARKUP in page.text
        assert not page.all("script") and not page.all("link")
        assert all(picture_of(img).size and "onerror" not in img for img in page.all("img"))
        assert all(link["href"].startswith("#") for link in page.all("a"))
        assert not re.search(r"url\(|@import", page.source)


def test_chromium_shows_every_picture_and_fits_wide_and_narrow_screens(messy, chromium, tmp_path):
    # Frames, because a headless window cannot be as narrow as a phone.
    source = html.escape(report(messy.url).source.replace("<details>", "<details open>"))
    frames = "".join(f'<iframe width="{width}" srcdoc="{source}"></iframe>' for width in (1280, 340))
    measure = """onload = () => document.body.textContent = JSON.stringify([frames[0], frames[1]].map(
        ({document: page}) => ({
            overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
            pictures: [...page.images].filter(image => image.naturalWidth && image.width >= 40).length,
        })))"""
    harness = tmp_path / "frames.html"
    harness.write_text(f"<meta charset=utf-8><script>{measure}</script>{frames}", encoding="utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    command = [chromium, *flags, "--dump-dom", harness.as_uri()]
    shown = Page(subprocess.run(command, capture_output=True, check=True, text=True).stdout).pieces
    expected = {"overflow": 0, "pictures": len(Page(html.unescape(source)).all("img"))}
    assert json.loads("".join(shown[1:])) == [expected, expected]


KINDS = ["--no-summary", "--no-histograms", "--no-correlation", "--no-clusters", "--no-findings"]


@pytest.mark.parametrize("options", [*([kind] for kind in KINDS), KINDS, ["--max-listed", "0"]], ids=" ".join)
def test_a_kind_that_is_off_is_left_out(messy, options):
    page = report(messy.url, *options)
    for section in ("correlation", "clusters", "findings"):
        assert bool(page.section(section).text) == (f"--no-{section}" not in options)
    assert bool(page.all("path")) == ("--no-histograms" not in options)


def test_a_filter_is_named_even_if_nothing_matches(messy):
    assert "where label>7 0 rows" in report(messy.url, "--where", "label>7").text


def test_a_table_with_awkward_values_gets_sound_charts(tmp_path):
    rows = [
        {
            "huge": (-1) ** n * 1.7e308,
            "same": 0.0,
            "gaps": np.nan,
            "id": 2**62 + n,
            "city": "ab\u202e"[n % 3],
            "label": "xy"[n % 2],
            "day": np.datetime64("2024-01-01") + n,
            "features": np.arange(5.0) * n,
        }
        for n in range(9)
    ]
    page = report(write(rows, tmp_path / "table").url)
    assert "9 NaN or infinite" in page.text and r"\u202e 3" in page.text and "x 5 · 55.6%" in page.text
    assert len(page.all("path")) == 4
    assert all(re.fullmatch(r"[MVH\d. ]+", path["d"]) for path in page.all("path"))
    assert not page.all("img")


def test_every_class_is_listed_where_only_some_are_pictured(tmp_path):
    images = np.arange(60, dtype=np.uint8).repeat(64).reshape(60, 8, 8)
    tags = ip.UnischemaField("tags", np.int64, (None,), classes=[f"tag-{n}" for n in range(60)])
    rows = [{"image": image, "tags": [n], "mask": image > 3} for n, image in enumerate(images)]
    samples = report(write(rows, tmp_path / "many", schema=[tags]).url).section("samples")
    assert re.findall(r"tag-\d+", samples.text) == tags.classes
    assert [img["alt"] for img in samples.all("img")] == [f"row {n}" for n in range(40)]
    assert "mask 1" in samples.text


def test_a_notebook_shows_the_schema_and_reads_only_the_first_rows(tmp_path):
    images = np.arange(40, dtype=np.uint8).repeat(64).reshape(40, 8, 8)
    url = write(ip.from_arrays(image=images, label=np.arange(40)), tmp_path / "d", num_files=4).url
    first, *later = sorted(Path(url).glob("*.parquet"))
    for file in later:
        file.unlink()
    page = Page(ip.open_dataset(url)._repr_html_())
    assert "40 rows" in page.text and "image uint8 (8, 8) NdarrayCodec()" in page.text
    assert [picture_of(img).getpixel((0, 0))[0] for img in page.all("img")] == list(range(8))
    assert not Page(ip.open_dataset(url).select("label")._repr_html_()).all("img")
    first.unlink()
    assert "could not be read" in ip.open_dataset(url)._repr_html_()
