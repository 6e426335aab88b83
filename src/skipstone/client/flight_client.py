"""A login to a server, and the calls that are made under it."""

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
from skipstone.store.backend.disk import explained
from skipstone.store.forks import ForkUnsafe
from skipstone.store.interrupts import Stoppable

T = TypeVar("T")

_log = logging.getLogger("skipstone")
_GRPC = ForkUnsafe("The client for a server")
_LOGIN_SECONDS = 60
_PARTING_SECONDS = 2
_LARGEST_CALL = 8 << 20
_REFUSED = "gRPC returned resource exhausted error"
# Or a server that has gone silent would be waited for without end. gRPC allows no more pings.
_CHANNEL = [("grpc.keepalive_time_ms", 360_000), ("grpc.max_reconnect_backoff_ms", 1000)]


class Response(NamedTuple):
    facts: dict[str, Any]
    rows: pa.Buffer


class FlightClient:
    """A login that has ended is renewed, unless the server held some state for it."""

    def __init__(
        self,
        location: str,
        login: str,
        password: str,
        tls_ca: str | os.PathLike[str] | None,
        read_only: bool,
    ) -> None:
        self.open_scopes: frozenset[str] = frozenset()
        self.location, uses_tls = _checked(location)
        self._credentials = login, password
        self._headers = [(protocol.READ_ONLY_HEADER.encode(), b"1")] if read_only else []
        self._client: flight.FlightClient | None = None
        self._has_state, self._last_turn = False, 0
        self._lock = threading.Lock()
        self._aside = ThreadPoolExecutor(1)
        with self._translated():
            roots = _roots(tls_ca) if uses_tls else None
            _GRPC.use(self)
            self._client = flight.connect(
                self.location, tls_root_certs=roots, generic_options=_CHANNEL
            )
            self._log_in()

    def check_open(self) -> flight.FlightClient:
        if self._client is None:
            raise InterfaceError("The connection is closed.")
        return self._client

    def call(self, name: str, **arguments: object) -> Response:
        call = {"call": name, **arguments}
        if len(body := protocol.dump(call)) > _LARGEST_CALL:
            del body
            rest, items = protocol.split(call)
            return self.upload(protocol.SPLIT, protocol.ITEMS, items, rest=rest)
        action = flight.Action(protocol.ACTION, body)
        with Stoppable(self.interrupt):
            return self._answer(self._patiently(lambda: self._act(action)))

    def upload(
        self, name: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch], **arguments: object
    ) -> Response:
        """The server takes nothing unless it is told that the rows are whole."""
        self.call("version")  # the login is renewed now, since the rows can be read only once
        command = protocol.MARK + protocol.dump({"call": name, **arguments})
        with self._translated():
            writer, replies = self.check_open().do_put(
                flight.FlightDescriptor.for_command(command), schema, self._options
            )
            try:
                for part in (part for batch in batches for part in in_messages(batch)):
                    writer.write_batch(part)
                with Stoppable(self.interrupt):
                    writer.write_metadata(protocol.MARK)
                    writer.done_writing()
                    reply = self._patiently(replies.read)
            except BaseException:
                with suppress(pa.ArrowException):
                    writer.close()
                raise
            writer.close()
        return self._answer(reply)

    def download(self, ticket: str) -> pa.RecordBatchReader:
        def batches() -> Iterator[pa.RecordBatch]:
            try:
                with self._translated():
                    yield from (chunk.data for chunk in stream)
            finally:
                stream.cancel()

        with self._translated():
            stream = self.check_open().do_get(flight.Ticket(ticket.encode()), self._options)
            return pa.RecordBatchReader.from_batches(stream.schema, batches())

    def interrupt(self) -> None:
        with self._translated():
            self._act(flight.Action(protocol.ACTION, protocol.dump({"call": "interrupt"})))

    def close(self) -> None:
        """Results that are on their way still arrive."""
        client, self._client, self.open_scopes = self._client, None, frozenset()
        if client is not None:
            options = flight.FlightCallOptions(_PARTING_SECONDS, headers=[self._token])
            with suppress(pa.ArrowException):
                list(client.do_action(flight.Action("CloseSession", b""), options))
            self._aside.shutdown(wait=False)
            _GRPC.stop_using(self)

    def _log_in(self) -> None:
        options = flight.FlightCallOptions(_LOGIN_SECONDS, headers=self._headers)
        self._token = self.check_open().authenticate_basic_token(*self._credentials, options)
        self._options, self._last_turn = flight.FlightCallOptions(headers=[self._token]), 0

    def _act(self, action: flight.Action) -> pa.Buffer:
        with self._translated():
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

    def _patiently(self, waiting: Callable[[], T]) -> T:
        """A call of Flight is deaf to Ctrl-C, so the main thread leaves it to another."""
        self.check_open()
        if threading.current_thread() is not threading.main_thread():
            return waiting()
        try:
            future = self._aside.submit(waiting)
        except RuntimeError:  # the program is ending
            return waiting()
        try:
            return future.result()
        except KeyboardInterrupt:
            with suppress(Error, pa.ArrowException):
                self.interrupt()
                if wait([future], _PARTING_SECONDS).done:
                    self._answer(future.result())
            raise

    def _answer(self, body: Any) -> Response:
        end = (data := body.to_pybytes()).index(b"\n")
        facts = json.loads(data[:end])
        with self._lock:
            if facts["turn"] > self._last_turn:  # the answers to two threads may cross
                self._last_turn, self._has_state = facts["turn"], facts["has_state"]
                self.open_scopes = frozenset(facts["open"])
        for notice in facts.get("notices", ()):
            _log.warning("%s", notice)
        if "error" in facts:
            raise protocol.error_of(*facts["error"])
        return Response(facts, pa.py_buffer(data[end + 1 :]))

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except flight.FlightError as error:
            if error.extra_info.startswith(protocol.MARK):
                raise protocol.error_of(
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
    cause = str(error).partition(". gRPC client debug context")[0]
    return cause.rpartition("with message: ")[2].partition(". Detail: ")[0].rstrip(".")


def _checked(location: str) -> tuple[str, bool]:
    """With whether it uses TLS. No error shows it, since it might hold a password."""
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


def _roots(tls_ca: str | os.PathLike[str] | None) -> bytes | None:
    if (path := tls_ca or ssl.get_default_verify_paths().cafile) is None:
        return None
    with explained("read the certificates in", path):
        return Path(path).read_bytes()
