"""Distributed queries."""
