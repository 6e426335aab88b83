"""Data frames, Arrow data and lists of dicts, on their way into and out of SQL.

Start with dataframes.py.
"""
