"""Users, roles and privileges: the statements that manage them, and the checks on remote users.

A *remote user* has logged in to a server. A local connection belongs to the lake's owner, whom
nothing limits: there `context.privileges` is None, and no check runs.

Start with `permissions`, which has the rule for each kind of statement. It calls
`function_allowlist` and `name_hijacking`. `accounts` and `grants` are handlers. SELECT on a table
is checked elsewhere, by `read/visibility.py`.
"""
