"""Readers for delimited text, Parquet files and workbooks. No module here imports JAX."""
