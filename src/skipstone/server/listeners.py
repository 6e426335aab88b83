"""Starts and stops the two listeners of a server."""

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
from skipstone.server.flight.flight_server import Endpoint
from skipstone.server.relay_process import RelayProcess
from skipstone.server.service import Service

_log = logging.getLogger("skipstone.server")
_HTTP_THREADS = 64
_PARTING_SECONDS = 3


@dataclass(frozen=True)
class Address:
    """A port of 0 is any that is free. `tls` has the files of a certificate and of its key."""

    host: str
    port: int
    http_port: int
    tls: tuple[Path, Path] | None

    def check(self) -> None:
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


class _Http(wsgi.Server):
    max_request_header_size = 64 << 10
    max_request_body_size = LARGEST_REQUEST  # or it would read a body that no page wants, whole

    def error_log(self, msg: str = "", level: int = 0, traceback: bool = False) -> None:
        """Not of each client that hangs up, or does not trust the certificate."""
        if level >= logging.ERROR:
            _log.error("A request to the console was cut short: %s", msg)


class Listeners:
    def __init__(self, service: Service, address: Address) -> None:
        tls = address.tls
        app = make_app(service, is_secure=tls is not None)
        self._http = _Http(
            (address.host, address.http_port), app, _HTTP_THREADS, "skipstone",
            request_queue_size=socket.SOMAXCONN, shutdown_timeout=_PARTING_SECONDS,
        )  # fmt: skip
        if tls:
            self._http.ssl_adapter = BuiltinSSLAdapter(str(tls[0]), str(tls[1]))
        port = address.port
        try:
            with ExitStack() as stack:
                self._front = RelayProcess(address.host, port, tls, service.limits.message_bytes)
                stack.callback(self._front.close)
                self._flight = Endpoint(service, self._front.path)
                port = address.http_port
                self._http.prepare()
                stack.pop_all()
        except (OSError, pa.ArrowException) as error:
            cause = getattr(error, "strerror", None) or error
            raise OperationalError(
                f"Cannot listen on {address.with_port(port)}: {cause}."
            ) from None
        self._front.start()
        threading.Thread(target=self._http.serve, daemon=True).start()
        self.url = f"grpc{'+tls' * bool(tls)}://{address.with_port(self._front.port)}"
        self.console_url = f"http{'s' * bool(tls)}://{address.with_port(self._http.bind_addr[1])}"

    def close(self) -> bool:
        """False if a client that does not read is still holding a call open."""
        stops = [
            threading.Thread(target=s, daemon=True)
            for s in (self._flight.shutdown, self._http.stop)
        ]
        for stop in stops:
            stop.start()
        for stop in stops:
            stop.join(_PARTING_SECONDS)
        self._front.close()
        return not any(stop.is_alive() for stop in stops)
