"""Telling a COCO, YOLO or VOC set from a plain folder or archive of images, for the command line."""

import io
import posixpath
import re
import tarfile
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO, NamedTuple

from imgparquet._fs.compression import DAMAGE, decompressed
from imgparquet._fs.folder import Folder
from imgparquet._fs.names import has_image_extension, is_archive, is_hidden
from imgparquet._fs.ranges import RangeFile
from imgparquet._fs.urls import open_folder
from imgparquet._sources.detection.coco import HEAD_BYTES, starts_like_coco
from imgparquet._sources.detection.yolo_layout import CLASS_FILE, describes_yolo
from imgparquet._sources.labels.image_labels import is_split_name
from imgparquet.errors import ImgParquetError

_MOST_FILES = 20  # whose first bytes are read
_MOST_TAR_MEMBERS = 200
_DEEPEST = 3
# The folders in which tools put annotations. Class folders are not searched, since there may be thousands.
_TELLING_FOLDER = re.compile(r"annotations?|labels|voc(devkit|\d*)|obj_\w+_data", re.IGNORECASE)
_LABEL_LINE = re.compile(rb"^\W{0,3}\d+(\s+-?\d*\.?\d+(e-?\d+)?){4}")
_VOC_XML = re.compile(rb"<annotation[\s>]")
_VOC_FOLDER = re.compile(r"(^|/)(JPEGImages|ImageSets)(/|$)")
_DESCRIPTION = re.compile(r".*\.(ya?ml|names)|obj\.data|classes\.txt|_darknet\.labels", re.IGNORECASE)
_PACKED_JSON = re.compile(r"\.json(\.(gz|bz2|xz|zst|zip))?$", re.IGNORECASE)


class Recognised(NamedTuple):
    kind: str | None  # "coco", "yolo" or "voc"
    coco_files: tuple[str, ...] = ()  # their names in a folder or an archive


def annotation_kind(file: Folder) -> str | None:
    """Return the kind of set that a file of this name describes."""
    name = posixpath.basename(file.url.partition("::")[0] if file.url.startswith("zip://") else file.url)
    return "coco" if _PACKED_JSON.search(name) else "yolo" if _DESCRIPTION.fullmatch(name) else None


def recognise_set(place: Folder) -> Recognised:
    """Look into a folder or an archive."""
    if (entry := place.stat()) is None:
        return Recognised(None)
    if entry.is_folder:
        return _by_files(_telling_files(place), partial(_head_of, place))
    if is_archive(place.url):
        with suppress(*DAMAGE, tarfile.TarError, RuntimeError):  # listing it will say what is wrong
            return _by_members(io.BufferedReader(RangeFile(place, "", entry.size), HEAD_BYTES))
    return Recognised(None)


def _head_of(folder: Folder, name: str) -> bytes:
    with suppress(ImgParquetError):  # a stray file that cannot be read must not stop a build of the images
        return folder.read(name, 0, HEAD_BYTES)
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
            return _by_files(archive.namelist(), lambda name: archive.open(name).read(HEAD_BYTES))
    heads = _heads_in_tar(decompressed(stream, head))
    found = _by_files(list(heads), heads.__getitem__)
    # `from_coco` opens no JSON in a tar.
    return Recognised(None, found.coco_files) if found.kind == "coco" else found


def _heads_in_tar(stream: IO[bytes]) -> dict[str, bytes]:
    """Return how the first files start. Where folders are named as VOC's are, go on to an XML file."""
    heads = {}
    may_be_voc = has_xml = False
    with tarfile.open(fileobj=stream, mode="r|") as tar:
        for number, member in enumerate(tar):
            is_early, name = number < _MOST_TAR_MEMBERS, posixpath.normpath(member.name)
            if not is_early and (has_xml or not may_be_voc):
                break
            may_be_voc |= bool(_VOC_FOLDER.search(name))
            is_xml = name.lower().endswith(".xml") and not is_hidden(name)
            is_telling = is_xml or (is_early and not has_image_extension(name))
            if is_telling and member.isfile() and (file := tar.extractfile(member)):
                heads[name] = file.read(HEAD_BYTES)
                has_xml |= bool(is_xml and _VOC_XML.search(heads[name]))
    return heads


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
    if having((".xml",), _VOC_XML.search):
        return Recognised("voc")
    coco_files = having((".json",), starts_like_coco)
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
