"""DuckDB's optimized plan, with no I/O."""
