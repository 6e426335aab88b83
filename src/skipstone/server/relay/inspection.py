"""Parses a call's messages as they pass, to learn their sizes before the server has them.

A gRPC message is a byte that says whether it is compressed, four bytes of length, and a Protobuf.
In FlightData, the message that carries rows, field 2 is Arrow's header, and field 1000 has the
buffers. A compressed Arrow buffer starts with its uncompressed length, which the server would
allocate, so those lengths are limited too.
"""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Callable, Generator
from typing import TypeVar

from .budget import BUSY

T = TypeVar("T")
Parser = Generator[int, bytes, T]
"""A generator that yields how many bytes it wants next. A negative number skips that many."""

_PREFIX_BYTES = 5
_HEADER_FIELD, _BODY_FIELD = 2, 1000
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_MAX_FIELDS = 1024
_LARGEST_HEADER = 8 << 20
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3
_MALFORMED = "The message is not valid in Arrow Flight"


class _RefusalError(Exception):
    """The call must be refused. The message is for the client."""


class Inspector:
    """An incremental parser of one call's messages, which keeps only the bytes that it needs.

    Args:
        limit: The most bytes that a message may have, both as sent and uncompressed.
        charge: Is given each of those sizes, and returns whether the server has room for it now.
    """

    def __init__(self, limit: int, charge: Callable[[int], bool]) -> None:
        self._limit, self._charge = limit, charge
        self._position, self._collected = 0, bytearray()
        self._parser = self._messages()
        self._wanted = next(self._parser)

    def inspect(self, data: memoryview) -> str:
        """Consume the call's next bytes. Return why they must not reach the server, or ""."""
        while True:
            count = min(abs(self._wanted), len(data))
            if self._wanted > 0:
                self._collected += data[:count]
            self._wanted -= count if self._wanted > 0 else -count
            self._position, data = self._position + count, data[count:]
            if self._wanted:
                return ""
            collected, self._collected = bytes(self._collected), bytearray()
            try:
                self._wanted = self._parser.send(collected)
            except _RefusalError as refusal:
                return str(refusal)
            except struct.error:
                return _MALFORMED

    def close(self) -> None:
        self._parser.close()
        self._collected.clear()

    def _messages(self) -> Parser[None]:
        while True:
            is_compressed, size = struct.unpack(">BI", (yield _PREFIX_BYTES))
            if is_compressed:  # its true size is unknown
                raise _RefusalError(
                    "The server takes no compressed message. Turn gRPC's compression off; that of "
                    "Arrow works"
                )
            self._admit(size, "")
            yield from self._fields(self._position + size)

    def _fields(self, end: int) -> Parser[None]:
        """Parse the Protobuf fields of a message that ends at position `end`."""
        header, has_body = b"", False
        for _ in range(_MAX_FIELDS):
            if self._position == end:
                return
            number, kind = divmod((yield from _varint()), 8)
            if kind not in (_VARINT, _LENGTH_DELIMITED, *_FIXED_BYTES) or (
                has_body and number == _HEADER_FIELD
            ):
                break
            value = _FIXED_BYTES.get(kind) or (yield from _varint())
            size = 0 if kind == _VARINT else value
            if (after := self._position + size) > end:
                break
            if number == _HEADER_FIELD:
                header = (yield size) if size <= _LARGEST_HEADER else b""
            elif number == _BODY_FIELD and size:
                has_body = True
                yield from self._body(_compressed_buffers(header), after)
            yield self._position - after  # skip what is left of the field
        raise _RefusalError(_MALFORMED)

    def _body(self, offsets: Counter[int], end: int) -> Parser[None]:
        """Add up the uncompressed lengths of the buffers at these offsets, checking the total."""
        start, total = self._position, 0
        for offset, count in sorted(offsets.items()):
            if not self._position <= start + offset <= end - 8:
                raise _RefusalError(_MALFORMED)
            yield self._position - start - offset
            total += count * max(0, int.from_bytes((yield 8), "little", signed=True))
            self._admit(total, " or more, uncompressed,")

    def _admit(self, size: int, remark: str) -> None:
        if size > self._limit:
            raise _RefusalError(
                f"A message of {size:,} bytes{remark} is over the server's limit of "
                f"{self._limit:,}. Send smaller batches, values or SQL, or raise its --memory-limit"
            )
        if not self._charge(size + _PREFIX_BYTES):
            raise _RefusalError(BUSY)


def _varint() -> Parser[int]:
    value = 0
    for shift in range(0, 70, 7):
        [byte] = yield 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise _RefusalError(_MALFORMED)


def _compressed_buffers(header: bytes) -> Counter[int]:
    """Return how many compressed buffers start at each offset in a message's body.

    The header is a FlatBuffer, as defined by Arrow's Message.fbs.
    """

    def number(form: str, at: int) -> int:
        return int(struct.unpack_from(form, header, at)[0])

    def field(table: int, index: int) -> int:
        """Return the position of a table's field, or 0 if the field is absent."""
        slots, slot = table - number("<i", table), 4 + 2 * index
        offset = number("<H", slots + slot) if slot < number("<H", slots) else 0
        return offset and table + offset

    def pointed_at(at: int) -> int:
        return at + number("<I", at)

    message = pointed_at(0)
    # The fields used: of Message, 1 header_type and 2 header; of DictionaryBatch, 1 data; of
    # RecordBatch, 2 buffers and 3 compression.
    kind, batch = number("B", field(message, 1)), pointed_at(field(message, 2))
    if kind == _DICTIONARY_BATCH:
        batch = pointed_at(field(batch, 1))
    if kind not in (_DICTIONARY_BATCH, _RECORD_BATCH) or not field(batch, 3):
        return Counter()
    start = pointed_at(field(batch, 2)) + 4
    buffers = struct.iter_unpack("<qq", header[start : start + 16 * number("<I", start - 4)])
    return Counter(offset for offset, length in buffers if length)
