"""Versioned metadata."""
