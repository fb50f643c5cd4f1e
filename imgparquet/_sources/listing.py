"""The list stage: finding the files that a folder, a glob, a list or an archive holds."""

import os
import re
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from imgparquet._fs.folder import Entry, Folder, StorageOptions
from imgparquet._fs.globs import files_in, has_wildcard, walk_of
from imgparquet._fs.names import has_image_extension, is_archive, is_image
from imgparquet._fs.retry import without_secrets
from imgparquet._fs.urls import open_folder
from imgparquet._fs.walking import TreeWalk, Unlisted
from imgparquet._images.options import IMAGE_EXTENSIONS
from imgparquet._sources.fetching import File, FileFetcher, Found
from imgparquet._text import counted, printable
from imgparquet.errors import NotFoundError, OptionError, SourceError

# An uncompressed 16-bit RGBA image at the default pixel limit still fits.
_MAX_FILE_BYTES = 2**32


class Root(NamedTuple):
    given: str  # which, for an archive, may name a folder inside it
    folder: Folder  # resolved at once, since the working directory may change before the build


def places_of(urls: Any, storage_options: StorageOptions) -> Folder | list[Folder]:
    """Return what `find_files` takes, without touching storage."""
    is_list = isinstance(urls, Iterable) and not isinstance(urls, str | bytes | Mapping)
    if not is_list:
        return open_folder(urls, storage_options)
    places = [open_folder(url, storage_options) for url in urls]
    if not places:
        raise SourceError("The source is an empty list of files. Check what made the list.")
    return sorted(places, key=lambda place: place.url) if isinstance(urls, set | frozenset) else places


def find_files(
    places: Folder | Sequence[Folder], *, root: Root | None = None, levels: int = 0, enough: int | None = None
) -> Found:
    """List a source once, naming its files relative to `root`.

    The first `levels` folders of a path have a meaning, such as its class. A root that has to be guessed keeps them.
    In a folder or a glob, the listing stops at about `enough` files, and leaves the `rest` to others.
    """
    for place in [places] if isinstance(places, Folder) else places:
        _refuse_signed_image(place)
    if not isinstance(places, Folder):
        base, found = _find_listed(places, levels)
    elif (entry := places.stat()) is None:
        base, found = _find_matches(places, enough)
    elif entry.is_folder:
        found = _first_files(TreeWalk(places, [Unlisted.under("")]), enough)
        return found if root is None else move_root(found, places, root.folder)
    elif has_image_extension(places.url):
        base, found = _find_listed([places], levels)
    else:
        from imgparquet._sources.archives import list_archive

        return _enter_archive(list_archive(places, entry.size), root, levels)
    if not found.rest and (archives := [file.name for file in found.files if is_archive(file.name)]):
        if not any(is_image(file.name) for file in found.files):
            from imgparquet._sources.archive_sets import list_archives

            found, levels = list_archives(found, levels)
            return _enter_archive(found, root, levels)
        if not isinstance(places, Folder) and any(is_archive(place.url) for place in places):
            found.notes.append(f"A list that has images does not open archives, such as {archives[0]!r}.")
    return found if root is None else move_root(found, base, root.folder)


def files_at(place: Folder) -> list[tuple[Folder, Entry]]:
    """Return one file as the place itself, or else the files of a folder or a glob, by name. None is opened."""
    entry = place.stat()
    if entry and not entry.is_folder:
        return [(place, entry)]
    if entry:
        base, files = place, files_of(place.walk())
    elif place.protocol in ("http", "https") and "?" in place.url:  # a query, and no pattern
        raise NotFoundError(f"The source {place.url_of()!r} does not exist. Check the URL.")
    else:
        base, found = _find_matches(place)
        files = found.files
    return [(base.child(f.name), Entry(f.name, False, f.size, f.stamp / 1e6)) for f in sorted(files)]


def only_images(found: Found, except_for: Container[str] = ()) -> Found:
    images = [file for file in found.files if is_image(file.name) and file.name not in except_for]
    if not images:
        raise SourceError(f"{found.fetcher.folder.url_of()!r} holds no images. {_what_is_there(found.files)}")
    return replace(found, files=images, ignored=found.ignored + len(found.files) - len(images))


def _what_is_there(files: list[File]) -> str:
    if not files:
        return "It has no files at all. Check the path."
    kinds = Counter(os.path.splitext(file.name)[1].lower() or "without an extension" for file in files)
    if kinds.keys() & IMAGE_EXTENSIONS:
        advice = "Hidden files and folders, those such as __MACOSX and @eaDir, and the masks are ignored."
    elif kinds.keys() & {".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst"}:
        advice = "To read archives, give one, a list or a glob such as '*.zip'. IDX and LIBSVM files are given singly."
    else:
        advice = f"An image's name ends with one of {' '.join(sorted(IMAGE_EXTENSIONS))}."
    found = ", ".join(f"{count:,} {printable(kind)}" for kind, count in kinds.most_common(5))
    return f"It has {counted(len(files), 'file')} ({found}), such as {files[0].name!r}. {advice}"


def unreadable_in(found: Found) -> dict[int, str]:
    """Return why each file that cannot be used cannot, by its position."""
    too_large = f"the file is larger than {_MAX_FILE_BYTES // 2**30} GiB"
    return {
        position: found.unreadable.get(file.name, too_large)
        for position, file in enumerate(found.files)
        if file.size > _MAX_FILE_BYTES or file.name in found.unreadable
    }


def shared_folders(names: Sequence[str]) -> list[str]:
    """Return the leading folders that all names have."""
    first, last = (pick(names).split("/")[:-1] for pick in (min, max)) if names else ([], [])
    return [ours for ours, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False))]


