"""Keys: values in a form that compares as DuckDB compares the values themselves.

Bounds and the constants that are tested against them are both keys. A key is a 64-bit integer or
a byte string, so that pruning needs no knowledge of types.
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
LONGEST_KEY = 512
TOP_BYTES = b"\xff" * (LONGEST_KEY + 1)
"""Above every byte key, since none is longer than LONGEST_KEY."""

MICROSECOND = 1_000
SECOND = 1_000_000_000
DAY = 86_400 * SECOND


class TypeFamily(Enum):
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
    """How a type's values become keys.

    Most values are whole numbers of steps: `lowest` to `highest` of them. A step is 10**-scale
    for numbers and `tick` nanoseconds for times.
    """

    family: TypeFamily
    lowest: int = INT64_MIN
    highest: int = INT64_MAX
    scale: int = 0
    tick: int = 1
    is_decimal: bool = False

    @property
    def is_wide(self) -> bool:
        return self.highest - self.lowest >= 2**64

    @property
    def has_numbers(self) -> bool:
        """Whether its keys are integers, and not bytes."""
        return not self.is_wide and self.family not in (
            TypeFamily.TEXT,
            TypeFamily.ENUM,
            TypeFamily.BLOB,
        )

    def key(self, steps: int) -> Key:
        """The key of a value between `lowest` and `highest`."""
        if self.is_wide:
            return (steps - self.lowest).to_bytes(16, "big")
        return steps + INT64_MIN if self.highest > INT64_MAX else steps


def float_key(value: float) -> int:
    """The two zeros are one key, and NaN lies above infinity."""
    if math.isnan(value):
        return NAN_KEY
    magnitude: int = struct.unpack("<q", struct.pack("<d", abs(value)))[0]
    return -magnitude if value < 0 else magnitude


def decimal_size(type_text: str) -> tuple[int, int]:
    """The precision and scale in "DECIMAL(p,s)"."""
    precision, scale = type_text.removeprefix("DECIMAL(").removesuffix(")").split(",")
    return int(precision), int(scale)


_INT128 = (-(2**127), 2**127 - 1)
_UINT128 = (0, 2**128 - 1)
_SPACES = {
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
def key_space(type_: SqlType) -> SortKeyCodec | None:
    """None for a type that has no bounds."""
    if type_.id == "decimal":
        precision, scale = decimal_size(type_.text)
        limits = _INT128 if precision > 18 else (INT64_MIN, INT64_MAX)
        return SortKeyCodec(TypeFamily.NUMBER, *limits, scale=scale, is_decimal=True)
    if type_.text == "VARCHAR":
        # Bounds are in byte order, and a collation is not.
        return None if type_.collation else SortKeyCodec(TypeFamily.TEXT)
    return _SPACES.get(type_.id)
