"""Pruning: which cubes, files and blocks can hold a row that passes a filter.

    WHERE x < 5                              a predicate, from analysis
    InRanges(x, sort keys below 5)           predicate_binding.py makes a pruning condition
    the blocks whose minimum is below 5      zone_pruning.py tests it against zone maps
    those that no summary rules out          index_pruning.py probes the summary indexes

A zone map has the min/max statistics of cubes or blocks, as *sort keys*: integers or byte strings
that compare as the values do. Every step may keep too much, and never too little: DuckDB applies
the user's filter again. Start with `pruning_predicates.py`, which defines the conditions.
"""
