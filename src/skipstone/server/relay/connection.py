"""Forwards the HTTP/2 frames of a client's connection to the server, and back.

The relay is a proxy that refuses a gRPC call if a message is too large, or the server has too many
calls or bytes at once. It never decodes headers. It follows only the start and the end of each
stream, and the data that the client sends.
"""

from __future__ import annotations

import asyncio
import socket
import ssl
import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import quote

from .budget import BUSY, Budget
from .inspection import Inspector

_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _WINDOW_UPDATE, _CONTINUATION = 0, 1, 3, 4, 8, 9
_END_STREAM, _END_HEADERS, _PADDED = 0x1, 0x4, 0x8
_NO_ERROR, _CANCEL = 0, 8
_SETTINGS_MAX_FRAME_SIZE = 5
_RESOURCE_EXHAUSTED = b"8"
_PREFACE_BYTES, _FRAME_HEADER_BYTES = 24, 9
_FRAME_HEADER = struct.Struct(">IBI")  # length and type, flags, stream

_LARGEST_FRAME = 64 << 10
_MAX_BEFORE_LOGIN = 512
"""The limit on unauthenticated connections, and also on all their calls together."""
_MAX_CALLS = 2048
_MESSAGES_AT_ONCE = 3  # logged-in calls share the bytes of this many messages of the largest size
_HANDSHAKE_SECONDS = 30


class _Call:
    """One gRPC call, which is one HTTP/2 stream. It `is_answered` once the server sent headers."""

    def __init__(self, client: Client, stream: int, budget: Budget) -> None:
        self.id, self.budget, self.is_answered = stream, budget, False
        self.inspector = Inspector(client.relay.largest_message, partial(budget.charge, self))
        self._client = client

    def refuse(self, reason: str) -> None:
        self._client.refuse(self, reason)


class Relay:
    """The settings and the budgets that all connections share.

    Attributes:
        unauthenticated: The connections on which no call has passed the login yet, oldest first.
    """

    def __init__(self, paths: list[str], largest_message: int, tls: ssl.SSLContext | None) -> None:
        self.paths, self.largest_message, self.tls = paths, largest_message, tls
        self.before_login = Budget(_MAX_BEFORE_LOGIN, largest_message, True)
        self.after_login = Budget(_MAX_CALLS, largest_message * _MESSAGES_AT_ONCE, False)
        self.clients: set[Client] = set()
        self.unauthenticated: dict[Client, None] = {}

    def least_used(self) -> list[str]:
        """Return the sockets of the workers, that with the fewest connections first."""
        counts = Counter(each.path for each in self.clients)
        return sorted(self.paths, key=counts.__getitem__)


