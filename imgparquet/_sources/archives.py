"""Zip and tar archives: listed once, then read by the offsets that the listing noted."""

import io
import posixpath
import re
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import IO, ClassVar, Self
from zipfile import ZipInfo

from imgparquet._fs.compression import DAMAGE, decompressed, is_compressed
from imgparquet._fs.folder import Folder
from imgparquet._fs.ranges import RangeFile
from imgparquet._sources.fetching import (
    Fetched,
    File,
    FileFetcher,
    Found,
    path_of,
    prefetched,
    read_exactly,
    to_name,
)
from imgparquet.errors import ImageError, ImgParquetError, SourceError

_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_ZIP_IS_ENCRYPTED = 0x1
_ZIP_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extras that follow it
_SIGNATURE_BYTES = 8
_LOCAL_BLOCK, _REMOTE_BLOCK = 2**16, 2**23
_MAX_TAR_HEADER_BYTES = 2**24

_NAME_IS_UTF8 = 0x800
_EXTRA_HEADER = struct.Struct("<HH")  # its kind and length
_UNICODE_PATH = 0x7075
# In Shift JIS, GBK and Big5, a letter's second byte may be that of a backslash.
_LETTER_OR_BACKSLASH = re.compile(rb"([\x81-\xfe][\x40-\xfe])|\\")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def list_archive(archive: Folder, size: int) -> Found:
    """List an archive's files. Its content decides the format."""
    start = archive.read("", 0, _SIGNATURE_BYTES) if size else b""
    if start.lower().startswith((b"<!doctyp", b"<html")):
        raise SourceError(
            f"{archive.url_of()!r} is a web page, not an archive. Check the download. "
            "For a folder on a web server, give a list of its images' URLs."
        )
    # Each of its images would cost a download from the start.
    if len(start) > _SIGNATURE_BYTES or archive.ignores_ranges:
        raise SourceError(
            f"The server of {archive.url_of()!r} cannot send part of a file. Download it first."
        )
    with _explaining_damage(archive):
        found = (
            _list_zip(archive, size)
            if start[:4] in (b"PK\3\4", b"PK\5\6")
            else _list_tar(archive, size, start)
        )
    # As when unpacking, the last file of a name replaces the earlier ones.
    latest = list({file.name: file for file in found.files}.values())
    return replace(found, files=latest, ignored=len(found.files) - len(latest))


@dataclass(frozen=True)
class RangeFetcher(FileFetcher):
    """Reads each file by its offset, as in a plain tar."""

    fields: ClassVar[tuple[str, ...]] = File._fields[:3]

    def fetch(self, files: Sequence[File]) -> Iterator[Fetched]:
        return map(self.read, files) if self.folder.local_path() else prefetched(self.read, files)

    def read(self, file: File) -> Fetched:
        return read_exactly(self.folder, file.offset, file.offset + file.size)


@dataclass(frozen=True)
class _ZipFetcher(RangeFetcher):
    fields = File._fields

    def read(self, file: File) -> Fetched:
        # A ZipFile would parse the whole directory again in every task.
        record = io.BytesIO(read_exactly(self.folder, file.offset, file.offset + file.length))
        info = zipfile.ZipInfo(file.name)
        info.file_size, info.compress_type, info.CRC = file.size, file.method, file.stamp
        try:
            start = record.seek(sum(_ZIP_HEADER.unpack(record.read(_ZIP_HEADER.size))), io.SEEK_CUR)
            info.compress_size = file.length - start
            return zipfile.ZipExtFile(record, "r", info).read(file.size)
        except DAMAGE as error:
            return ImageError(f"it is damaged in the archive ({error})")


