"""Starts and stops the two front ends of a server: Flight SQL, and HTTP for the console.

Flight's clients connect to a relay process, which terminates TLS and forwards to the Flight server
on a private socket. The relay limits the size of messages, which PyArrow's server cannot do.
"""

from __future__ import annotations

import logging
import socket
import ssl
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from cheroot import wsgi
from cheroot.ssl.builtin import BuiltinSSLAdapter

from skipstone.common.network import is_loopback
from skipstone.errors import AccessError, OperationalError, ProgrammingError
from skipstone.server.console.app import LARGEST_REQUEST, make_app
from skipstone.server.flight.flight_server import FlightServer
from skipstone.server.relay_process import RelayProcess
from skipstone.server.service import Service

_log = logging.getLogger("skipstone.server")
_HTTP_THREADS = 64
_GRACE_SECONDS = 3


@dataclass(frozen=True)
class Address:
    """Where a server listens.

    Attributes:
        port: The port of Flight SQL. 0 picks any free port, as it does for `http_port`.
        tls: The PEM files of the certificate and of its private key.
    """

    host: str
    port: int
    http_port: int
    tls: tuple[Path, Path] | None

    def check(self) -> None:
        """Raise if the host is not loopback and there is no TLS, or if the TLS files are bad."""
        if self.tls is None and not is_loopback(self.host):
            raise AccessError(
                f"To listen on {self.host}, the server needs TLS: give --tls-cert and --tls-key."
            )
        if self.tls:
            try:
                ssl.create_default_context(ssl.Purpose.CLIENT_AUTH).load_cert_chain(*self.tls, "")
            except OSError as error:
                raise ProgrammingError(
                    f"TLS needs a certificate and its key, in PEM and with no passphrase: {error}"
                ) from None

    def with_port(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"


class _HttpServer(wsgi.Server):
    """The console's WSGI server, with limits on the size of a request."""

    max_request_header_size = 64 << 10
    # Without this, the server would read all of an oversized body that the console has refused.
    max_request_body_size = LARGEST_REQUEST

    def error_log(self, msg: str = "", level: int = 0, traceback: bool = False) -> None:
        """Log only errors, and not every client that hangs up or distrusts the certificate."""
        if level >= logging.ERROR:
            _log.error("A request to the console was cut short: %s", msg)


class Listeners:
    """The running front ends of a server. They accept connections as soon as this is made."""

    def __init__(self, service: Service, address: Address) -> None:
        tls = address.tls
        app = make_app(service, is_secure=tls is not None)
        self._http = _HttpServer(
            (address.host, address.http_port), app, _HTTP_THREADS, "skipstone",
            request_queue_size=socket.SOMAXCONN, shutdown_timeout=_GRACE_SECONDS,
        )  # fmt: skip
        if tls:
            self._http.ssl_adapter = BuiltinSSLAdapter(str(tls[0]), str(tls[1]))
        port = address.port
        try:
            with ExitStack() as stack:
                self._relay = RelayProcess(address.host, port, tls, service.limits.message_bytes)
                stack.callback(self._relay.close)
                self._flight = FlightServer(service, self._relay.path)
                port = address.http_port
                self._http.prepare()
                stack.pop_all()
        except (OSError, pa.ArrowException) as error:
            cause = getattr(error, "strerror", None) or error
            raise OperationalError(
                f"Cannot listen on {address.with_port(port)}: {cause}."
            ) from None
        self._relay.start()
        threading.Thread(target=self._http.serve, daemon=True).start()
        self.url = f"grpc{'+tls' * bool(tls)}://{address.with_port(self._relay.port)}"
        self.console_url = f"http{'s' * bool(tls)}://{address.with_port(self._http.bind_addr[1])}"

    def close(self) -> bool:
        """Stop both front ends. Return False if a stalled client still holds a call open."""
        stops = [
            threading.Thread(target=s, daemon=True)
            for s in (self._flight.shutdown, self._http.stop)
        ]
        for stop in stops:
            stop.start()
        for stop in stops:
            stop.join(_GRACE_SECONDS)
        self._relay.close()
        return not any(stop.is_alive() for stop in stops)
