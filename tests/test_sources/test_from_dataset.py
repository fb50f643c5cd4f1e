from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import imgparquet as ip
from imgparquet.errors import OptionError


def copy(source, url, **options):
    return ip.write_dataset(source, url, scheduler="sync", **options)


def assert_same_rows(ds, expected):
    np.testing.assert_equal(list(ds), list(expected))


@pytest.fixture
def varied(tmp_path):
    fields = [
        ip.UnischemaField("id", np.int16, ()),
        ip.UnischemaField("label", np.int64, (), classes=["ant", "bee", "unused"]),
        ip.UnischemaField("image", np.uint8, (4, 4, 3), ip.CompressedImageCodec("png")),
        ip.UnischemaField("boxes", np.float32, (None, 4), ip.CompressedNdarrayCodec()),
        ip.UnischemaField("note", np.str_, (), nullable=True),
        ip.UnischemaField("price", Decimal, ()),
    ]
    rows = [
        {
            "id": n,
            "label": n % 2,
            "image": np.full((4, 4, 3), n, np.uint8),
            "boxes": np.ones((n % 3, 4), np.float32),
            "note": f"no. {n}" if n % 5 else None,
            "price": Decimal(n) / 4,
        }
        for n in range(30)
    ]
    return copy(ip.from_indexable(rows, dict), tmp_path / "varied", schema=fields, num_files=3)


@pytest.mark.parametrize(
    "view",
    [
        lambda ds: ds,
        lambda ds: ds.subset([1]),  # whose values alone would give fixed shapes and no nulls
        lambda ds: ds.subset([29, 3, 3, 17, 0]),
        lambda ds: ds.where([("label", "==", 1)]).select(["boxes", "label"]),
    ],
)
def test_a_view_keeps_its_rows_order_and_fields(varied, tmp_path, view):
    original = view(varied)
    ds = copy(ip.from_dataset(original), tmp_path / "out", num_files=4)
    assert_same_rows(ds, original)
    assert list(ds.schema.fields.values()) == list(original.schema.fields.values())
    assert len(list((tmp_path / "out").glob("*.parquet"))) == min(4, len(ds))


def test_after_a_map_shapes_are_inferred_and_classes_stay(varied, tmp_path):
    source = ip.from_dataset(varied).map(lambda row: {**row, "image": row["image"][:2] / 2})
    ds = ip.write_dataset(source, tmp_path / "out", scheduler="processes")
    assert ds.schema.image == ip.UnischemaField("image", np.float64, (2, 4, 3))
    assert ds.classes == ["ant", "bee", "unused"]
    assert ds[:]["image"][:, 0, 0, 0].tolist() == [n / 2 for n in range(30)]


@pytest.mark.filterwarnings("ignore:.*original image files")
@pytest.mark.parametrize("store", ["jpeg", "original"])
def test_pixels_of_lossy_columns_stay_exact(photos, tmp_path, store):
    original = copy(ip.from_images(photos, size=16, store=store), tmp_path / "in")
    ds = copy(ip.from_dataset(original), tmp_path / "out")
    assert ds.schema.image.codec == ip.NdarrayCodec()
    assert_same_rows(ds, original)


@pytest.mark.parametrize("name", ["codecs-petastorm", "libsvm-arrays", "spark-image"])
def test_other_tools_datasets_convert(shared_data, tmp_path, name):
    original = ip.open_dataset(shared_data / "spark-written" / name)
    assert_same_rows(copy(ip.from_dataset(original), tmp_path / "out"), original)


def test_cuts_near_row_groups_lose_no_row(tmp_path):
    pq.write_table(pa.table({"id": range(500)}), tmp_path / "in.parquet", row_group_size=70)
    source = ip.from_dataset(ip.open_dataset(tmp_path / "in.parquet")).map(dict)
    assert copy(source, tmp_path / "out")[:]["id"].tolist() == list(range(500))


def test_a_dataset_can_be_compacted_in_place(varied):
    before = list(varied)
    assert_same_rows(copy(ip.from_dataset(varied), varied.url, mode="overwrite", num_files=1), before)


def test_an_empty_view_and_a_url_are_refused(varied, tmp_path):
    with pytest.raises(ip.ImgParquetError, match="no rows"):
        copy(ip.from_dataset(varied.subset([])), tmp_path / "out")
    with pytest.raises(OptionError, match="open_dataset"):
        ip.from_dataset(varied.url)