class _Socket(asyncio.BufferedProtocol):
    """One of a connection's two sockets. Reading pauses while the output cannot be written."""

    transport: asyncio.Transport
    _inbox = memoryview(bytearray(256 << 10))  # shared: allocating one for each read is slow

    def __init__(self) -> None:
        self.buffer = bytearray()
        self.outgoing: list[bytes | bytearray] = []
        self.is_full = False

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._inbox

    def buffer_updated(self, nbytes: int) -> None:
        self.buffer += self._inbox[:nbytes]
        self.advance()

    def advance(self) -> None:
        """Forward the complete frames in the buffer."""
        raise NotImplementedError

    def frames(self) -> Iterator[tuple[int, int, int, bytearray]]:
        """Take the complete frames from the buffer, and yield type, flags, stream and bytes.

        A HEADERS frame comes together with its CONTINUATION frames, since nothing may be sent
        between them.
        """
        buffer, start, end = self.buffer, 0, 0
        while len(buffer) - end >= _FRAME_HEADER_BYTES:
            head, flags, _ = _FRAME_HEADER.unpack_from(buffer, end)
            end += _FRAME_HEADER_BYTES + (head >> 8)
            if end > len(buffer):
                break
            if head & 0xFF not in (_HEADERS, _CONTINUATION) or flags & _END_HEADERS:
                head, flags, stream = _FRAME_HEADER.unpack_from(buffer, start)
                yield head & 0xFF, flags, stream & 0x7FFFFFFF, buffer[start:end]
                start = end
        del buffer[:start]

    def send(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        """Queue a frame that the relay itself has made. `flush` writes it."""
        self.outgoing.append(_FRAME_HEADER.pack(len(payload) << 8 | kind, flags, stream) + payload)

    def flush(self) -> None:
        outgoing, self.outgoing = self.outgoing, []
        if outgoing and not self.transport.is_closing():
            self.transport.write(b"".join(outgoing))

    def pause_writing(self) -> None:
        self.is_full = True
        self.apply_backpressure()

    def resume_writing(self) -> None:
        self.is_full = False
        self.apply_backpressure()

    def apply_backpressure(self) -> None:
        """Pause or resume reading on both sockets, by whether their write buffers are full."""
        raise NotImplementedError

    def read_unless(self, must_wait: bool) -> None:
        if not self.transport.is_closing():
            (self.transport.pause_reading if must_wait else self.transport.resume_reading)()


class Client(_Socket):
    """The socket to a client. It tracks the client's calls, and owns its socket to the server."""

    def __init__(self, relay: Relay) -> None:
        super().__init__()
        self.relay, self.server = relay, _Server(self)
        self.calls: dict[int, _Call] = {}
        self.path = ""  # the socket of its worker
        self._last_stream, self._has_preface, self._is_open = 0, False, False

    def connection_made(self, transport: Any) -> None:
        self.transport, relay = transport, self.relay
        transport.pause_reading()
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if len(relay.unauthenticated) >= _MAX_BEFORE_LOGIN:
            next(iter(relay.unauthenticated)).drop()
        relay.clients.add(self)
        relay.unauthenticated[self] = None
        self._opening = asyncio.ensure_future(self._open())

    async def _open(self) -> None:
        """Do the TLS handshake, if any, and then connect to the server."""
        loop, relay = asyncio.get_running_loop(), self.relay
        try:
            if relay.tls:
                secured = await loop.start_tls(
                    self.transport, self, relay.tls, server_side=True,
                    ssl_handshake_timeout=_HANDSHAKE_SECONDS,
                )  # fmt: skip
                if secured is None:
                    raise ConnectionResetError
                self.transport = secured
            await self._connect()
        except OSError:
            self.drop()
            return
        self._is_open = True
        self.apply_backpressure()
        self.advance()

    async def _connect(self) -> None:
        """Connect to the least used worker that is running, or raise ConnectionRefusedError."""
        for path in self.relay.least_used():
            self.path = path
            with suppress(OSError):
                await asyncio.get_running_loop().create_unix_connection(lambda: self.server, path)
                return
        raise ConnectionRefusedError

    def drop(self) -> None:
        """Close the connection at once, without flushing."""
        self.transport.abort()
        self.connection_lost(None)

    def connection_lost(self, error: Exception | None) -> None:
        self._opening.cancel()
        self.relay.clients.discard(self)
        self.relay.unauthenticated.pop(self, None)
        for stream in list(self.calls):
            self.end(stream)
        if self._is_open:
            self._is_open = False
            self.server.transport.close()

    def apply_backpressure(self) -> None:
        if self._is_open:
            self.read_unless(self.is_full or self.server.is_full)  # a refusal is output too
            self.server.read_unless(self.is_full)

    def advance(self) -> None:
        if self._is_open and not self._has_preface and len(self.buffer) >= _PREFACE_BYTES:
            self.server.outgoing.append(self.buffer[:_PREFACE_BYTES])
            del self.buffer[:_PREFACE_BYTES]
            self._has_preface = True
        if self._is_open and self._has_preface:
            for frame in self.frames():
                self._forward(*frame)
            self.server.flush()
            self.flush()
        if len(self.buffer) > 2 * _LARGEST_FRAME:  # an oversized frame, or headers without end
            if self._is_open:
                self.drop()
            else:
                self.read_unless(True)

    def _forward(self, kind: int, flags: int, stream: int, frame: bytearray) -> None:
        """Pass one of the client's frames to the server, unless it is data of a refused call."""
        if kind == _DATA:
            call = self.calls.get(stream)
            if call and (reason := call.inspector.inspect(_data_of(frame, flags))):
                self.refuse(call, reason)
            if stream not in self.calls:
                if size := len(frame) - _FRAME_HEADER_BYTES:  # return its flow-control credit
                    self.send(_WINDOW_UPDATE, 0, 0, size.to_bytes(4))
                return
        # Even a refused call's headers are forwarded, since HPACK compresses later ones by them.
        self.server.outgoing.append(frame)
        if kind == _RST_STREAM:
            self.end(stream)
        elif kind == _HEADERS and stream > self._last_stream:
            self._last_stream, relay = stream, self.relay
            budget = relay.before_login if self in relay.unauthenticated else relay.after_login
            self.calls[stream] = call = _Call(self, stream, budget)
            if not budget.admit(call):
                self.refuse(call, BUSY)

    def refuse(self, call: _Call, reason: str) -> None:
        """End the call on both sides, with an error for the client."""
        start = {b":status": b"200", b"content-type": b"application/grpc"}
        fields = {
            b"grpc-status": _RESOURCE_EXHAUSTED,
            b"grpc-message": quote(reason, " ,'").encode(),
        }
        fields = fields if call.is_answered else start | fields
        block = b"".join(
            b"\0" + _hpack_string(name) + _hpack_string(value) for name, value in fields.items()
        )
        self.send(_HEADERS, _END_STREAM | _END_HEADERS, call.id, block)
        self.send(_RST_STREAM, 0, call.id, _NO_ERROR.to_bytes(4))
        self.server.send(_RST_STREAM, 0, call.id, _CANCEL.to_bytes(4))
        self.end(call.id)
        self.server.flush()
        self.flush()

    def end(self, stream: int) -> None:
        """Forget a call, and release its share of the budget."""
        if call := self.calls.pop(stream, None):
            call.budget.release(call)
            call.inspector.close()


class _Server(_Socket):
    """The socket to the Flight server, for one client."""

    def __init__(self, client: Client) -> None:
        super().__init__()
        self._client = client

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        self._client.transport.close()

    def apply_backpressure(self) -> None:
        self._client.apply_backpressure()

    def advance(self) -> None:
        client = self._client
        for kind, flags, stream, frame in self.frames():
            if kind == _SETTINGS:
                _lower_frame_size(frame)
            elif kind == _RST_STREAM or (kind == _HEADERS and flags & _END_STREAM):
                client.end(stream)
            elif kind == _HEADERS and (call := client.calls.get(stream)):
                # A call with no valid login fails at once, and so gets trailers alone.
                call.is_answered = True
                client.relay.unauthenticated.pop(client, None)
            client.outgoing.append(frame)
        client.flush()


def _data_of(frame: bytearray, flags: int) -> memoryview:
    """Return the payload of a DATA frame, without its padding."""
    data = memoryview(frame)[_FRAME_HEADER_BYTES:]
    return data[1 : max(0, len(data) - data[0])] if flags & _PADDED and data else data


def _lower_frame_size(settings: bytearray) -> None:
    """Cap the frame size in the server's SETTINGS, since the relay buffers whole frames."""
    for at in range(_FRAME_HEADER_BYTES, len(settings), 6):
        name, value = struct.unpack_from(">HI", settings, at)
        if name == _SETTINGS_MAX_FRAME_SIZE:
            struct.pack_into(">I", settings, at + 2, min(value, _LARGEST_FRAME))


def _hpack_string(value: bytes) -> bytes:
    """Return a string of up to 254 bytes as an HPACK literal."""
    return bytes([len(value)] if len(value) < 127 else [127, len(value) - 127]) + value
