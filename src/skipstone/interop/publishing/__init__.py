"""A table's rows as a snapshot of Iceberg, over its own files wherever those will do."""
