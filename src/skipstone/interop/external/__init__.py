"""External tables: Parquet folders, Delta tables and Iceberg tables that others write.

Such a table's *source* is listed by the module of its format. source_diff.py turns the difference
between that listing and the catalog into an ordinary change, so that indexes treat the table as any
other. Start with sources.py.
"""
