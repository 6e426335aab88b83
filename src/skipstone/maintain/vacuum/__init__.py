"""Frees the space that no retained version needs. Start with `vacuum.py`."""
