"""Runs beside the real Petastorm and Spark: `python spark_job.py FOLDER`. One job, since a JVM starts slowly.

It writes datasets into FOLDER/theirs, reads those in FOLDER/ours, FOLDER/partitioned and FOLDER/exported,
and pickles what it saw.
"""

import datetime
import pickle
import sys
from decimal import Decimal
from itertools import product
from pathlib import Path

import numpy as np
import petastorm
from petastorm import codecs
from petastorm.etl.dataset_metadata import materialize_dataset
from petastorm.unischema import Unischema, UnischemaField, dict_to_spark_row
from pyspark.ml.image import ImageSchema
from pyspark.ml.linalg import Vectors
from pyspark.sql import SparkSession, types
from reading_cases import plain, read_cases

FIELDS = [
    UnischemaField("id", np.int64, (), codecs.ScalarCodec(types.LongType()), False),
    UnischemaField("part", np.int32, (), codecs.ScalarCodec(types.IntegerType()), False),
    UnischemaField("name", np.str_, (), codecs.ScalarCodec(types.StringType()), False),
    UnischemaField("raw", np.string_, (), codecs.ScalarCodec(types.StringType()), False),
    UnischemaField("small", np.uint8, (), None, False),
    UnischemaField("large", np.float32, (), codecs.ScalarCodec(types.DoubleType()), False),
    UnischemaField("maybe", np.int16, (), codecs.ScalarCodec(types.ShortType()), True),
    UnischemaField("price", Decimal, (), codecs.ScalarCodec(types.DecimalType(10, 2)), False),
    UnischemaField("image", np.uint8, (4, 5, 3), codecs.CompressedImageCodec("png"), False),
    UnischemaField("any_size", np.float64, (0, 2), codecs.CompressedNdarrayCodec(), False),
    UnischemaField("tags", np.str_, (None,), codecs.NdarrayCodec(), False),
]


def make_row(i):
    rng = np.random.default_rng(i)
    values = [i, i % 2, f"né {i}", f"r{i}", 200 + i, 1.5e7 * i, i if i % 3 else None, Decimal(i) / 4]
    values += [
        rng.integers(0, 256, (4, 5, 3), np.uint8),
        rng.random((i % 3, 2)),
        np.array(["a", f"t{i % 4}"]),
    ]
    return {field.name: values[number] for number, field in enumerate(FIELDS)}


def write_theirs(spark, folder):
    schema = Unischema("Theirs", FIELDS)
    rows = [dict_to_spark_row(schema, make_row(i)) for i in range(40)]
    frame = spark.createDataFrame(rows, schema.as_spark_schema())
    for name, summary in (("petastorm", False), ("summary", True)):
        with materialize_dataset(spark, (folder / name).as_uri(), schema, use_summary_metadata=summary):
            frame.write.partitionBy("part").parquet((folder / name).as_uri())

    rows = [(i, f"n{i}", [i / 2, 1.0, 2.0], i % 3) for i in range(40)]
    frame = spark.createDataFrame(rows, "id long, name string, features array<double>, label int")
    frame.write.parquet((folder / "plain").as_uri())

    rows = [
        (i, Vectors.dense([i, 0, 2]), Vectors.sparse(3, {i % 3: 1.0} if i else {}), moment, place)
        for i, place in enumerate(["a/b c", None, "é=1", "a/b c"])
        for moment in [datetime.datetime(2020, 1, 1 + i, tzinfo=datetime.UTC)]
    ]
    rows = [(*row, row[1 + row[0] % 2]) for row in rows]
    frame = spark.createDataFrame(rows, ["id", "dense", "sparse", "moment", "place", "mixed"])
    frame.write.partitionBy("place").parquet((folder / "vectors").as_uri())


def write_times(spark, folder):
    """Write far dates in each of Spark's forms, and return the text that it shows for them."""
    moments = [
        "9999-12-31 23:59:59.999999",
        "0001-01-01",
        "1500-03-01 12:00:00",
        "2024-01-02 03:04:05.123456",
    ]
    rows = ", ".join([*(f"(timestamp'{moment}')" for moment in moments), "(null)"])
    columns = "t, array(t) list, named_struct('t', t) inner, cast(t as date) day"
    frame, shown = spark.sql(f"select {columns} from values {rows} as times(t)").coalesce(1), {}
    for kind, calendar in product(["INT96", "TIMESTAMP_MICROS"], ["CORRECTED", "LEGACY"]):
        spark.conf.set("spark.sql.parquet.outputTimestampType", kind)
        for setting in ("int96RebaseModeInWrite", "datetimeRebaseModeInWrite"):
            spark.conf.set(f"spark.sql.parquet.{setting}", calendar)
        url = (folder / f"{kind}-{calendar}").as_uri()
        frame.write.parquet(url)
        texts = spark.read.parquet(url).selectExpr("string(t)", "string(day)").collect()
        shown[f"{kind}-{calendar}"] = [tuple(row) for row in texts]
    return shown


def read_exported(spark, path):
    frame = spark.read.parquet(path.as_uri())
    rows = [{**row.asDict(True), "bgr": ImageSchema.toNDArray(row.image)} for row in frame.collect()]
    is_sparks_schema = (
        frame.schema["image"].dataType.simpleString() == ImageSchema.columnSchema.simpleString()
    )
    return {"is_sparks_schema": is_sparks_schema, "rows": plain(rows), "modes": ImageSchema.ocvTypes}


def main(folder):
    builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
    for key in ("spark.driver.host", "spark.driver.bindAddress"):
        builder = builder.config(key, "127.0.0.1")
    spark = builder.config("spark.sql.warehouse.dir", str(folder / "warehouse")).getOrCreate()
    write_theirs(spark, folder / "theirs")
    seen = {"cases": read_cases("petastorm", folder / "theirs"), "ours": {}, "counts": {}, "exported": {}}
    for path in (folder / "ours").iterdir():
        with petastorm.make_reader(path.as_uri(), reader_pool_type="dummy") as reader:
            seen["ours"][path.name] = plain(list(reader))
        seen["counts"][path.name] = spark.read.parquet(path.as_uri()).select("id").count()
    for path in (folder / "exported").iterdir():
        seen["exported"][path.name] = read_exported(spark, path)
    seen["partitioned"] = {
        path.name: [row.asDict() for row in spark.read.parquet(path.as_uri()).orderBy("id").collect()]
        for path in (folder / "partitioned").iterdir()
    }
    spark.conf.set("spark.sql.session.timeZone", "UTC")
    seen["times"] = write_times(spark, folder / "theirs")
    spark.stop()
    (folder / "seen.pickle").write_bytes(pickle.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
