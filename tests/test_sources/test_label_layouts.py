"""Label files and class files, laid out as well-known datasets and common tools write them."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import random
import re
import sys
import warnings
import zipfile

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.input_files import build, class_names, png, rows_of, write_files

import imgparquet as ip
from imgparquet import errors


@pytest.fixture
def make(tmp_path):
    """Write images with these names and a table, and return where both are."""

    def write(names, data, name="labels.txt"):
        images = write_files(tmp_path / "images", dict.fromkeys(names, png(0)))
        return images, write_files(tmp_path, {name: data.encode() if isinstance(data, str) else data}) / name

    return write


def doubts(make_source):
    """Return a source's rows without their pixels, and its warnings as one text."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        rows = make_source().to_bag().compute(scheduler="sync")
    told = "\n".join(str(w.message) for w in caught if issubclass(w.category, errors.ImgParquetWarning))
    return [{name: value for name, value in row.items() if name != "image"} for row in rows], told


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def saved(book):
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


PETS = (
    "#Image CLASS-ID SPECIES BREED ID\n#ID: 1:37 Class ids\n#SPECIES: 1:Cat 2:Dog\n"
    "#All images with a capital are cats, the rest dogs\nBengal_9 6 1 2\nBengal_10 6 1 2\npug_1 26 2 16\n"
)
# The text, each image's class, and the label column where it must be named.
LAYOUTS = {
    "CelebA attributes": ("2\nBald Male \n1.jpg -1  1\n2.jpg  1  0\n", {"1.jpg": "1", "2.jpg": "0"}, "Male"),
    "CelebA identities": ("01.jpg 7\n02.jpg 3\n", {"01.jpg": "7", "02.jpg": "3"}, None),
    "R": ('"age"\t"kind"\n"1.jpg"\t3\t"a"\n"2.jpg"\t4\t"b"\n', {"1.jpg": "a", "2.jpg": "b"}, "kind"),
    "R, numbered rows": ('"file" "label"\n"1" "2.jpg" "a"\n"2" "1.jpg" "b"\n', {"1.jpg": "b", "2.jpg": "a"}, None),
    "DeepFashion": (
        "2\nimage_name  category_label\nimg/A_Top/1.jpg      3\nimg/B,_Tee/1.jpg    18\n",
        {"A_Top/1.jpg": "3", "B,_Tee/1.jpg": "18"},
        None,
    ),
    "Places": ("/a/abbey/1.jpg 0\n/b/bar/1.jpg 1\n", {"a/abbey/1.jpg": "0", "b/bar/1.jpg": "1"}, None),
    "Oxford Pets": (PETS, {"Bengal_10.jpg": "6", "pug_1.jpg": "26"}, None),
    "Oxford Pets, by name": (PETS, {"Bengal_10.jpg": "1", "pug_1.jpg": "2"}, "SPECIES"),
    "Oxford Pets, by position": (PETS, {"Bengal_10.jpg": "2", "pug_1.jpg": "16"}, "column4"),
    "CUB": ("1 01.Auk/a b.jpg\n2 02.Jay/c.jpg\n", {"01.Auk/a b.jpg": "1", "02.Jay/c.jpg": "2"}, None),
    "Tiny ImageNet": ("v_0.JPEG\tn01\t0\t9\nv_1.JPEG\tn02\t3\t9\n", {"v_0.JPEG": "n01", "v_1.JPEG": "n02"}, "column2"),
    "FGVC Aircraft": (
        "0999 A300\n1001 Boeing 717\n1002 707-320\n1003 Cessna Citation X\n",
        {"1001.jpg": "Boeing 717", "1002.jpg": "707-320", "1003.jpg": "Cessna Citation X"},
        None,
    ),
    "Caffe": ("a b/c  d.jpg 0\ngone 2.jpg 2\na b/e (1).jpg 1\n", {"a b/c  d.jpg": "0", "a b/e (1).jpg": "1"}, None),
    "spaces in both": ("my 1.jpg big cat\n2.jpg dog\n", {"my 1.jpg": "big cat", "2.jpg": "dog"}, None),
    "spaces in stems": ("dog 2\ndog 2 1\n", {"dog.jpg": "2", "dog 2.jpg": "1"}, None),
    "label first": ('"big cat" 1.jpg\ndog 2.jpg\n', {"1.jpg": "big cat", "2.jpg": "dog"}, None),
    "commas in labels": ("1.jpg tench, Tinca\n2.jpg jay\n", {"1.jpg": "tench, Tinca", "2.jpg": "jay"}, None),
    "tabs and spaces": ("1.jpg\ta\n2.jpg b\n3.jpg  a\n", {"1.jpg": "a", "2.jpg": "b", "3.jpg": "a"}, None),
    "list with comments": (
        '# 5" prints, by path and label\n1.jpg a\n# 2.jpg a\n#more to come\n2.jpg b\n',
        {"1.jpg": "a", "2.jpg": "b"},
        None,
    ),
    "CSV with comments": (
        "# file, label, and more\nBild,Art\n1.jpg,a\n# 2.jpg,a\n#a,b,c\n2.jpg,b\n",
        {"1.jpg": "a", "2.jpg": "b"},
        None,
    ),
    "NumPy's header": ("# file age kind\n1.jpg 3 a\n2.jpg 4 b\n", {"1.jpg": "a", "2.jpg": "b"}, "kind"),
    "# over the keys": ("# age kind\n1.jpg 3 a\n2.jpg 4 b\n", {"1.jpg": "a", "2.jpg": "b"}, "kind"),
    "no comments": ("#f00,#1.jpg\n#0f0,2.jpg\n", {"#1.jpg": "#f00", "2.jpg": "#0f0"}, None),
    "empty last cell": ('"1.jpg" "a" ""\n"2.jpg" "b" "x"\n', {"1.jpg": "a", "2.jpg": "b"}, "column2"),
    "words by number": ("01 dog \n02 cat x\n", {"01.jpg": "dog", "02.jpg": "cat"}, "column2"),
    "title, by number": ("Survey 2020\n1.jpg a x\n2.jpg b y\n", {"1.jpg": "a", "2.jpg": "b"}, "column2"),
    "quotes and semicolons": ('"my 1.jpg" a\n"my 2.jpg" x;y\n', {"my 1.jpg": "a", "my 2.jpg": "x;y"}, None),
    "spaces in every path": ("big cat/1.jpg 0\nbig dog/1.jpg 1\n", {"big cat/1.jpg": "0", "big dog/1.jpg": "1"}, None),
    "a space above the root": ("/My Drive/1.jpg a\nC:\\My Data\\2.jpg b\n", {"1.jpg": "a", "2.jpg": "b"}, None),
    "JSON by name": ('{"1.jpg": "a", "2.jpg": "b"}', {"1.jpg": "a", "2.jpg": "b"}, None),
    "JSON by stem": ('{\n "1": {"kind": "a", "age": 3},\n "2": {"kind": "b"}\n}', {"1.jpg": "a", "2.jpg": "b"}, "kind"),
    "one line of JSON": ('{"id": "1", "1": "a"}', {"1.jpg": "a"}, None),
    "numbers as names": ("id,0,1\n0,a,b\n1,c,d\n", {"0.jpg": "b", "1.jpg": "d"}, "1"),
    "images far down": ("".join(f"{n},c{n % 2}\n" for n in range(300)), {"298.jpg": "c0", "299.jpg": "c1"}, "column2"),
}  # fmt: skip


