"""Execution. The only user of DuckDB."""
