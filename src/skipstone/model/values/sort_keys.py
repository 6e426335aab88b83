"""Sort keys: an encoding of values that compares as DuckDB compares the values themselves.

A sort key is a 64-bit integer or a byte string. Min/max statistics are sort keys, and so are the
constants that are tested against them. Testing them therefore needs no knowledge of SQL types. (A
sort key here is an encoded value, and not a column by which a table is sorted.)

Only the sort keys of an ENUM do not compare as its values do. An ENUM's sort key is its label,
while DuckDB orders labels as they were declared. So only tests of equality prune on an ENUM.
"""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache

from skipstone.model.values.types import SqlType

Key = int | bytes

INT64_MIN = -(2**63)
INT64_MAX = 2**63 - 1
NAN_KEY = 0x7FF8 << 48
# The most bytes that a stored maximum may have.
LONGEST_KEY = 512
TOP_BYTES = b"\xff" * (LONGEST_KEY + 1)
"""Greater than every stored upper bound: a maximum of over LONGEST_KEY bytes counts as unknown."""

# Durations, in nanoseconds.
MICROSECOND = 1_000
SECOND = 1_000_000_000
DAY = 86_400 * SECOND


class TypeFamily(Enum):
    """A group of SQL types whose values are encoded as sort keys in the same way.

    NUMBER is the integers and decimals. MOMENT is dates and timestamps without a time zone, and
    INSTANT is TIMESTAMPTZ.
    """

    BOOLEAN = auto()
    NUMBER = auto()
    FLOAT = auto()
    MOMENT = auto()
    INSTANT = auto()
    TIME = auto()
    UUID = auto()
    TEXT = auto()
    ENUM = auto()
    BLOB = auto()


@dataclass(frozen=True)
class SortKeyCodec:
    """How the values of one SQL type become sort keys.

    Most types count in whole steps. For example, 1.50 as a DECIMAL(9, 2) is 150 steps of 0.01, and
    a DATE is a number of days since 1970.

    Attributes:
        lowest: The least number of steps that can be encoded.
        highest: The greatest.
        scale: For a number, a step is 10**-scale.
        tick: For a date or time, a step is this many nanoseconds.
    """

    family: TypeFamily
    lowest: int = INT64_MIN
    highest: int = INT64_MAX
    scale: int = 0
    tick: int = 1
    is_decimal: bool = False

    @property
    def is_wide(self) -> bool:
        """Whether the steps need more than 64 bits, so that a sort key is 16 bytes."""
        return self.highest - self.lowest >= 2**64

    @property
    def has_integer_keys(self) -> bool:
        """Whether the sort keys are integers, and not byte strings."""
        return not self.is_wide and self.family not in (
            TypeFamily.TEXT,
            TypeFamily.ENUM,
            TypeFamily.BLOB,
        )

    def key(self, steps: int) -> Key:
        """Return the sort key for a number of steps between `lowest` and `highest`.

        An unsigned 64-bit value is shifted down by 2**63, so that it fits a signed integer.
        """
        if self.is_wide:
            return (steps - self.lowest).to_bytes(16, "big")
        return steps + INT64_MIN if self.highest > INT64_MAX else steps


def float_key(value: float) -> int:
    """Return a float's sort key. 0.0 and -0.0 share one, and NaN's is above infinity's."""
    if math.isnan(value):
        return NAN_KEY
    magnitude: int = struct.unpack("<q", struct.pack("<d", abs(value)))[0]
    return -magnitude if value < 0 else magnitude


def decimal_size(type_text: str) -> tuple[int, int]:
    """Return the precision and the scale in "DECIMAL(p,s)"."""
    precision, scale = type_text.removeprefix("DECIMAL(").removesuffix(")").split(",")
    return int(precision), int(scale)


_INT128 = (-(2**127), 2**127 - 1)
_UINT128 = (0, 2**128 - 1)
_CODECS = {
    "boolean": SortKeyCodec(TypeFamily.BOOLEAN),
    **dict.fromkeys(("tinyint", "smallint", "integer", "bigint"), SortKeyCodec(TypeFamily.NUMBER)),
    **dict.fromkeys(
        ("utinyint", "usmallint", "uinteger"), SortKeyCodec(TypeFamily.NUMBER, 0, 2**32 - 1)
    ),
    "ubigint": SortKeyCodec(TypeFamily.NUMBER, 0, 2**64 - 1),
    "hugeint": SortKeyCodec(TypeFamily.NUMBER, *_INT128),
    "uhugeint": SortKeyCodec(TypeFamily.NUMBER, *_UINT128),
    **dict.fromkeys(("float", "double"), SortKeyCodec(TypeFamily.FLOAT)),
    "date": SortKeyCodec(TypeFamily.MOMENT, tick=DAY),
    **dict.fromkeys(
        ("timestamp", "timestamp_s", "timestamp_ms"),
        SortKeyCodec(TypeFamily.MOMENT, tick=MICROSECOND),
    ),
    "timestamp_ns": SortKeyCodec(TypeFamily.MOMENT),
    "timestamp with time zone": SortKeyCodec(TypeFamily.INSTANT, tick=MICROSECOND),
    "time": SortKeyCodec(TypeFamily.TIME, tick=MICROSECOND),
    "time_ns": SortKeyCodec(TypeFamily.TIME),
    "uuid": SortKeyCodec(TypeFamily.UUID, *_UINT128),
    "enum": SortKeyCodec(TypeFamily.ENUM),
    "blob": SortKeyCodec(TypeFamily.BLOB),
}


@lru_cache(maxsize=1024)
def sort_key_codec(type_: SqlType) -> SortKeyCodec | None:
    """Return the codec for a type, or None if the type has no min/max statistics."""
    if type_.id == "decimal":
        precision, scale = decimal_size(type_.text)
        limits = _INT128 if precision > 18 else (INT64_MIN, INT64_MAX)
        return SortKeyCodec(TypeFamily.NUMBER, *limits, scale=scale, is_decimal=True)
    if type_.text == "VARCHAR":
        # Statistics are in byte order, which a collation does not follow.
        return None if type_.collation else SortKeyCodec(TypeFamily.TEXT)
    return _CODECS.get(type_.id)
