"""The front end that speaks version 3.0 of PostgreSQL's protocol. The SQL stays DuckDB's.

Start with `connection.py`, which answers one client's messages, and `runner.py`, which runs its
statements on a `ServerSession`. `listener.py` and `startup.py` come before those. `values/`
converts to and from PostgreSQL's types, and `pg_catalog/` answers the queries by which tools list
tables.
"""
