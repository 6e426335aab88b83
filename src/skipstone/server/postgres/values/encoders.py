"""Encodes single Python values, to the same bytes as the SQL in `encoding_sql.py` does."""

from __future__ import annotations

import datetime as dt
import struct
from collections.abc import Callable
from decimal import Decimal
from operator import attrgetter
from typing import Any

from skipstone.model.values.types import SqlType
from skipstone.server.postgres.values import pg_types as pg
from skipstone.server.postgres.values.pg_types import pg_type_of

Encoder = Callable[[Any], bytes]

EPOCH = dt.datetime(2000, 1, 1)
MICROSECOND = dt.timedelta(microseconds=1)
NUMBER_FORMATS = {
    pg.BOOL: struct.Struct(">?"),
    pg.INT2: struct.Struct(">h"),
    pg.INT4: struct.Struct(">i"),
    pg.INT8: struct.Struct(">q"),
    pg.OID: struct.Struct(">I"),
    pg.FLOAT4: struct.Struct(">f"),
    pg.FLOAT8: struct.Struct(">d"),
}

_NOT_FINITE = {"inf": "Infinity", "-inf": "-Infinity", "nan": "NaN"}


def encoder_for(type_: SqlType, is_binary: bool) -> Encoder | None:
    """Return the encoder of a type's values, or None if those are left to SQL."""
    if type_.children:
        return None
    return (_BINARY if is_binary else _TEXT).get(pg_type_of(type_))


def _as_str(value: object) -> bytes:
    return str(value).encode()


def _float_text(value: float) -> bytes:
    return _NOT_FINITE.get(text := repr(value), text).encode()


def _timestamp_text(value: dt.datetime) -> bytes:
    """Return a time with no zeros at the end of its fraction, or of its offset from UTC."""
    text = value.isoformat(" ", "microseconds")
    clock, offset = text[:26].rstrip("0").removesuffix("."), text[26:].removesuffix(":00")
    return (clock + offset).encode()


def _timestamp(value: dt.datetime) -> bytes:
    since = value - EPOCH.replace(tzinfo=value.tzinfo and dt.UTC)
    return NUMBER_FORMATS[pg.INT8].pack(since // MICROSECOND)


def _numeric(value: Decimal | int) -> bytes:
    whole, _, fraction = f"{Decimal(value).copy_abs():f}".partition(".")
    text = "0" * (-len(whole) % 4) + whole + fraction + "0" * (-len(fraction) % 4)
    digits = [int(text[at : at + 4]) for at in range(0, len(text), 4)]
    header = len(digits), (len(whole) - 1) // 4, 0x4000 * (value < 0), len(fraction)
    return struct.pack(f">{4 + len(digits)}h", *header, *digits)


_TEXT: dict[pg.PgType, Encoder] = {
    **dict.fromkeys((pg.INT2, pg.INT4, pg.INT8, pg.OID), _as_str),
    **dict.fromkeys((pg.TEXT, pg.JSON, pg.UUID, pg.DATE), _as_str),
    **dict.fromkeys((pg.TIMESTAMP, pg.TIMESTAMPTZ), _timestamp_text),
    pg.BOOL: lambda value: b"t" if value else b"f",
    pg.BYTEA: lambda value: b"\\x" + value.hex().encode(),
    pg.FLOAT8: _float_text,
    pg.NUMERIC: lambda value: f"{Decimal(value):f}".encode(),
}
_BINARY: dict[pg.PgType, Encoder] = {
    **{type_: form.pack for type_, form in NUMBER_FORMATS.items()},
    **dict.fromkeys((pg.TEXT, pg.JSON), _as_str),
    **dict.fromkeys((pg.TIMESTAMP, pg.TIMESTAMPTZ), _timestamp),
    pg.BYTEA: bytes,
    pg.DATE: lambda value: NUMBER_FORMATS[pg.INT4].pack((value - EPOCH.date()).days),
    pg.NUMERIC: _numeric,
    pg.UUID: attrgetter("bytes"),
}
