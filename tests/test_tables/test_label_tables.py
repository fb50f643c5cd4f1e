import csv
import io
import json
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.input_files import build, class_names, png, rows_of, write_files

import imgparquet as ip
from imgparquet import errors

NAMES = ["a/007.png", "a/é.png", "b/9.png"]
CLEAN = "file,label\na/007.png,NA\na/é.png,cat\nb/9.png,cat\n"


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("tables") / "images", dict.fromkeys(NAMES, png(0)))


def labelled(images, table, name="labels.csv", **options):
    if isinstance(table, str | bytes):
        data = table.encode() if isinstance(table, str) else table
        table = write_files(images.parent, {name: data}) / name
    return ip.from_images(images, labels=table, shuffle=False, **options)


def column(source, name="label"):
    return [row[name] for row in rows_of(source)]


SAVED = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "carriage returns": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " "),
    "sep line": "sep=|\n" + CLEAN.replace(",", "|"),
    "padding": CLEAN.replace(",", " ,\xa0 ").replace("\n", " \n "),
    "padded quotes": 'file, label\n"a/007.png" , "NA" \n"a/é.png" ,cat\nb/9.png, "cat" ',
    "empty rows": "\n,\n" + CLEAN.replace("\n", "\n,\n\n"),
    "empty columns": "," + CLEAN.replace("\n", ",,\n,"),
    "title": "Labels, as of today\nPets,\n\n" + CLEAN,
    "title over unknown headers": "Pets;\nBild;Art\n007;NA\né;cat\n9;cat\n",
    "header case": CLEAN.replace("file,label", "File Name,LABEL"),
    "label first": "kind,which\nNA,007\ncat,é\ncat,9\n",
    "no header": CLEAN.partition("\n")[2],
    "no header or extensions": "007,NA\né,cat\n9,cat\n",
    "backslashes": CLEAN.replace("a/", ".\\a\\"),
    "longer paths": CLEAN.replace("\n", "\nC:\\data\\", 3),
    "names": CLEAN.replace("a/", "").replace("b/", ""),
    "stems": CLEAN.replace(".png", ""),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "joined files": CLEAN + CLEAN,
    "totals": CLEAN + "Total,3\n",
    "other zeros": CLEAN.replace("a/007.png", "7,dog\n007"),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_table_means_the_same_however_it_was_saved(images, text):
    rows = rows_of(labelled(images, text))
    assert [(row["path"], row["label"]) for row in rows] == list(zip(NAMES, [0, 1, 1], strict=True))
    assert list(rows[0]) == ["image", "path", "label"]


@pytest.mark.parametrize("kind", ["jsonl", "json", "parquet", "arrow", "pandas", "pandas index"])
def test_typed_tables_keep_their_other_columns(images, tmp_path, kind):
    table = pa.table(
        {
            "id": ["007", "é", "9"],
            "class": ["NA", "cat", "cat"],
            "note": ["x", None, "z"],
            "point": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32())),
        }
    )
    if kind == "parquet":
        pq.write_table(table, source := tmp_path / "labels.parquet")
    elif kind.startswith("json"):
        rows = table.to_pylist()
        source = json.dumps(rows) if kind == "json" else "\r\n\r\n".join(map(json.dumps, rows))
    elif kind == "arrow":
        source = table
    else:
        pytest.importorskip("pandas")
        source = table.to_pandas() if kind == "pandas" else table.to_pandas().set_index("id")
    ds = build(labelled(images, source, f"labels.{kind}"), tmp_path)
    assert class_names(ds) == dict(zip(NAMES, ["NA", "cat", "cat"], strict=True))
    assert [row["note"] for row in ds.reader()] == ["x", None, "z"]
    assert ds[:]["point"].tolist() == [[1, 2], [3, 4], [5, 6]]
    assert ds[:]["point"].dtype == (np.float64 if kind.startswith("json") else np.float32)


def test_integer_keys_match_padded_names(images):
    assert column(labelled(images, pa.table({"image_id": [9, 7], "label": [4, 2]}))) == [2, 4]


def test_images_without_a_label_and_rows_without_an_image_are_reported(images, tmp_path):
    with pytest.warns(errors.ImgParquetWarning, match="1 row of .*'ghost'"):
        ds = build(labelled(images, "id,label\nghost,bird\n007,cat\n9,\n"), tmp_path)
    assert class_names(ds) == {"a/007.png": "cat"}
    assert {entry["path"]: entry["reason"] for entry in ds.rejected()} == {
        "a/é.png": "the label table has no row for it",
        "b/9.png": "its label is blank in the table",
    }


def test_float_labels_are_targets_and_not_classes(images, tmp_path):
    with pytest.warns(errors.ImgParquetWarning):
        ds = build(labelled(images, "id;age\n007;1,5\né;NA\n9;2\n"), tmp_path)
    assert (ds[:]["label"].dtype, ds[:]["label"].tolist(), ds.classes) == (np.float64, [1.5, 2], None)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ("1|-2|+3", [1, -2, 3]),
        ("1|2.5|1e3", [1.0, 2.5, 1000.0]),
        ("1,5|−2,25|1.234,5", [1.5, -2.25, 1234.5]),
        ("1,234.5|1 000|2", [1234.5, 1000.0, 2.0]),
        ("(1.5)|2.5-|３．５", [-1.5, -2.5, 3.5]),
        ("1||n/a", [1, None, None]),
        ("1|#DIV/0!|2", [1, None, 2]),
        ("007|8|9", ["007", "8", "9"]),
        ("NA|EU|", ["NA", "EU", None]),
        ("TRUE|false|True", [True, False, True]),
        ("1|2|99999999999999999999", ["1", "2", "99999999999999999999"]),
    ],
)
def test_other_columns_get_the_type_that_loses_nothing(images, cells, values):
    lines = [f"{name};cat;{cell}" for name, cell in zip(NAMES, cells.split("|"), strict=True)]
    found = column(labelled(images, "\n".join(["file;label;x", *lines])), "x")
    assert [(type(value), value) for value in found] == [(type(value), value) for value in values]


