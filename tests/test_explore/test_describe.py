import json
import statistics
from decimal import Decimal
from fractions import Fraction
from functools import reduce
from operator import add

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import shortcuts

import imgparquet as ip
from imgparquet._explore import scan
from imgparquet._explore.numbers import summarize
from imgparquet.errors import ImgParquetWarning, OptionError

rng = np.random.default_rng(0)


@pytest.fixture
def write(tmp_path_factory):
    def write(rows=None, schema=None, **columns):
        url = tmp_path_factory.mktemp("dataset")
        return ip.write_dataset(rows or ip.from_arrays(**columns), url, schema, num_files=3, scheduler="sync")

    return write


@pytest.fixture(autouse=True)
def many_batches_and_tasks(monkeypatch):
    monkeypatch.setattr(scan, "_MOST_BATCH_ROWS", 7)
    monkeypatch.setattr(scan, "_BATCHES_PER_TASK", 1)


def describe(ds, **options):
    result = ip.describe(ds, **options)
    assert json.loads(json.dumps(result, allow_nan=False)) == result
    return result


def noise(*shape):
    return rng.integers(0, 256, shape, np.uint8)


def run(*words):
    return shortcuts.run(*words, status=None)


@pytest.mark.parametrize(
    ("shape", "dtype", "axes"),
    [
        ((12, 10), "uint8", (0, 1, 2)),
        ((12, 10, 3), "uint8", (0, 1, 2)),
        ((12, 10, 2), "uint8", (0, 1, 2)),
        ((12, 10, 4), "uint8", (0, 1, 2)),
        ((10, 10, 13), "uint16", (0, 1, 2)),
        ((12, 10, 3), "int16", (0, 1, 2)),
        ((12, 10), "bool", (0, 1, 2)),
        ((1, 28, 28), "uint8", (0, 2, 3)),
        ((3, 12, 10), "float32", (0, 2, 3)),
    ],
)
def test_channel_figures_equal_numpys(write, shape, dtype, axes):
    images = rng.integers(0, 2 if dtype == "bool" else 2**16, (40, *shape)).astype(dtype)
    column = describe(write(image=images))["columns"]["image"]
    values = images.astype(np.float64)
    for name in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(column[name], np.atleast_1d(getattr(values, name)(axis=axes)), rtol=1e-12)
    first = values if len(shape) == 2 else values[:, 0] if axes == (0, 2, 3) else values[..., 0]
    histogram = column["histogram"][0]
    assert histogram["counts"] == np.histogram(first, histogram["edges"])[0].tolist()
    assert column["sizes"] == [{"height": first.shape[1], "width": first.shape[2], "count": 40}]


def test_images_of_varying_size_weigh_by_their_pixels_and_nulls_are_counted(write):
    images = [noise(8 + n % 3, 9, 3) // (n + 1) for n in range(12)]
    column = describe(write([{"image": image} for image in [*images, None, None]]))["columns"]["image"]
    pixels = np.concatenate([image.reshape(-1, 3) for image in images])
    assert column["mean"] == pytest.approx(pixels.mean(axis=0))
    assert column["std"] == pytest.approx(pixels.std(axis=0))
    assert (column["count"], column["nulls"], column["distinct_sizes"]) == (12, 2, 3)
    assert (column["height"]["min"], column["height"]["max"], column["width"]["std"]) == (8, 10, 0)


def test_images_with_varying_channels_count_in_the_channels_they_have(write):
    rows = [{"image": np.full((8, 8, depth), depth, np.uint8)} for depth in (1, 3, 1, 3)]
    assert describe(write(rows))["columns"]["image"]["mean"] == [2, 3, 3]


numbers = st.one_of(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=2).map(np.array),
    st.lists(st.floats(-10, 10), min_size=2).map(np.array),
    st.lists(st.integers(-(2**63), 2**63 - 1), min_size=2).map(np.array),
    st.lists(st.integers(2**64 - 999, 2**64 - 1), min_size=2).map(lambda v: np.array(v, np.uint64)),
    st.lists(st.integers(-(2**15), 2**15 - 1), min_size=2).map(lambda v: np.array(v, np.int16)),
)


@given(numbers, st.integers(1, 5))
def test_summaries_of_any_numbers_merge_in_any_order(values, pieces):
    parts = [summarize(part) for part in np.array_split(values, pieces) if len(part)]
    forward, backward = reduce(add, parts), reduce(add, parts[::-1])
    assert (forward.figures(), forward.bins(64)) == (backward.figures(), backward.bins(64))
    exact = [Fraction(value) for value in values.tolist()]
    spread = statistics.pstdev(exact)
    assert forward.figures()["std"] == pytest.approx(spread, rel=1e-9)
    assert forward.figures()["mean"] == pytest.approx(
        float(statistics.mean(exact)), abs=spread * 1e-9, rel=1e-12
    )
    bins = forward.bins(64)
    assert sum(bins["counts"]) == len(values)
    assert bins["edges"][0] <= min(exact) <= max(exact) <= bins["edges"][-1]


