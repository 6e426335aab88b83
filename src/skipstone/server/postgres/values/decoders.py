"""Decodes the values that a client sends, as parameters or in a binary COPY.

The result is a Python value where one is exact. Otherwise it is a text that DuckDB casts to the
same value, as for an infinite date or an interval of months.
"""

from __future__ import annotations

import datetime as dt
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Context, Decimal
from functools import partial
from typing import Any
from uuid import UUID

import numpy as np

from skipstone.server.postgres.messages import INT32, Body, decoded
from skipstone.server.postgres.sqlstates import FEATURE_NOT_SUPPORTED, ProtocolError
from skipstone.server.postgres.values import pg_types as pg
from skipstone.server.postgres.values.encoders import EPOCH, MICROSECOND, NUMBER_FORMATS

_BOOLEANS = {
    **dict.fromkeys(("t", "true", "y", "yes", "on", "1"), True),
    **dict.fromkeys(("f", "false", "n", "no", "off", "0"), False),
}
_NUMERIC_SPECIALS = {0xC000: "NaN", 0xD000: "Infinity", 0xF000: "-Infinity"}
_ARRAY_ITEM = re.compile(r'\s*(?:"((?:[^"\\]|\\.)*+)"|([^",{}\\]*+))\s*(,|\Z)', re.DOTALL)
_BYTEA_ESCAPE = re.compile(rb"\\(\\|[0-3][0-7]{2})")
_PLAIN_TIME = re.compile(
    r"[0-9]{4}-[0-9]{2}-[0-9]{2}([ T][0-9:]{5,8}(\.[0-9]{1,6})?([+-][0-9:]+)?)?"
)
_ONE_DIMENSION = "An array from a client must have one dimension."


def decode(data: bytes, type_: pg.PgType, is_binary: bool) -> Any:
    """Return the value in these bytes. Raise ProtocolError if they are not of the type."""
    try:
        return _from_binary(data, type_) if is_binary else from_text(decoded(data), type_)
    except (ArithmeticError, LookupError, ValueError, struct.error):
        sqlstate = "22P03" if is_binary else "22P02"
        shown = data[:40].hex() if is_binary else data[:40].decode(errors="replace")
        raise ProtocolError(sqlstate, f'"{shown}" is not valid for {type_.title}.') from None


def from_text(text: str, type_: pg.PgType) -> Any:
    if element := type_.element:
        return [None if each is None else from_text(each, element) for each in _array_items(text)]
    return _TEXT.get(type_, str)(text)


def _array_items(text: str) -> Iterator[str | None]:
    if (text := text.strip())[:1] + text[-1:] != "{}":
        raise ValueError
    if (inside := text[1:-1].strip()).startswith("{"):
        raise ProtocolError(FEATURE_NOT_SUPPORTED, _ONE_DIMENSION)
    at, has_more = 0, bool(inside)
    while has_more:
        if not (item := _ARRAY_ITEM.match(inside, at)) or item[2] == "":
            raise ValueError
        quoted, bare, has_more, at = item[1], item[2], bool(item[3]), item.end()
        if quoted is not None:
            yield re.sub(r"(?s)\\(.)", r"\1", quoted)
        else:
            yield None if bare.strip().upper() == "NULL" else bare.strip()


def _bytea(text: str) -> bytes:
    if text.startswith("\\x"):
        return bytes.fromhex(text[2:])
    return _BYTEA_ESCAPE.sub(
        lambda m: m[1] if m[1] == b"\\" else bytes([int(m[1], 8)]), text.encode()
    )


def _time_text(type_: pg.PgType, text: str) -> dt.date | str:
    """Return a date or a timestamp. As in PostgreSQL, a type with no zone ignores an offset."""
    if type_ is pg.DATE:
        text = re.sub(" [+-][0-9:]+$", "", text)  # as JDBC sends it
    if _PLAIN_TIME.fullmatch(text):
        with suppress(ValueError):
            value = dt.datetime.fromisoformat(text)
            if type_ is not pg.TIMESTAMPTZ:
                return value.date() if type_ is pg.DATE else value.replace(tzinfo=None)
            if value.tzinfo:
                return value
    return re.sub(r"^(\S+)(.*) BC$", r"\1 (BC)\2", text)


