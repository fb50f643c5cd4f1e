"""Reading code that runs unchanged on `petastorm` and on `imgparquet.petastorm`."""

from importlib import import_module

import numpy as np


def plain(value):
    """Return a value and its NumPy types as built-ins, which compare with == and pickle across NumPy releases."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.type.__name__.rstrip("_"), value.shape, value.tolist()
    return value


def add_mean(row):
    return {**row, "mean": np.float32(row["image"].mean()), "id": row["id"] * 2}


def to_matrix(frame):
    frame["features"] = frame["features"].map(lambda values: values.reshape(1, 3).astype(np.float32))
    return frame.drop(columns="name")


def read_cases(package, folder):
    petastorm = import_module(package)
    p, unischema = (import_module(f"{package}.{name}") for name in ("predicates", "unischema"))
    theirs, summary, tabular = ((folder / name).as_uri() for name in ("petastorm", "summary", "plain"))
    in_order = {"shuffle_row_groups": False, "reader_pool_type": "dummy"}

    def rows(url=theirs, **options):
        with petastorm.make_reader(url, **in_order, **options) as reader:
            return plain(list(reader))

    def batches(url=tabular, **options):
        with petastorm.make_batch_reader(url, **in_order, **options) as reader:
            return plain(list(reader))

    def joined(**options):
        return [row_id for batch in batches(**options) for row_id in batch["id"][2]]

    mean = petastorm.TransformSpec(add_mean, [("mean", np.float32, (), False)], removed_fields=["image"])
    matrix = petastorm.TransformSpec(to_matrix, [("features", np.float32, (1, 3), False)], ["name"])
    either = [p.in_set([1, 2], "id"), p.in_negate(p.in_lambda(["id"], lambda i, n: i < n, 35))]
    return {
        "all": rows(),
        "summary_metadata": rows(summary),
        "fields": rows(schema_fields=[unischema.UnischemaField("id", np.int64, ()), "ima.*", "a"]),
        "epochs": rows(schema_fields=["id"], num_epochs=2),
        "shard": rows(schema_fields=["id"], cur_shard=1, shard_count=2),
        "filters": rows(filters=[("part", "=", "1")]),
        "partition_predicate": rows(predicate=p.in_set([0], "part")),
        "combined_predicates": rows(predicate=p.in_reduce(either, any)),
        "intersection": rows(predicate=p.in_intersection(["t1", "x"], "tags")),
        **{
            f"split_by_{name}": [
                rows(schema_fields=[name], predicate=p.in_pseudorandom_split([0.3, 0.5], part, name))
                for part in (0, 1)
            ]
            for name in ("id", "name", "raw", "large", "price")
        },
        "transform": rows(schema_fields=["id", "image"], transform_spec=mean),
        "batches": batches(),
        "batch_transform": batches(transform_spec=matrix),
        "batch_predicate": joined(predicate=p.in_lambda(["label"], lambda labels: labels.isin([0, 2]))),
        "list_of_files": batches([path.as_uri() for path in sorted(folder.glob("plain/*.parquet"))[1:]]),
    }