@pytest.mark.parametrize(("text", "expected", "column"), LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.filterwarnings("ignore::imgparquet.errors.ImgParquetWarning")
def test_each_image_gets_its_own_label(make, tmp_path, text, expected, column):
    images, table = make(expected, text)
    assert class_names(build(ip.from_images(images, labels=table, label_column=column), tmp_path)) == expected


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("2\nBald Male \na.jpg -1  1\nb c.jpg  1 -1\n", {"Bald": [-1, 1], "Male": [1, -1]}),
        ("x\ty\na.jpg\t1\t2\nb c.jpg\t3\t4\n", {"x": [1, 3], "y": [2, 4]}),
        ("# x y\na.jpg 1 2\nb c.jpg 3 4\n", {"x": [1, 3], "y": [2, 4]}),
        ("# file kind\na.jpg big cat\nb c.jpg dog\n", {"kind": ["big cat", "dog"]}),
        ("# made by a script\na.jpg 5\nb c.jpg 6\n", {"column2": [5, 6]}),
        ("a.jpg 5\nb c.jpg 6\n", {"column2": [5, 6]}),
        ("2\nimage_name attributes\na.jpg -1  1\nb c.jpg 1 -1\n", {"attributes": ["-1 1", "1 -1"]}),
        ("path text\na.jpg A dog, asleep\nb c.jpg Cats\n", {"text": ["A dog, asleep", "Cats"]}),
        ('id,note\na,see b.jpg too\nb c,"x\n# y"\n', {"note": ["see b.jpg too", "x\n# y"]}),
    ],
)
def test_a_join_puts_each_value_under_its_name(make, text, columns):
    images, table = make(["a.jpg", "b c.jpg"], text)
    rows, told = doubts(lambda: ip.from_images(images, shuffle=False).join(table, on="path"))
    assert ({name: [row[name] for row in rows] for name in rows[0] if name != "path"}, told) == (columns, "")


