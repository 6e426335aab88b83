"""Transactions, and the rows that they add."""
