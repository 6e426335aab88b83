"""Temporary space."""
