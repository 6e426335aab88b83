"""Query analysis: all that can be known of a query before the values of its literals are.

The result is the user's own text with holes for the tables, and for each such hole a `ScanRequest`:
the columns and the predicate that its scan needs. Start with `plan_cache.py`, the entry point, and
then `analyzer.py`, which walks DuckDB's syntax tree. `table_refs.py` has what the walk records, and
`scopes.py` traces a column to its table. The `query_block*` modules prepare the matching of
materialized views.
"""
