"""Generates the SQL that Skipstone gives to DuckDB. These functions return text, and run nothing.

`storage_encoding.py` converts each type to and from its form in Parquet; start there.
`projection.py`, `key_expressions.py` and `partition_expressions.py` build on it, for scans and
writes. `ddl.py` prints definitions. The other modules keep values intact on their way out, to files
and data frames.
"""
