"""Proxies on loopback between Skipstone and a server, which count, delay and break traffic."""

import http.client
import socket
import threading
import time
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Request(NamedTuple):
    """An HTTP request that `S3Proxy` has answered. `bytes` is the size of the reply's body."""

    method: str
    path: str
    bytes: int
    started: float
    ended: float


def in_sequence(requests):
    """Return the length of the longest chain of requests that do not overlap in time.

    That is the number of round trips that the client waited for. Ten parallel requests count as
    one.
    """
    count, free_at = 0, 0.0
    for request in sorted(requests, key=lambda each: each.ended):
        if request.started >= free_at:
            count, free_at = count + 1, request.ended
    return count


class S3Proxy:
    """An HTTP proxy in front of the S3 server at `port`.

    Attributes:
        requests: The requests answered so far.
        delay: Seconds to wait before each request is served.
        fault: A function that is called with each request's handler, which has `command` and
            `path`. It returns None to pass the request on, an HTTP status to refuse it with, or a
            way to close the connection: "drop" before the request has had its effect, "lose"
            afterwards with no reply, or "cut" in the middle of the reply.
    """

    def __init__(self, port, delay=0.0):
        self.requests, self.fault, self.delay = [], lambda request: None, delay
        handler = type("Handler", (_Handler,), {"proxy": self, "port": port})
        self._server = _Server(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """Print nothing, since tests kill clients in the middle of requests."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        started, fault = time.monotonic(), self.proxy.fault(self)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(self.proxy.delay)
        if isinstance(fault, int):
            # As S3 does, a refusal quotes what it was sent.
            status, reply = fault, f"<Error><Code>Fault</Code>{self.headers}</Error>".encode()
            headers = [("Content-Length", str(len(reply)))]
        elif fault != "drop":
            with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as server:
                server.request(self.command, self.path, body, dict(self.headers))
                response = server.getresponse()
                status, headers, reply = response.status, response.getheaders(), response.read()
        self.close_connection = isinstance(fault, str)
        if fault in ("drop", "lose"):
            return
        request = Request(self.command, self.path, len(reply), started, time.monotonic())
        self.proxy.requests.append(request)
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() != "connection":
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply[: len(reply) // 2] if fault == "cut" else reply)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass


class TcpProxy:
    """A TCP proxy in front of the server at `port`, such as PostgreSQL.

    Attributes:
        round_trips: How often a client has sent its first data, or more after an answer.
        fault: A function that is called with the bytes of each message of a client. It returns None
            to pass them on, or a way to close the client's connection: "drop" before the server
            gets the message, "lose" so that the server gets it but the reply is lost, or "hang" so
            that the server neither gets it nor notices that the client is gone.
    """

    def __init__(self, port):
        self.fault, self.round_trips = lambda data: None, 0
        self._listener, self._target = socket.create_server(("127.0.0.1", 0)), port
        self.port = self._listener.getsockname()[1]
        self._sockets = [self._listener]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        _close(*self._sockets)

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                try:
                    server = socket.create_connection(("127.0.0.1", self._target))
                except OSError:
                    _close(client)
                    continue
                self._sockets += client, server
                state = {"is_answered": True, "hangs": False}
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for pump in (self._forward_requests, self._forward_replies):
                    threading.Thread(target=pump, args=(client, server, state), daemon=True).start()

    def _forward_requests(self, client, server, state):
        with suppress(OSError):
            while data := client.recv(1 << 20):
                self.round_trips += state["is_answered"]
                state["is_answered"] = False
                if fault := self.fault(data):
                    state["hangs"] = True
                    _close(client)
                if fault == "hang":
                    return
                if fault != "drop":
                    server.sendall(data)
                if fault == "lose":
                    time.sleep(0.05)
        _close(client, server)

    def _forward_replies(self, client, server, state):
        with suppress(OSError):
            while data := server.recv(1 << 20):
                state["is_answered"] = True
                if not state["hangs"]:
                    client.sendall(data)
        _close(client, server)


def _close(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()
