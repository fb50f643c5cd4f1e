"""`imgparquet stats`, `show` and `report`."""

import io
from collections.abc import Callable
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import click

from imgparquet._cli import console
from imgparquet._cli.console import print_json, say
from imgparquet._cli.statistics import print_statistics
from imgparquet.errors import OptionError

if TYPE_CHECKING:
    from imgparquet._explore.mending import Mend
    from imgparquet._read.dataset import Dataset

_KINDS = {
    "summary": "minimum, maximum, mean, standard deviation, sizes and class balance",
    "histograms": "histograms",
    "correlation": "correlation",
    "clusters": "the cluster analysis",
    "findings": "duplicates, near-duplicates and blank images",
}
_SHEET_FORMATS = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg"}


def _together(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


_view_options = _together(
    click.argument("url"),
    click.option(
        "--where",
        multiple=True,
        metavar="FILTER",
        help='Keep these rows only, as in label=cat,dog, "score>=0.5" or "labels contains cat". May be repeated.',
    ),
    click.option("--seed", type=click.IntRange(min=0), default=0, help="Picks the sampled rows."),
    console.snapshot,
    console.storage_options,
)
_describe_options = _together(
    click.option("--against", metavar="URL", help="Also find the images that this other dataset holds."),
    *(
        click.option(
            f"--no-{kind}", kind, is_flag=True, flag_value=False, default=True, help=f"Leave out {what}."
        )
        for kind, what in _KINDS.items()
    ),
    click.option("--num-clusters", type=click.IntRange(min=1), help="[default: the classes, up to 10; or 5]"),
    click.option(
        "--max-listed",
        type=click.IntRange(min=0),
        default=10_000,
        show_default=True,
        help="Images per finding.",
    ),
    console.scheduler,
)


@click.command()
@_view_options
@_describe_options
@console.as_json
def stats(as_json: bool, **given: Any) -> None:
    """Compute statistics, and find duplicate, blank and leaked images."""
    _, _, statistics, mends = _describe(**given)
    if as_json:
        print_json(statistics)
    else:
        print_statistics(statistics, mends)


@click.command()
@_view_options
@click.option("-o", "--output", default="report.html", show_default=True, help="The HTML file to write.")
@_describe_options
def report(output: str, **given: Any) -> None:
    """Write statistics, pictures and findings as one HTML file that works offline."""
    from imgparquet._explore.html import report_html

    if PurePath(output).suffix.lower() not in (".html", ".htm"):
        raise OptionError(f"A report is an HTML file, so {output!r} must end in .html.")
    ds, other, statistics, mends = _describe(**given)
    page = report_html(ds, statistics, against=other, mends=mends, filters=given["where"], seed=given["seed"])
    _save(output, page.encode(), given["storage_options"])


@click.command()
@_view_options
@click.option("-o", "--output", default="sheet.png", show_default=True, help="The PNG or JPEG file to write.")
@click.option(
    "-n", "--rows", "count", type=click.IntRange(1, 2000), default=40, show_default=True, help="How many."
)
@click.option("--first", is_flag=True, help="Show the first rows, instead of a random sample.")
@click.option(
    "--size",
    type=click.IntRange(16, 1024),
    help="Pixels per side.  [default: 128; 256 with boxes or captions]",
)
@click.option("--column", help="The image column, where there are several.")
@click.option("--no-masks", is_flag=True, help="Do not lay masks over the images.")
@click.option("--font", type=click.Path(exists=True, dir_okay=False), help="A font file, for other scripts.")
def show(
    output: str,
    count: int,
    first: bool,
    size: int | None,
    column: str | None,
    no_masks: bool,
    font: str | None,
    seed: int,
    **given: Any,
) -> None:
    """Write a contact sheet: images with their class names, boxes, masks and captions."""
    from imgparquet._explore.sheet import contact_sheet

    image_format = _SHEET_FORMATS.get(PurePath(output).suffix.lower())
    if image_format is None:
        raise OptionError(f"A sheet is a PNG or JPEG file, so {output!r} must end in .png or .jpg.")
    ds = _open_view(**given)
    sheet = contact_sheet(
        ds,
        count,
        crop=None,
        seed=seed,
        size=size,
        column=column,
        font=font,
        first=first,
        masks=not no_masks,
        filters=given["where"],
    )
    buffer = io.BytesIO()
    sheet.save(buffer, image_format, quality=90)
    _save(output, buffer.getvalue(), given["storage_options"])


def _open_view(
    url: str, where: tuple[str, ...], snapshot: int | str | None, storage_options: dict[str, Any] | None
) -> "Dataset":
    from imgparquet._cli.where import parse_condition
    from imgparquet._read.dataset import open_dataset

    ds = open_dataset(url, snapshot=snapshot, storage_options=storage_options)
    return ds.where([parse_condition(ds.schema, text) for text in where]) if where else ds


def _describe(
    url: str,
    where: tuple[str, ...],
    snapshot: int | str | None,
    storage_options: dict[str, Any] | None,
    against: str | None,
    **describe_options: Any,
) -> tuple["Dataset", "Dataset | None", dict[str, Any], dict[str, "Mend"]]:
    from imgparquet._explore.describe import describe
    from imgparquet._explore.mending import mends_of

    ds = _open_view(url, where, snapshot, storage_options)
    other = None if against is None else _open_view(against, (), None, storage_options)
    statistics = describe(ds, against=other, **describe_options)
    mends = mends_of(ds, statistics.get("findings", {}), other, where, is_pinned=snapshot is not None)
    return ds, other, statistics, mends


def _save(output: str, data: bytes, storage_options: dict[str, Any] | None) -> None:
    from imgparquet._fs.urls import open_folder

    file = open_folder(output, storage_options)
    file.write("", data)
    say(file.url_of())
