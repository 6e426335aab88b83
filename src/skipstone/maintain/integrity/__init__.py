"""Finds damage in a lake, and mends it. Start with `check.py`, and then `repair.py`."""
