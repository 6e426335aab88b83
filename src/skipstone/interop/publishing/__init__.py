"""Publishes a table as an Iceberg snapshot, over its own files wherever those will do.

Start with snapshot.py.
"""
