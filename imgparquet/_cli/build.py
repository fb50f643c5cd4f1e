"""`imgparquet build`."""

import re
import time
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from imgparquet._cli import console
from imgparquet._cli.console import print_json, print_table, say, size_text
from imgparquet._cli.sources import KINDS, parse_colors, parse_sidecar, source_for
from imgparquet._images.options import COLORS, DEFAULT_MAX_PIXELS, FITS
from imgparquet._text import counted, some_of

if TYPE_CHECKING:
    from imgparquet._build.write import Outcome
    from imgparquet._fs.folder import Folder

_WRITE_FLAGS = (
    "partition_by",
    "num_files",
    "row_group_mb",
    "compression",
    "resume",
    "max_rejected",
    "petastorm",
)


def _parse_size(text: str) -> int | tuple[int, int]:
    if not (match := re.fullmatch(r"\s*(\d+)\s*(?:[xX×,]\s*(\d+)\s*)?", text)):
        raise click.BadParameter(
            f"{text!r} is not a size. Give one side, as 224, or HEIGHTxWIDTH, as 224x160."
        )
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def _parse_limit(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+)|(\d*\.?\d+) ?(%?)", text)):
        raise click.BadParameter(f"{text!r} is not a count (10), a fraction (0.05) or a percentage (5%).")
    return int(text) if match[1] else float(match[2]) / (100 if match[3] else 1)


def _choice(*names: str) -> click.Choice:
    return click.Choice(names, case_sensitive=False)


