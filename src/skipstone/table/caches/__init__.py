"""In-memory caches of files and log entries. Those never change, so nothing here goes stale.

`memtable.py` holds the log's rows. `delete_positions.py` and `point_lookup.py` narrow scans,
`primary_key_cache.py` serves upserts, `row_cache.py` serves view maintenance, and
`summary_files.py` serves pruning.
"""