def _from_binary(data: bytes, type_: pg.PgType) -> Any:
    if form := NUMBER_FORMATS.get(type_):
        return form.unpack(data)[0]
    if type_.element is None:
        return _BINARY.get(type_, decoded)(data)
    body = Body(data)
    dimensions, _, oid = (body.number(INT32) for _ in range(3))
    if dimensions > 1:
        raise ProtocolError(FEATURE_NOT_SUPPORTED, _ONE_DIMENSION)
    length, _ = (body.number(INT32) if dimensions else 0 for _ in range(2))
    items = [body.value() for _ in range(length)]
    body.finish()
    return [None if each is None else _from_binary(each, pg.BY_OID[oid]) for each in items]


def _numeric(data: bytes) -> Decimal:
    count, weight, sign, scale = struct.unpack_from(">HhHH", data)
    if sign in _NUMERIC_SPECIALS:
        return Decimal(_NUMERIC_SPECIALS[sign])
    digits = "".join(f"{each:04}" for each in struct.unpack(f">{count}H", data[8:]))
    value = Decimal(f"{'-' * bool(sign)}0{digits}e{4 * (weight + 1 - count)}")
    return value.quantize(Decimal(f"1e-{scale}"), context=Context(prec=1000))


def _date(data: bytes) -> dt.date | str:
    [days] = struct.unpack(">i", data)
    with suppress(OverflowError):
        return EPOCH.date() + dt.timedelta(days)
    return _beyond_python(days, 31, "D")


def _timestamp(zone: dt.tzinfo | None, data: bytes) -> dt.datetime | str:
    count = int(struct.unpack(">q", data)[0])
    with suppress(OverflowError):
        return (EPOCH + count * MICROSECOND).replace(tzinfo=zone)
    text = _beyond_python(count, 63, "us")
    return f"{text}+00" if zone and "infinity" not in text else text


def _beyond_python(count: int, bits: int, unit: Any) -> str:
    """Return the text of an infinite time, or of one before the year 1 or after 9999."""
    if abs(count) >= 2**bits - 1:
        return "infinity" if count > 0 else "-infinity"
    since_1970 = count + (pg.EPOCH_DAYS if unit == "D" else pg.EPOCH_MICROSECONDS)
    [(year, day, clock)] = re.findall(
        "(-?[0-9]+)(-..-..)T?(.*)", str(np.datetime64(since_1970, unit))
    )
    date = f"{year}{day}" if int(year) > 0 else f"{1 - int(year):04}{day} (BC)"
    return f"{date} {clock}".strip()


def _clock(microseconds: int) -> str:
    seconds, fraction = divmod(microseconds, 10**6)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{fraction:06}"


def _time_with_zone(data: bytes) -> str:
    microseconds, west = struct.unpack(">qi", data)
    return f"{_clock(microseconds)}{'-' if west > 0 else '+'}{_clock(abs(west) * 10**6)[:8]}"


def _interval(data: bytes) -> str:
    microseconds, days, months = struct.unpack(">qii", data)
    return f"{months} months {days} days {microseconds} microseconds"


_TEXT: dict[pg.PgType, Callable[[str], Any]] = {
    **dict.fromkeys((pg.INT2, pg.INT4, pg.INT8, pg.OID), int),
    **dict.fromkeys((pg.FLOAT4, pg.FLOAT8), float),
    **{each: partial(_time_text, each) for each in (pg.DATE, pg.TIMESTAMP, pg.TIMESTAMPTZ)},
    pg.BOOL: lambda text: _BOOLEANS[text.strip().lower()],
    pg.BYTEA: _bytea,
    pg.NUMERIC: Decimal,
    pg.UUID: UUID,
}
_BINARY: dict[pg.PgType, Callable[[bytes], Any]] = {
    pg.BYTEA: bytes,
    pg.DATE: _date,
    pg.INTERVAL: _interval,
    pg.JSONB: lambda data: decoded(data[1:]),  # after the number of its format
    pg.NUMERIC: _numeric,
    pg.TIME: lambda data: _clock(*struct.unpack(">q", data)),
    pg.TIMESTAMP: partial(_timestamp, None),
    pg.TIMESTAMPTZ: partial(_timestamp, dt.UTC),
    pg.TIMETZ: _time_with_zone,
    pg.UUID: lambda data: UUID(bytes=data),
}
