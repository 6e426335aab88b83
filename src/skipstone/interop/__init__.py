"""Data that other programs have written or will read.

`load` reads files, `frames` reads and makes Python's data frames, `external` follows tables that
lie outside the lake, and `publishing` offers the lake's tables as Iceberg.
"""
