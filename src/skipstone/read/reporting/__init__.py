"""Reports of what queries read.

`scan_stats.py` has the counts for one table reference, and `explain.py` words them for EXPLAIN.
`query_log.py` adds them up for the query history.
"""
