"""Accepts PostgreSQL's clients, gives each a thread, and passes on requests to cancel."""

from __future__ import annotations

import hmac
import secrets
import socket
import ssl
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from skipstone.server.postgres.connection import Connection, error_report
from skipstone.server.postgres.messages import INT32, Channel, message
from skipstone.server.postgres.startup import CANCEL_REQUEST, CancelRequest, log_in, read_startup
from skipstone.server.requests import StoppingError
from skipstone.server.service import Service
from skipstone.server.session import ServerSession

_LOGIN_SECONDS = 60
_MAX_BEFORE_LOGIN = 512
_PAUSE_SECONDS = 0.1
_GRACE_SECONDS = 1
_NUMBER_BITS = 20  # of a key's process id; the bits above have the number of the worker


class PostgresListener:
    """One worker's end of PostgreSQL's port. It accepts connections as soon as it is made.

    Args:
        sockets: The listening sockets, which all workers share.
    """

    def __init__(
        self, service: Service, sockets: Sequence[socket.socket], tls: ssl.SSLContext | None
    ) -> None:
        self._service, self._tls = service, tls
        self._lock, self._is_closed = threading.Lock(), False
        self._threads: dict[Channel, threading.Thread] = {}
        self._before_login: dict[Channel, None] = {}
        self._by_process_id: dict[bytes, tuple[bytes, Connection]] = {}
        private = service.worker.listen("postgres")
        for each in (*sockets, private):
            threading.Thread(target=self._accept, args=[each], daemon=True).start()

    def close(self) -> None:
        """Tell the clients that the server is stopping, and close their connections."""
        self._is_closed, deadline = True, time.monotonic() + _GRACE_SECONDS
        for channel in self._threads.copy():
            _stop_reading(channel)
        for thread in self._threads.copy().values():
            thread.join(max(0, deadline - time.monotonic()))

    def _accept(self, listener: socket.socket) -> None:
        while not self._is_closed:
            try:
                channel = Channel(listener.accept()[0])
                with self._lock:
                    if len(self._before_login) >= _MAX_BEFORE_LOGIN:
                        self._before_login.pop(oldest := next(iter(self._before_login)))
                        _stop_reading(oldest)
                    self._before_login[channel] = None
                (
                    thread := threading.Thread(target=self._serve, args=[channel], daemon=True)
                ).start()
                self._threads[channel] = thread
            except (OSError, RuntimeError, MemoryError):  # out of descriptors or threads, for now
                time.sleep(_PAUSE_SECONDS)

    def _serve(self, channel: Channel) -> None:
        session = None
        try:
            channel.deadline = time.monotonic() + _LOGIN_SECONDS
            if channel.socket.family != socket.AF_UNIX:
                channel.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                channel.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if isinstance(start := read_startup(channel, self._tls), CancelRequest):
                self._cancel(start.key)
            else:
                session = log_in(channel, self._service, start)
                self._converse(channel, session, start)
        except (EOFError, OSError):
            if self._is_closed:
                _send_last(channel, error_report("FATAL", StoppingError(), None))
        except Exception as error:
            _send_last(channel, error_report("FATAL", error, session))
        finally:
            with self._lock:
                self._before_login.pop(channel, None)
            if session:
                session.close()
            _close(channel.socket)
            self._threads.pop(channel, None)

    def _converse(self, channel: Channel, session: ServerSession, given: dict[str, str]) -> None:
        channel.deadline, channel.largest = None, session.limits.message_bytes
        channel.socket.settimeout(None)
        connection, secret = Connection(session, channel), secrets.token_bytes(4)
        first = self._service.worker.number << _NUMBER_BITS
        with self._lock:
            self._before_login.pop(channel, None)
            ids = map(INT32.pack, range(first + 1, first + (1 << _NUMBER_BITS)))
            process_id = next(each for each in ids if each not in self._by_process_id)
            self._by_process_id[process_id] = secret, connection
        try:
            connection.runner.settings.process_id = INT32.unpack(process_id)[0]
            connection.runner.configure(given)
            channel.send(message(b"K", process_id, secret))
            connection.serve()
        finally:
            del self._by_process_id[process_id]

    def _cancel(self, key: bytes) -> None:
        """Cancel the statement of the connection with this key, which another worker may have."""
        worker, number = self._service.worker, INT32.unpack(key[:4])[0] >> _NUMBER_BITS
        if number != worker.number and number in range(worker.count):
            with socket.socket(socket.AF_UNIX) as other:
                other.settimeout(_LOGIN_SECONDS)
                other.connect(worker.socket_path("postgres", number))
                other.sendall(message(b"", INT32.pack(CANCEL_REQUEST), key))
                other.recv(1)  # a client takes the closing of its socket for the end of the request
        elif (found := self._by_process_id.get(key[:4])) and hmac.compare_digest(found[0], key[4:]):
            found[1].runner.cancel()


def _stop_reading(channel: Channel) -> None:
    """Make the connection's thread find the end of its input. It can still send a last message."""
    with suppress(OSError):
        socket.socket.shutdown(channel.socket, socket.SHUT_RD)  # TLS's own would drop its state


def _close(client: socket.socket) -> None:
    """Close a socket. Under TLS say so first, but wait for no answer."""
    with client, suppress(OSError, ValueError):
        if isinstance(client, ssl.SSLSocket):
            client.setblocking(False)
            client.unwrap()


def _send_last(channel: Channel, data: bytes) -> None:
    with suppress(OSError):
        channel.socket.settimeout(_GRACE_SECONDS)
        channel.send(data)
        channel.flush()
