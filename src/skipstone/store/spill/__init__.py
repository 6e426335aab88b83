"""Temporary files that can be encrypted, and can overflow from the local disk into S3.

Start with `scratch_files.py`, which makes files out of the space that `allocator.py` hands out.
"""
