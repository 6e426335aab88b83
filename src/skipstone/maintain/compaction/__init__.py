"""Flushes, merges and index builds."""
