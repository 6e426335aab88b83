"""Values to SQL."""
