"""Datasets that other tools wrote: Petastorm, Spark, Hugging Face, and plain Parquet."""