def test_a_list_of_names_picks_images_as_food_101_does(make):
    images, table = make(["pie/1.jpg", "pie/2.jpg", "soup/3.jpg"], "pie/2\nsoup/3\n")
    with pytest.raises(
        errors.SourceError, match=r'labels="folder" and join\(table, on="path", missing="drop"\)'
    ):
        rows_of(ip.from_images(images, labels=table))
    source = ip.from_images(images, labels="folder", shuffle=False).join(table, on="path", missing="drop")
    assert doubts(lambda: source) == (
        [{"path": "pie/2.jpg", "label": 0}, {"path": "soup/3.jpg", "label": 1}],
        "",
    )


@pytest.mark.parametrize(
    ("text", "columns", "doubt"),
    [
        ("id,x\na,147 616 813\nb,776", {"x": ["147 616 813", "776"]}, "line 2: 'x' .* read as text"),
        ("id,x\na,10 120 200\nb,10 120 200.5", {"x": ["10 120 200", "10 120 200.5"]}, "read as text"),
        ('id,x,y\na,"1,2",0.5\nb,3,1', {"x": ["1,2", "3"], "y": [0.5, 1]}, "'1,2'.* read as text"),
        ('id,x\na,"1,2"\nb,3', {"x": [1.2, 3]}, "'1,2'.* read as one"),
        ('id,x,y\na,1.234,"1,2"\nb,2.500,3', {"x": [1.234, 2.5]}, "^[^\n]*'y' is '1,2'[^\n]*$"),
        ('id,x\na,"120,200,240"\nb,3', {"x": [120_200_240, 3]}, "read as one"),
        ("id;x\na;12 000\nb;3", {"x": [12_000, 3]}, "read as one"),
        ("id\tx\ty\na\t1.234\t0,5\nb\t3\t1", {"x": [1234, 3], "y": [0.5, 1]}, "read as one"),
        ("id;x;y\na;1,234;0.5\nb;3;1", {"x": [1234, 3], "y": [0.5, 1]}, "read as one"),
        ("id\tx\ty\na\t1,234\t0,5\nb\t3\t1", {"x": [1.234, 3], "y": [0.5, 1]}, "^$"),
        ("id\tx\na\t1,234\nb\t3\ngone\t2,5", {"x": [1.234, 3]}, "^No image was found[^\n]*$"),
        ("id,x\na,12\u202f000\nb,1'000", {"x": [12_000, 1000]}, "^$"),
        ("id,x\na,1 234.5\nb,3", {"x": [1234.5, 3]}, "^$"),
        ("x,y\na.jpg,1,2\nb.jpg,3,4", {"x": [1, 3], "y": [2, 4]}, "'x' is taken to be the second column"),
        ("x,y,\na.jpg,1,2\nb.jpg,3,4", {"y": [1, 3]}, "'x' is taken to be the first column"),
        ("Survey 2020\na.jpg 1\nb.jpg 2", {"2020": [1, 2]}, "line 1: 'Survey 2020' is read as the header"),
        ("Survey,2020\na.jpg,1\nb.jpg,2", {"2020": [1, 2]}, "If it is a title"),
        ("a.jpg cat x\nb.jpg dog", {"column2": ["cat", "dog"]}, "line 2: the row has 2 cells"),
        ("id x y\na 1 2\nb 3", {"x": [1, 3], "y": [2, None]}, "line 3: the row has 2 cells"),
    ],
)
def test_the_whole_file_settles_a_cell_or_the_doubt_is_told(make, text, columns, doubt):
    images, table = make(["a.jpg", "b.jpg"], text)
    rows, told = doubts(lambda: ip.from_images(images, shuffle=False).join(table, on="path"))
    assert {name: [row[name] for row in rows] for name in columns} == columns
    assert re.search(doubt, told)


