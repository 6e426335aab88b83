"""The scan cache: often scanned data files, kept on a local disk in DuckDB's own format.

DuckDB scans its own format about twice as fast as Parquet, and has statistics of it for ordering
joins. Data files never change, so nothing here goes stale.

Start with `cache_file.py`. `cache.py` finds and removes such files, and `cached_scans.py` writes
the SQL that reads them. `demand.py` decides what is worth caching. `cache_fill/`, beside
this package, does the filling.
"""
