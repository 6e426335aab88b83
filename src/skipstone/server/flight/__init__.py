"""The Flight front end: Arrow Flight SQL, and the native protocol of Skipstone's own client.

Start with `flight_server.py`, which routes each RPC. `statements.py` runs Flight SQL's statements,
and `native_protocol.py` the calls of `skipstone.connect("grpc://...")`.
"""
