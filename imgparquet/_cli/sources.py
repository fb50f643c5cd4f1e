"""What `imgparquet build` makes of SRC: which kind of source it is, and what its flags mean there."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from imgparquet._cli.console import say
from imgparquet._text import some_of
from imgparquet.errors import ImgParquetError, UserFunctionError

if TYPE_CHECKING:
    from imgparquet._build.source import Source
    from imgparquet._fs.folder import Folder, StorageOptions

Flags = dict[str, Any]

_DECODING_FLAGS = frozenset(
    {"size", "fit", "color", "store", "quality", "geometry", "exif", "max_pixels", "shuffle", "seed"}
)
_FOLDER_FLAGS = frozenset(
    {"labels", "classes", "key_column", "label_column", "label_separator", "splits", "sidecars", "root"}
    | {"masks", "mask_fill", "mask_suffix", "mask_colors"}
)
_URL_FLAGS = frozenset({"url_column", "timeout", "connections", "allow_private"})
_DETECTION_FLAGS = frozenset({"split", "images", "masks"})
# Annotations and a shard's other members give these columns.
_ANNOTATED = frozenset({"boxes", "label", "caption", "json"})
_TEXT_TABLE = re.compile(r"\.(csv|tsv|txt|jsonl|ndjson|xlsx)(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)


class SourceKind(NamedTuple):
    what: str  # for messages
    flags: frozenset[str]  # those that it takes
    make: Callable[[str, Flags, "StorageOptions"], "Source"]


def source_for(
    src: str, flags: Flags, storage_options: "StorageOptions", continued: "Folder | None"
) -> "Source":
    """`continued` is DEST, if the build appends to it or resumes there."""
    flags = dict(flags)
    kind = KINDS[flags.pop("format", None) or _recognise(src, flags, storage_options, continued)]
    if misplaced := [f"--{name.replace('_', '-')}" for name in flags if name not in kind.flags]:
        raise click.UsageError(
            f"{src!r} is {kind.what}, which takes no {' or '.join(misplaced)}. If it is not, say so with --format."
        )
    return kind.make(src, flags, storage_options)


def _recognise(src: str, flags: Flags, storage_options: "StorageOptions", continued: "Folder | None") -> str:
    from imgparquet._fs.urls import open_folder
    from imgparquet._sources.detection.recognition import annotation_kind
    from imgparquet._sources.recognition import are_shards, file_kind, is_dataset

    if flags.keys() & _URL_FLAGS:
        return "urls"
    place = open_folder(src, storage_options)
    entry = place.stat()
    is_file = entry is not None and not entry.is_folder
    if is_file and (kind := annotation_kind(place)):
        return kind
    # Whoever says where the labels or masks are wants just the images.
    wants_images = bool(flags.keys() & (_FOLDER_FLAGS - {"classes", "masks"}) or flags.get("masks"))
    if not wants_images and not is_file and are_shards(src, place):
        # img2dataset writes a table beside each shard.
        return _shards_or_tables(continued) if is_dataset(place) else "webdataset"
    if is_dataset(place):
        return _dataset_kind(place, flags)
    if not wants_images:
        # In this order, since a tar of images with YOLO's label files looks like a shard too.
        if kind := _detection_kind(place, flags):
            return kind if flags.keys() & _DETECTION_FLAGS else _or_images(kind, continued)
        if is_file and are_shards(src, place):
            return _or_images("webdataset", continued)
    if kind := file_kind(src, storage_options):
        return kind
    is_table = _TEXT_TABLE.search(src) or src.lower().endswith("*.parquet")
    return "urls" if is_table and (is_file or entry is None) else "images"


def _or_images(kind: str, continued: "Folder | None") -> str:
    """Choose for a folder or an archive that is also a source of plain images, and say so."""
    what = KINDS[kind].what
    if (columns := _columns_of(continued)) and _ANNOTATED.isdisjoint(columns):
        say(f"Note: SRC is {what}, but DEST holds images alone, so only those are taken.", err=True)
        return "images"
    say(f"Note: SRC is read as {what}. For its images alone, pass --format images.", err=True)
    return kind


def _shards_or_tables(continued: "Folder | None") -> str:
    if (columns := _columns_of(continued)) and "image" not in columns:
        say("Note: SRC holds shards, but DEST has no images, so only its Parquet files are taken.", err=True)
        return "dataset"
    say("Note: SRC is read as a set of shards. To copy its Parquet files, pass --format dataset.", err=True)
    return "webdataset"


def _columns_of(dest: "Folder | None") -> list[str]:
    import imgparquet as ip

    with suppress(ImgParquetError):  # DEST is new, or the build will say what is wrong with it
        if dest is not None:
            return list(ip.open_dataset(dest.url, storage_options=dest.options).schema.fields)
    return []


def _dataset_kind(place: "Folder", flags: Flags) -> str:
    """Parquet that lists URLs can also be copied, so it takes a flag about images to start downloads."""
    from imgparquet._sources.urls.url_table import lists_urls

    if not lists_urls(place):
        return "dataset"
    if flags.keys() & _DECODING_FLAGS:
        return "urls"
    say("Warning: the table is copied as it is. To download its URLs, pass --format urls.", err=True)
    return "dataset"


def _detection_kind(place: "Folder", flags: Flags) -> str | None:
    from imgparquet._sources.detection.recognition import recognise_set

    kind, coco_files = recognise_set(place)
    if coco_files and not kind:
        advice = f"unpack {some_of(coco_files)}, and give one COCO file as SRC and the tar as --images"
    elif len(coco_files) > 1 and not flags.keys() & {"images", "masks"}:
        advice = f"give one COCO file as SRC: {some_of(coco_files)}"
    else:
        return kind
    say(f"Warning: only images are taken. For boxes, {advice}.", err=True)
    return None


def _plain(function: str) -> Callable[[str, Flags, "StorageOptions"], "Source"]:
    """Pass the flags on as they are."""

    def make(src: str, flags: Flags, storage_options: "StorageOptions") -> "Source":
        import imgparquet as ip

        return getattr(ip, function)(src, **flags, storage_options=storage_options)

    return make


def _dataset(src: str, flags: Flags, storage_options: "StorageOptions") -> "Source":
    import imgparquet as ip

    return ip.from_dataset(ip.open_dataset(src, storage_options=storage_options), **flags)


def _images(src: str, flags: Flags, storage_options: "StorageOptions") -> "Source":
    options = dict(flags)
    if flags.get("masks") == "":
        raise click.UsageError("For a source of images, --masks needs the folder that holds them.")
    if "sidecars" in flags:
        options["sidecars"] = dict(flags["sidecars"])
    if "," in flags.get("mask_suffix", ""):
        options["mask_suffix"] = flags["mask_suffix"].split(",")
    if colors := [pair for pairs in flags.get("mask_colors", ()) for pair in pairs]:
        names = [name for name, _ in colors]
        if any(names) and (not all(names) or len(set(names)) < len(names)):
            raise click.UsageError("--mask-colors needs a different name for each colour, or no names.")
        options["mask_colors"] = dict(colors) if any(names) else [color for _, color in colors]
    if match := re.fullmatch(r"(.+\.py):(\w+)", flags.get("labels", "")):
        options["labels"] = _function_in(*match.groups())
    return _plain("from_images")(src, options, storage_options)


def _coco(src: str, flags: Flags, storage_options: "StorageOptions") -> "Source":
    import imgparquet as ip
    from imgparquet._fs.urls import open_folder
    from imgparquet._sources.detection.recognition import images_beside, recognise_set

    if flags.get("masks"):
        raise click.UsageError("A COCO file holds its own masks, so give --masks alone, after SRC and DEST.")
    file = open_folder(src, storage_options)
    if (entry := file.stat()) and entry.is_folder:
        if len(names := recognise_set(file).coco_files) != 1:
            raise click.UsageError(f"Give one COCO file as SRC. {src!r} holds {some_of(names) or 'none'}.")
        file = file.child(names[0])
    options = {name: value for name, value in flags.items() if name in _DECODING_FLAGS}
    images = flags.get("images") or images_beside(file)
    return ip.from_coco(file.url, images, masks="masks" in flags, **options, storage_options=storage_options)


KINDS = {
    "images": SourceKind("a source of images", _DECODING_FLAGS | _FOLDER_FLAGS, _images),
    "coco": SourceKind("a COCO set", _DECODING_FLAGS | {"images", "masks"}, _coco),
    "yolo": SourceKind("a YOLO set", _DECODING_FLAGS | {"split"}, _plain("from_yolo")),
    "voc": SourceKind("a VOC set", _DECODING_FLAGS | {"split", "classes"}, _plain("from_voc")),
    "webdataset": SourceKind("a set of shards", _DECODING_FLAGS | {"classes"}, _plain("from_webdataset")),
    "urls": SourceKind("a table of URLs", _DECODING_FLAGS | _URL_FLAGS, _plain("from_urls")),
    "dataset": SourceKind("a dataset", frozenset({"keep_encoded"}), _dataset),
    "idx": SourceKind("an IDX file", frozenset({"labels"}), _plain("from_idx")),
    "libsvm": SourceKind("a LIBSVM file", frozenset({"num_features", "zero_based"}), _plain("from_libsvm")),
}


def parse_sidecar(text: str) -> tuple[str, str]:
    column, _, suffix = text.partition("=")
    if not column or not suffix:
        raise click.BadParameter(f"{text!r} is not a column and an extension, such as caption=.txt.")
    return column, suffix


def parse_colors(text: str) -> list[tuple[str, tuple[int, ...]]]:
    """Return each colour with its name, which may be empty."""
    color = r"(?:([^=;]+)=)?\s*(?:(\d+)\s*,\s*(\d+)\s*,\s*(\d+)|#([0-9a-fA-F]{6}))"
    found = []
    for part in filter(None, map(str.strip, text.split(";"))):
        if not (match := re.fullmatch(color, part)):
            raise click.BadParameter(f"{part!r} is not a colour, such as 128,64,128 or road=#804080.")
        numbers = bytes.fromhex(match[5]) if match[5] else map(int, match.group(2, 3, 4))
        found.append(((match[1] or "").strip(), tuple(numbers)))
    return found


def _function_in(file: str, name: str) -> Any:
    import runpy

    if not os.path.isfile(file):
        raise click.UsageError(f"--labels names the file {file!r}, which does not exist.")
    try:
        function = runpy.run_path(file).get(name)
    except Exception as error:
        raise UserFunctionError(f"Running {file!r} raised {type(error).__name__}: {error}") from error
    if not callable(function):
        raise click.UsageError(f"--labels names the function {name!r}, which {file!r} does not define.")
    return function
