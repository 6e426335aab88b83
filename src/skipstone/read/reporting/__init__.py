"""What a query read."""
