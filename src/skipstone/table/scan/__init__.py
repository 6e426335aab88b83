"""Writes the SQL that reads a table's live rows from chosen files and from the log.

Start with `scanner.py`. `delete_filter.py` writes its conditions that hide deleted rows.
`row_finder.py` finds a few rows by their keys without any SQL.
"""
