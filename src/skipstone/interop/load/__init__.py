"""The file loader."""
