"""Index statements."""
