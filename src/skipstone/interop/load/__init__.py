"""The loader for CSV, JSON, Parquet and xlsx files. Start with loader.py.

A load has four steps: input_files.py finds and unpacks the files; a reader in `formats` gives their
rows, with text still untyped; column_types.py chooses the casts; and after a failure, rejects.py
names the bad line or sets it aside.
"""
