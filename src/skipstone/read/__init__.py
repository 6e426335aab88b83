"""The read path: plans a query against a snapshot, and has DuckDB run it.

Start with `query_runner.py`. It drives `planner.py`, which makes a `scan_plan.py` for each table
reference. `dynamic/` prunes those scans further, `matviews/` substitutes materialized views, and
`reporting/` says what was read. `lookup_runner.py` has `direct/` answer small lookups instead.
The analysis and pruning that need no I/O are in `skipstone.plan`.
"""
