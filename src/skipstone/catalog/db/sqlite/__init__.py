"""A catalog in a SQLite file, which the processes of one host share.

Start with `driver.py`. The other modules guard against the ways in which SQLite can lose commits in
silence: dropped file locks (`handle.py`, `locks.py`), a second host (`host_claim.py`), and a
damaged write-ahead log (`wal_check.py`).
"""
