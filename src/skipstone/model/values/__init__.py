"""SQL types, and the statistics on their values that pruning uses.

`types.py` describes a type. `sort_keys.py` encodes its values so that they can be compared without
DuckDB, and `zone_maps.py` holds the minima and maxima of those keys.
"""
