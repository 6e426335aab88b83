"""The catalog's records that are not versioned, so that a change to one applies at once.

Each module stores one kind: accounts, users and grants (`principals.py`), leases, warehouses, query
history, and usage. `passwords.py` hashes the users' passwords.
"""
