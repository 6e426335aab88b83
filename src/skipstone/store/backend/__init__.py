"""Stores and reads bytes, on a local disk or in S3. It knows nothing of tables or encryption.

Start with `base.py`, the interface for a lake's own files, which `disk.py` and `s3.py` implement.
`external_files.py` reads files that the lake does not own. A read from S3 goes through
`cached_reader.py`, to `disk_cache.py` or else `s3_client.py`.
"""
