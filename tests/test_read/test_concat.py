"""`concat`: several datasets as one, wherever a Dataset is taken."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.numbered_datasets import assert_whole, ids_of, open_place, upload, write_numbered
from support.shortcuts import write

import imgparquet as ip
from imgparquet import errors
from imgparquet._export import export_dataset
from imgparquet._fs.urls import open_folder

Field = ip.UnischemaField
CODECS = {
    "array": ip.NdarrayCodec(),
    "png": ip.CompressedImageCodec("png"),
    "jpeg": ip.CompressedImageCodec("jpeg"),
    "files": ip.ImageFileCodec(),
    "resized files": ip.ImageFileCodec(size=24),
}


def write_pets(url, start, classes, codec="array", side=24, rows=12, **options):
    """Each row also has its class as text, in `pet`."""
    schema = ip.Unischema(
        "pets",
        [
            Field("id", np.int64, ()),
            Field("image", np.uint8, (side, side, 3), CODECS[codec]),
            Field("label", np.int64, (), classes=classes),
            Field("pet", np.str_, ()),
        ],
    )
    ramp = np.add.outer(np.arange(side) * 3, np.arange(side) * 2)[..., None] + [0, 20, 40]
    made = [
        {"id": n, "image": (ramp + n % 50).astype("u1"), "label": n % len(classes)}
        | {"pet": classes[n % len(classes)]}
        for n in range(start, start + rows)
    ]
    return write(made, url, schema, **{"num_files": 2, **options})


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    return (
        write_numbered(folder / "a", 50, per_group=8, num_files=2),
        write_numbered(folder / "b", 30, start=100, per_group=7, compression="zstd"),
    )


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pets")
    return {
        "web": write_pets(folder / "web", 0, ["cat", "dog"], "jpeg"),
        "own": write_pets(folder / "own", 100, ["fox", "dog", "cat"], "array", partition_by="label"),
        "old": write_pets(folder / "old", 200, ["owl", "fox"], "files"),
    }


def images_by_id(*datasets):
    return {row["id"]: row["image"] for ds in datasets for row in ds}


def test_rows_follow_in_the_order_given(pair):
    a, b = pair
    both = ip.concat([b, a.where([("label", "<", 2)]), b.subset([3, 1, 3])])
    expected = [*range(100, 130), *(n for n in range(50) if n % 5 < 2), 103, 101, 103]
    assert ids_of(both) == ids_of(both.reader(batch_size=7, window_mb=0.003)) == expected
    assert (len(both), both.url, both.snapshot) == (53, None, None)
    assert both[-2]["id"] == 101 and both[[52, 0, 31]]["id"].tolist() == [103, 100, 1]
    assert_whole(both[::-3])
    assert ids_of(pickle.loads(pickle.dumps(both))) == expected
    assert ids_of(both.where([("label", "==", 1)]).subset(slice(4, 8)).select("id")) == [121, 126, 1, 6]


def test_empty_members_and_a_single_one_are_fine(pair):
    a, b = pair
    none = a.where([("id", "<", 0)])
    assert ids_of(ip.concat([none, b, none])) == ids_of(ip.concat(iter([b]))) == ids_of(b)
    assert list(ip.concat({"none": none}).reader(shuffle=True)) == []


def test_a_shuffled_epoch_resumes_at_another_world_size(pair):
    both, options = ip.concat(pair), {"batch_size": 4, "shuffle": True, "window_mb": 0.01}
    readers = [both.reader(rank=rank, world_size=2, **options) for rank in range(2)]
    batches = [next(reader) for reader in readers for _ in range(2)]
    state = json.loads(json.dumps(readers[0].state_dict()))
    for rank in range(4):
        batches += ip.concat(pair).reader(rank=rank, world_size=4, state=state, **options)
    assert sorted(ids_of(batches)) == [*range(50), *range(100, 130)]
    for batch in batches:
        assert_whole(batch)
    for other in (ip.concat(pair[::-1]), pair[0], ip.concat(dict(zip("ab", pair, strict=True)))):
        with pytest.raises(errors.OptionError, match="saved on"):
            other.reader(state=state)


def test_classes_are_matched_by_name_and_a_dict_names_each_source(pets):
    ds = ip.concat(pets)
    assert ds.classes == ["cat", "dog", "fox", "owl"]
    assert list(ds.schema.fields) == ["id", "image", "label", "pet", "source"]
    for batch in [ds[:], *ds.reader(batch_size=5, shuffle=True)]:
        assert [ds.classes[label] for label in batch["label"]] == list(batch["pet"])
        assert list(batch["source"]) == [list(pets)[number // 100] for number in batch["id"]]
    assert set(ds.where([("label", "==", 2)])[:]["pet"]) == {"fox"}
    assert len(ds.where([("label", "==", 2), ("source", "!=", "old")])) == 4
    assert list(ds.select("source")[[0, 35]]["source"]) == ["web", "old"]


def test_a_concatenation_can_be_a_member(pets):
    inner = ip.concat({"own": pets["own"], "old": pets["old"]})
    ds = ip.concat([ip.concat({"web": pets["web"]}), inner.where([("pet", "!=", "dog")])])
    rows = ds[:]
    assert ds.classes == ["cat", "dog", "fox", "owl"] and len(ds) == 32
    assert [ds.classes[label] for label in rows["label"]] == list(rows["pet"])
    assert list(rows["source"]) == ["web"] * 12 + ["own"] * 8 + ["old"] * 12


def test_lists_of_labels_and_masks_are_renumbered_but_not_their_unnamed_values(tmp_path):
    def made(name, classes):
        fields = [
            Field("labels", np.int64, (None,), classes=classes),
            Field("mask", np.uint8, (1, 3), ip.CompressedImageCodec("png"), classes=classes),
            Field("label", np.int8, (), nullable=True, classes=classes),
        ]
        rows = [{"labels": [0, 1, -1], "mask": [[0, 1, 255]], "label": label} for label in (0, None, -1)]
        return write(rows, tmp_path / name, ip.Unischema("s", fields))

    ds = ip.concat([made("a", ["crane", "caf\u00e9", "crane"]), made("b", ["cafe\u0301", "crane"])])
    assert ds.classes == ["crane", "caf\u00e9", "crane"]
    for copy in (ds, write(ip.from_dataset(ds, keep_encoded=True), tmp_path / "copy")):
        rows = copy[2:]
        assert [labels.tolist() for labels in rows["labels"][:2]] == [[0, 1, -1], [1, 0, -1]]
        assert rows["mask"][:2].tolist() == [[[0, 1, 255]], [[1, 0, 255]]]
        assert rows["label"] == [-1, 1, None, -1]


@pytest.mark.parametrize("sides", [(24, 24), (24, 32)], ids=str)
@pytest.mark.parametrize("codecs", [("jpeg", "array"), ("resized files", "jpeg"), ("png", "png")], ids=str)
def test_members_keep_their_own_codecs_and_sizes(tmp_path, codecs, sides):
    members = [write_pets(tmp_path / f"{n}", 100 * n, ["cat"], codecs[n], sides[n]) for n in range(2)]
    ds, expected = ip.concat(members), images_by_id(*members)
    assert ds.schema.image.shape == ((24, 24, 3) if sides[1] == 24 else (None, None, 3))
    assert json.loads(ds.schema.to_json())["fields"][1]["name"] == "image"
    for batch in [ds[:3], ds[[20, 2]], *ds.reader(batch_size=20, shuffle=True)]:
        assert isinstance(batch["image"], np.ndarray if sides[1] == 24 else list)
        assert all(map(np.array_equal, batch["image"], map(expected.get, batch["id"])))

    crop = ip.CenterCrop(16)
    expected = images_by_id(*(member.reader(crop=crop) for member in members))
    for batch in ds.reader(batch_size=20, shuffle=True, crop=crop):
        assert np.array_equal(batch["image"], [expected[number] for number in batch["id"]])


def test_another_tools_files_join_ours(tmp_path):
    pq.write_table(pa.table({"id": [7, 8], "v": [[1.0, 2.0], None]}), tmp_path / "theirs.parquet")
    ours = write([{"v": np.array([3.0, 4.0, 5.0]), "id": 9}], tmp_path / "ours")
    rows = ip.concat([ip.open_dataset(tmp_path / "theirs.parquet"), ours])[::-1]
    assert rows["id"].tolist() == [9, 8, 7]
    assert [None if v is None else v.tolist() for v in rows["v"]] == [[3, 4, 5], None, [1, 2]]


def test_members_may_lie_on_different_filesystems(tmp_path, s3_place, pair):
    write_numbered(tmp_path / "far", 40, start=200, per_group=8)
    upload(tmp_path / "far", s3_place)
    ds = pickle.loads(pickle.dumps(ip.concat([pair[1], open_place(s3_place)])))
    batch = next(ds.reader(batch_size=70, shuffle=True))
    assert sorted(batch["id"]) == [*range(100, 130), *range(200, 240)]
    assert_whole(batch)


@pytest.mark.parametrize("by", [None, "label"])
def test_a_split_leaves_each_row_in_the_part_that_its_own_dataset_gives_it(pair, by):
    fractions = {"train": 0.6, "val": 0.4}
    members = [pair[0], pair[1].split(fractions)["train"] if by is None else pair[1]]
    own = [ids_of(member.split(fractions, by=by, seed=3)["val"]) for member in members]
    assert all(own) and ids_of(ip.concat(members).split(fractions, by=by, seed=3)["val"]) == own[0] + own[1]


def test_a_dataset_that_is_given_twice_is_augmented_in_two_ways(pair):
    def drawn(ds):
        return [row["x"] for row in ds.reader(transform=lambda row, rng: {"x": rng.random()})]

    twice = drawn(ip.concat([pair[0], pair[0]]))
    assert len(set(twice)) == 100 and twice[:50] == drawn(pair[0])


def test_it_is_described_and_copied(pets, tmp_path):
    ds = ip.concat(pets)
    assert repr(ds).startswith(f"Dataset concat({pets['web'].url}, ") and "36 rows" in repr(ds)
    assert "concat(" in repr(ds.reader()) and ds._repr_html_().count("<img") == 8
    described = ip.describe(ds, against=ip.concat([pets["old"]]), scheduler="sync")
    assert described["columns"]["label"]["classes"] == {"cat": 10, "dog": 10, "fox": 10, "owl": 6}
    with pytest.warns(errors.ImgParquetWarning, match="store them in different ways"):
        copy = write(ip.from_dataset(ds, keep_encoded=True), tmp_path / "copy")
    assert copy.classes == ds.classes
    assert all(np.array_equal(copy[:][name], column) for name, column in ds[:].items())


def test_it_is_shown_on_a_sheet_and_exported(pets, tmp_path):
    ds = ip.concat(pets)
    assert np.ptp(np.asarray(ds.show(6, crop=ip.RandomCrop(16))))
    for view, suffixes in ((ds, {".png"}), (ip.concat([pets["web"], pets["old"]]), {".jpg", ".png"})):
        folder = tmp_path / str(len(view))
        export_dataset(view, open_folder(folder), "folder", None, None)
        back = write(
            ip.from_images(folder, labels="folder", classes=view.classes, shuffle=False), f"{folder}-back"
        )
        assert {path.suffix for path in folder.glob("*/*")} == suffixes
        found, expected = ({(row["label"], row["image"].tobytes()) for row in one} for one in (back, view))
        assert found == expected


def test_rejections_are_those_of_all_members(photos, tmp_path):
    members = []
    for name in ("a", "b"):
        (photos / "cat" / f"{name}.jpg").write_bytes(b"no image")
        with pytest.warns(errors.ImgParquetWarning):
            members.append(write(ip.from_images(photos, size=8), tmp_path / name, max_rejected=0.5))
    paths = [one["path"] for one in ip.concat([*members, members[0].subset([0])]).rejected()]
    assert sorted(paths) == ["cat/a.jpg", "cat/a.jpg", "cat/b.jpg"]


def test_an_error_names_the_members_own_row_and_file(pair):
    def failing(row, rng):
        return {"x": 1 // (int(row["id"]) - 104)}

    with pytest.raises(errors.UserFunctionError, match=r"row 4 \(in '.*b/part-"):
        list(ip.concat(pair).reader(transform=failing))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"id": np.int32(1), "v": np.zeros(2)}, "'id', which differs in type.*int64.*dataset 0.*int32"),
        ({"id": 1, "v": np.zeros((2, 2))}, "'v', which differs in its number of dimensions"),
        ({"id": 1}, r"dataset 0 has 'v' and dataset 1 has not. Call select\(\['id'\]\)"),
    ],
)
def test_columns_that_disagree_are_refused(tmp_path, other, message):
    first = write([{"id": 1, "v": np.zeros(2)}], tmp_path / "a")
    with pytest.raises(errors.SchemaError, match=message):
        ip.concat([first, write([other], tmp_path / "b")])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda a, pets: a, "a list or a dict"),
        (lambda a, pets: [], "at least one"),
        (lambda a, pets: {a}, "in an order"),
        (lambda a, pets: [a, a.url], "takes a Dataset, not str"),
        (lambda a, pets: {1: a}, "1 is not text"),
        (lambda a, pets: {"x": ip.concat({"y": a})}, "already have one"),
        (lambda a, pets: [a.select("label"), pets["web"].select("label")], "having class names"),
    ],
)
def test_other_mistakes_are_explained(pair, pets, given, message):
    with pytest.raises(errors.ImgParquetError, match=message):
        ip.concat(given(pair[0], pets))
