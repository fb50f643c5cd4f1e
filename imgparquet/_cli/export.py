"""`imgparquet export`."""

from functools import partial
from typing import TYPE_CHECKING, Any

import click

from imgparquet._cli import options
from imgparquet._cli.output import print_json, say
from imgparquet._text import counted, some_of
from imgparquet.errors import ColumnError, SchemaError

if TYPE_CHECKING:
    from imgparquet._export import Roles
    from imgparquet._schema.unischema import Unischema


@click.command()
@click.argument("url")
@click.argument("dest")
@click.option(
    "--format",
    "layout",
    required=True,
    type=click.Choice(["huggingface", "spark-image", "folder"], case_sensitive=False),
    help="Parquet for Hugging Face datasets, Parquet with Spark's image schema, or files in class folders.",
)
@click.option("--image-column", metavar="NAME", help="The column of images, where that is not evident.")
@click.option("--label-column", metavar="NAME", help="The column of labels, where that is not evident.")
@options.snapshot
@options.storage_options
@options.storage_options_flag("--dest-storage-options", "Options for DEST's filesystem, where they differ.")
@options.as_json
def export(
    url: str,
    dest: str,
    layout: str,
    image_column: str | None,
    label_column: str | None,
    snapshot: int | None,
    storage_options: dict[str, Any] | None,
    dest_storage_options: dict[str, Any] | None,
    as_json: bool,
) -> None:
    """Copy a dataset to DEST in another tool's layout. DEST must be new or empty."""
    from imgparquet._export import export_dataset
    from imgparquet._fs.folder import open_folder
    from imgparquet._read.dataset import open_dataset

    ds = open_dataset(url, snapshot=snapshot, storage_options=storage_options)
    destination = open_folder(dest, dest_storage_options or storage_options)
    job = export_dataset(ds, destination, layout, _roles(ds.schema, image_column, label_column))
    if as_json:
        print_json({"url": destination.url_of(), "format": layout, "rows": job.rows, "notes": job.notes})
        return
    for note in job.notes:
        say(note, err=True)
    say(f"Exported {counted(job.rows, 'row')} to {destination.url_of()}")


def _roles(schema: "Unischema", image_column: str | None, label_column: str | None) -> "Roles":
    from imgparquet._export import Roles
    from imgparquet._schema import roles
    from imgparquet._schema.roles import channels_last

    fields = schema.fields
    if unknown := [name for name in (image_column, label_column) if name is not None and name not in fields]:
        raise ColumnError(f"There is no column {unknown[0]!r}. The columns are {some_of(fields, 30)}.")
    found = [*roles.image_fields(schema), *roles.fields_of_kind(schema, "mask")]
    # Other types stay arrays, since no image file would hold them exactly.
    images = [f for f in ([fields[image_column]] if image_column else []) + found if _has_pixels(f)]
    if not images or (image_column and images[0].name != image_column):
        subject = f"Column {image_column!r} holds no" if image_column else "The dataset has no column of"
        raise SchemaError(
            f"{subject} uint8 or uint16 images. Name one of two or three dimensions with --image-column, "
            "or make one with from_dataset(ds).map(...)."
        )
    label = fields[label_column] if label_column else roles.label_field(schema)
    path = roles.path_field(schema) or fields.get(f"{images[0].name}.origin")
    return Roles(
        images={field.name: partial(channels_last, field) for field in images},
        label=label.name if label else None,
        path=path.name if path and not path.shape else None,
        class_names={name: roles.class_names(field) for name, field in fields.items() if field.classes},
    )


def _has_pixels(field: Any) -> bool:
    return len(field.shape) in (2, 3) and getattr(field.numpy_dtype, "__name__", "") in ("uint8", "uint16")
