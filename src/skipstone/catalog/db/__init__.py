"""The database under the catalog."""
