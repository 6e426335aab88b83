"""Starts and stops one worker's front ends: Flight SQL, PostgreSQL's protocol, and the console.

Flight's clients connect to a relay process, which terminates TLS and forwards to a worker's private
socket. The relay limits the size of messages, which PyArrow's server cannot do.
"""

from __future__ import annotations

import logging
import socket
import threading
from collections.abc import Callable

from cheroot import wsgi
from cheroot.ssl.builtin import BuiltinSSLAdapter

from skipstone.server.console.app import LARGEST_REQUEST, make_app
from skipstone.server.flight.flight_server import FlightServer
from skipstone.server.ports import Address
from skipstone.server.postgres.listener import PostgresListener
from skipstone.server.service import Service
from skipstone.server.supervisor import WorkerSetup

_log = logging.getLogger("skipstone.server")
_HTTP_THREADS = 64
_GRACE_SECONDS = 3


class _HttpServer(wsgi.Server):
    """The console's WSGI server, on an inherited socket, with limits on the size of a request."""

    max_request_header_size = 64 << 10
    # Without this, the server would read all of an oversized body that the console has refused.
    max_request_body_size = LARGEST_REQUEST

    def __init__(self, service: Service, address: Address, listener: socket.socket) -> None:
        super().__init__(
            listener.getsockname()[:2], make_app(service, is_secure=address.tls is not None),
            _HTTP_THREADS, "skipstone", request_queue_size=socket.SOMAXCONN,
            shutdown_timeout=_GRACE_SECONDS,
        )  # fmt: skip
        self._listener = listener
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if address.tls:
            self.ssl_adapter = BuiltinSSLAdapter(*map(str, address.tls))

    def bind(self, *_: object) -> socket.socket:
        self.socket = self._listener
        return self._listener

    def error_log(self, msg: str = "", level: int = 0, traceback: bool = False) -> None:
        """Log only errors, and not every client that hangs up or distrusts the certificate."""
        if level >= logging.ERROR:
            _log.error("A request to the console was cut short: %s", msg)


class Listeners:
    """The running front ends of a worker. They accept connections as soon as this is made."""

    def __init__(self, service: Service, setup: WorkerSetup) -> None:
        self._stops: list[Callable[[], object]] = [FlightServer(service).shutdown]
        if sockets := [socket.socket(fileno=each) for each in setup.pg_sockets]:
            self._stops.append(
                PostgresListener(service, sockets, setup.address.tls_context()).close
            )
        if setup.http_socket is not None:
            http = _HttpServer(service, setup.address, socket.socket(fileno=setup.http_socket))
            http.prepare()
            threading.Thread(target=http.serve, daemon=True).start()
            self._stops.append(http.stop)

    def close(self) -> None:
        """Stop the front ends, without waiting long for a stalled client."""
        stops = [threading.Thread(target=each, daemon=True) for each in self._stops]
        for stop in stops:
            stop.start()
        for stop in stops:
            stop.join(_GRACE_SECONDS)
