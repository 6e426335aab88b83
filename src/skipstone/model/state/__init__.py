"""The contents of a lake at one version, and the changes that lead to the next.

Start with `snapshot.py`, which ties the rest together. A table's rows are in `cube.py` and
`wal.py`, less those in `deletion_vectors.py`. `change.py` describes a commit. `name_resolution.py`
and `privileges.py` say what a name means, and who may use it.
"""
