"""The transport to a server: logging in, and the Arrow Flight calls of `protocol.py`."""

from __future__ import annotations

import json
import logging
import os
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import pyarrow as pa
from pyarrow import flight

from skipstone.client import protocol
from skipstone.common.network import is_loopback
from skipstone.errors import AccessError, Error, InterfaceError, OperationalError
from skipstone.interop.frames.wire_format import in_messages
from skipstone.store.backend.disk import translating_os_errors
from skipstone.store.forks import ForkUnsafe
from skipstone.store.interrupts import Stoppable

T = TypeVar("T")

_log = logging.getLogger("skipstone")
_GRPC = ForkUnsafe("The client for a server")
# The garbage collector may run a finalizer within `submit`, where another `submit` would deadlock.
_SUBMITTING = threading.Lock()
_LOGIN_SECONDS = 60
_GRACE_SECONDS = 2
_LARGEST_CALL = 8 << 20
_REFUSED = "gRPC returned resource exhausted error"
# Pings detect a server that has gone silent. gRPC does not allow more frequent ones.
_CHANNEL_OPTIONS = [("grpc.keepalive_time_ms", 360_000), ("grpc.max_reconnect_backoff_ms", 1000)]


class Response(NamedTuple):
    """A server's reply to a call: its JSON header, and the Arrow stream after it, if any."""

    header: dict[str, Any]
    rows: pa.Buffer


