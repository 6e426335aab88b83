"""The transactional record of what the lake holds at each version, in SQLite or PostgreSQL.

Start with `catalog.py`, which gives snapshots and makes commits. `versions/` stores the versioned
metadata, `admin/` the records that are not versioned, and `keys/` rotates encryption keys. All of
them use `db/`, which has the tables and the connections. No other package imports SQLAlchemy.
"""
