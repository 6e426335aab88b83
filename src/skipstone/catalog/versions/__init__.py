"""The versioned metadata: definitions, cubes, log entries, deletion vectors and the like.

Each *metadata entry* is a row that has the versions in which it was added and removed. Start with
`version_store.py`, which reads and writes those rows through `serialization.py`. `history.py` reads
earlier versions, and `snapshot_expiry.py` deletes them.
"""
