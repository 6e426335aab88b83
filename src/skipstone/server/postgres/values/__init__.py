"""Converts values to and from PostgreSQL's types, in its text and binary formats.

`pg_types.py` says which type stands for which of DuckDB's. A large result is encoded by SQL
(`encoding_sql.py`), and framed by Arrow (`row_messages.py`). A query in DuckDB would take longer
than a whole lookup, so a few simple values are encoded in Python (`encoders.py`), to the same
bytes. `decoders.py` reads what a client sends.
"""
