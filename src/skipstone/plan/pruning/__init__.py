"""Which files and row groups can match."""
