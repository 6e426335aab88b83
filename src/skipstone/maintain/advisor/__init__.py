"""The index and view advisor."""
