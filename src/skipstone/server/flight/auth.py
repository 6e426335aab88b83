"""Who is calling, and what a caller is told of a failure."""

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
def told(visit: ServerSession | None) -> Iterator[None]:
    """PyArrow would send any other exception with its traceback."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, Error):
            _log.exception("A call has failed.")
            error = InternalError("The call has failed. The server's log says why.")
        text = (visit.without_place(str(error)) if visit else str(error)).encode()
        message = text[:_LONGEST_MESSAGE].decode(errors="ignore")
        status = next(status for kind, status in _STATUSES if isinstance(error, kind))
        details = json.dumps([protocol.kind_of(error), message], ensure_ascii=False).encode()
        raise status(message.rstrip("."), protocol.MARK + details) from None


class AuthMiddleware(flight.ServerMiddleware):  # type: ignore[misc]
    def __init__(self, visit: ServerSession, is_new: bool) -> None:
        self.visit, self._is_new = visit, is_new

    def sending_headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.visit.token}"} if self._is_new else {}


class AuthMiddlewareFactory(flight.ServerMiddlewareFactory):  # type: ignore[misc]
    """Every call has a token, or else a login and password, for which it gets one."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def start_call(self, info: object, headers: Mapping[str, list[str]]) -> AuthMiddleware:
        given = dict(each.partition(" ")[::2] for each in headers.get("authorization", ()))
        with told(None):
            if "Bearer" in given:
                return AuthMiddleware(self._service.visit(given["Bearer"]), is_new=False)
            try:  # some clients leave the padding out
                login, password = base64.b64decode(given["Basic"] + "==").decode().split(":", 1)
            except (KeyError, ValueError):
                raise LoginError("Log in with a user and a password.") from None
            read_only = protocol.READ_ONLY_HEADER in headers
            visit = self._service.log_in(login, password, read_only=read_only)
        return AuthMiddleware(visit, is_new=True)


class Handshake(flight.ServerAuthHandler):  # type: ignore[misc]
    """The gate has done the work. Without a handler, Flight would refuse the call."""

    def authenticate(self, outgoing: Any, incoming: Any) -> None:
        pass

    def is_valid(self, token: bytes) -> bytes:
        return b""
