"""The catalog's part in rotating encryption keys.

Start with `rotation.py`, which retires and destroys keys. `rekey_leases.py` keeps a key from being
destroyed while REKEY writes files under it.
"""
