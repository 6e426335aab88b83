"""The start of a connection: TLS, the startup message, and the login."""

from __future__ import annotations

import re
import ssl
from typing import NamedTuple

from skipstone.common.identifiers import CATALOG, fold_case
from skipstone.server.postgres.messages import INT32, Channel, message, string
from skipstone.server.postgres.sqlstates import (
    FEATURE_NOT_SUPPORTED,
    PROTOCOL_VIOLATION,
    FatalError,
)
from skipstone.server.service import Service
from skipstone.server.session import ServerSession

CANCEL_REQUEST = 80877102

_SSL_REQUEST, _GSS_REQUEST = 80877103, 80877104
_MAJOR_VERSION = 3
_AUTHENTICATED, _CLEARTEXT_PASSWORD = 0, 3
_OPTION = re.compile(r"(?:-c\s*|--)([\w.-]+)=((?:\\.|[^\s\\])*)")


class CancelRequest(NamedTuple):
    """A request to cancel the statement of the connection that was given this key."""

    key: bytes


def read_startup(channel: Channel, tls: ssl.SSLContext | None) -> dict[str, str] | CancelRequest:
    """Agree on TLS and on the protocol's version, and return the client's parameters."""
    offers = {_SSL_REQUEST, _GSS_REQUEST}
    while (code := (body := channel.receive(type_bytes=0)[1]).number(INT32)) in offers:
        offers.remove(code)
        accepts = tls is not None and code == _SSL_REQUEST
        channel.send(b"S" if accepts else b"N")
        channel.flush()
        if tls and accepts:
            if channel.has_input:  # which a third party may have put before the handshake
                raise FatalError(PROTOCOL_VIOLATION, "Data came before the TLS handshake.")
            channel.socket = tls.wrap_socket(
                channel.socket, server_side=True, do_handshake_on_connect=False
            )
            channel.socket.do_handshake()
    if code == CANCEL_REQUEST:
        return CancelRequest(body.take(8))
    if code >> 16 != _MAJOR_VERSION:
        raise FatalError(FEATURE_NOT_SUPPORTED, "The server speaks version 3 of the protocol.")
    if tls and not isinstance(channel.socket, ssl.SSLSocket):
        raise FatalError("28000", "The server needs TLS. Connect with sslmode=verify-full.")
    parameters = {fold_case(name): body.string() for name in iter(body.string, "")}
    unknown = [name for name in parameters if name.startswith("_pq_.")]
    if code & 0xFFFF or unknown:
        version, count = INT32.pack(_MAJOR_VERSION << 16), INT32.pack(len(unknown))
        channel.send(message(b"v", version, count, *map(string, unknown)))
    options = _OPTION.findall(parameters.pop("options", ""))
    given = {fold_case(n).replace("-", "_"): re.sub(r"\\(.)", r"\1", v) for n, v in options}
    return given | {name: value for name, value in parameters.items() if name not in unknown}


def log_in(channel: Channel, service: Service, parameters: dict[str, str]) -> ServerSession:
    """Ask for the password, and return a session. The user and database leave `parameters`.

    The password comes as it is, since only its hash is stored. So the channel must be private.
    """
    login = parameters.pop("user", "")
    if (database := parameters.pop("database", "")) not in ("", login, CATALOG):
        raise FatalError("3D000", f'There is no database "{database}". It is "{CATALOG}".')
    channel.send(message(b"R", INT32.pack(_CLEARTEXT_PASSWORD)))
    channel.flush()
    kind, body = channel.receive()
    if kind != b"p":
        raise FatalError(PROTOCOL_VIOLATION, "The server has asked for a password.")
    session = service.log_in(login, body.string(), read_only=False)
    channel.send(message(b"R", INT32.pack(_AUTHENTICATED)))
    return session
