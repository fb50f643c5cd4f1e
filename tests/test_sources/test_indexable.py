import os

import numpy as np
import pytest
from PIL import Image

import imgparquet as ip
from imgparquet.errors import ConflictError, OptionError, UserFunctionError


def as_row(item):
    return {"image": item[0], "label": item[1]}


class Pictures:
    def __init__(self, shades, broken=None, calls_left=99):
        self.shades, self.broken, self.calls_left = shades, broken, calls_left

    def __len__(self):
        return len(self.shades)

    def __getitem__(self, index):
        self.calls_left -= 1
        if index == self.broken or self.calls_left < 0:
            raise OSError("unreadable")
        return Image.new("RGB", (3, 2), (self.shades[index], 0, 0)), index


def test_pil_images_become_arrays_in_order(tmp_path):
    source = ip.from_indexable(Pictures(range(100, 120)), as_row)
    everything = ip.write_dataset(source, tmp_path / "out", num_files=3, scheduler="sync")[:]
    assert everything["image"].shape == (20, 2, 3, 3)
    assert everything["image"][:, 0, 0, 0].tolist() == list(range(100, 120))
    assert everything["label"].tolist() == list(range(20))


@pytest.mark.parametrize(
    ("mode", "value", "dtype"), [("1", 1, bool), ("P", 7, "u1"), ("I;16B", 300, "u2"), ("F", 0.5, "f4")]
)
def test_an_image_keeps_the_values_of_its_mode(tmp_path, mode, value, dtype):
    source = ip.from_indexable([(Image.new(mode, (3, 2), value), 0)], as_row)
    image = ip.write_dataset(source, tmp_path / "out", scheduler="sync")[0]["image"]
    assert image.dtype == dtype
    assert image.tobytes() == np.full((2, 3), value, dtype).tobytes()


@pytest.mark.framework
def test_tensors_become_arrays_and_stay_untouched(tmp_path):
    torch = pytest.importorskip("torch")
    images = torch.arange(24.0).reshape(4, 2, 3).requires_grad_()
    dataset = torch.utils.data.TensorDataset(images, torch.arange(4), torch.ones(4, dtype=torch.bfloat16))

    def double_in_place(row):
        row["image"] *= 2
        return row

    source = ip.from_indexable(dataset, lambda item: {**as_row(item), "weight": item[2]}).map(double_in_place)
    everything = ip.write_dataset(source, tmp_path / "out", scheduler="sync")[:]
    np.testing.assert_array_equal(everything["image"], images.detach().numpy() * 2, strict=True)
    np.testing.assert_array_equal(everything["label"], np.arange(4), strict=True)
    np.testing.assert_array_equal(everything["weight"], np.ones(4, np.float32), strict=True)


def test_the_dataset_reaches_each_worker_once(tmp_path):
    log = tmp_path / "arrivals"

    class Logged(list):
        def __reduce__(self):
            return arrive, (list(self),)

    def arrive(items):
        with log.open("a") as file:
            print(os.getpid(), file=file)
        return items

    source = ip.from_indexable(Logged(range(40)), lambda item: {"id": item})
    ds = ip.write_dataset(source, tmp_path / "out", num_files=10, scheduler="processes", workers=2)
    assert ds[:]["id"].tolist() == list(range(40))
    arrivals = log.read_text().split()
    assert 1 <= len(arrivals) == len(set(arrivals)) <= 2


@pytest.mark.parametrize(
    ("dataset", "to_row", "message"),
    [
        (Pictures(range(9), broken=5), as_row, "Pictures raised OSError on item 5: unreadable"),
        ([2, 1, 0], lambda item: {"x": 1 / item}, "to_row.*ZeroDivisionError on item 2"),
        (Pictures(range(9)), lambda item: item, "gave tuple for item 0"),
    ],
)
def test_a_failure_names_the_index(tmp_path, dataset, to_row, message):
    with pytest.raises(UserFunctionError, match=message):
        ip.write_dataset(ip.from_indexable(dataset, to_row), tmp_path / "out", scheduler="sync")


def test_a_resume_notices_other_contents(tmp_path):
    def build(dataset):
        source = ip.from_indexable(dataset, as_row)
        return ip.write_dataset(source, tmp_path / "out", num_files=3, resume=True, scheduler="sync")

    with pytest.raises(UserFunctionError):
        build(Pictures([1, 2, 3], calls_left=3))
    with pytest.raises(ConflictError, match="inputs"):
        build(Pictures([1, 9, 3]))
    with pytest.warns(ip.errors.ImgParquetWarning, match="contents of the dataset Pictures have changed"):
        assert build(Pictures([1, 2, 3]))[:]["image"][:, 0, 0, 0].tolist() == [1, 2, 3]


@pytest.mark.parametrize(("dataset", "to_row"), [(iter([1]), dict), ("photos/", dict), ([1], None)])
def test_arguments_are_checked_at_once(dataset, to_row):
    with pytest.raises(OptionError):
        ip.from_indexable(dataset, to_row)
