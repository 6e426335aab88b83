"""Dynamic pruning: narrows a scan by probe queries, which are small and run while planning.

`join_filters.py` prunes by the keys of a join's small side, and `topk.py` for a LIMIT.
`metadata_aggregates.py` answers count(*), min and max from statistics. None of them changes the
answer, so they can be combined.
"""
