"""Reading a tar once from start to end, on any filesystem.

`tarfile` spends longer on a small image's headers than the whole rest of a build does, so they are parsed here.
"""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple
from zlib import adler32

from imgparquet._fs.compression import DAMAGE, decompressed
from imgparquet._fs.folder import Folder
from imgparquet._fs.ranges import RangeFile
from imgparquet._fs.retry import storage_error
from imgparquet._schema.encoding import MAX_CELL_BYTES
from imgparquet._sources.fetching import Fetched
from imgparquet.errors import ImageError, ImgParquetError, SourceError

_RECORD = 512
_END = bytes(_RECORD)
_FILE_KINDS, _PAX_KINDS = b"0\x007", b"xX"
_FOLDER, _LONG_NAME = b"5L"
_HEADER_KINDS = b"xXLKg"  # these describe the next member, or the archive
_MAX_HEADER_BYTES = 2**24
_ONLY_A_TIME = re.compile(rb"[0-9]{2} mtime=[0-9.]+\n\0").match
_ADLER_MODULUS = 65521
_LOCAL_BLOCK, _REMOTE_BLOCK = 2**20, 2**23
_HTTP_IDLE_SECONDS = 120


class Shard(NamedTuple):
    file: Folder
    size: int
    modified: float


def members_of(shard: Shard) -> Iterator[tuple[bytes, Fetched]]:
    """Yield the name and content of all but the folders. What is no ordinary file comes as the reason why."""
    try:
        with _opened(shard) as stream:
            yield from parse_tar(stream)
    except ImgParquetError:
        raise
    except DAMAGE as error:
        raise SourceError(
            f"{shard.file.url_of()!r} is not a whole tar archive ({error}). Fetch it again, or leave it out."
        ) from error


def parse_tar(stream: IO[bytes]) -> Iterator[tuple[bytes, Fetched]]:
    """Archives that were joined end to end are read as one. Damage raises ValueError or EOFError."""
    read, offset, has_ended = stream.read, 0, False
    stated: dict[bytes, bytes] = {}  # of the next member, by the headers before it
    checked: set[bytes] = set()  # extended headers of one record, which Python writes before every member
    while len(header := read(_RECORD)) == _RECORD:
        if header in checked:
            offset += 2 * _RECORD
            if not _ONLY_A_TIME(extension := read(_RECORD)):
                stated |= _pax_records(extension, offset)
            continue
        if has_ended := header == _END:
            offset += _RECORD
            continue
        kind = header[156]
        try:
            # The checksum counts itself as eight spaces. Adler-32 holds one more than the sum of all bytes.
            checksum = header[148:156]
            total = (adler32(header) & 0xFFFF) - (adler32(checksum) & 0xFFFF) + 256
            if (total - int(checksum.rstrip(b"\0 "), 8)) % _ADLER_MODULUS:
                raise ValueError
            if stated and b"size" in stated and kind not in _HEADER_KINDS:
                size = int(stated[b"size"])
            elif header[124] == 0x80:
                size = int.from_bytes(header[125:136])
            else:
                size = int(header[124:136].rstrip(b"\0 ") or b"0", 8)
            if size < 0 or (kind in _HEADER_KINDS and size > _MAX_HEADER_BYTES):
                raise ValueError
        except ValueError:
            raise ValueError(f"there is no valid header at byte {offset:,}") from None

        size *= kind != _FOLDER
        padding = -size % _RECORD
        data: Fetched
        if size > MAX_CELL_BYTES:
            data = ImageError(f"it is larger than {MAX_CELL_BYTES // 2**30} GiB")
            is_whole = _skip(stream, size + padding)
        else:
            data = read(size)
            is_whole = len(data) == size and len(read(padding)) == padding
        if not is_whole:
            raise EOFError(f"it ends inside the member at byte {offset:,}")
        offset += _RECORD + size + padding

        if kind in _HEADER_KINDS:
            assert isinstance(data, bytes)
            if kind == _LONG_NAME:
                stated[b"path"] = data.partition(b"\0")[0]
            elif kind in _PAX_KINDS:
                stated |= _pax_records(data, offset)
                if 0 < size <= _RECORD and len(checked) < _RECORD:
                    checked.add(header)
            continue
        name = header[:100].partition(b"\0")[0]
        if header[345] and header[257:263] == b"ustar\0":
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        if stated:
            name = stated.get(b"GNU.sparse.name") or stated.get(b"path", name)
            if any(key.startswith(b"GNU.sparse.") for key in stated):
                kind = ord("S")
            stated = {}
        if kind not in _FILE_KINDS:
            data = ImageError(
                "it is a link or a special file; make the tar with --dereference --hard-dereference"
            )
        if kind != _FOLDER and name[-1:] != b"/":
            yield name, data
    if not has_ended or header.strip(b"\0"):
        raise EOFError(f"it stops at byte {offset + len(header):,}, without an end marker")


def _pax_records(data: bytes, end: int) -> dict[bytes, bytes]:
    """Each is "LENGTH key=value\\n", and its length counts all of that."""
    records, start = {}, 0
    while data[start : start + 1] not in (b"", b"\0"):
        digits = data[start : start + 20].partition(b" ")[0]
        length = int(digits) if digits.isdigit() else 0
        key, equals, value = data[start + len(digits) + 1 : start + length].partition(b"=")
        if not equals or not value.endswith(b"\n"):
            raise ValueError(f"the extended header before byte {end:,} is damaged")
        if key in (b"path", b"size") or key.startswith(b"GNU.sparse."):
            records[key] = value[:-1]
        start += length
    return records


def _skip(stream: IO[bytes], length: int) -> bool:
    while length and (block := stream.read(min(length, _REMOTE_BLOCK))):
        length -= len(block)
    return not length


@contextmanager
def _opened(shard: Shard) -> Iterator[IO[bytes]]:
    file = shard.file
    raw = _Download(file) if file.protocol in ("http", "https") else RangeFile(file, "", shard.size)
    with io.BufferedReader(raw, _LOCAL_BLOCK if file.local_path() else _REMOTE_BLOCK) as buffered:
        head = buffered.peek()[:_RECORD]
        # A plain tar starts with its first member's name, which may look like a signature.
        stream = buffered if head[257:262] == b"ustar" else decompressed(buffered, head)
        yield stream if stream is buffered else io.BufferedReader(stream, _LOCAL_BLOCK)  # type: ignore[type-var]


class _Download(io.RawIOBase):
    """One request for the whole file, since not every web server can send a part."""

    def __init__(self, file: Folder) -> None:
        self._url = file.url_of()
        self._body: IO[bytes] | None = None
        from aiohttp import ClientTimeout  # the listing has said so if it is missing

        # By default, a download would have five minutes in all.
        timeout = ClientTimeout(sock_connect=_HTTP_IDLE_SECONDS, sock_read=_HTTP_IDLE_SECONDS)
        client = {"timeout": timeout, **file.options.get("client_kwargs", {})}
        self._body = Folder(file.url, {**file.options, "client_kwargs": client, "block_size": 0}).open("")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        assert self._body is not None
        try:
            data = self._body.read(len(buffer))
        except Exception as error:
            raise storage_error("read", self._url, error) from error
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        if self._body is not None:
            self._body.close()
        super().close()
