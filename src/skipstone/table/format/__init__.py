"""The format of a cube's files: Parquet data files, their statistics, and manifests.

Start with `manifest.py`. `footers.py` reads the statistics that go into a manifest, and
`read_sql.py` writes the SQL that reads data files.
"""
