"""Writes out the lake's macros, types and sequences in a statement's text, before it is planned.

`expander.py` is the entry point.
"""
