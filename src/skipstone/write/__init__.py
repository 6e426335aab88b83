"""Appends and commits."""
