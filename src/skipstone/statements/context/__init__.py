"""The state that a statement runs in, from the connection down to one transaction.

`connection_state` holds what all of a connection's transactions share. `transaction_scope` begins,
commits and retries transactions. `transaction_context` is one transaction as a handler sees it, and
is the place to start reading. `temp_undo` rolls back changes to temporary tables.
"""
