"""Compaction: flushes the log into cubes, merges cubes, and brings indexes up to date.

A cube is what an LSM tree calls a sorted run. `policy.py` says what is due, and `jobs.py` turns
that into jobs. `compactor.py` runs and commits them, and `cube_builder.py` writes their files.
"""
