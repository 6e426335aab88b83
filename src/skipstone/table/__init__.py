"""A table's rows in storage: the files' format, and how they are scanned, cached and written.

Start with `lake.py`, which ties a catalog to its files. `scan/` writes the SQL that reads rows,
`direct/` keeps blocks for lookups, `writer/` writes cubes, and `upsert/` resolves primary keys.
`format/` knows the files, and `caches/` holds parts of them in memory.
Nothing here plans a query or commits a change.
"""