@dataclass(frozen=True)
class _StreamFetcher(FileFetcher):
    """Reads a compressed tar in one pass, holding each file until its turn comes."""

    size: int
    signature: bytes
    is_stream = True
    fields = File._fields[:3]

    def fetch(self, files: Sequence[File]) -> Iterator[Fetched]:
        held: dict[int, bytes] = {}
        turn, position, data = 0, 0, b""
        with _explaining_damage(self.folder), self.open() as stream:
            for index in sorted(range(len(files)), key=lambda index: files[index].offset):
                file = files[index]
                if file.offset >= position:  # otherwise it is a link to the file just read
                    while position < file.offset:
                        position += len(_read_fully(stream, min(file.offset - position, _LOCAL_BLOCK)))
                    data = _read_fully(stream, file.size)
                    position += file.size
                held[index] = data
                while turn in held:
                    yield held.pop(turn)
                    turn += 1

    def open(self) -> IO[bytes]:
        return decompressed(_open(self.folder, self.size), self.signature)


def _list_zip(archive: Folder, size: int) -> Found:
    with zipfile.ZipFile(_open(archive, size)) as opened:
        infos = sorted(opened.infolist(), key=lambda info: info.header_offset)
        starts = [*(info.header_offset for info in infos), opened.start_dir]
    names, notes = _zip_names(infos)
    found = Found(_ZipFetcher(archive), [], notes=notes)
    for info, name, (start, end) in zip(infos, names, pairwise(starts), strict=True):
        if name.endswith("/"):
            continue
        if not 0 <= start < end <= size:
            raise zipfile.BadZipFile(f"{name!r} overlaps another file")
        name = _tidy(name)
        found.files.append(File(name, info.file_size, start, end - start, info.compress_type, info.CRC))
        if info.flag_bits & _ZIP_IS_ENCRYPTED:
            found.unreadable[name] = "it is encrypted; unpack the archive first"
        elif info.compress_type not in _ZIP_METHODS:
            found.unreadable[name] = (
                f"zip method {info.compress_type} cannot be read; unpack the archive first"
            )
        elif stat.S_ISLNK(info.external_attr >> 16):
            found.unreadable[name] = "it is a symbolic link; make the zip with the files themselves"
    return found


def _list_tar(archive: Folder, size: int, start: bytes) -> Found:
    signature = start if is_compressed(start) else None
    fetcher = _StreamFetcher(archive, size, signature) if signature else RangeFetcher(archive)
    found, targets = Found(fetcher, []), {}
    with fetcher.open() if isinstance(fetcher, _StreamFetcher) else _open(archive, size) as stream:
        with tarfile.open(fileobj=stream, mode="r|" if signature else "r:", tarinfo=_StrictHeader) as opened:
            while (member := opened.next()) is not None:
                opened.members.clear()  # type: ignore[attr-defined]  # a million of them weigh 500 MB
                if member.isdir():
                    continue
                name = _tidy(member.name)
                found.files.append(File(name, member.size, member.offset_data, stamp=int(member.mtime)))
                if member.islnk() or member.issym():
                    folder = posixpath.dirname(name) if member.issym() else ""
                    targets[name] = _tidy(posixpath.join(folder, member.linkname))
                elif not member.isfile() or member.issparse():
                    found.unreadable[name] = "it is not an ordinary file in the archive"
        while signature and stream.read(_LOCAL_BLOCK):
            pass  # the checksum stands at the very end
    if targets:
        _follow_links(found, targets)
    return found


def _follow_links(found: Found, targets: dict[str, str]) -> None:
    by_name = {file.name: file for file in found.files if file.name not in targets}
    for index, link in enumerate(found.files):
        if (target := targets.get(link.name)) is None:
            continue
        # A hard link may lead to a symbolic one.
        file = by_name.get(targets.get(target, target))
        if file is None or file.name in found.unreadable:
            found.unreadable[link.name] = f"it is a link to {target!r}, which is no file of the archive"
        else:
            found.files[index] = file._replace(name=link.name)


