"""Reads materialized views in place of the tables that a query names.

Start with `query_rewrite.py`, which picks a view by cost. `registry.py` says what each view stores
and how stale it is. A stale view still gives the right answer: `delta_queries.py` writes the SQL
for the changes since its refresh, and `delta_cache.py` caches the result.
"""
