"""The names of a zip's files, which Windows programs write in a code page, and some with backslashes."""

import re
import struct
import zlib
from collections.abc import Sequence
from zipfile import ZipInfo

from imgparquet._sources.file_columns import path_of, to_name

_NAME_IS_UTF8 = 0x800
_EXTRA_HEADER = struct.Struct("<HH")  # its kind and length
_UNICODE_PATH = 0x7075
# In Shift JIS, GBK and Big5, a letter's second byte may be that of a backslash.
_LETTER_OR_BACKSLASH = re.compile(rb"([\x81-\xfe][\x40-\xfe])|\\")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def zip_names(infos: Sequence[ZipInfo]) -> tuple[list[str], list[str]]:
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
