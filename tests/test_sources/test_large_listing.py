"""A listing that tasks make gives the dataset that the client's own would. The limits are lowered to a few files."""

import csv
import io
import json
import os
import random
import tempfile
import warnings
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from unicodedata import normalize

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dask.callbacks import Callback
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import faults, shortcuts

import imgparquet as ip
from imgparquet._fs.s3_pages import KeyPage, KeyStretch
from imgparquet._fs.urls import open_folder

FOLDERS = ["cat", "dog", "cat.old", "cat-2", "7", "caf\u00e9", "train", "val", "a b", ".cache", "@eaDir"]


def png(shade):
    Image.new("L", (2, 2), shade).save(file := io.BytesIO(), "png")
    return file.getvalue()


@contextmanager
def lowered(*, in_tasks=True):
    """Yield the stages that run. Other processes keep their own limits, so theirs cannot be lowered."""
    stages = set()
    with (
        pytest.MonkeyPatch.context() as patch,
        Callback(pretask=lambda key, *_: stages.add(key[0].split("-")[0])),
    ):
        patch.setattr("imgparquet._sources.images._LISTED_BY_THE_CLIENT", 3)
        if in_tasks:
            patch.setattr("imgparquet._build.runs._BLOCK_ROWS", 2)
            patch.setattr("imgparquet._build.runs._LEAST_ROWS", 4)
            patch.setattr("imgparquet._fs.local._SCANNED_AT_ONCE", 5)
            patch.setattr("imgparquet._sources.large.table._BYTES_PER_ROW", 20)
        yield stages


def fill(root, names, damaged=()):
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"no image" if name in damaged else png(number % 256))
    return root


