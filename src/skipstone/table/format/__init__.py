"""Parquet files and manifests."""
