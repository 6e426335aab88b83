"""Reads and writes the protocol's messages: a type of one byte, a length, and a body."""

from __future__ import annotations

import socket
import struct
import time
from typing import Any

from skipstone.server.postgres.sqlstates import PROTOCOL_VIOLATION, FatalError, ProtocolError

INT16, UINT16, INT32 = struct.Struct(">h"), struct.Struct(">H"), struct.Struct(">i")
NULL = INT32.pack(-1)
"""The length that stands for a NULL value."""

LARGEST_BEFORE_LOGIN = 10_000

_READ_BYTES = 64 << 10
_SEND_BYTES = 64 << 10


def message(kind: bytes, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return kind + INT32.pack(len(body) + 4) + body


def string(text: str) -> bytes:
    """Return a text as a field that ends in a NUL byte, and so can hold none."""
    return text.replace("\0", "\ufffd").encode(errors="replace") + b"\0"


def report(severity: str, sqlstate: str, text: str, routine: str = "") -> bytes:
    """Return an ErrorResponse or a NoticeResponse."""
    fields = {b"S": severity, b"V": severity, b"C": sqlstate, b"M": text, b"R": routine}
    kind = b"E" if severity in ("ERROR", "FATAL") else b"N"
    return message(kind, *(code + string(value) for code, value in fields.items() if value), b"\0")


def decoded(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise ProtocolError("22021", f"The text is not valid UTF-8: {error.reason}.") from None


class Body:
    """A position in the body of a message, from which its fields are read in turn."""

    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 0

    def take(self, size: int) -> bytes:
        if not 0 <= size <= len(self.data) - self.at:
            raise ProtocolError(PROTOCOL_VIOLATION, "A message is shorter than its fields.")
        self.at += size
        return self.data[self.at - size : self.at]

    def number(self, form: struct.Struct) -> int:
        value: int = form.unpack(self.take(form.size))[0]
        return value

    def numbers(self, form: struct.Struct) -> list[int]:
        """Read a count of 16 bits, and as many numbers."""
        return [self.number(form) for _ in range(self.number(UINT16))]

    def value(self) -> bytes | None:
        """Read a length and as many bytes, or a NULL."""
        return None if (size := self.number(INT32)) == -1 else self.take(size)

    def string(self) -> str:
        return decoded(self.take(self.data.find(b"\0", self.at) + 1 - self.at or -1)[:-1])

    def finish(self) -> None:
        if self.at < len(self.data):
            raise ProtocolError(PROTOCOL_VIOLATION, "A message is longer than its fields.")


class Channel:
    """A client's socket, with a buffer each way. Reading raises EOFError once the client has left.

    Attributes:
        largest: The size limit of a message from the client, in bytes.
        deadline: If set, the time by `time.monotonic` after which reading raises TimeoutError.
    """

    def __init__(self, client: socket.socket) -> None:
        self.socket = client
        self.largest = LARGEST_BEFORE_LOGIN
        self.deadline: float | None = None
        self._input, self._output = bytearray(), bytearray()

    @property
    def has_input(self) -> bool:
        return bool(self._input)

    def peek(self, ahead: int = 0) -> bytes:
        """Wait for the next message, or for one after it, and return its type. It stays unread."""
        at = 0
        for _ in range(ahead):
            at += 1 + self._length_at(at + 1)
        self._fill(at + 1)
        return bytes(self._input[at : at + 1])

    def comes_next(self, kind: bytes, start: bytes) -> bool:
        """Wait for the next message, and return whether it has this type and starts so."""
        if self.peek() != kind:
            return False
        self._fill(1 + self._length_at(1))
        return self._input.startswith(start, 5)

    def receive(self, type_bytes: int = 1) -> tuple[bytes, Body]:
        """Return the next message's type and body. Those that start a connection have no type."""
        self._fill(end := type_bytes + self._length_at(type_bytes))
        with memoryview(self._input) as view:
            kind, body = bytes(view[:type_bytes]), bytes(view[type_bytes + 4 : end])
        del self._input[:end]
        return kind, Body(body)

    def send(self, data: Any) -> None:
        """Queue messages, given as any buffer. They are sent once there are many, or by `flush`."""
        if len(data) >= _SEND_BYTES:
            self.flush()
            self.socket.sendall(data)
            return
        self._output += data
        if len(self._output) >= _SEND_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._output:
            self.socket.sendall(self._output)
            self._output.clear()

    def _length_at(self, at: int) -> int:
        """Return the length of a message. If it cannot be read, neither can any that follows."""
        self._fill(at + 4)
        if (size := INT32.unpack_from(self._input, at)[0]) < 4:
            raise FatalError(PROTOCOL_VIOLATION, "A message has an impossible length.")
        if size > self.largest:
            raise FatalError(
                "54000", f"A message of {size:,} bytes is over the limit of {self.largest:,}."
            )
        return int(size)

    def _fill(self, size: int) -> None:
        while len(self._input) < size:
            if self.deadline:
                self.socket.settimeout(max(self.deadline - time.monotonic(), 0.001))
            if not (data := self.socket.recv(_READ_BYTES)):
                raise EOFError
            self._input += data