def outcome(source, url, **options):
    """Return all that a build stores or says, but for its id."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            ds = ip.write_dataset(source, url, **{"scheduler": "sync", "max_rejected": 0.99, **options})
        except ip.errors.ImgParquetError as error:
            return type(error), str(error)
    stored = json.loads(max(Path(url, "_imgparquet").glob("snapshot-*")).read_text())
    assert not list(Path(url, "_imgparquet").glob("build-*"))
    return {
        "schema": ds.schema.to_json(),
        "rows": [repr(row) for row in ds],
        "files": [(file["checksum"], file["row_groups"], file["partition"]) for file in stored["files"]],
        # A table's details tell lists apart, which are digested in another way.
        "builds": [{**b, "id": "", "fingerprint": b["fingerprint"].split("-")[0]} for b in stored["builds"]],
        "rejected": ds.rejected(),
        "warnings": [str(warning.message) for warning in caught],
    }


def assert_same_both_ways(source, folder, *, by_tasks=True, **options):
    expected = outcome(source, folder / "by-client", **options)
    with lowered() as stages:
        assert outcome(source, folder / "by-tasks", **options) == expected
    if by_tasks is not None:
        assert ("sort" in stages) == by_tasks
    return expected


@settings(max_examples=30)
@given(st.integers(0, 2**32))
def test_any_tree_gives_the_same_dataset_both_ways(seed):
    rng = random.Random(seed)
    folders = rng.sample(FOLDERS, rng.randint(1, 5))
    stems = ["", "x", "\u4e2d", "\U0001f600", ".", *(["\udce9"] if os.name == "posix" else [])]
    names = {
        "/".join([*rng.choices(folders, k=rng.choice([0, 1, 1, 1, 2, 2, 3])), f"{rng.choice(stems)}{n}"])
        + rng.choice([".png"] * 6 + [".PNG", ".txt"])
        for n in range(rng.randint(12, 50))
    }
    labels = rng.choice(
        [None, "folder", "folder", len, lambda path: path[:2], lambda path: [*path[:2]] or None]
    )
    if rng.random() < 0.15:
        labels = lambda path: None if "3" in path else len(path) / 4  # noqa: E731
    splits = rng.choice([None, None, "folder"])
    keys = [*["split"] * bool(splits), *["label"] * (labels in ("folder", len))]
    with tempfile.TemporaryDirectory() as top:
        root = fill(Path(top, "photos"), sorted(names), damaged=rng.sample(sorted(names), 2))
        (root / "broken.png").symlink_to("nowhere")
        source = ip.from_images(
            f"{root}{rng.choice(['', '', '', '/*', '/**/*.png', '/*/*.png', '/[ct]*'])}",
            root=rng.choice([None, None, top]),
            labels=labels,
            splits=splits,
            shuffle=rng.random() < 0.7,
            seed=rng.randrange(3),
            color="gray",
        )
        options = {
            "num_files": rng.choice([None, 3, 7]),
            "partition_by": rng.sample(keys, rng.randint(0, len(keys))),
        }
        assert_same_both_ways(source, Path(top), by_tasks=None, **options)


NAMES = [f"{folder}/{n:02}.png" for folder in ("cat", "dog", "eel") for n in range(12)]


@pytest.fixture
def tree(tmp_path):
    return fill(tmp_path / "photos", NAMES, damaged=NAMES[5:7])


def test_a_labels_function_rejects_the_same_images_both_ways(tree, tmp_path):
    def label(path):
        if path.endswith("3.png"):
            raise ip.Reject(f"no label for {path}")
        return {"8": None, "9": float("nan")}.get(path[-5], path[:3])

    built = assert_same_both_ways(ip.from_images(tree, labels=label), tmp_path)
    assert len(built["rejected"]) == 2 + 3 * 3
    assert "no label for eel/03.png" in str(built["rejected"])


@settings(max_examples=25)
@given(st.integers(0, 2**32))
def test_sidecars_pair_the_same_both_ways(seed):
    rng = random.Random(seed)
    stems = ["a", "a b", "a.en", "a.png", "a-1", "a/a", "b", "b_c", "caf\u00e9", "0", "0.1", "\u03a3"]
    images = {f"{top}/{stem}{rng.choice(['.png', '.png', '.PNG'])}" for top in "xy" for stem in stems}
    sidecars = rng.choice(
        [{"text": ".txt"}, {"text": ".txt", "other": "_c.txt"}, {"text": ".txt", "en": ".en.txt"}]
    )
    with tempfile.TemporaryDirectory() as top:
        root = fill(Path(top, "photos"), sorted(images))
        for image, suffix in product(sorted(images), sidecars.values()):
            stem = image.rpartition(".")[0]
            spellings = [
                stem + suffix,
                image + suffix,
                stem + suffix.upper(),
                normalize("NFD", stem) + suffix,
            ]
            for name in rng.sample(spellings, rng.choice([0, 1, 1, 1, 1, 2])):
                (root / name).write_text(name, "utf-8")
        Path(top, "labels.csv").write_text(
            "path,label\n" + "".join(f"{n},{n[0]}\n" for n in sorted(images)[1:]), "utf-8"
        )
        labels = rng.choice([None, "folder", Path(top, "labels.csv")])
        source = ip.from_images(root, sidecars=sidecars, labels=labels, shuffle=rng.random() < 0.7)
        assert assert_same_both_ways(source, Path(top), num_files=rng.choice([None, 3]))["rows"]


def test_a_sidecar_that_no_image_has_is_refused_both_ways_and_a_glob_still_finds_its_own(tree, tmp_path):
    for name in NAMES:
        (tree / name).with_suffix(".txt").write_text(name)
    source = ip.from_images(tree, sidecars={"caption": ".txt", "notes": ".json"})
    assert "such as 'cat/00.json'" in assert_same_both_ways(source, tmp_path, by_tasks=False)[1]
    source = ip.from_images(tree / "*/*.png", sidecars={"caption": ".txt"})
    assert len(assert_same_both_ways(source, tmp_path, by_tasks=False)["rows"]) == len(NAMES) - 2


@pytest.mark.parametrize("layout", ["{}.png", "one/{}.png", "one/two/{}.png", "{0}/{0}.png", "train/{}.png"])
def test_notes_and_errors_that_depend_on_counts_are_the_same(tmp_path, layout):
    root = fill(
        tmp_path / "photos", [layout.format(n) for n in range(20)] + ["one/top.png"] * ("one" in layout)
    )
    assert_same_both_ways(ip.from_images(root, labels="folder"), tmp_path, by_tasks=layout != "{}.png")


def test_a_pinned_class_list_numbers_the_same_and_refuses_the_same(tree, tmp_path):
    (tmp_path / "classes.txt").write_text("eel\nant\ndog\ncat\n")
    source = ip.from_images(tree, labels="folder", classes=tmp_path / "classes.txt")
    assert_same_both_ways(source, tmp_path / "a")
    source = ip.from_images(tree, labels="folder", classes=["cat", "eel"])
    assert "dog/00.png" in assert_same_both_ways(source, tmp_path / "b", by_tasks=False)[1]


def table_rows(label):
    rows = [
        {
            "file": name,
            "label": label(n),
            "site": "ab"[n % 2],
            "weight": [n, n, n + 0.5][n // 15],
            "path": None if n == 20 else n,
        }
        for n, name in enumerate([*NAMES[1:-3], "fox/gone.png", "ant/lost.png"])
    ]
    random.Random(0).shuffle(rows)
    return [*rows, rows[0]]


def save(rows, path):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=7)
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.DictWriter(file, rows[0], delimiter=";")
            writer.writeheader()
            writer.writerows(rows)
    else:
        ip.write_dataset(rows, path, scheduler="sync")
    return path


@pytest.mark.parametrize("name", ["labels.csv", "labels.parquet", "dataset"])
@pytest.mark.parametrize(
    ("label", "reading", "writing"),
    [
        (lambda n: None if n == 9 else f"class {n % 4}", {}, {"partition_by": ["site", "label"]}),
        (lambda n: n % 5, {"shuffle": False}, {}),
        (lambda n: float(n) if n < 25 else n / 7, {}, {}),
        (lambda n: " ".join("xyz"[: n % 4]), {"label_separator": " "}, {}),
    ],
    ids=["names", "numbers", "measurements", "several"],
)
def test_tasks_join_a_table_as_the_client_does(tree, tmp_path, name, label, reading, writing):
    table = save(table_rows(label), tmp_path / name)
    source = ip.from_images(tree, labels=table, key_column="file", **reading)
    built = assert_same_both_ways(source, tmp_path, num_files=3, **writing)
    assert "No image was found for 2 rows" in str(built["warnings"])
    assert {"path": NAMES[0], "reason": "the label table has no row for it"} in built["rejected"]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("dog/07.png", "C:/data/dog/07.png"),
        lambda text: text.replace("dog/07.png", "dog/07"),
        lambda text: text.replace(".png", ""),
        lambda text: text + "# a comment\n",
        lambda text: text + "file,label\n",
        lambda text: text.replace("dog/07.png,d", "dog/07.png,1.5"),
    ],
)
def test_a_table_that_needs_the_client_still_gets_it(tree, tmp_path, change):
    (tmp_path / "labels.csv").write_text(change("file,label\n" + "".join(f"{n},{n[0]}\n" for n in NAMES)))
    built = assert_same_both_ways(
        ip.from_images(tree, labels=tmp_path / "labels.csv"), tmp_path, by_tasks=False
    )
    assert len(built["rows"]) == len(NAMES) - 2


def test_rows_that_disagree_are_named_by_their_lines(tree, tmp_path):
    (tmp_path / "labels.csv").write_text(
        "file,label\n" + "".join(f"{n},x\n\n" for n in NAMES) + f"{NAMES[20]},y\n"
    )
    source = ip.from_images(tree, labels=tmp_path / "labels.csv")
    assert "lines 42 and 74" in assert_same_both_ways(source, tmp_path, by_tasks=False)[1]
    assert not (tmp_path / "by-tasks").exists()


def test_skip_existing_leaves_out_the_same(tree, tmp_path):
    source = ip.from_images(tree, labels="folder")
    outcome(source, tmp_path / "by-client")
    with lowered():
        outcome(source, tmp_path / "by-tasks")
    fill(tree, [NAMES[5], "ant/new.png", "loose.png"])
    results = []
    for name in ("by-client", "by-tasks"):
        with lowered() if name == "by-tasks" else warnings.catch_warnings():
            for _ in range(2):
                results.append(outcome(source, tmp_path / name, mode="append", skip_existing=True))
                for build in results[-1]["builds"]:
                    del build["fingerprint"]  # which holds the dataset's own salt
    assert results[:2] == results[2:]
    assert [(b["rows"], b["rejected"], b["filtered"]) for b in results[-1]["builds"]] == [
        (34, 2, 0),
        (2, 1, 35),
    ]


@pytest.mark.filterwarnings("ignore:Rejected")
def test_a_build_that_the_client_listed_is_resumed_by_tasks(tree, tmp_path):
    def build():
        source = ip.from_images(tree, labels="folder")
        return ip.write_dataset(source, tmp_path / "built", num_files=4, scheduler="sync", resume=True)

    faults.kill(build, faults.is_receipt, 2)
    with lowered():
        faults.kill(build, faults.is_receipt, 1)  # which leaves its scratch files
        assert faults.staged_by(build) == 1
        with pytest.warns(ip.errors.ImgParquetWarning, match="already committed"):
            assert len(build()) == len(NAMES) - 2
    assert list((tmp_path / "built").rglob("*.run"))
    shortcuts.run("vacuum", tmp_path / "built", "--older-than", "0")
    assert not list((tmp_path / "built").rglob("build-*"))


def test_a_function_that_cannot_be_sent_is_called_by_the_client(tree, tmp_path):
    with (tmp_path / "log").open("w") as log:
        source = ip.from_images(tree, labels=lambda path: log.write(path))
        assert_same_both_ways(source, tmp_path, by_tasks=False)


@pytest.mark.slow
def test_other_processes_and_a_cluster_list_the_same(tree, tmp_path):
    distributed = pytest.importorskip("distributed")
    source = ip.from_images(
        tree, labels=save(table_rows(lambda n: n % 3), tmp_path / "labels.csv"), key_column="file"
    )
    expected = outcome(source, tmp_path / "by-client")
    with lowered(in_tasks=False) as stages:
        assert outcome(source, tmp_path / "processes", scheduler="processes", workers=2) == expected
        assert "sort" in stages
        with distributed.Client(
            processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None
        ) as client:
            assert outcome(source, tmp_path / "cluster", scheduler=client) == expected


@pytest.mark.parametrize("glob", ["", "/*/0*.png"])
def test_tasks_list_and_keep_their_runs_on_any_storage(any_place, glob):
    photos = open_folder(f"{any_place.url}/photos", any_place.storage_options)
    photos.each(lambda name: photos.write(name, png(1)), NAMES)
    options = {"storage_options": any_place.storage_options}
    source = ip.from_images(f"{any_place.url}/photos{glob}", labels="folder", **options)
    expected = ip.write_dataset(source, f"{any_place.url}/by-client", scheduler="sync", **options)
    with lowered():
        built = ip.write_dataset(source, f"{any_place.url}/by-tasks", scheduler="sync", **options)
    assert len(built) == (30 if glob else 36)
    assert list(built[:]["path"]) == list(expected[:]["path"])
    assert not [name for name in faults.files_in(any_place) if "build-" in name]


@given(
    st.sets(st.text("ab/\u00e9\U0010ffff", min_size=1, max_size=5), max_size=60),
    st.integers(1, 5),
    st.randoms(use_true_random=False),
)
@settings(max_examples=300)
def test_the_stretches_of_an_s3_listing_hold_each_key_once(keys, size, rng):
    found, stretches = [], [KeyStretch("")]
    while stretches:
        stretch = stretches.pop()
        left = sorted(
            k for k in keys if k.startswith(stretch.prefix) and k > (stretch.token or stretch.after)
        )
        found += [key for key in left[:size] if not (stretch.passed and key.startswith(stretch.passed))]
        page = KeyPage([(key, 0, 0) for key in left[:size]], [], left[size - 1] if len(left) > size else "")
        stretches += stretch.following(page, divide=rng.random() < 0.8)
    assert sorted(found) == sorted(keys)


@pytest.mark.parametrize("glob", ["", "/*.png"])
def test_one_flat_prefix_on_s3_is_listed_by_ranges_of_keys(s3_place, monkeypatch, glob):
    names = [f"{stem}{n:02}.png" for stem in ("a+b ", "%41&", "\u00e9<") for n in range(0, 40, 3)]
    s3_place.fs.pipe({f"{s3_place.path}/flat/{name}": png(1) for name in names})
    prefixes, parameters = set(), KeyStretch.parameters

    def with_short_pages(stretch):
        prefixes.add(stretch.prefix)
        return {**parameters(stretch), "MaxKeys": 3}

    monkeypatch.setattr(KeyStretch, "parameters", with_short_pages)
    source = ip.from_images(
        f"{s3_place.url}/flat{glob}", shuffle=False, storage_options=s3_place.storage_options
    )
    with lowered() as stages:
        built = ip.write_dataset(
            source, f"{s3_place.url}/built", scheduler="sync", storage_options=s3_place.storage_options
        )
    assert list(built[:]["path"]) == sorted(names)
    assert "list" in stages
    assert len(prefixes) > 3
