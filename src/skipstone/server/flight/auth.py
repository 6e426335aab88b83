"""Authenticates each Flight call, and translates Skipstone's errors into Flight's."""

from __future__ import annotations

import base64
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pyarrow import flight

from skipstone.client import protocol
from skipstone.errors import AccessError, Error, InternalError
from skipstone.server.flight import forwarding
from skipstone.server.flight.forwarding import Forwarder
from skipstone.server.requests import CancelledError, StoppingError, TimeLimitError
from skipstone.server.service import LoginError, Service
from skipstone.server.session import ServerSession

_log = logging.getLogger("skipstone.server")
_LONGEST_MESSAGE = 600  # it travels in a header, several times over
_STATUSES = (
    (LoginError, flight.FlightUnauthenticatedError),
    (AccessError, flight.FlightUnauthorizedError),
    (CancelledError, flight.FlightCancelledError),
    (TimeLimitError, flight.FlightTimedOutError),
    (StoppingError, flight.FlightUnavailableError),
    (InternalError, flight.FlightInternalError),
    (Error, flight.FlightServerError),
)


@contextmanager
def translating_errors(session: ServerSession | None) -> Iterator[None]:
    """Raise every exception as the matching Flight error, without the lake's location.

    PyArrow would send any other exception to the client with its traceback. An unexpected one is
    therefore logged, and reported only as an internal error. The details of the Flight error carry
    Skipstone's own class, for the native client.
    """
    try:
        yield
    except Exception as error:
        if not isinstance(error, Error):
            _log.exception("A call has failed.")
            error = InternalError("The call has failed. The server's log says why.")
        text = (session.redact(str(error)) if session else str(error)).encode()
        message = text[:_LONGEST_MESSAGE].decode(errors="ignore")
        status = next(status for kind, status in _STATUSES if isinstance(error, kind))
        details = json.dumps([protocol.error_kind(error), message], ensure_ascii=False).encode()
        raise status(message.rstrip("."), protocol.MARK + details) from None


class AuthMiddleware(flight.ServerMiddleware):  # type: ignore[misc]
    """Carries one call's session to its handler, and a new login's token to the client.

    Attributes:
        session: The session, or the way to the worker that has it.
        is_forwarded: Whether the call has come through another worker.
    """

    def __init__(
        self, session: ServerSession | Forwarder, new_token: str = "", is_forwarded: bool = False
    ) -> None:
        self.session, self._new_token, self.is_forwarded = session, new_token, is_forwarded

    def sending_headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self._new_token}"} if self._new_token else {}


class AuthMiddlewareFactory(flight.ServerMiddlewareFactory):  # type: ignore[misc]
    """Authenticates every call, by a bearer token, or else by a login and a password.

    A login starts a new session, whose token is returned in the response's headers.
    """

    def __init__(self, service: Service) -> None:
        self._service = service

    def start_call(self, info: object, headers: Mapping[str, list[str]]) -> AuthMiddleware:
        given = dict(each.partition(" ")[::2] for each in headers.get("authorization", ()))
        with translating_errors(None):
            if (token := given.get("Bearer")) is not None:
                worker = self._service.worker
                if (number := self._service.worker_of(token)) != worker.number:
                    return AuthMiddleware(Forwarder(worker.socket_path("flight", number), token))
                session = self._service.find_session(token)
                return AuthMiddleware(session, is_forwarded=forwarding.HEADER in headers)
            try:  # some clients leave the padding out
                login, password = base64.b64decode(given["Basic"] + "==").decode().split(":", 1)
            except (KeyError, ValueError):
                raise LoginError("Log in with a user and a password.") from None
            read_only = protocol.READ_ONLY_HEADER in headers
            session = self._service.log_in(login, password, read_only=read_only)
        return AuthMiddleware(session, session.token)


class Handshake(flight.ServerAuthHandler):  # type: ignore[misc]
    """A handshake that does nothing, since the middleware has authenticated the call.

    Without a handler, Flight would refuse the Handshake call, which clients use to log in.
    """

    def authenticate(self, outgoing: Any, incoming: Any) -> None:
        pass

    def is_valid(self, token: bytes) -> bytes:
        return b""
