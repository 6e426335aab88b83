"""View matching."""
