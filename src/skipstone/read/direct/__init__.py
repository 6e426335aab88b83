"""Direct lookups: answers to small queries of a few common shapes, without DuckDB.

Start with `lookup.py`, which plans and runs one. `results.py` orders or aggregates its rows.
`plan/analysis/direct_shapes.py` defines the shapes, and `table/scan/row_finder.py` finds the rows.
"""
