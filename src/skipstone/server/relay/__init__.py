"""The process between Flight's clients and its server, which refuses messages that are too large.

PyArrow's server holds a whole message, of any size, before it asks who is calling; gRPC aborts the
process if that allocation fails; and PyArrow has no option for a limit. So the server listens on a
private socket, and this relay on the public port. It ends TLS, and passes the frames of HTTP/2 on
as they are. Each gRPC message starts with its length, so one that is too large is refused unread.

As a process of its own, it waits for no query to release the GIL. It imports nothing but the
standard library and, relatively, its own modules, so it starts at once and stays small.
"""
