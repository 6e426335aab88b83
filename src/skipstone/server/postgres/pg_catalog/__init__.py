"""Answers the queries of `pg_catalog`, by which PostgreSQL's tools list and describe tables.

Such a query runs in a small DuckDB of its own (`database.py`), whose tables (`schema.sql`) are
filled from the definitions that the user may see (`contents.py`). It is first translated from
PostgreSQL's dialect (`dialect.py`). That DuckDB has nothing else, so no query of it can reveal
more.
"""
