"""Records that are in no version."""
