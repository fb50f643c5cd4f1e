"""Datasets that other tools wrote: Petastorm, Spark, Hugging Face, and plain Parquet."""

from imgparquet._interop.opening import foreign_snapshot

__all__ = ["foreign_snapshot"]
