"""Runs SQL statements: from a script's text to each statement's result.

Start with `dispatch`, which parses a script and runs each statement in a transaction. `handlers`
maps each kind of statement to its handler, a function of `(context, statement, params)` that
returns a `StatementResult`. The handlers are in `queries`, `dml` (writing rows), `ddl`
(definitions), `admin` (operations) and `auth` (users and privileges). `context` holds what they run
in.
"""
