"""What a query needs, and which files can hold it. No I/O."""
