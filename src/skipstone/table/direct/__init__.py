"""Blocks and pages, in which a direct lookup finds rows without DuckDB.

`block_cache.py` decides which blocks are worth decoding, `blocks.py` searches one of them, and
`key_columns.py` has the sort keys that it searches. Of any other block, `paged_block.py` decodes
just a few pages. `scan/row_finder.py` searches a whole table: it calls `search.py` for each of the
blocks that `candidates.py` has chosen. `rows.py` takes the values of what is found.
"""
