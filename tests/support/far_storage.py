"""`far://`: a local folder that imgparquet takes for remote storage, and that counts the bytes read from it."""

import multiprocessing

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

_fetched = multiprocessing.Value("q", 0)  # forked workers add to it too


def fetched():
    """Return the bytes read since the last call."""
    with _fetched.get_lock():
        count, _fetched.value = _fetched.value, 0
    return count


def _read(path, start, end):
    with open(path, "rb") as file:
        file.seek(start or 0)
        data = file.read(-1 if end is None else end - (start or 0))
    with _fetched.get_lock():
        _fetched.value += len(data)
    return data


class Far(LocalFileSystem):
    protocol = "far"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix(f"{cls.protocol}://"))

    def cat_file(self, path, start=None, end=None, **_):
        return _read(path, start, end)


class ReadsAhead(Far):
    """Like Hugging Face's driver, it serves ranges from a file that fetches 5 MB at a time."""

    protocol = "ahead"
    cat_file = AbstractFileSystem.cat_file

    def _open(self, path, mode="rb", **options):
        return _BufferedFile(self, path, mode, **options)


class _BufferedFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        return _read(self.path, start, end)


for _driver in (Far, ReadsAhead):
    fsspec.register_implementation(_driver.protocol, _driver, clobber=True)
