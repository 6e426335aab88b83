"""DuckDB's optimized plan as a tree of operators. Nothing here does I/O.

`operators.py` defines the tree, and `plan_parser.py` builds it from the SQL that DuckDB exports.
"""
