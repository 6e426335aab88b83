"""Encrypts files (`encryption.py`), and loads the root key of a lake (`root_keys.py`).

The keys in between, of accounts and tables, are stored in the catalog: see catalog/db/keyring.py.
"""
