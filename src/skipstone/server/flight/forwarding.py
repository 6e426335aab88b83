"""Passes a call on to the worker that has its session.

The relay keeps each connection on one worker. So this is needed only once a client has connected
again, or uses its token on a second connection.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import pyarrow as pa
from pyarrow import flight

from skipstone.client import protocol
from skipstone.server.requests import CancelledError
from skipstone.server.service import LOGIN_ENDED, LoginError

HEADER = "skipstone-forwarded"
"""Marks a forwarded call. Its upload has an end mark, since one that is cut off reads as ended."""

_POLL_SECONDS = 0.05
_INTERRUPT = flight.Action(protocol.ACTION, b'{"call": "interrupt"}')


@cache
def _client(path: str) -> flight.FlightClient:
    retry_soon = [("grpc.max_reconnect_backoff_ms", 200), ("grpc.max_receive_message_length", -1)]
    return flight.FlightClient(flight.Location.for_grpc_unix(path), generic_options=retry_soon)


class Forwarder:
    """One call's way to the worker at the Unix socket `path`. Its methods are the Flight server's.

    Raises:
        LoginError: If that worker does not know the token, or has died.
    """

    def __init__(self, path: str, token: str) -> None:
        headers = [(b"authorization", f"Bearer {token}".encode()), (HEADER.encode(), b"1")]
        self._client, self._options = _client(path), flight.FlightCallOptions(headers=headers)
        try:
            self._client.list_actions(self._options)
        except flight.FlightError:
            raise LoginError(LOGIN_ENDED) from None

    def get_flight_info(self, context: Any, descriptor: Any) -> flight.FlightInfo:
        with self._calling(context):
            return self._client.get_flight_info(descriptor, self._options)

    def get_schema(self, context: Any, descriptor: Any) -> flight.SchemaResult:
        with self._calling(context):
            return self._client.get_schema(descriptor, self._options)

    def do_action(self, context: Any, action: Any) -> list[Any]:
        with self._calling(context):
            return [each.body for each in self._client.do_action(action, self._options)]

    def do_get(self, context: Any, ticket: Any) -> flight.FlightDataStream:
        def batches() -> Iterator[pa.RecordBatch]:
            try:
                with self._calling(context):
                    yield from (chunk.data for chunk in reader)
            finally:
                reader.cancel()

        with self._calling(context):
            reader = self._client.do_get(ticket, self._options)
            return flight.GeneratorStream(reader.schema, batches())

    def do_put(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        schema, is_native = None, (descriptor.command or b"").startswith(protocol.MARK)
        with suppress(pa.ArrowException, OSError):  # an update comes with no rows
            schema = reader.schema
        with self._calling(context):
            rows, responses = self._client.do_put(
                descriptor, schema or pa.schema([]), self._options
            )
            with rows:
                for chunk in () if schema is None else reader:
                    if chunk.data is not None:
                        rows.write_batch(chunk.data)
                    elif is_native and chunk.app_metadata is not None:
                        rows.write_metadata(chunk.app_metadata)
                if context.is_cancelled():
                    raise CancelledError("The rows did not all arrive, so none was written.")
                if not is_native:
                    rows.write_metadata(protocol.MARK)
                rows.done_writing()
                if (response := responses.read()) is not None:
                    writer.write(response)

    @contextmanager
    def _calling(self, context: Any) -> Iterator[None]:
        """Pass a cancellation on meanwhile, and raise an error as the other worker did."""

        def watch() -> None:
            while not is_done.wait(_POLL_SECONDS):
                if context.is_cancelled():
                    with suppress(flight.FlightError):
                        list(self._client.do_action(_INTERRUPT, self._options))
                    return

        is_done, watcher = threading.Event(), threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        except flight.FlightError as error:
            if not error.extra_info.startswith(protocol.MARK):
                raise flight.FlightUnavailableError("The session's worker has ended") from None
            _, text = json.loads(error.extra_info.removeprefix(protocol.MARK))
            raise type(error)(text.rstrip("."), error.extra_info) from None
        except (pa.ArrowException, OSError, CancelledError):
            raise flight.FlightCancelledError("The call was cut off") from None
        finally:
            is_done.set()
            watcher.join()
