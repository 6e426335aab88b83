"""Handlers of the statements on indexes, in DuckDB's syntax and in Hive's.

An index is a *copy* of the rows in another order, or a *summary* that only rules files and row
groups out. Start with `commands`. `definition` turns a statement into an `Index`, `show` reports on
indexes, and `hive_aggregate` has the one kind that is really a materialized view.
"""
