"""Runs SQL in DuckDB. No other package imports DuckDB.

Start with `engine.py`, which owns one connection's DuckDB instance and lends its cursors
(`cursor.py`). `results.py` holds what a query returns, and `error_translation.py` turns DuckDB's
errors into Skipstone's. `shadow_catalog.py` tells DuckDB which tables and views the lake has, and
`filesystem.py` lets it read files that are encrypted or in S3.
"""
