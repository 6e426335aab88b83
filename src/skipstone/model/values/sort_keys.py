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


class Family(Enum):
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
class KeySpace:
    """How a type's values become keys.

    Most values are whole numbers of steps: `lowest` to `highest` of them. A step is 10**-scale
    for numbers and `tick` nanoseconds for times.
    """

    family: Family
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
        return not self.is_wide and self.family not in (Family.TEXT, Family.ENUM, Family.BLOB)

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
    "boolean": KeySpace(Family.BOOLEAN),
    **dict.fromkeys(("tinyint", "smallint", "integer", "bigint"), KeySpace(Family.NUMBER)),
    **dict.fromkeys(("utinyint", "usmallint", "uinteger"), KeySpace(Family.NUMBER, 0, 2**32 - 1)),
    "ubigint": KeySpace(Family.NUMBER, 0, 2**64 - 1),
    "hugeint": KeySpace(Family.NUMBER, *_INT128),
    "uhugeint": KeySpace(Family.NUMBER, *_UINT128),
    **dict.fromkeys(("float", "double"), KeySpace(Family.FLOAT)),
    "date": KeySpace(Family.MOMENT, tick=DAY),
    **dict.fromkeys(
        ("timestamp", "timestamp_s", "timestamp_ms"), KeySpace(Family.MOMENT, tick=MICROSECOND)
    ),
    "timestamp_ns": KeySpace(Family.MOMENT),
    "timestamp with time zone": KeySpace(Family.INSTANT, tick=MICROSECOND),
    "time": KeySpace(Family.TIME, tick=MICROSECOND),
    "time_ns": KeySpace(Family.TIME),
    "uuid": KeySpace(Family.UUID, *_UINT128),
    "enum": KeySpace(Family.ENUM),
    "blob": KeySpace(Family.BLOB),
}


@lru_cache(maxsize=1024)
def key_space(type_: SqlType) -> KeySpace | None:
    """None for a type that has no bounds."""
    if type_.id == "decimal":
        precision, scale = decimal_size(type_.text)
        limits = _INT128 if precision > 18 else (INT64_MIN, INT64_MAX)
        return KeySpace(Family.NUMBER, *limits, scale=scale, is_decimal=True)
    if type_.text == "VARCHAR":
        # Bounds are in byte order, and a collation is not.
        return None if type_.collation else KeySpace(Family.TEXT)
    return _SPACES.get(type_.id)
