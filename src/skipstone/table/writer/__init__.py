"""Writes cubes. `cube_writer.py` makes the files, and `sort_order.py` gives their order."""
