"""The lake's files."""
