"""Refreshes materialized views: `auto_refresh.py` decides when, and `refresh.py` does it.

A query's answer never depends on a refresh. Only its speed does.
"""
