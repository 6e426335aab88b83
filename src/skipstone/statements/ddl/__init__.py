"""Handlers of CREATE, ALTER and DROP, for tables, views, schemas and indexes.

A handler checks its statement, and gives the transaction a *pending operation*: a function from a
snapshot to a change. At the commit, that function runs again if others have committed meanwhile, so
it must check again whatever it relies on. `schemas` has the simplest examples, and `create_table`
is the place to go next.
"""