def test_every_type_of_column_is_described(write):
    rows = [
        {
            "score": [1.0, 2.0, np.nan, np.inf, None, 6.0][n],
            "flag": n < 2,
            "city": "ab"[n % 2],
            "day": np.datetime64("2024-01-01") + n,
            "price": Decimal(n) / 2,
            "blob": bytes(n),
            "wave": np.array([1j]),
            "boxes": np.ones((n, 4), np.float32),
            "tags": np.array(["x", "y"]),
        }
        for n in range(6)
    ]
    ds = write(rows)
    columns = describe(ds)["columns"]
    score = columns["score"]
    assert (score["count"], score["nulls"], score["non_finite"]) == (5, 1, 2)
    assert (score["min"], score["max"], score["mean"], sum(score["histogram"]["counts"])) == (1, 6, 3, 3)
    assert columns["flag"]["histogram"] == {"edges": [0, 1, 2], "counts": [4, 2]}
    assert columns["city"]["values"] == {"a": 3, "b": 3}
    assert (columns["day"]["min"], columns["day"]["max"]) == ("2024-01-01", "2024-01-06")
    assert columns["price"]["mean"] == 1.25
    assert (columns["boxes"]["kind"], columns["boxes"]["histogram"]["counts"]) == ("array", [60])
    assert columns["blob"]["count"] == columns["wave"]["count"] == 6
    assert "2 NaN or infinite values" in run("stats", ds.url).stdout


def test_class_balance_names_every_class_even_an_empty_or_repeated_one(write):
    label = ip.UnischemaField("label", np.int64, (), classes=["crane", "cat", "crane", "yak"])
    ds = write(schema=[label], label=np.array([0, 1, 1, 2, 2, 2, -1]))
    classes = {"crane (0)": 1, "cat": 2, "crane (2)": 3, "yak": 0, "-1 (no name)": 1}
    assert describe(ds)["columns"]["label"]["classes"] == classes
    assert describe(write(label=np.array([7, 3, 7])))["columns"]["label"]["classes"] == {"3": 1, "7": 2}


def test_correlation_equals_pandas_with_gaps_and_large_offsets(write):
    x = rng.normal(size=60)
    frame = pd.DataFrame({"x": x + 1e9, "y": rng.normal(size=60) - x, "constant": 0.1, "n": np.arange(60)})
    frame.loc[::4, "y"] = np.nan
    result = describe(write(**{name: frame[name].to_numpy() for name in frame}))["correlation"]
    assert result["columns"] == list(frame)
    np.testing.assert_allclose(np.array(result["matrix"], float), frame.corr(), atol=1e-6)


def test_clusters_find_the_classes_from_pixels_alone(write):
    labels = np.arange(60) % 3
    images = noise(60, 16, 16, 3) // 8
    images[np.arange(60), :, :, labels] += 200
    clusters = describe(write(image=images, label=labels))["clusters"]
    assert clusters["columns"] == ["image"]
    assert sorted(list(group["labels"].items()) for group in clusters["groups"]) == [[(n, 20)] for n in "012"]
    assert sum(clusters["explained_variance"]) > 0.95
    for point in clusters["points"]:
        assert point["row"] in clusters["groups"][point["cluster"]]["rows"]


def test_the_seed_picks_the_sample(write, monkeypatch):
    monkeypatch.setattr("imgparquet._explore.describe.SAMPLE_ROWS", 10)
    ds = write(x=rng.normal(size=50))
    first, again, other = (describe(ds, seed=seed, num_clusters=2)["clusters"] for seed in (0, 0, 1))
    assert first == again != other
    assert (len(first["points"]), len(first["groups"])) == (10, 2)


@pytest.fixture
def flawed(write):
    images = noise(30, 8, 8, 3)
    images[[11, 25]], images[20] = images[2], images[5]
    images[7] = images[8] = (10, 20, 30)
    images[8, 7, 7, 2] = 31
    label = ip.UnischemaField("label", np.int64, (), classes=["cat", "dog"])
    paths = np.array([f"{n}.png" for n in range(30)])
    return write(schema=[label], image=images, label=(np.arange(30) == 20).astype(int), path=paths)


def paths_of(finding):
    return [group["paths"] for group in finding["groups"]]


def test_duplicates_conflicts_and_blanks_are_listed_by_path(flawed):
    findings = describe(flawed)["findings"]
    assert paths_of(findings["duplicates"]) == [["2.png", "11.png", "25.png"], ["5.png", "20.png"]]
    assert findings["conflicting_labels"]["groups"] == [
        {
            "column": "image",
            "count": 2,
            "rows": [5, 20],
            "paths": ["5.png", "20.png"],
            "labels": ["cat", "dog"],
        }
    ]
    assert paths_of(findings["blank"]) == [["7.png"]]
    cut = describe(flawed, max_listed=2)["findings"]["duplicates"]
    assert (cut["count"], paths_of(cut)) == (5, [["2.png", "11.png"]])


