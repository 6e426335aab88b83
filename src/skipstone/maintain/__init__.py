"""Maintenance: work that makes a lake faster, smaller or safer, and changes no query's answer.

That holds whenever the work runs, and wherever it is killed.

- `compaction/` flushes the log, merges cubes and builds indexes. Start there.
- `matviews/` refreshes materialized views.
- `advisor/` proposes indexes and views for the recorded queries.
- `vacuum.py` deletes unneeded files, `check.py` looks for damage, `rekey.py` replaces encryption
  keys, and `iceberg_metadata.py` writes the metadata of published tables.
"""
