"""The Python API: connections, results and DB-API cursors.

Start with `connection.py`. A `Connection` checks its arguments, and passes each call to a backend:
`local.py` for a lake that is open in this process, or `remote.py` for one behind a server.
`flight_client.py` and `protocol.py` carry the remote calls.
"""