def test_the_same_bytes_in_another_shape_and_nulls_are_no_duplicates(write):
    pixels = noise(8, 16)
    ds = write([{"image": image} for image in (pixels, pixels.reshape(16, 8), None, None)])
    counts = {name: finding["count"] for name, finding in describe(ds, against=ds)["findings"].items()}
    assert counts.pop("shared") == 2 and not any(counts.values())


def test_shared_images_are_found_whatever_the_column_and_channel_order(flawed, write):
    theirs = np.concatenate([noise(4, 8, 8, 3), flawed[[5, 9]]["image"]])
    other = write(photo=theirs.transpose(0, 3, 1, 2))
    shared = describe(flawed, against=other)["findings"]["shared"]
    assert (shared["count"], paths_of(shared)) == (3, [["5.png", "20.png"], ["9.png"]])
    assert [group["other_paths"] for group in shared["groups"]] == [["row 4"], ["row 5"]]


@pytest.mark.parametrize("sides", [(9, 9), (9, 10)], ids=["another size", "not resized"])
def test_a_comparison_of_images_stored_differently_says_so(flawed, write, sides):
    other = write([{"image": noise(side, 9, 3)} for side in sides])
    with pytest.warns(ImgParquetWarning, match=r"\(8, 8, 3\).*, 9, 3\)"):
        assert not describe(flawed, against=other)["findings"]["shared"]["comparable"]


def test_a_mask_is_counted_by_value_and_is_no_blank_image(write):
    masks = np.zeros((3, 8, 8), np.uint8)
    masks[0, 0], masks[0, 1, :2] = 1, 255
    mask = ip.UnischemaField("mask", np.uint8, (8, 8), classes=["sky", "road"])
    result = describe(write(schema=[mask], image=noise(3, 8, 8), mask=masks))
    assert result["columns"]["mask"]["values"] == {"sky": 182, "road": 8, "255 (no name)": 2}
    assert result["findings"]["blank"]["count"] == 0


def test_a_view_is_described_by_its_own_rows(flawed):
    rows = [25, 3, 2, 17]
    result = describe(flawed.subset(rows))
    view = flawed.subset(rows)[:]
    assert result["columns"]["image"]["mean"] == pytest.approx(view["image"].mean(axis=(0, 1, 2)))
    (group,) = result["findings"]["duplicates"]["groups"]
    assert group["paths"] == view["path"][group["rows"]].tolist()
    assert sorted(group["paths"]) == ["2.png", "25.png"]


def test_an_empty_view_has_counts_and_no_figures(flawed):
    result = describe(flawed.where([("label", ">", 5)]), against=flawed)
    assert (result["rows"], result["clusters"], result["findings"]["shared"]["count"]) == (0, None, 0)
    assert result["columns"]["image"]["mean"] == [None] * 3
    assert result["columns"]["label"]["classes"] == {"cat": 0, "dog": 0}


@pytest.mark.parametrize("kind", ["summary", "histograms", "correlation", "clusters", "findings"])
def test_each_kind_can_be_switched_off_alone(flawed, kind):
    def keys(result):
        return {*result, *result["columns"]["label"]}

    gone = {"summary": {"min", "max", "mean", "std", "classes"}, "histograms": {"histogram"}}.get(
        kind, {kind}
    )
    result = describe(flawed, **{kind: False})
    assert keys(describe(flawed)) - keys(result) == gone
    assert json.loads(run("stats", flawed.url, f"--no-{kind}", "--json").stdout) == result
    assert run("stats", flawed.url, f"--no-{kind}").stdout.startswith("30 rows")


def test_the_result_is_the_same_on_any_scheduler(write, dask_cluster, monkeypatch):
    monkeypatch.undo()  # other processes would not see the patched sizes
    ds = write([{"image": noise(8 + n % 2, 8), "x": rng.normal(), "y": rng.normal()} for n in range(120)])
    assert len(scan._cut(ds)) > 1
    expected = describe(ds, scheduler="sync")
    for options in ({"scheduler": "threads", "workers": 3}, {"scheduler": dask_cluster}):
        assert describe(ds, **options) == expected


@pytest.mark.parametrize(
    "options", [{"against": "val/"}, {"clusters": 3}, {"seed": -1}, {"num_clusters": 0}, {"max_listed": 1.5}]
)
def test_a_bad_option_is_named(flawed, options):
    with pytest.raises(OptionError, match=next(iter(options))):
        ip.describe(flawed, **options)


def test_stats_prints_figures_and_paths(flawed, write):
    other = write(image=flawed[[9]]["image"], path=np.array(["\x1b[2J.png"]))
    text = run("stats", flawed.url, "--against", other.url).stdout
    assert f"{flawed[:]['image'][..., 1].mean():.4g}" in text
    assert "Duplicates with different labels: 2\n  5.png (cat), 20.png (dog)" in text
    assert r"9.png (cat); there: \x1b[2J.png" in text
    assert json.loads(run("stats", flawed.url, "--where", "label=dog", "--json").stdout)["rows"] == 1
