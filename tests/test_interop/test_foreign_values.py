"""Other tools' tensors, masks and times have the values that those tools give."""

import io
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import TESTS
from support.faults import Fault, intercepted
from support.other_tools.tensor_values import CASES, ramp

import imgparquet as ip
from imgparquet._cli import main
from imgparquet.errors import DamagedDatasetError, ImgParquetWarning, UnsupportedError

TENSORS = TESTS / "data/tensors"
FIRST_STATES = TENSORS.with_name("first-states")
RAY_FIXED = "ray.data.arrow_tensor_v2"

pytestmark = pytest.mark.filterwarnings("error::imgparquet.errors.ImgParquetWarning")


def opened(tmp_path, columns, schema=None, **options):
    pq.write_table(pa.table(columns, schema), tmp_path / "a.parquet", **options)
    return ip.open_dataset(tmp_path)


def extension(tmp_path, name, metadata, rows):
    keys = {"ARROW:extension:name": name, "ARROW:extension:metadata": metadata}
    cells = pa.array(rows)
    return opened(tmp_path, {"image": cells}, pa.schema([pa.field("image", cells.type, metadata=keys)]))


def int96(tmp_path, times, unit):
    columns = {"t": np.array(times, f"datetime64[{unit}]")}
    return opened(tmp_path, columns, use_deprecated_int96_timestamps=True, store_schema=False)


def png(pixels, palette=None):
    image, stream = Image.fromarray(pixels), io.BytesIO()
    if palette is not None:
        image.putpalette(palette.tobytes())
    image.save(stream, "PNG")
    return {"bytes": stream.getvalue(), "path": "a.png"}


def assert_same(found, expected):
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_ray_and_daft_give_arrays_of_their_own_shapes(name):
    ds = ip.open_dataset(TENSORS / name)
    assert list(ds.schema.fields) == ["image"]
    assert_same([row["image"] for row in ds], CASES[name])
    assert_same(list(ds[::-1]["image"]), CASES[name][::-1])


@pytest.mark.parametrize("name", ["ray-fixed", "ray-by-file", "daft-fixed", "daft-tensor"])
def test_tensors_convert_to_our_layout(name, tmp_path):
    source = ip.from_dataset(ip.open_dataset(TENSORS / name))
    assert_same(list(ip.write_dataset(source, tmp_path, scheduler="sync")[:]["image"]), CASES[name])


