"""Builds Arrow extension arrays for Python values that only DuckDB has a type for."""

import datetime as dt
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

_MAX_OFFSET = 16 * 3600 - 1  # seconds


def wide_integers(values: Sequence[int | None]) -> pa.Array:
    """Return integers as the first of HUGEINT, UHUGEINT and BIGNUM that holds them all."""
    present = [value for value in values if value is not None]
    least, most = min(present), max(present)
    if least >= -(2**127) and most < 2**127:
        return _array("hugeint", 16, values, lambda n: n.to_bytes(16, "little", signed=True))
    if least >= 0 and most < 2**128:
        return _array("uhugeint", 16, values, lambda n: n.to_bytes(16, "little"))
    return _array("bignum", -1, values, _bignum)


def zoned_times(values: Sequence[dt.time | None]) -> pa.Array:
    """Return times as TIMETZ. Raise ValueError for one without a fixed offset."""
    return _array("time_tz", 8, values, _time_tz)


def _array(name: str, size: int, values: Sequence[Any], pack: Callable[[Any], bytes]) -> pa.Array:
    """Return an array of DuckDB's type `name`. A value has `size` bytes, or any number for -1."""
    packed = pa.array([None if each is None else pack(each) for each in values], pa.binary(size))
    return pa.ExtensionArray.from_storage(pa.opaque(packed.type, name, "DuckDB"), packed)


def _bignum(value: int) -> bytes:
    """Return DuckDB's bytes for a BIGNUM.

    Three bytes have a flag and the length, and the magnitude follows. All are inverted if the value
    is negative.
    """
    size = max(1, (abs(value).bit_length() + 7) // 8)
    packed = (size | 1 << 23).to_bytes(3) + abs(value).to_bytes(size)
    return packed if value >= 0 else bytes(byte ^ 0xFF for byte in packed)


def _time_tz(value: dt.time) -> bytes:
    """Return DuckDB's bytes for a TIMETZ.

    The microseconds of the day take 40 bits. The offset, counted down from its maximum, takes 24.
    """
    offset = value.utcoffset()
    if offset is None or offset.microseconds or abs(offset.total_seconds()) > _MAX_OFFSET:
        raise ValueError(f"{value} needs a fixed offset of under 16 hours, to be a TIMETZ")
    clock = ((value.hour * 60 + value.minute) * 60 + value.second) * 10**6 + value.microsecond
    return (clock << 24 | _MAX_OFFSET - int(offset.total_seconds())).to_bytes(8, "little")
