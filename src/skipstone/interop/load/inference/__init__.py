"""Types from text."""