@pytest.mark.parametrize("command", ["info", "head", "stats", "verify"])
def test_commands_take_lists_of_images_that_differ_in_size(command):
    result = CliRunner().invoke(main, [command, str(TENSORS / "daft-list")], catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.fixture
def ragged(tmp_path):
    small, large = png(ramp(4, 4, 3)), png(ramp(5, 4, 3))
    return opened(tmp_path, {"image": [small] * 2, "images": [[small, large], []]})


def test_a_conversion_names_the_lists_of_images_that_it_leaves_out(ragged, tmp_path_factory):
    source, target = ip.from_dataset(ragged), tmp_path_factory.mktemp("converted")
    with pytest.warns(ImgParquetWarning, match="'images' is left out"):
        assert list(ip.write_dataset(source, target / "a", scheduler="sync").schema.fields) == ["image"]
    each = source.flat_map(lambda row: [{"image": image} for image in row["images"]])
    assert_same(ip.write_dataset(each, target / "b", scheduler="sync")[1]["image"], ramp(5, 4, 3))


def test_an_export_names_the_lists_of_images_that_it_leaves_out(ragged, tmp_path_factory):
    assert_same(list(ragged[0]["images"]), [ramp(4, 4, 3), ramp(5, 4, 3)])
    target = tmp_path_factory.mktemp("exported")
    result = CliRunner().invoke(main, ["export", ragged.url, str(target), "--format", "huggingface"])
    assert "no place for the columns 'images'" in result.output
    assert_same(ip.open_dataset(target)[1]["image"], ramp(4, 4, 3))


def test_a_type_that_this_process_has_registered_reads_alike():
    class Registered(pa.ExtensionType):
        def __init__(self, storage, serialized):
            self.serialized = serialized
            super().__init__(storage, RAY_FIXED)

        def __arrow_ext_serialize__(self):
            return self.serialized

        @classmethod
        def __arrow_ext_deserialize__(cls, storage, serialized):
            return cls(storage, serialized)

    pa.register_extension_type(Registered(pa.large_list(pa.uint8()), b""))
    try:
        assert_same(list(ip.open_dataset(TENSORS / "ray-by-file")[:]["image"]), CASES["ray-by-file"])
    finally:
        pa.unregister_extension_type(RAY_FIXED)


def test_a_pickled_shape_is_read_as_data_and_pickled_objects_stay_bytes(tmp_path):
    assert extension(tmp_path, RAY_FIXED, pickle.dumps((2, 2)), [[1, 2, 3, 4]])[0]["image"].shape == (2, 2)
    with pytest.warns(ImgParquetWarning, match="as they are stored"):
        assert extension(tmp_path, RAY_FIXED, pickle.dumps(print), [[1, 2, 3, 4]])[0]["image"].shape == (4,)
    with pytest.warns(ImgParquetWarning, match="never loaded"):
        ds = extension(tmp_path, "ray.data.arrow_pickled_object", "", [pickle.dumps(1)])
    assert ds[0]["image"] == pickle.dumps(1)


def test_tensors_of_several_ranks_stay_flat_beside_their_shapes(tmp_path):
    rows = [{"data": [1, 2], "shape": [2]}, {"data": [1, 2], "shape": [1, 2]}]
    with pytest.warns(ImgParquetWarning, match="left flat"):
        ds = extension(tmp_path, "daft.super_extension", '{"Tensor": "Int64"}', rows)
    assert ds[1]["image.shape"].tolist() == [1, 2]


@given(st.lists(st.integers(-2, 4) | st.just(2**40), min_size=1, max_size=3))
def test_a_declared_shape_is_never_taken_on_trust(tmp_path_factory, shape):
    rows = [{"data": [1, 2, 3, 4], "shape": shape}]
    folder = tmp_path_factory.mktemp("shape")
    ds = extension(folder, "ray.data.arrow_variable_shaped_tensor", json.dumps(len(shape)), rows)
    if min(shape) > 0 and np.prod(shape, dtype=object) == 4:
        assert_same(ds[0]["image"], np.arange(1, 5).reshape(shape))
    else:
        with pytest.raises(DamagedDatasetError, match="4 values for the shape"):
            ds[0]


def test_a_palette_is_looked_up_only_in_a_column_named_as_pictures(tmp_path):
    numbers, palette = ramp(3, 4), ramp(256, 3)
    pictures, masks = ["image", "source_image", "Frame7"], ["label", "mask_image", "gtFine"]
    row = opened(tmp_path, dict.fromkeys(pictures + masks, (png(numbers, palette),)))[0]
    assert_same([row[name] for name in pictures + masks], [palette[numbers]] * 3 + [numbers] * 3)
    with pytest.warns(ImgParquetWarning, match="'target' have a palette"):
        assert_same(opened(tmp_path, {"target": [png(numbers, palette)]})[0]["target"], numbers)


def test_masks_after_the_first_keep_their_numbers_too(tmp_path):
    numbers, deep = ramp(3, 4), np.full((3, 4), 1000, np.uint16)
    ds = opened(tmp_path, {"mask": [png(numbers)] * 20 + [png(numbers, ramp(256, 3)), png(deep)]})
    assert_same(ds[20]["mask"], numbers)
    with pytest.raises(UnsupportedError, match="uint16 values that do not fit"):
        ds[21]
    assert_same(opened(tmp_path, {"mask": [png(deep), png(numbers)]})[1]["mask"], numbers.astype(np.uint16))


def test_masks_take_no_more_reads_to_open_than_pictures(tmp_path):
    def storage_calls(name):
        with intercepted(spy := Fault("blip", counts=lambda operation, paths: False)):
            opened(tmp_path, {name: [png(ramp(3, 4))]})
        return spy.seen

    assert storage_calls("mask") == storage_calls("image")


@pytest.mark.parametrize("name", ["ray-fixed", "mixed", "grey-masks"])
def test_a_state_that_the_first_release_saved_still_fits(name):
    """`mixed` has masks, lists of images and INT96 times, which that release read otherwise."""
    saved = json.loads((FIRST_STATES / f"{name}.json").read_text())
    ds = ip.open_dataset(TENSORS / name if name == "ray-fixed" else FIRST_STATES / f"{name}.parquet")
    view = ds.select(saved["columns"])
    with view.reader(shuffle=True, seed=3, state=saved["state"]) as reader:
        rest = list(reader)
    assert len(rest) == len(ds) - 1
    assert [row["id"] for row in rest if "id" in row] == saved["unread"]


def test_arrays_of_times_in_cells_are_not_taken_for_sparks_times(tmp_path):
    days = np.array(["1500-01-01", "9999-12-31"], "datetime64[us]")
    ip.write_dataset([{"days": days}], tmp_path / "ours", scheduler="sync")
    (path,) = (tmp_path / "ours").glob("*.parquet")
    keys = {**pq.read_metadata(path).metadata, b"org.apache.spark.version": b"2.4.8"}
    pq.write_table(pq.read_table(path).replace_schema_metadata(keys), tmp_path / "a.parquet")
    assert_same(ip.open_dataset(tmp_path / "a.parquet")[0]["days"], days)


def test_int96_keeps_far_years_or_else_nanoseconds(tmp_path):
    for times, unit in ((["0001-01-01", "9999-12-31"], "us"), (["2024-01-01T00:00:00.000000001"], "ns")):
        assert_same(int96(tmp_path, times, unit)[:]["t"], np.array(times, f"datetime64[{unit}]"))


def test_int96_says_what_no_one_unit_can_hold(tmp_path):
    exact = "2024-01-01T00:00:00.000000001"
    late = int96(tmp_path, ["2024-01-01"] * 300 + [exact], "ns")
    with pytest.warns(ImgParquetWarning, match="lose their nanoseconds"):
        assert late[300]["t"] == np.datetime64("2024-01-01")

    int96(tmp_path, [exact], "ns")
    far = {"t": np.array(["2024-01-01"] * 300 + ["9999-12-31"], "datetime64[us]")}
    pq.write_table(pa.table(far), tmp_path / "b.parquet", use_deprecated_int96_timestamps=True)
    with pytest.raises(UnsupportedError, match="outside the years"):
        ip.open_dataset(tmp_path)[301]


def test_files_of_different_units_do_not_wrap_round(tmp_path):
    pq.write_table(pa.table({"t": np.array(["9999-12-31"], "datetime64[us]")}), tmp_path / "b.parquet")
    assert str(int96(tmp_path, ["2024-01-01"], "us")[1]["t"]).startswith("9999-12-31")
    with pytest.raises(UnsupportedError, match="outside the years"):
        opened(tmp_path, {"t": np.array(["2024-01-01"], "datetime64[ns]")})[1]