@click.command(context_settings={"allow_extra_args": True})
@click.argument("src")
@click.argument("dest")
@click.option("--format", type=_choice(*KINDS), help="What SRC is.  [default: recognised]")
@click.option(
    "--labels",
    metavar="folder|FILE",
    help="'folder' for class folders, a label table, IDX labels, or FILE.py:FUNCTION of the path.",
)
@click.option(
    "--label-separator", metavar="TEXT", help="Take several labels for each image, divided by this."
)
@click.option("--splits", type=_choice("folder"), help="The first folder is the split, such as train or val.")
@click.option(
    "--sidecars",
    type=parse_sidecar,
    multiple=True,
    metavar="COLUMN=.EXT",
    help="Add the text of the file beside each image. May be repeated.",
)
@click.option(
    "--classes", metavar="DATASET_OR_FILE", help="Number classes as this dataset or class file does."
)
@click.option("--key-column", metavar="NAME", help="The label table's column of file names.")
@click.option("--label-column", metavar="NAME", help="The label table's column of labels.")
@click.option(
    "--masks",
    is_flag=False,
    flag_value="",
    metavar="[FOLDER]",
    help="Segmentation masks, named like their images. COCO: no folder, for a mask of each object.",
)
@click.option(
    "--mask-suffix",
    metavar="[IMAGE,]MASK",
    help="What a mask's name adds, or what each of the two names adds.",
)
@click.option(
    "--mask-colors",
    type=parse_colors,
    multiple=True,
    metavar="[NAME=]R,G,B",
    help="The masks' colours in the classes' order, divided by ';' or repeated.",
)
@click.option("--mask-fill", type=int, help="The mask value of padding.  [default: 255]")
@click.option("--size", type=_parse_size, metavar="N|HxW", help="Resize, as 224 or 224x160.  [default: keep]")
@click.option("--fit", type=_choice(*FITS), help="How an image meets that size.  [default: crop]")
@click.option("--color", type=_choice(*COLORS), help="Channels of the pixels.  [default: rgb]")
@click.option(
    "--store",
    type=_choice("array", "original", "jpeg", "png"),
    help="Arrays read fastest; the others take less room.  [default: array]",
)
@click.option("--quality", type=int, help="Of --store jpeg.  [default: 90]")
@click.option("--geometry", is_flag=True, help="Add original_size and affine, for boxes and key points.")
@click.option("--exif/--no-exif", default=True, help="Turn images upright.  [default: exif]")
@click.option("--max-pixels", type=int, help=f"Reject larger images.  [default: {DEFAULT_MAX_PIXELS}]")
@click.option("--root", metavar="FOLDER", help="Make paths relative to this folder.")
@click.option(
    "--shuffle/--no-shuffle", default=True, help="Shuffle images as they are stored.  [default: shuffle]"
)
@click.option("--seed", type=int, help="Of that shuffle.  [default: 0]")
@click.option("--images", metavar="FOLDER", help="COCO: where the images are.  [default: beside the file]")
@click.option("--split", metavar="NAME", help="YOLO and VOC: take only this split.  [default: all]")
@click.option("--url-column", metavar="NAME", help="URLs: the table's column of them, if not evident.")
@click.option("--timeout", type=float, help="URLs: the seconds that one attempt may take.  [default: 30]")
@click.option("--connections", type=int, help="URLs: downloads at once in each task.  [default: 64]")
@click.option("--allow-private", is_flag=True, help="URLs: also fetch from private and local addresses.")
@click.option("--num-features", type=int, help="LIBSVM: the length of a row.  [default: the highest index]")
@click.option("--zero-based", is_flag=True, help="LIBSVM: indices start at 0.")
@click.option(
    "--keep-encoded", is_flag=True, help="A dataset: copy its original files and JPEGs as they are."
)
@click.option("--append", is_flag=True, help="Add to DEST, creating it if need be.")
@click.option(
    "--skip-existing", is_flag=True, help="Append only the paths that DEST lacks and has not deleted."
)
@click.option("--skip-by", metavar="COLUMN", help="Like --skip-existing, by this column in place of path.")
@click.option("--overwrite", is_flag=True, help="Replace the dataset at DEST.")
@click.option("--resume", is_flag=True, help="Continue this build where it stopped.")
@click.option(
    "--partition-by", metavar="COLUMN", multiple=True, help="Write COLUMN=value folders. May be repeated."
)
@click.option("--num-files", type=int, help="Cut the input into this many slices.")
@click.option("--row-group-mb", type=float, help="The size of a row group.  [default: 16]")
@click.option("--compression", metavar="NAME", help="zstd, lz4, snappy, gzip or brotli.  [default: none]")
@click.option(
    "--max-rejected", type=_parse_limit, metavar="N", help="Fail past this count or fraction.  [default: 0.5]"
)
@click.option("--petastorm", is_flag=True, help="Also write the metadata that Petastorm reads.")
@console.scheduler
@console.storage_options_flag(
    "--storage-options", "For DEST, and for SRC if it has the same protocol. May be repeated."
)
@console.storage_options_flag("--source-storage-options", "For SRC. May be repeated.")
@click.option("--progress/--no-progress", default=None, help="Show a progress bar.  [default: in a terminal]")
@console.as_json
@click.pass_context
def build(
    context: click.Context,
    src: str,
    dest: str,
    append: bool,
    overwrite: bool,
    skip_existing: bool,
    skip_by: str | None,
    scheduler: str | None,
    workers: int | None,
    storage_options: dict[str, Any] | None,
    source_storage_options: dict[str, Any] | None,
    progress: bool | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Build a dataset from images.

    SRC is a folder of images, a glob in quotes, a zip or tar archive, a COCO, YOLO or VOC set, WebDataset
    shards, a table of URLs, an IDX or LIBSVM file, or a Petastorm, Parquet or imgparquet dataset.
    SRC and DEST may be URLs, such as s3://bucket/train.

    \b
    Examples:
      imgparquet build photos/ train/ --labels folder --size 224
      imgparquet build more/ train/ --labels more.csv --size 224 --append
      imgparquet build instances_val2017.json val/ --images val2017/ --store original
      imgparquet build 'shards/{000..127}.tar' train/ --size 256 --store jpeg
      imgparquet build captions.tsv train/ --size 256 --store jpeg --resume
      imgparquet build t10k-images-idx3-ubyte.gz test/ --labels t10k-labels-idx1-ubyte.gz
    """
    started = time.monotonic()
    from imgparquet._build.plan import write_options
    from imgparquet._build.write import run_build
    from imgparquet._dask.runner import Runner
    from imgparquet._fs.urls import open_folder

    if context.args:
        raise click.UsageError(
            f"Expected SRC and DEST, but got {len(context.args) + 2:,} paths. "
            "Put quotes around a glob, as in 'photos/*.jpg', and around a path with spaces."
        )
    if append and overwrite:
        raise click.UsageError("Choose one of --append and --overwrite.")
    skips = skip_existing if skip_by is None else skip_by
    if skips and overwrite:
        raise click.UsageError("--skip-existing and --skip-by append, so they cannot go with --overwrite.")
    given = {n: v for n, v in flags.items() if context.get_parameter_source(n) is ParameterSource.COMMANDLINE}
    if "partition_by" in given:
        given["partition_by"] = [name.strip() for names in given["partition_by"] for name in names.split(",")]
    mode = "append" if append or skips else "overwrite" if overwrite else "create"
    checked = write_options(
        None,
        mode=mode,
        skip_existing=skips,
        **{name: given.pop(name) for name in _WRITE_FLAGS if name in given},
    )
    folder = open_folder(dest, storage_options)
    if source_storage_options is None and open_folder(src).protocol == folder.protocol:
        source_storage_options = storage_options
    continues = mode == "append" or (checked.resume and mode == "create")
    source = source_for(src, given, source_storage_options, folder if continues else None)
    with Runner(scheduler, workers) as runner:
        outcome = run_build(source, folder, checked, runner, progress)
    print_summary(outcome, folder, time.monotonic() - started, as_json=as_json)


def print_summary(outcome: "Outcome", folder: "Folder", seconds: float, *, as_json: bool = False) -> None:
    import shlex

    from imgparquet._schema.roles import classes_field

    record, snapshot, url = outcome.record, outcome.snapshot, folder.url_of()
    sizes = [file.size for file in snapshot.files if f"part-{record.id}-" in file.path]
    nothing_to_do = f"Nothing to do: this build of {counted(record.rows, 'row')} is already in {url}"
    if as_json:
        if outcome.was_committed:
            say(nothing_to_do, err=True)
        counts = {
            name: getattr(record, name) for name in ("rows", "rejected", "ignored", "filtered", "notes")
        }
        files = {"files": len(sizes), "bytes": sum(sizes), "seconds": round(seconds, 3)}
        print_json({"url": url, "snapshot": snapshot.number, **counts, **files, "total_rows": snapshot.rows})
        return
    for note in record.notes:
        say(f"Warning: {note}", err=True)
    if not record.rows and not record.rejected:
        say(f"Nothing is new: {url} already knows all {counted(record.filtered, 'input')}.")
        return
    say(nothing_to_do if outcome.was_committed else f"Wrote {counted(record.rows, 'row')} to {url}")
    assert snapshot.schema is not None
    label = classes_field(snapshot.schema.fields.values())
    classes = label.classes if label else None
    facts = [("classes", f"{len(classes):,}: {some_of(classes)}")] if classes else []
    why_ignored = " (hidden, not images, or not asked for)" if record.ignored else ""
    facts.append(("rejected", counted(record.rejected, "file")))
    facts.append(("ignored", counted(record.ignored, "file") + why_ignored))
    if record.filtered:
        facts.append(("skipped", counted(record.filtered, "input")))
    facts.append(("size", f"{size_text(sum(sizes))} in {counted(len(sizes), 'file')}"))
    if not outcome.was_committed:
        facts.append(("speed", f"{record.rows / seconds:,.0f} rows/s ({seconds:.1f} s)"))
    if snapshot.rows != record.rows:
        facts.append(("in all", f"{snapshot.rows:,} rows, as snapshot {snapshot.number}"))
    print_table(facts, indent=2)
    if outcome.rejections:
        say(f"\nRejected (list all with: imgparquet rejected {shlex.quote(url)}):")
        say(outcome.rejections.commonest_reasons())
    names = [
        name
        for name in ("image", "features", "mask", "masks", "boxes", "label", "labels")
        if name in snapshot.schema.fields
    ]
    say(
        "\nRead it with:\n"
        "  import imgparquet as ip\n"
        f"  ds = ip.open_dataset({url!r}{', storage_options=...' if folder.options else ''})\n"
        "  with ds.reader(batch_size=64, shuffle=True) as reader:\n"
        "      for batch in reader:\n"
        f"          {', '.join(f'batch[{name!r}]' for name in names or list(snapshot.schema.fields)[:2])}"
    )
