"""One reader for each file format, with its helpers. base.py has their common interface."""