@pytest.mark.parametrize(
    "text",
    [
        "a.jpg cat 4\nb.jpg big dog 5\n",
        "a.jpg 1\nb.jpg 2 blurry\n",
        "file label age\na.jpg big dog 5\n",
        "name age\na.jpg Rex 5\n",
    ],
)
def test_words_that_no_one_column_can_take_are_refused(make, text):
    images, table = make(["a.jpg", "b.jpg"], text)
    with pytest.raises(errors.SourceError, match=r"line 2: the row has . cells"):
        rows_of(ip.from_images(images, labels=table))


@pytest.mark.parametrize(
    ("labels", "doubt"),
    [
        ([f"n0{n % 2} {n}" for n in range(12)], "12 images get 12 classes"),
        (["a dog on a lawn", "a cat in a box", "two boats at a pier"], "3 images get 3 classes"),
        ([f"a photo of thing {n % 8}" for n in range(12)], "12 images get 8 classes"),
        ([f"Audi A{n % 4} Sedan 2012" for n in range(12)], "^$"),
        (["16 0", "5", "5", "16 0"], "'16 0' are lists of numbers"),
        ([f"c{n // 2}" for n in range(12)], "^$"),
        (["cat", "dog", "great white shark"], "^$"),
    ],
)
def test_labels_that_are_hardly_classes_get_a_warning(make, labels, doubt):
    text = "id,text\n" + "".join(f"i{n},{label}\n" for n, label in enumerate(labels))
    images, table = make([f"i{n}.jpg" for n in range(len(labels))], text)
    assert re.search(doubt, doubts(lambda: ip.from_images(images, labels=table))[1])
    assert not doubts(lambda: ip.from_images(images, labels=table, classes=sorted(set(labels))))[1]