def files_of(entries: Iterable[Entry]) -> list[File]:
    return [File(name, size, 0, 0, 0, int(modified * 1e6)) for name, _, size, modified in entries]


def _find_listed(places: Sequence[Folder], levels: int) -> tuple[Folder, Found]:
    if len({place.protocol for place in places}) > 1:
        raise OptionError(
            "The listed files are on different filesystems. Append each to the dataset in turn."
        )
    _refuse_inner_path(places[0])
    urls = list(dict.fromkeys(place.url for place in places))
    folders = shared_folders(urls)
    # Files that share one folder are one class, unless that folder is the top of the filesystem.
    if levels and all(map(has_image_extension, urls)):
        deepest = max(url.count("/") for url in urls)
        while deepest - len(folders) < levels and len(folders) > 1 and folders[-1]:
            folders.pop()
    prefix = "/".join(folders) + "/"
    base = open_folder(prefix, places[0].options)

    def look_at(url: str) -> list[Entry]:
        name = url.removeprefix(prefix)
        entry = base.stat(name)
        if entry is None:
            raise NotFoundError(f"The listed file {base.url_of(name)!r} does not exist. Check the list.")
        return list(files_in(base, entry))

    entries = {entry.name: entry for entries in base.each(look_at, urls) for entry in entries}
    found = Found(FileFetcher(base), files_of(entries.values()), ignored=len(places) - len(urls))
    listed = (url.removeprefix(prefix) for url in urls if not has_image_extension(url))
    # A label file that a glob has swept up is plainly no image, but a web address seldom says what it holds.
    is_web = base.protocol in ("http", "https")
    if unknown := [name for name in listed if name in entries and (is_web or not os.path.splitext(name)[1])]:
        more = f" and {len(unknown) - 1:,} more" if len(unknown) > 1 else ""
        found.notes.append(
            f"Ignored the listed {without_secrets(base.url + '/' + unknown[0]).rpartition('/')[2]!r}{more}, for lack "
            "of an image's extension. Rename such files, or give web addresses to from_urls."
        )
    return base, found


def _first_files(walk: TreeWalk, enough: int | None) -> Found:
    files = files_of(walk.files(enough, is_strict=True))
    return Found(FileFetcher(walk.folder), files, rest=walk if walk.unlisted else None)


def _find_matches(pattern: Folder, enough: int | None = None) -> tuple[Folder, Found]:
    if not has_wildcard(pattern):
        raise NotFoundError(f"The source {pattern.url_of()!r} does not exist. Check the path.")
    _refuse_inner_path(pattern)
    found = _first_files(walk_of(pattern), enough)
    if not found.files and not found.rest:
        raise NotFoundError(f"No file is at, or matches, {pattern.url_of()!r}. Check the path.")
    return found.fetcher.folder, found


def _refuse_signed_image(place: Folder) -> None:
    # The signature would be stored as part of the row's path.
    address, mark, _ = place.url.partition("?")
    if mark and place.protocol in ("http", "https") and has_image_extension(address):
        raise OptionError(
            f"The URL of {address.rpartition('/')[2]!r} has a query, as signed URLs do, and those are not read. "
            "Give the bucket's own URL with storage_options, or download the images first."
        )


def _refuse_inner_path(place: Folder) -> None:
    # Globs and lists are rooted by cutting the URL's end off, and here the path does not stand at the end.
    if re.match(r"(zip|tar)://.*::", place.url):
        raise OptionError(
            f"A glob or a list cannot reach into a chained URL such as {place.url_of()!r}. "
            "Give the archive itself as the source, with root= for a folder inside it."
        )


def move_root(found: Found, base: Folder, root: Folder) -> Found:
    old, new = (folder.url.removesuffix("/") + "/" for folder in (base, root))
    for index, file in enumerate(found.files):
        url = old + file.name
        if not url.startswith(new):
            raise OptionError(
                f"{base.url_of(file.name)!r} is not under the root {root.url_of()!r}. "
                "Give as root a folder that holds all the files."
            )
        found.files[index] = file._replace(name=url.removeprefix(new))
    found.fetcher = FileFetcher(root)
    return found


def _enter_archive(found: Found, root: Root | None, levels: int) -> Found:
    """Keep what lies under `root`, which is a folder inside the archive."""
    archive = found.fetcher.folder
    if root is None:
        prefix = _wrapping(found.files, levels) if levels else ""
    else:
        given = root.folder.url + "/"
        inner = given.removeprefix(archive.url) if given.startswith(archive.url + "/") else root.given
        prefix = "".join(
            f"{part}/" for part in inner.replace(os.sep, "/").split("/") if part not in ("", ".")
        )
    if not prefix:
        return found
    inside = [f._replace(name=f.name.removeprefix(prefix)) for f in found.files if f.name.startswith(prefix)]
    if not inside:
        raise SourceError(
            f"The archive {archive.url_of()!r} has no folder {prefix!r}. For an archive, root is a folder in it."
        )
    unreadable = {name.removeprefix(prefix): reason for name, reason in found.unreadable.items()}
    ignored = found.ignored + len(found.files) - len(inside)
    return replace(found, files=inside, ignored=ignored, unreadable=unreadable)


def _wrapping(files: list[File], levels: int) -> str:
    """Return the folders around the class folders, as `tar -c photos` leaves them."""
    names = [file.name for file in files if is_image(file.name)]
    folders = shared_folders(names)
    # When most images lie directly in the last shared folder, that is the only class.
    while folders and 2 * sum(name.count("/") < len(folders) + levels for name in names) > len(names):
        folders.pop()
    return "".join(f"{folder}/" for folder in folders)
