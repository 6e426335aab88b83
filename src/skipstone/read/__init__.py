"""Plans a query and runs it."""