def test_numbers_that_json_holds_as_text_are_still_targets(images):
    lines = [
        json.dumps({"id": name, "label": label})
        for name, label in zip(NAMES, [1.5, "2.5", "n/a"], strict=True)
    ]
    assert column(labelled(images, "\n".join(lines))) == [1.5, 2.5]


def test_likely_slips_are_pointed_out(images):
    with pytest.warns(errors.ImgParquetWarning) as caught:
        labelled(images, "id,label,x\n007,dog,1.5\né,Dog.,about 2\n9,ｄｏｇ,2.5\n").to_bag()
    classes, numbers = (str(warning.message) for warning in caught)
    assert "look alike are different classes: 'Dog.', 'dog', 'ｄｏｇ'" in classes
    assert "line 3: 'about 2' is no number" in numbers


def test_named_columns_win_and_a_taken_name_is_changed(images):
    text = "id,Path,Label,Breed\n9,007,x,b\n007,9,y,a\n"
    rows = rows_of(labelled(images, text, key_column="ID", label_column="breed"))
    assert [(row["path"], row["label"], row["table_Label"]) for row in rows] == [
        ("a/007.png", 0, "y"),
        ("b/9.png", 1, "x"),
    ]


def test_a_table_column_can_partition_without_many_files(images, tmp_path):
    text = "id,label,split\n007,a,train\né,b,val\n9,c,train\n"
    build(labelled(images, text), tmp_path, partition_by="split", num_files=1)
    assert sorted(file.parent.name for file in tmp_path.rglob("*.parquet")) == ["split=train", "split=val"]


def test_a_key_that_fits_two_images_is_an_error(tmp_path):
    images = write_files(tmp_path / "images", dict.fromkeys(["a/1.png", "b/1.png"], png(0)))
    with pytest.raises(errors.SourceError, match=r"line 2: the key '1' fits both 'a/1\.png' and 'b/1\.png'"):
        rows_of(labelled(images, "id,label\n1,cat\n"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "is empty"),
        ("file,label\n", "no rows"),
        ("file\n007\n", "only the column"),
        (CLEAN + "b/9.png,dog\n", "lines 4 and 5: .* rows that differ"),
        ("file,label\nx/b/9.png,a\ny/b/9.png,a\n", "lines 2 and 3: both"),
        (CLEAN + "x.png,a,b\n", "line 5: the row has 3 cells"),
        (CLEAN.replace("NA", '"NA'), "line 2: .*unclosed double quote"),
        (CLEAN.replace(",cat", ',"cat'), "line 3: .*unclosed double quote"),
        (CLEAN.encode("cp1252"), "line 3: this is not UTF-8"),
        (CLEAN.encode("utf-16")[:-1], "line 4: this is not UTF-8"),
        ("file,label,label\n007,a,b\n", "line 1: two columns"),
        ("file,age,breed\n007,1,b\n", "Give label_column as one of 'age', 'breed'"),
        ("file,label\nx.png,a\n", "No key in column 'file'"),
        ("file,label\n007,\n", "blank for every image"),
        ('file,label\n007,"1,234"\n', "line 2: .* decimals or thousands"),
        ("file,label\n007,1.5\né,2.5\n9,3.x\n", "line 4: the label '3.x' is not a number"),
        ('{"id": "007", "label": 1}\n{"id": ', "line 2: this is not valid JSON"),
        ('{"id": "007", "label": 1}\n\n[]', "line 3: expected an object"),
        ('{"id": "007", "label": [1, 2]}', "line 1: the label holds several values"),
        (b"PAR1\0\0\xff\xff\xff\x7fPAR1", "not a whole Parquet file"),
        (b"PK\3\4", "CSV UTF-8"),
        pytest.param("file,label" + ",x" * 30_000 + "\n007,a", "limit", id="too wide"),
    ],
)
def test_a_faulty_table_is_refused_with_its_name_and_the_place(images, data, message):
    with pytest.raises(errors.SourceError, match=message) as raised:
        rows_of(labelled(images, data))
    assert "labels.csv" in str(raised.value)


@given(
    notes=st.lists(
        st.text(st.sampled_from("ab1.é ,;|\t\"'\r\n\u2028\\")).map("<{}>".format), min_size=3, max_size=3
    ),
    numbers=st.lists(st.floats(allow_nan=False), min_size=3, max_size=3),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from(["", "My labels\r\n\r\n"]),
)
def test_whatever_a_csv_writer_wrote_is_read_back(images, notes, numbers, delimiter, quoting, title):
    text = io.StringIO()
    written = list(zip(NAMES, notes, numbers, strict=True))
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([("file", "note", "label"), *written])
    rows = rows_of(labelled(images, title + text.getvalue()))
    assert [(row["path"], row["note"], row["label"]) for row in rows] == written


@given(
    st.lists(
        st.sampled_from([*',;\t"\n\r {}[]:#', "x.png", "file", "label", "007", "9", "1,5", "sep=", CLEAN])
    )
)
def test_any_text_gives_rows_or_one_of_our_errors(images, pieces):
    try:
        rows = rows_of(labelled(images, "".join(pieces)))
    except errors.SourceError as error:
        assert "labels.csv" in str(error)
    else:
        assert {row["path"] for row in rows} <= set(NAMES)
