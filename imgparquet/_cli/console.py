"""What the commands share: their common flags, and printing.

Names from a dataset reach the terminal only through here, as plain text.
"""

import json
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import click

from imgparquet._text import INTEGER, printable


def _parse_storage_options(_context: Any, _parameter: Any, given: tuple[str, ...]) -> dict[str, Any] | None:
    options: dict[str, Any] = {}
    for text in given:
        # The text may hold a secret, so messages never repeat it.
        if text.lstrip().startswith("{"):
            try:
                options.update(json.loads(text))
            except ValueError as error:
                raise click.BadParameter(f"it is not valid JSON ({error}).") from None
        elif "=" in text:
            key, _, value = text.partition("=")
            options[key] = {"true": True, "false": False}.get(value.lower(), value)
        else:
            raise click.BadParameter("give KEY=VALUE, or a JSON object.")
    return options or None


def number_or_tag(text: str) -> int | str:
    return int(text) if INTEGER.fullmatch(text) else text


def storage_options_flag(flag: str, help: str) -> Callable[[Any], Any]:
    return click.option(
        flag, multiple=True, metavar="KEY=VALUE|JSON", callback=_parse_storage_options, help=help
    )


storage_options = storage_options_flag(
    "--storage-options",
    "Options for the filesystem, such as endpoint_url=http://127.0.0.1:9000. May be repeated.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
snapshot = click.option(
    "--snapshot", type=number_or_tag, metavar="NUMBER|TAG", help="Use this snapshot instead of the newest."
)


def scheduler(command: Any) -> Any:
    """Add `--scheduler` and `--workers`."""
    workers = click.option(
        "--workers", type=click.IntRange(min=1), help="Local processes.  [default: all cores]"
    )
    address = click.option(
        "--scheduler", metavar="ADDRESS", help="Run on this Dask cluster, as tcp://HOST:8786."
    )
    return address(workers(command))


def say(text: str = "", *, err: bool = False) -> None:
    click.echo("\n".join(map(printable, text.split("\n"))), err=err)


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2, allow_nan=False))


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] = (), *, indent: int = 0) -> None:
    lines = [[printable(cell) for cell in row] for row in ([header, *rows] if header else rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (cell + " " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True))
        click.echo(" " * indent + "  ".join(cells).rstrip())


def _width(text: str) -> int:
    """In a terminal, a Chinese character takes two cells and a combining accent none."""
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))


def size_text(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "bytes" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
