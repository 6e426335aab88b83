"""The objects that users create, as plain values.

Start with `definitions.py`: schemas, tables, views and indexes, which are versioned with the lake.
`partitions.py` and `hive_index_tables.py` derive values from those. The other modules hold records
that the catalog keeps outside the versions: warehouses (pools of workers), tables' publications as
Iceberg, and query statistics.
"""
