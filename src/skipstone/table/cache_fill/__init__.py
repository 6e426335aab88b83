"""Fills the scan cache. Start with `filler.py`, which calls on `file_writer.py` for each layout."""
