"""Reads the data of COPY FROM STDIN into Arrow batches.

Most columns stay text, which the write then casts, or refuses if that would change a value. Bytes
and arrays, whose texts mean something else to DuckDB, are decoded here.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from skipstone.engine.cursor import Columns
from skipstone.server.postgres.copy_format import BINARY_SIGNATURE, ESCAPES, CopyFormat
from skipstone.server.postgres.messages import INT16, INT32, decoded
from skipstone.server.postgres.sqlstates import BAD_COPY_FORMAT, ProtocolError
from skipstone.server.postgres.values import pg_types as pg
from skipstone.server.postgres.values.decoders import decode
from skipstone.store.interrupts import check_interrupt

_BLOCK_BYTES = 4 << 20
_BINARY_BATCH_ROWS = 8192
_END_MARK = re.compile(rb"(?m)^\\\.\r?\n?\Z")
_INNER_END_MARK = re.compile(rb"\\\.(?<![^\n]\\\.)\r?\n")
_ESCAPE = re.compile(rb"\\(?:([0-7]{1,3})|x([0-9a-fA-F]{1,2})|(.))", re.DOTALL)
_UNESCAPED = {escape.encode(): character.encode() for character, escape in ESCAPES.items()}


def schema_for(columns: Columns) -> pa.Schema:
    """Return the schema of the batches. JSON is marked as such, so that its escapes are read."""
    types = [(name, pg.pg_type_of(type_)) for name, type_ in columns]
    return pa.schema((name, pa.json_() if t is pg.JSON else _arrow_type(t)) for name, t in types)


def read_batches(file: IO[bytes], format: CopyFormat, columns: Columns) -> Iterator[pa.RecordBatch]:
    """Yield the rows in a file of COPY's data, with the schema that `schema_for` gives."""
    schema, types = schema_for(columns), [pg.pg_type_of(type_) for _, type_ in columns]
    if format.is_binary:
        rows = _binary_rows(file, types)
        while part := list(islice(rows, _BINARY_BATCH_ROWS)):
            check_interrupt()
            columns_of_part = map(pa.array, zip(*part, strict=True), map(_arrow_type, types))
            yield pa.record_batch(list(columns_of_part), schema)
        return
    for number, block in enumerate(_blocks(file, format)):
        check_interrupt()
        texts = _parsed(block, format, len(columns)).slice(format.header and not number)
        for batch in texts.to_batches():
            values = batch.columns if format.name == "csv" else map(_unescaped, batch.columns)
            yield pa.record_batch(list(map(_typed, values, types)), schema)


def _arrow_type(type_: pg.PgType) -> pa.DataType:
    if type_.element:
        return pa.list_(_arrow_type(type_.element))
    return pa.binary() if type_ is pg.BYTEA else pa.string()


def _blocks(file: IO[bytes], format: CopyFormat) -> Iterator[bytes]:
    """Yield the data in parts that end where a row does, without the mark of its end."""
    quote = format.quote.encode()
    while block := bytearray(file.read(_BLOCK_BYTES) + file.readline()):
        is_in_quotes = format.name == "csv" and block.count(quote) % 2
        while is_in_quotes:
            if not (line := file.readline()):
                raise ProtocolError(BAD_COPY_FORMAT, "A quote in COPY's data is never closed.")
            block += line
            is_in_quotes ^= line.count(quote) % 2
        if end := _END_MARK.search(block, max(0, len(block) - 4)):
            del block[end.start() :]
        if format.name == "text" and _INNER_END_MARK.search(block):
            raise ProtocolError(BAD_COPY_FORMAT, "COPY's data goes on after the mark of its end.")
        if block:
            yield bytes(block)


def _parsed(block: bytes, format: CopyFormat, width: int) -> pa.Table:
    """Split lines into texts. Those of the text format still have their escapes."""
    is_csv, names = format.name == "csv", list(map(str, range(width)))
    delimiter = format.delimiter.encode()
    if not is_csv and b"\\" + delimiter in block:  # as a number, it divides no columns
        escaped = re.compile(rb"\\(\\|%s)" % re.escape(delimiter))
        block = escaped.sub(lambda m: m[0] if m[1] == b"\\" else b"\\%03o" % ord(m[1]), block)
    if not block.endswith(b"\n"):
        block += b"\n"
    try:
        return csv.read_csv(
            io.BytesIO(block),
            csv.ReadOptions(use_threads=False, block_size=len(block) + 1, column_names=names),
            csv.ParseOptions(
                delimiter=format.delimiter, quote_char=is_csv and format.quote,
                newlines_in_values=is_csv, ignore_empty_lines=width > 1,
            ),
            csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), null_values=[format.null],
                strings_can_be_null=True, quoted_strings_can_be_null=False,
            ),
        )  # fmt: skip
    except pa.ArrowInvalid as error:
        raise ProtocolError(BAD_COPY_FORMAT, f"COPY's data is not valid: {error}") from None


def _unescaped(texts: pa.Array) -> pa.Array:
    def character(match: re.Match[bytes]) -> bytes:
        octal, hexadecimal, other = match.groups()
        if other:
            return _UNESCAPED.get(other, other)
        return bytes([int(octal, 8) & 0xFF if octal else int(hexadecimal, 16)])

    has_escape = pc.match_substring(texts, "\\").fill_null(False)
    found = texts.filter(has_escape).cast(pa.binary()).to_pylist()
    plain = pa.array([decoded(_ESCAPE.sub(character, each)) for each in found], pa.string())
    return pc.replace_with_mask(texts, has_escape, plain) if found else texts


def _typed(texts: pa.Array, type_: pg.PgType) -> pa.Array:
    if (arrow_type := _arrow_type(type_)) == pa.string():
        return texts
    given = texts.cast(pa.binary()).to_pylist()
    return pa.array([_for_arrow(each, type_, is_binary=False) for each in given], arrow_type)


def _for_arrow(data: bytes | None, type_: pg.PgType, is_binary: bool) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(plain, value))
        return value if isinstance(value, bytes | None) else str(value)

    return None if data is None else plain(decode(data, type_, is_binary))


def _binary_rows(file: IO[bytes], types: Sequence[pg.PgType]) -> Iterator[list[Any]]:
    def take(size: int) -> bytes:
        data = b""
        while len(data) < size and (more := file.read(min(size - len(data), _BLOCK_BYTES))):
            data += more  # a false length must not reserve memory
        if len(data) != size:
            raise ProtocolError(BAD_COPY_FORMAT, "COPY's binary data is cut off.")
        return data

    def value() -> bytes | None:
        return None if (size := INT32.unpack(take(4))[0]) == -1 else take(size)

    if take(len(BINARY_SIGNATURE) + 4) != BINARY_SIGNATURE + bytes(4):
        raise ProtocolError(BAD_COPY_FORMAT, "The data does not start as a binary COPY does.")
    value()  # the header's extension
    while (count := INT16.unpack(take(2))[0]) != -1:
        if count != len(types):
            raise ProtocolError(BAD_COPY_FORMAT, f"A row has {count} values, not {len(types)}.")
        yield [_for_arrow(value(), type_, is_binary=True) for type_ in types]
