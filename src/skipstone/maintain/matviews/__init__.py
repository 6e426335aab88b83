"""Refreshing materialized views."""