class FlightClient:
    """A Flight connection that is logged in to a server. Several threads may use it at once.

    If the login expires, the client logs in again unnoticed. It raises instead if the server's
    session had transactions, settings or temporary objects, since those are lost.

    Attributes:
        open_scopes: The ids of the scopes (threads and cursors) that have a transaction open, as of
            the latest response.
    """

    def __init__(
        self,
        location: str,
        login: str,
        password: str,
        tls_ca: str | os.PathLike[str] | None,
        read_only: bool,
    ) -> None:
        self.open_scopes: frozenset[str] = frozenset()
        self.location, uses_tls = _parse_location(location)
        self._credentials = login, password
        self._headers = [(protocol.READ_ONLY_HEADER.encode(), b"1")] if read_only else []
        self._client: flight.FlightClient | None = None
        self._has_state, self._last_turn = False, 0
        self._lock = threading.Lock()
        self._waiter = ThreadPoolExecutor(1)
        with self._translating_errors():
            roots = _trusted_certificates(tls_ca) if uses_tls else None
            _GRPC.use(self)
            self._client = flight.connect(
                self.location, tls_root_certs=roots, generic_options=_CHANNEL_OPTIONS
            )
            self._log_in()

    def check_open(self) -> flight.FlightClient:
        """Return PyArrow's client, or raise InterfaceError if the connection is closed."""
        if self._client is None:
            raise InterfaceError("The connection is closed.")
        return self._client

    def call(self, name: str, **arguments: object) -> Response:
        """Make a call, and return its response. One that is too large goes as an upload."""
        call = {"call": name, **arguments}
        if len(body := protocol.dump(call)) > _LARGEST_CALL:
            del body
            rest, items = protocol.split(call)
            return self.upload(protocol.SPLIT, protocol.ITEMS, items, rest=rest)
        action = flight.Action(protocol.ACTION, body)
        with Stoppable(self.interrupt):
            return self._read_response(self._wait_interruptibly(lambda: self._do_action(action)))

    def upload(
        self, name: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch], **arguments: object
    ) -> Response:
        """Make a call that carries rows.

        The server acts only once it has seen the end mark, so an upload that breaks off writes
        nothing.
        """
        self.call("version")  # renews the login first, since the rows can be read only once
        command = protocol.MARK + protocol.dump({"call": name, **arguments})
        with self._translating_errors():
            writer, replies = self.check_open().do_put(
                flight.FlightDescriptor.for_command(command), schema, self._options
            )
            try:
                for part in (part for batch in batches for part in in_messages(batch)):
                    writer.write_batch(part)
                with Stoppable(self.interrupt):
                    writer.write_metadata(protocol.MARK)
                    writer.done_writing()
                    reply = self._wait_interruptibly(replies.read)
            except BaseException:
                with suppress(pa.ArrowException):
                    writer.close()
                raise
            writer.close()
        return self._read_response(reply)

    def download(self, ticket: str) -> pa.RecordBatchReader:
        """Return the stream of a result that was too large to come with its response."""

        def batches() -> Iterator[pa.RecordBatch]:
            try:
                with self._translating_errors():
                    yield from (chunk.data for chunk in stream)
            finally:
                stream.cancel()

        with self._translating_errors():
            stream = self.check_open().do_get(flight.Ticket(ticket.encode()), self._options)
            return pa.RecordBatchReader.from_batches(stream.schema, batches())

    def interrupt(self) -> None:
        """Cancel the session's running and waiting requests."""
        with self._translating_errors():
            self._do_action(flight.Action(protocol.ACTION, protocol.dump({"call": "interrupt"})))

    def close(self) -> None:
        """Log out. Downloads that have begun still finish."""
        client, self._client, self.open_scopes = self._client, None, frozenset()
        if client is not None:
            options = flight.FlightCallOptions(_GRACE_SECONDS, headers=[self._token])
            with suppress(pa.ArrowException):
                list(client.do_action(flight.Action("CloseSession", b""), options))
            self._waiter.shutdown(wait=False)
            _GRPC.stop_using(self)

    def _log_in(self) -> None:
        options = flight.FlightCallOptions(_LOGIN_SECONDS, headers=self._headers)
        self._token = self.check_open().authenticate_basic_token(*self._credentials, options)
        self._options, self._last_turn = flight.FlightCallOptions(headers=[self._token]), 0

    def _do_action(self, action: flight.Action) -> pa.Buffer:
        """Run a Flight action, logging in again if the login has ended and nothing is lost."""
        with self._translating_errors():
            try:
                [result] = self.check_open().do_action(action, options := self._options)
            except flight.FlightUnauthenticatedError:
                if self._has_state:
                    self.open_scopes = frozenset()
                    raise OperationalError(
                        "The login has ended, and with it any transaction, settings and temporary "
                        "objects. Connect again."
                    ) from None
                with self._lock:
                    if options is self._options:
                        self._log_in()
                [result] = self.check_open().do_action(action, self._options)
        return result.body

    def _wait_interruptibly(self, blocking_call: Callable[[], T]) -> T:
        """Return the result of a blocking Flight call, and cancel it on Ctrl-C.

        A Flight call ignores signals, so the main thread hands it to another thread, and waits.
        """
        self.check_open()
        if threading.current_thread() is not threading.main_thread():
            return blocking_call()
        future = None
        if not _SUBMITTING.locked():
            with _SUBMITTING, suppress(RuntimeError):  # the program is ending
                future = self._waiter.submit(blocking_call)
        if future is None:
            return blocking_call()
        try:
            return future.result()
        except KeyboardInterrupt:
            with suppress(Error, pa.ArrowException):
                self.interrupt()
                if wait([future], _GRACE_SECONDS).done:
                    self._read_response(future.result())
            raise

    def _read_response(self, body: Any) -> Response:
        """Parse a response, note the session's state, log its notices, and raise its error."""
        end = (data := body.to_pybytes()).index(b"\n")
        header = json.loads(data[:end])
        with self._lock:
            # `turn` numbers the session's responses, since those to two threads may cross.
            if header["turn"] > self._last_turn:
                self._last_turn, self._has_state = header["turn"], header["has_state"]
                self.open_scopes = frozenset(header["open"])
        for notice in header.get("notices", ()):
            _log.warning("%s", notice)
        if "error" in header:
            raise protocol.error_from_kind(*header["error"])
        return Response(header, pa.py_buffer(data[end + 1 :]))

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Raise the errors of Flight as Skipstone's, with the class that the server gave them."""
        try:
            yield
        except flight.FlightError as error:
            if error.extra_info.startswith(protocol.MARK):
                raise protocol.error_from_kind(
                    *json.loads(error.extra_info[len(protocol.MARK) :])
                ) from None
            cause = _cause_of(error)
            if isinstance(error, flight.FlightUnauthenticatedError):
                raise AccessError(f"{cause}.") from None
            raise OperationalError(
                f'Cannot use the server at "{self.location}": {cause}.'
            ) from None
        except pa.ArrowInvalid as error:
            if _REFUSED not in str(error):
                raise
            raise OperationalError(f"{_cause_of(error)}.") from None


def _cause_of(error: Exception) -> str:
    """Return the message of a gRPC error without gRPC's own wrapping."""
    cause = str(error).partition(". gRPC client debug context")[0]
    return cause.rpartition("with message: ")[2].partition(". Detail: ")[0].rstrip(".")


def _parse_location(location: str) -> tuple[str, bool]:
    """Return a server's normalized address, and whether it uses TLS.

    No error shows the address, since it might hold a password.
    """
    try:
        url = urlsplit(location)
        is_whole = url.hostname and url.port and not (url.username or url.path.strip("/"))
    except ValueError:
        is_whole = False
    if not is_whole:
        raise InterfaceError("A server's address is grpc://host:port or grpc+tls://host:port.")
    if not (uses_tls := url.scheme == "grpc+tls") and not is_loopback(url.hostname or ""):
        raise AccessError("A password goes to another machine only with TLS. Use grpc+tls://.")
    return f"{url.scheme}://{url.netloc}", uses_tls


def _trusted_certificates(tls_ca: str | os.PathLike[str] | None) -> bytes | None:
    if (path := tls_ca or ssl.get_default_verify_paths().cafile) is None:
        return None
    with translating_os_errors("read the certificates in", path):
        return Path(path).read_bytes()
