"""Where a server listens, and the sockets that all its processes inherit."""

from __future__ import annotations

import errno
import socket
import ssl
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from skipstone.common.network import is_loopback
from skipstone.errors import AccessError, OperationalError, ProgrammingError


@dataclass(frozen=True)
class Address:
    """Where a server listens. The port 0 picks any free one.

    Attributes:
        port: The port of Flight SQL.
        pg_port: The port of PostgreSQL's protocol, or None for none.
        tls: The PEM files of the certificate and of its private key.
    """

    host: str
    port: int
    http_port: int
    pg_port: int | None
    tls: tuple[Path, Path] | None

    def check(self) -> None:
        """Raise if the host is not loopback and there is no TLS, or if the TLS files are bad."""
        if self.tls is None and not is_loopback(self.host):
            raise AccessError(
                f"To listen on {self.host}, the server needs TLS: give --tls-cert and --tls-key."
            )
        self.tls_context()

    def tls_context(self) -> ssl.SSLContext | None:
        if self.tls is None:
            return None
        try:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(*self.tls, "")
        except OSError as error:
            raise ProgrammingError(
                f"TLS needs a certificate and its key, in PEM and with no passphrase: {error}"
            ) from None
        return context

    def with_port(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"

    def listen(self, port: int) -> list[socket.socket]:
        """Return a listening socket for each local address of the host, all on the same port."""
        try:
            return _listen(self.host, port)
        except OSError as error:
            cause = error.strerror or error
            raise OperationalError(f"Cannot listen on {self.with_port(port)}: {cause}.") from None


def _listen(host: str, port: int) -> list[socket.socket]:
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys((family, address) for family, *_, address in found))
    sockets: list[socket.socket] = []
    with ExitStack() as stack:
        for family, address in addresses:
            try:
                listener = socket.create_server(
                    (address[0], port, *address[2:]), family=family, backlog=socket.SOMAXCONN,
                    dualstack_ipv6=host == "::",
                )  # fmt: skip
            except OSError as error:
                if error.errno == errno.EADDRINUSE or (not sockets and address == addresses[-1][1]):
                    raise
                continue
            sockets.append(stack.enter_context(listener))
            port = listener.getsockname()[1]
        stack.pop_all()
    return sockets
