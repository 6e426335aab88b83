"""Tables that lie outside the lake: a folder of Parquet files, a Delta or an Iceberg table."""
