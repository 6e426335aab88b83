"""The SQL database under the catalog: its tables, connections and transactions.

Start with `schema.py` for the tables, and `database.py` for how they are used. `connection.py` is
the interface that `sqlite/` and `postgres.py` implement. `bootstrap.py` opens or creates a catalog,
and `keyring.py` encrypts its rows.
"""
