"""Telling a COCO, YOLO or VOC set from a plain folder or archive of images, for the command line."""

import io
import posixpath
import re
import tarfile
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

from imgparquet._fs.compression import DAMAGE, decompressed
from imgparquet._fs.folder import Folder
from imgparquet._fs.names import has_image_extension, is_archive, is_hidden, is_image
from imgparquet._fs.ranges import RangeFile
from imgparquet._fs.urls import open_folder
from imgparquet._sources.detection.yolo_layout import CLASS_FILE, describes_yolo
from imgparquet._sources.labels.image_labels import is_split_name
from imgparquet.errors import ImgParquetError

_HEAD_BYTES = 2**16
_MOST_FILES = 20  # whose first bytes are read
_MOST_TAR_MEMBERS = 200
_DEEPEST = 3
# The folders in which tools put annotations. Class folders are not searched, since there may be thousands.
_TELLING_FOLDER = re.compile(r"annotations?|labels|voc(devkit|\d*)|obj_\w+_data", re.IGNORECASE)
_LABEL_LINE = re.compile(rb"^\W{0,3}\d+(\s+-?\d*\.?\d+(e-?\d+)?){4}")
_COCO_KEY = re.compile(rb'"(images|annotations|categories|licenses)"\s*:\s*\[\s*\{')
_DESCRIPTION = re.compile(r".*\.(ya?ml|names)|obj\.data|classes\.txt|_darknet\.labels", re.IGNORECASE)
_PACKED_JSON = re.compile(r"\.json(\.(gz|bz2|xz|zst|zip))?$", re.IGNORECASE)


class Recognised(NamedTuple):
    kind: str | None  # "coco", "yolo" or "voc"
    coco_files: tuple[str, ...] = ()  # their names in a folder or an archive


def recognise_set(place: Folder) -> Recognised:
    if (entry := place.stat()) is None:
        return Recognised(None)
    if entry.is_folder:
        return _by_files(_telling_files(place), partial(_head_of, place))
    if is_annotation_file(place):
        return Recognised("coco" if _PACKED_JSON.search(_last_part(place)) else "yolo")
    if is_archive(place.url):
        with suppress(*DAMAGE, tarfile.TarError, RuntimeError):  # listing it will say what is wrong
            return _by_members(io.BufferedReader(RangeFile(place, "", entry.size), _HEAD_BYTES))
    return Recognised(None)


def is_annotation_file(place: Folder) -> bool:
    return bool(_PACKED_JSON.search(_last_part(place)) or _DESCRIPTION.fullmatch(_last_part(place)))


def _last_part(place: Folder) -> str:
    return posixpath.basename(place.url.partition("::")[0] if place.url.startswith("zip://") else place.url)


def _head_of(folder: Folder, name: str) -> bytes:
    with suppress(ImgParquetError):  # a stray file that cannot be read must not stop a build of the images
        return folder.read(name, 0, _HEAD_BYTES)
    return b""


def _telling_files(folder: Folder) -> list[str]:
    names, level = [], [""]
    for _ in range(_DEEPEST + 1):
        above, level = level[:_MOST_FILES], []
        for inner in above:
            entries = [e for e in folder.entries(inner.rstrip("/")) if not has_image_extension(e.name)]
            names += [inner + entry.name for entry in entries if entry.size and not entry.is_folder]
            level += [
                f"{inner}{entry.name}/"
                for entry in entries
                if entry.is_folder and (_TELLING_FOLDER.fullmatch(entry.name) or is_split_name(entry.name))
            ]
    return names


def _by_members(stream: io.BufferedReader) -> Recognised:
    if (head := stream.peek()).startswith(b"PK"):
        with zipfile.ZipFile(stream) as archive:
            return _by_files(archive.namelist(), lambda name: archive.open(name).read(_HEAD_BYTES))
    heads = {}
    with tarfile.open(fileobj=decompressed(stream, head), mode="r|") as tar:
        for member in islice(tar, _MOST_TAR_MEMBERS):
            file = tar.extractfile(member) if member.isfile() and not is_image(member.name) else None
            heads[posixpath.normpath(member.name)] = file.read(_HEAD_BYTES) if file else b""
    if any(re.search(r"(^|/)(JPEGImages|ImageSets)(/|$)", name) for name in heads):
        return Recognised("voc")
    found = _by_files(list(heads), heads.__getitem__)
    return Recognised(None) if found.kind == "coco" else found


def _by_files(names: list[str], head_of: Callable[[str], bytes]) -> Recognised:
    names = [name for name in names if not has_image_extension(name) and not is_hidden(name)]

    def having(suffixes: tuple[str, ...], test: Callable[[bytes], object]) -> tuple[str, ...]:
        some = (name for name in names if name.lower().endswith(suffixes))
        nearest = sorted(some, key=lambda name: (name.count("/"), name))[:_MOST_FILES]
        return tuple(name for name in nearest if test(head_of(name)))

    if having((".yaml", ".yml"), lambda head: describes_yolo(head.decode(errors="replace"))):
        return Recognised("yolo")
    # Class folders may come with a list of their classes too, so a label file must bear it out.
    if any(CLASS_FILE.fullmatch(posixpath.basename(name)) for name in names) and having(
        (".txt",), _LABEL_LINE.search
    ):
        return Recognised("yolo")
    if having((".xml",), re.compile(rb"<annotation[\s>]").search):
        return Recognised("voc")
    coco_files = having((".json",), _COCO_KEY.search)
    return Recognised("coco" if coco_files else None, coco_files)


def images_beside(annotations: Folder) -> str:
    """Return the URL of the place where tools put the images of this COCO file."""
    if annotations.url.startswith("zip://"):
        return annotations.url.partition("::")[2]
    if annotations.url.lower().endswith(".zip") and not _PACKED_JSON.search(annotations.url):
        return annotations.url
    folder, _, name = annotations.url.rpartition("/")
    above, _, last = folder.rpartition("/")
    root = open_folder(f"{above if last.lower() == 'annotations' else folder}/", annotations.options)
    # instances_val2017.json has val2017/, and CVAT's instances_train.json has images/train/.
    subset = _PACKED_JSON.sub("", name).rpartition("_")[2]
    places = (
        inner for inner in (f"images/{subset}", subset) if (entry := root.stat(inner)) and entry.is_folder
    )
    return root.child(next(places, "")).url
