"""A proxy process in front of the Flight server, which refuses messages that are too large.

PyArrow's server buffers a whole message, of any size, before it asks who is calling. gRPC aborts
the process if that allocation fails, and PyArrow has no option for a limit. So the server listens
on a private socket, and this relay on the public port. The relay terminates TLS, and forwards
HTTP/2 frames as they are. Each gRPC message starts with its length, so one that is too large is
refused unread.

As a separate process, the relay never waits for a query to release the GIL. It imports only the
standard library and, by relative imports, its own modules, so it starts at once and stays small.

Start with `connection.py`, which forwards the frames. `inspection.py` finds the sizes of messages,
and `budget.py` limits their total.
"""
