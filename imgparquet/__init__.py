"""Turn images into Parquet datasets with Dask, and read them back at memory-map speed."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from imgparquet import _read
from imgparquet.errors import ImgParquetError

if TYPE_CHECKING:
    from imgparquet._build.source import Source
    from imgparquet._build.steps import Reject
    from imgparquet._edit.columns import add_columns, drop_columns
    from imgparquet._edit.compact import compact
    from imgparquet._edit.diff import diff
    from imgparquet._edit.history import history, restore, tag
    from imgparquet._edit.rows import delete_rows, update_rows
    from imgparquet._edit.upkeep import vacuum, verify
    from imgparquet._explore.describe import describe
    from imgparquet._feature_store import FeatureStore
    from imgparquet._images.decode import decode_image
    from imgparquet._read.concatenation import concat
    from imgparquet._read.crops import CenterCrop, RandomCrop, RandomResizedCrop
    from imgparquet._read.dataset import Dataset, open_dataset
    from imgparquet._schema.codecs import (
        CompressedImageCodec,
        CompressedNdarrayCodec,
        ImageFileCodec,
        NdarrayCodec,
        ScalarCodec,
    )
    from imgparquet._schema.unischema import Unischema, UnischemaField
    from imgparquet._sources.arrays import from_arrays
    from imgparquet._sources.dataset import from_dataset
    from imgparquet._sources.detection.coco import from_coco
    from imgparquet._sources.detection.voc import from_voc
    from imgparquet._sources.detection.yolo import from_yolo
    from imgparquet._sources.idx import from_idx
    from imgparquet._sources.images import from_images
    from imgparquet._sources.indexable import from_indexable
    from imgparquet._sources.libsvm import from_libsvm
    from imgparquet._sources.shards.webdataset import from_webdataset
    from imgparquet._sources.urls.source import from_urls
    from imgparquet._write_dataset import write_dataset

__version__ = "0.1.0"

__all__ = [
    "CenterCrop",
    "CompressedImageCodec",
    "CompressedNdarrayCodec",
    "Dataset",
    "FeatureStore",
    "ImageFileCodec",
    "ImgParquetError",
    "NdarrayCodec",
    "RandomCrop",
    "RandomResizedCrop",
    "Reject",
    "ScalarCodec",
    "Source",
    "Unischema",
    "UnischemaField",
    "add_columns",
    "compact",
    "concat",
    "decode_image",
    "delete_rows",
    "describe",
    "diff",
    "drop_columns",
    "from_arrays",
    "from_coco",
    "from_dataset",
    "from_idx",
    "from_images",
    "from_indexable",
    "from_libsvm",
    "from_urls",
    "from_voc",
    "from_webdataset",
    "from_yolo",
    "history",
    "open_dataset",
    "restore",
    "tag",
    "update_rows",
    "vacuum",
    "verify",
    "write_dataset",
]

# Names load on first use, so that a training script never pays for Dask or the decoders.
_MODULE_OF = {
    "CenterCrop": "_read.crops",
    "CompressedImageCodec": "_schema.codecs",
    "CompressedNdarrayCodec": "_schema.codecs",
    "Dataset": "_read.dataset",
    "FeatureStore": "_feature_store",
    "ImageFileCodec": "_schema.codecs",
    "NdarrayCodec": "_schema.codecs",
    "RandomCrop": "_read.crops",
    "RandomResizedCrop": "_read.crops",
    "Reject": "_build.steps",
    "ScalarCodec": "_schema.codecs",
    "Source": "_build.source",
    "Unischema": "_schema.unischema",
    "UnischemaField": "_schema.unischema",
    "add_columns": "_edit.columns",
    "compact": "_edit.compact",
    "concat": "_read.concatenation",
    "decode_image": "_images.decode",
    "delete_rows": "_edit.rows",
    "describe": "_explore.describe",
    "diff": "_edit.diff",
    "drop_columns": "_edit.columns",
    "from_arrays": "_sources.arrays",
    "from_coco": "_sources.detection.coco",
    "from_dataset": "_sources.dataset",
    "from_idx": "_sources.idx",
    "from_images": "_sources.images",
    "from_indexable": "_sources.indexable",
    "from_libsvm": "_sources.libsvm",
    "from_urls": "_sources.urls.source",
    "from_voc": "_sources.detection.voc",
    "from_webdataset": "_sources.shards.webdataset",
    "from_yolo": "_sources.detection.yolo",
    "history": "_edit.history",
    "open_dataset": "_read.dataset",
    "restore": "_edit.history",
    "tag": "_edit.history",
    "update_rows": "_edit.rows",
    "vacuum": "_edit.upkeep",
    "verify": "_edit.upkeep",
    "write_dataset": "_write_dataset",
}

_read.dataset_html = lambda ds: _import_module("imgparquet._explore.html").dataset_html(ds)
_read.contact_sheet = lambda *args, **options: _import_module("imgparquet._explore.sheet").contact_sheet(
    *args, **options
)


def __getattr__(name: str) -> object:
    if name in ("petastorm", "tensorflow", "torch"):
        return _import_module(f"imgparquet.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'imgparquet' has no attribute {name!r}")
    value = globals()[name] = getattr(_import_module(f"imgparquet.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__", "errors"]
