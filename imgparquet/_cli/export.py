"""`imgparquet export`."""

from typing import Any

import click

from imgparquet._cli import console
from imgparquet._cli.console import print_json, say
from imgparquet._text import counted


@click.command()
@click.argument("url")
@click.argument("dest")
@click.option(
    "--format",
    "layout",
    required=True,
    type=click.Choice(
        ["huggingface", "spark-image", "folder", "coco", "yolo", "webdataset"], case_sensitive=False
    ),
    help="Parquet for Hugging Face datasets, Parquet with Spark's image schema, files in class folders, "
    "a detection set, or tar shards.",
)
@click.option("--image-column", metavar="NAME", help="The column of images, where that is not evident.")
@click.option("--label-column", metavar="NAME", help="The column of labels, where that is not evident.")
@console.snapshot
@console.storage_options
@console.storage_options_flag("--dest-storage-options", "Options for DEST's filesystem, where they differ.")
@console.as_json
def export(
    url: str,
    dest: str,
    layout: str,
    image_column: str | None,
    label_column: str | None,
    snapshot: int | str | None,
    storage_options: dict[str, Any] | None,
    dest_storage_options: dict[str, Any] | None,
    as_json: bool,
) -> None:
    """Copy a dataset to DEST in another tool's layout. DEST must be new or empty."""
    from imgparquet._export import export_dataset
    from imgparquet._fs.urls import open_folder
    from imgparquet._read.dataset import open_dataset

    ds = open_dataset(url, snapshot=snapshot, storage_options=storage_options)
    destination = open_folder(dest, dest_storage_options or storage_options)
    job = export_dataset(ds, destination, layout, image_column, label_column)
    if as_json:
        print_json({"url": destination.url_of(), "format": layout, "rows": job.rows, "notes": job.notes})
        return
    for note in job.notes:
        say(note, err=True)
    say(f"Exported {counted(job.rows, 'row')} to {destination.url_of()}")