def zipped(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("labels.csv", data)
        archive.writestr("__MACOSX/._labels.csv", b"?")
    return buffer.getvalue()


BEETLES = {"a.jpg": "Käfer", "b.jpg": "Möwe"}
TABS = "file\tlabel\r\na.jpg\tKäfer\r\nb.jpg\tMöwe\r\n"
FILES = {
    "unicode.txt": TABS.encode("utf-16"),
    "big-endian.txt": f"\ufeff{TABS}".encode("utf-16-be"),
    "labels.csv.gz": gzip.compress(TABS.encode(), mtime=0),
    "labels.csv.bz2": bz2.compress(TABS.encode("utf-16")),
    "labels.json.xz": lzma.compress(json.dumps([{"file": f, "label": c} for f, c in BEETLES.items()]).encode()),
    "labels.csv.zip": zipped(TABS),
    "labels.xlsx": saved(workbook(Notes=[["Seen", "in May"]], Labels=[["Zoo"], [], ["Bild", "Art"], *BEETLES.items()])),
}  # fmt: skip


@pytest.mark.parametrize("name", FILES)
def test_packed_files_and_excels_own_give_the_same_labels(make, tmp_path, name):
    images, table = make(BEETLES, FILES[name], name)
    assert class_names(build(ip.from_images(images, labels=table), tmp_path)) == BEETLES


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_gives_one_of_our_errors_or_rows(make, name):
    rng = random.Random(0)
    for _ in range(15):
        data = bytearray(FILES[name])
        data[rng.randrange(len(data))] = rng.randrange(256)
        _, table = make([], bytes(data[: rng.choice([len(data), rng.randrange(len(data))])]), name)
        try:
            ip.from_arrays(path=["a.jpg"]).join(table, on="path")
        except (errors.SourceError, errors.ColumnError) as error:
            assert name in str(error)


def test_a_packed_table_is_refused_once_it_passes_the_limit(make, monkeypatch):
    monkeypatch.setattr("imgparquet._tables.reading._MAX_FILE_BYTES", 1000)
    for pack in (gzip.compress, zipped):
        images, table = make(BEETLES, pack(TABS.encode() * 100))
        with pytest.raises(errors.SourceError, match="the limit for a table"):
            rows_of(ip.from_images(images, labels=table))


def test_a_workbooks_cells_keep_their_meaning(make):
    header = ["id", "label", "weight", "seen", "tame", "code", "place"]
    day = datetime.date(2024, 2, 1)
    book = workbook(Zoo=[header, [7, 3, 1.234, day, True, "007", "pond"], [8, 0, 2, None, False, "1", None]])
    book["Zoo"].merge_cells("G2:G3")
    book.copy_worksheet(book["Zoo"]).sheet_state = "hidden"
    images, table = make(["007.jpg", "008.jpg"], saved(book))
    rows, told = doubts(lambda: ip.from_images(images, labels=table, shuffle=False))
    assert [list(row.values()) for row in rows] == [
        ["007.jpg", 3, 1.234, "2024-02-01", True, "007", "pond"],
        ["008.jpg", 0, 2.0, None, False, "1", "pond"],
    ]
    assert not told


def test_text_with_a_comma_leaves_a_workbooks_decimals_alone(make):
    book = workbook(Zoo=[["file", "weight", "tags"], ["a.jpg", 1.234, "1,2"], ["b.jpg", 2.345, "3"]])
    images, table = make(["a.jpg", "b.jpg"], saved(book))
    rows, told = doubts(lambda: ip.from_images(images, shuffle=False).join(table, on="path"))
    assert [row["weight"] for row in rows] == [1.234, 2.345]
    assert "'tags' is '1,2'" in told and "weight" not in told


def test_a_workbook_needs_one_evident_sheet_and_the_extra(make, monkeypatch):
    images, table = make(BEETLES, saved(workbook(train=[["a.jpg", "x"]], val=[["b.jpg", "y"]])))
    with pytest.raises(errors.SourceError, match=r"which sheet .*: 'train', 'val'"):
        rows_of(ip.from_images(images, labels=table))
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(errors.MissingExtraError, match=r"imgparquet\[excel\]"):
        rows_of(ip.from_images(images, labels=table))


INDEX = '{"0": ["n01", "tench"], "1": ["n02", "jay"]}'
# The file, the class folders, and then the classes and the folders' numbers.
CLASS_FILES = {
    "cub.txt": ("1 01.Auk\n2 02.Jay\n", ["01.Auk", "02.Jay"], ["0", "01.Auk", "02.Jay"], [1, 2]),
    "ids.txt": ("2 blue jay\n1 auk\n", ["1", "2"], ["0", "auk", "blue jay"], [1, 2]),
    "places.txt": ("/a/abbey 0\n/b/bar 1\n", ["0", "1"], ["/a/abbey", "/b/bar"], [0, 1]),
    "synsets.txt": ("n02 jay, blue\nn01 tench\n", ["n01", "n02"], ["n02", "n01"], [1, 0]),
    "signs.csv": ('ClassId,Name\n1,"Stop, now"\n0,Yield\n', ["0", "1"], ["Yield", "Stop, now"], [0, 1]),
    "sheet.csv": ("sep=;\nPets;\nid;name\n2.0;b\n;\n1.0;a\n", ["a", "b"], ["0", "a", "b"], [1, 2]),
    "coins.txt": ("2 euro\n1 pound\n", ["1 pound", "2 euro"], ["2 euro", "1 pound"], [1, 0]),
    "planes.txt": ("# By size\nCessna 172\nBoeing 717\n", ["0", "1"], ["Cessna 172", "Boeing 717"], [0, 1]),
    "by-synset.json": (INDEX, ["n02"], ["n01", "n02"], [1]),
    "by-name.json": (INDEX, ["jay"], ["tench", "jay"], [1]),
    "flowers.json": ('{"2": "rose", "1": "lily"}', ["1", "2"], ["0", "lily", "rose"], [1, 2]),
    "objects.json": ('[{"id": 2, "name": "b"}, {"id": 0, "name": "a"}]', ["a", "b"], ["a", "1", "b"], [0, 2]),
    "wrapped.json": ('{"classes": ["b", "a"]}', ["a", "b"], ["b", "a"], [1, 0]),
    "id2label.json": ('{"id2label": {"1": "a", "0": "b"}}', ["0", "1"], ["b", "a"], [0, 1]),
    "coco.json": (
        '{"categories": [{"supercategory": "pet", "id": 1, "name": "cat"}]}',
        ["1"],
        ["0", "cat"],
        [1],
    ),
    "packed.txt.gz": (gzip.compress("b\na\n".encode("utf-16"), mtime=0), ["a", "b"], ["b", "a"], [1, 0]),
    "book.xlsx": (saved(workbook(All=[["id", "name"], [1, "a"], [0, "b"]])), ["a", "b"], ["b", "a"], [1, 0]),
}


@pytest.mark.parametrize("name", CLASS_FILES)
def test_a_class_file_gives_the_numbers_that_it_states(make, tmp_path, name):
    data, folders, classes, numbers = CLASS_FILES[name]
    images, file = make([f"{folder}/1.jpg" for folder in folders], data, name)
    ds = build(ip.from_images(images, labels="folder", classes=file, shuffle=False), tmp_path)
    assert (ds.classes, ds[:]["label"].tolist()) == (classes, numbers)


def test_namesakes_in_a_long_class_file_keep_their_numbers(make, tmp_path):
    names = ["crane", *(f"kind{n}" for n in range(98)), "crane"]
    images, file = make(["0/a.jpg", "99/a.jpg"], "\n".join(names))
    ds = build(ip.from_images(images, labels="folder", classes=file), tmp_path)
    assert class_names(ds) == {"0/a.jpg": "crane (0)", "99/a.jpg": "crane (99)"}
    file.write_text("crane\njay\ncrane\n")
    with pytest.raises(errors.OptionError, match="repeats of 'crane'"):
        rows_of(ip.from_images(images, labels="folder", classes=file))


def test_a_label_that_the_class_file_skips_is_an_error(make):
    images, file = make(["0/a.jpg", "1/a.jpg", "2/a.jpg"], '{"1": "lily", "2": "rose"}', "classes.json")
    with pytest.raises(errors.SourceError, match="has the class '0'"):
        rows_of(ip.from_images(images, labels="folder", classes=file))


WORDS = st.lists(st.sampled_from(["cat", "b", "(1)", "é,", "x;y", "7"]), min_size=1, max_size=3).map(" ".join)


@given(
    stems=st.lists(WORDS, min_size=1, max_size=4, unique=True),
    top=st.sampled_from(["", "path label\n", "4\n", "# Made in May, by hand\n"]),
    gap=st.sampled_from([" ", "   ", "\t"]),
    end=st.sampled_from(["\n", " \r\n"]),
)
def test_any_list_of_paths_and_numbers_is_read_back(tmp_path_factory, stems, top, gap, end):
    labels = {f"d/{stem}.png": number for number, stem in enumerate(stems)}
    text = top + "".join(f"{path}{gap}{number}{end}" for path, number in labels.items())
    folder = write_files(
        tmp_path_factory.mktemp("list"), dict.fromkeys(labels, png(0)) | {"t": text.encode()}
    )
    assert {
        row["path"]: row["label"] for row in rows_of(ip.from_images(folder, labels=folder / "t"))
    } == labels
