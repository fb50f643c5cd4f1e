"""`raise ip.Reject(reason)` in a user's function."""

import pytest
from support.shortcuts import write

import imgparquet as ip
from imgparquet.errors import ImgParquetWarning, TooManyRejectedError

pytestmark = pytest.mark.filterwarnings("ignore::imgparquet.errors.ImgParquetWarning")


def checked(row):
    if row["path"].endswith("007.jpg"):
        raise ip.Reject("it is the seventh")
    return row


def lazily_checked(row):
    yield checked(row)


@pytest.mark.parametrize(
    ("method", "function", "scheduler"),
    [("map", checked, "threads"), ("filter", checked, "sync"), ("flat_map", lazily_checked, "sync")],
)
def test_the_row_is_rejected_with_its_reason(photos, tmp_path, method, function, scheduler):
    source = getattr(ip.from_images(photos, labels="folder", size=8), method)(function)
    with pytest.warns(ImgParquetWarning, match="Rejected 2 inputs"):
        ds = write(source, tmp_path / "ds", scheduler=scheduler, num_files=2)
    assert (len(ds), ds.classes) == (38, ["cat", "dog"])
    assert ds.rejected() == [
        {"path": f"{name}/{name}-007.jpg", "reason": "it is the seventh"} for name in ds.classes
    ]


def test_it_counts_towards_the_limit(photos, tmp_path):
    with pytest.raises(TooManyRejectedError, match="it is the seventh"):
        write(ip.from_images(photos).map(checked), tmp_path / "ds", max_rejected=1)


def test_an_indexable_and_its_to_row_may_reject(tmp_path):
    class Numbers(list):
        def __getitem__(self, index):
            if index == 0:
                raise ip.Reject
            return index

    def to_row(number):
        if number == 3:
            raise ip.Reject("odd \udcff")
        return {"n": number}

    ds = write(ip.from_indexable(Numbers(range(5)), to_row), tmp_path / "ds")
    assert ds[:]["n"].tolist() == [1, 2, 4]
    assert ds.rejected() == [
        {"path": "item 0", "reason": "a function rejected it"},
        {"path": "item 3", "reason": r"odd \udcff"},
    ]
