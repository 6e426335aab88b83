"""SQL that reads rows."""
