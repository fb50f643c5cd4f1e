"""Sources that differ only in what users' objects hold. Each takes a list of numbers, and gives them as `v`."""

import dataclasses
import enum
import functools
import io
import logging
import operator
import sys
import threading
import types
from collections import OrderedDict, deque

import dask.bag
import numpy as np
import pandas as pd
import pyarrow as pa
from tqdm import tqdm

import imgparquet as ip

TABLE = {}
settings = sys.modules.setdefault("resume_settings", types.ModuleType("resume_settings"))


class Colour(enum.Enum):
    RED = 1


class Wrapper:
    """A dataset that keeps its numbers in a private attribute, beside the usual furniture."""

    def __init__(self, held, get=operator.getitem):
        self._held, self._get = held, get
        self._bar = tqdm(file=io.StringIO())
        self._furniture = logging.getLogger("wrapper"), threading.Lock(), Colour.RED, {"a", "b", "c"}, self

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return int(self._get(self._held, index))


class Shard:
    def __init__(self, start):
        self.start = start

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.start + index


@dataclasses.dataclass(slots=True)
class Lookup:
    table: dict

    @property
    def column(self):
        return "v"

    def __call__(self, row):
        return {self.column: self.table[row["n"]]}


def look_up(row, table):
    return {"v": table[row["n"]]}


def look_up_globally(row):
    return look_up(row, TABLE)


def indexable(dataset):
    return ip.from_indexable(dataset, lambda item: {"v": item})


def mapped(function):
    return ip.from_arrays(n=np.arange(2)).map(function)


def with_global(values, source):
    TABLE.update(enumerate(values))
    return source


def from_a_module(values):
    settings.table = values
    return mapped(lambda row: look_up(row, settings.table))


def from_a_class_attribute(values):
    class Config:
        table = values

    return mapped(lambda row: look_up(row, Config.table))


def through_a_cache(values):
    cached = functools.cache(lambda n: values[n])
    return mapped(lambda row: {"v": cached(row["n"])})


def closure(table):
    return mapped(lambda row: look_up(row, table))


SOURCES = {
    "private list": lambda v: indexable(Wrapper(v)),
    "private array": lambda v: indexable(Wrapper(np.array(v))),
    "object array": lambda v: indexable(Wrapper(np.array(v, object))),
    "dict": lambda v: indexable(Wrapper(OrderedDict(enumerate(v)))),
    "deque": lambda v: indexable(Wrapper(deque(v))),
    "bytearray": lambda v: indexable(Wrapper(bytearray(v))),
    "number": lambda v: indexable(Shard(v[0])),
    "DataFrame": lambda v: indexable(Wrapper(pd.DataFrame({"v": v, "t": "x"}), lambda f, n: f.v[n])),
    "Arrow table": lambda v: indexable(Wrapper(pa.table({"v": v}), lambda t, n: t["v"][n].as_py())),
    "to_row's dict": lambda v: ip.from_indexable([0, 1], lambda n, table=v: {"v": table[n]}),
    "partial": lambda v: mapped(functools.partial(look_up, table=v)),
    "closure": lambda v: closure(dict(enumerate(v))),
    "filter's set": lambda v: ip.from_arrays(v=np.arange(4)).filter(lambda row, v=set(v): row["v"] in v),
    "bound method": lambda v: mapped(lambda row, get=v.__getitem__: {"v": get(row["n"])}),
    "callable object": lambda v: mapped(Lookup(dict(enumerate(v)))),
    "global": lambda v: with_global(v, mapped(look_up_globally)),
    "another module": from_a_module,
    "class attribute": from_a_class_attribute,
    "cached function": through_a_cache,
    "bag": lambda v: with_global(v, dask.bag.from_sequence([{"n": 0}, {"n": 1}], 1).map(look_up_globally)),
}


def append_all(folder):
    for name, source_of in SOURCES.items():
        ip.write_dataset(source_of([0, 1]), f"{folder}/{name}", mode="append", resume=True, scheduler="sync")
