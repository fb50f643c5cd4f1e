"""Faults in storage calls, and what the tests of faults share."""

import json
import os
import pkgutil
import shutil
import threading
from contextlib import contextmanager
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest

import imgparquet as ip
from imgparquet import _fs
from support import shortcuts

STORAGE_MODULES = [
    import_module(found.name) for found in pkgutil.walk_packages(_fs.__path__, "imgparquet._fs.")
]
# The classes whose `fs` is an fsspec driver.
DRIVER_HOLDERS = {
    value
    for module in STORAGE_MODULES
    for value in vars(module).values()
    if isinstance(value, type) and isinstance(vars(value).get("fs"), property)
}

# The calls of `os`, `shutil` and fsspec's drivers that reach storage.
WRITES = {
    *(
        "open to write",
        "makedirs",
        "mkdir",
        "replace",
        "rename",
        "link",
        "unlink",
        "rmdir",
        "rmtree",
        "fsync",
    ),
    *("pipe_file", "cp_file", "mv", "rm", "rm_file"),
}
READS = {"open", "stat", "scandir", "cat_file", "url", "info", "ls", "find", "call_s3"}


class Killed(BaseException):
    """Stands for the death of the process. Later storage calls raise it too, so no cleanup gets through."""


class Watched:
    def __init__(self, target, hook):
        self._target, self._hook = target, hook

    def __getattr__(self, name):
        value = getattr(self._target, name)
        return watched(name, value, self._hook) if name in WRITES | READS else value


def watched(name, function, hook):
    def call(*args, **kwargs):
        operation = "open to write" if name == "open" and args[1:] == ("wb",) else name
        given = (*args, *kwargs.values())
        paths = " ".join(os.fspath(arg) for arg in given if isinstance(arg, str | os.PathLike))
        return hook(operation, paths, lambda: function(*args, **kwargs))

    return call


@contextmanager
def intercepted(hook):
    """Send each storage call of this process through `hook(operation, paths, call)`. Retries do not wait."""
    with pytest.MonkeyPatch.context() as patch:
        for holder in DRIVER_HOLDERS:
            patch.setattr(holder, "fs", property(lambda self, get=holder.fs.fget: Watched(get(self), hook)))
        for module in STORAGE_MODULES:
            patch.setattr(module, "os", Watched(os, hook), raising=False)
            patch.setattr(module, "open", watched("open", open, hook), raising=False)
        patch.setattr(shutil, "rmtree", watched("rmtree", shutil.rmtree, hook))
        patch.setattr("tenacity.nap.time", SimpleNamespace(sleep=lambda seconds: None))
        yield


class Fault:
    """Strikes at the `number`-th of the storage calls that `counts(operation, paths)`, from 0.

    kill: the process dies. outage: this call and all later ones fail. refusal: this one fails for good.
    blip: this one fails once. lost reply: this one takes effect, and then fails once.
    """

    def __init__(self, kind, number=0, counts=lambda operation, paths: True):
        self.kind, self._number, self._counts = kind, number, counts
        self.calls, self.struck, self.seen = 0, None, []
        self._lock = threading.Lock()

    def __call__(self, operation, paths, call):
        with self._lock:
            self.seen.append((operation, paths))
            self.calls += self._counts(operation, paths)
            is_first = self.calls > self._number and not self.struck
            if is_first:
                self.struck = f"{operation} {paths}"
        if not (is_first or (self.struck and self.kind in ("kill", "outage"))):
            return call()
        if self.kind == "lost reply":
            call()
        raise {"kill": Killed, "refusal": PermissionError}.get(self.kind, ConnectionResetError)(self.kind)


def is_commit(operation, paths):
    return operation in ("link", "pipe_file", "mv") and "snapshot-" in paths


def is_receipt(operation, paths):
    return operation in ("link", "pipe_file", "mv") and "receipt-" in paths


def kill(action, when, number=0):
    with intercepted(Fault("kill", number, when)), pytest.raises(Killed):
        action()


@contextmanager
def just_before(when, action):
    """Let another writer act just before this process's first such storage call."""
    waiting = [action]

    def hook(operation, paths, call):
        if when(operation, paths) and waiting:
            waiting.pop()()
        return call()

    with intercepted(hook):
        yield
    assert not waiting


def staged_by(action):
    """Return how many data files an action writes."""
    staged = []

    def count(operation, paths, call):
        staged.append(operation == "open to write" and ".staged" in paths)
        return call()

    with intercepted(count):
        action()
    return sum(staged)


def numbered(ids):
    ids = np.array(ids)
    return ip.from_arrays(id=ids, odd=ids % 2)


def write(source, place, **options):
    source = source if isinstance(source, ip.Source) else numbered(source)
    options = {"num_files": 2, "scheduler": "sync", **options}
    return ip.write_dataset(source, place.url, storage_options=place.storage_options, **options)


def ids_in(place):
    """Return the ids that a new reader finds, sorted, or None if there is no dataset."""
    try:
        ds = ip.open_dataset(place.url, storage_options=place.storage_options)
    except ip.errors.NotFoundError:
        return None
    return sorted(ds.select("id")[:]["id"].tolist())


def run(command, place, *flags, status=0):
    options = ["--storage-options", json.dumps(place.storage_options)]
    return shortcuts.run(command, place.url, *options, *flags, status=status)


def facts(command, place, *flags, status=0):
    return json.loads(run(command, place, "--json", *flags, status=status).stdout)


def files_in(place):
    return sorted(path.removeprefix(f"{place.path}/") for path in place.fs.find(place.path))


def assert_glob_sees_the_dataset(place):
    """Other tools read every Parquet file in the folder, so those must be the newest snapshot's."""
    names = files_in(place)
    snapshots = [name for name in names if "/snapshot-" in name]
    listed = json.loads(place.fs.cat_file(f"{place.path}/{snapshots[-1]}"))["files"] if snapshots else []
    found = [name for name in names if name.endswith(".parquet")]
    assert found == sorted(file["path"] for file in listed), found


def assert_no_litter(place):
    assert_glob_sees_the_dataset(place)
    litter = [name for name in files_in(place) if not name.endswith(".parquet") and "/snapshot-" not in name]
    assert not litter, litter