class _StrictHeader(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the archive's end, and would lose the rest."""

    @classmethod
    def fromtarfile(cls, opened: tarfile.TarFile) -> Self:
        offset = opened.offset
        try:
            return super().fromtarfile(opened)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise ValueError(f"{error} at byte {offset:,}") from error

    def _proc_member(self, opened: tarfile.TarFile) -> Self:
        # A long name is read into memory whole, whatever size it claims.
        if self.size < 0 or (self.type in b"LKxgX" and self.size > _MAX_TAR_HEADER_BYTES):
            raise tarfile.HeaderError(f"a header claims {self.size:,} bytes")
        return super()._proc_member(opened)  # type: ignore[misc]


def _open(archive: Folder, size: int) -> IO[bytes]:
    block = _LOCAL_BLOCK if archive.local_path() else _REMOTE_BLOCK
    return io.BufferedReader(RangeFile(archive, "", size), block)


def _read_fully(stream: IO[bytes], length: int) -> bytes:
    data = stream.read(length)
    if len(data) < length:
        raise EOFError("it is shorter than when it was listed")
    return data


def _tidy(name: str) -> str:
    return posixpath.normpath("/" + name.lstrip("/"))[1:]


@contextmanager
def _explaining_damage(archive: Folder) -> Iterator[None]:
    try:
        yield
    except (*DAMAGE, tarfile.TarError, RecursionError) as error:
        # zipfile reports a failure of the storage as a bad zip.
        for cause in (error, error.__context__):
            if isinstance(cause, ImgParquetError):
                raise cause from cause.__cause__
        raise SourceError(
            f"{archive.url_of()!r} is not an image, a folder, or a whole zip or tar archive ({error}). "
            "If it is an archive, it is damaged or truncated: fetch it again."
        ) from error


def _zip_names(infos: Sequence[ZipInfo]) -> tuple[list[str], list[str]]:
    """Return each entry's name with "/" between its folders, and a note if that took a guess."""
    stored = [_stored_name(info) for info in infos]
    names = [to_name(name.replace(b"\\", b"/")) for name in stored]
    coded = [n for n, name in enumerate(stored) if b"\\" in name and _UNDECODED_BYTE.search(names[n])]
    if not coded or any(b"/" in name for name in stored):
        # The archive parts its folders as the standard says, so these are no separators.
        for position in coded:
            names[position] = to_name(stored[position])
        return names, []
    whole = {n: to_name(_LETTER_OR_BACKSLASH.sub(lambda match: match[1] or b"/", stored[n])) for n in coded}
    # The names that can be read in only one way show how deep the files lie.
    depths = {
        name.count("/") for n, name in enumerate(names) if whole.get(n, name) == name and name[-1:] != "/"
    }
    guessed = []
    for position, name in whole.items():
        fits_whole, fits_cut = name.count("/") in depths, names[position].count("/") in depths
        if fits_whole and not fits_cut:
            names[position] = name
        elif fits_whole == fits_cut and name != names[position] and names[position][-1] != "/":
            guessed.append(path_of(names[position]))
    return names, [
        f"The zip does not say how its names are encoded, so a folder in {name!r} may end in the middle of a "
        "letter, and classes may have merged. Unpack it, or zip it again with UTF-8 names."
        for name in guessed[:1]
    ]


def _stored_name(info: ZipInfo) -> bytes:
    """Return the name in UTF-8 where the archive has that, and else as its bytes, like a name on a disk."""
    # Whether `filename` has taken up the Unicode path depends on Python's version.
    if info.flag_bits & _NAME_IS_UTF8:
        return info.orig_filename.encode().partition(b"\0")[0]
    name, extra, start = info.orig_filename.encode("cp437"), info.extra, 0
    while start + _EXTRA_HEADER.size <= len(extra):
        kind, length = _EXTRA_HEADER.unpack_from(extra, start)
        start += _EXTRA_HEADER.size + length
        if kind == _UNICODE_PATH:
            # A version, then the checksum of the plain name, which fails if the file was renamed since.
            field, lead = extra[start - length : start], struct.pack("<BI", 1, zlib.crc32(name))
            if field.startswith(lead) and field != lead:
                name = field.removeprefix(lead)
                break
    return name.partition(b"\0")[0]
