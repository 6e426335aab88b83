"""Utilities that know nothing of tables."""
