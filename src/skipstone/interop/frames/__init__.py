"""Python's data."""
