"""Telling WebDataset shards from archives of plain images, for the command line."""

from imgparquet._fs.folder import StorageOptions
from imgparquet._fs.names import has_image_extension, is_hidden
from imgparquet._fs.urls import open_folder
from imgparquet._sources.shards.webdataset import BRACES, SHARD_NAME, find_shards, first_samples
from imgparquet.errors import NotFoundError, SourceError

_COMPANIONS = {"cls", "txt", "json"}


def are_shards(src: str, storage_options: StorageOptions) -> bool:
    """A brace pattern is, and so are tars whose images mostly come with a label, a caption or JSON."""
    place = open_folder(src, storage_options)
    entry = place.stat()
    if entry and entry.is_folder:
        visible = [e for e in place.entries() if not is_hidden(e.name) and e.name != "_tmp"]  # img2dataset's
        names = [e.name for e in visible]
        if any(e.is_folder or has_image_extension(e.name) for e in visible) or not any(
            map(SHARD_NAME.search, names)
        ):
            return False
        if not any(name.endswith(".parquet") for name in names):
            return True
    elif not (SHARD_NAME.search(src) or SHARD_NAME.search(src.partition("?")[0])):
        return False
    elif entry is None and BRACES.search(src):
        return True
    try:
        samples = first_samples(find_shards([place])[0][0])
    except (NotFoundError, SourceError):
        return False  # the source of images explains it
    paired = sum(len(members) > 1 and not _COMPANIONS.isdisjoint(members) for _, members in samples)
    return 2 * paired > len(samples)
