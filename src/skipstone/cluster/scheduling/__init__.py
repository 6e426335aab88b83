"""Running stages."""
