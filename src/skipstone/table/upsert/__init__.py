"""Primary keys: decides what becomes of rows that share a key.

Start with `merge_policy.py`, which states the rules. `key_resolution.py` finds the rows to which
they apply, and `merge_sql.py` combines rows column by column. `skipstone.write.upsert` drives them.
"""
