"""Time grains: the sizes of time buckets, and which buckets lie within which.

Days lie within weeks and months, but weeks do not lie within months. A materialized view that
groups by day can therefore answer a query that groups by month: whatever depends only on a time's
month is the same for the start of its day. A comparison whose answer changes only at midnight can
be made on the start of the day, too.
"""

from __future__ import annotations

import datetime as dt
import re
from typing import NamedTuple

from skipstone.model.values.sort_keys import DAY, INT64_MIN, SECOND, Key, sort_key_codec
from skipstone.model.values.types import SqlType
from skipstone.plan.expr.constants import UNTYPED, Bindings, ConstantExpr
from skipstone.plan.expr.expressions import CAST, Expr, FunctionExpr

BUCKETED_TYPES = ("date", "timestamp")

_EPOCH = dt.date(1970, 1, 1)
_A_MONDAY = (dt.date(2000, 1, 3) - _EPOCH).days * DAY  # where DuckDB's buckets start


class Grain(NamedTuple):
    """The size of a time bucket: a number of `months`, or else a `width` in nanoseconds.

    Exactly one of the two is set. As in DuckDB, buckets of months are counted from January 2000,
    and the others from Monday, 3 January 2000.
    """

    months: int = 0
    width: int = 0

    def lies_within(self, other: Grain) -> bool:
        """Whether each bucket of this grain lies wholly in one bucket of the other.

        Six hours lie within a day, and so within a month. Five hours do not, and nor do two days.
        """
        if self.months:
            return bool(other.months) and other.months % self.months == 0
        return (DAY if other.months else other.width) % self.width == 0

    def starts_at(self, key: Key | None, type_: SqlType) -> bool:
        """Whether a bucket starts exactly at this sort key, or the key is a range's open end."""
        codec = sort_key_codec(type_)
        if key is None or key == INT64_MIN:
            return True
        assert codec is not None and isinstance(key, int)
        if not self.months:
            return (key * codec.tick - _A_MONDAY) % self.width == 0
        days, rest = divmod(key * codec.tick, DAY)
        if rest or not 1 <= (ordinal := days + _EPOCH.toordinal()) <= dt.date.max.toordinal():
            return False
        date = dt.date.fromordinal(ordinal)
        return date.day == 1 and ((date.year - 2000) * 12 + date.month - 1) % self.months == 0


class TimeBucketCall(NamedTuple):
    """A call whose value is the same for all times in one bucket of `grain`.

    Attributes:
        position: The index of the argument that is the time.
        is_start: Whether the value is the bucket's start, as for `date_trunc('month', t)` and not
            for `month(t)`.
    """

    position: int
    grain: Grain
    is_start: bool = False


_UNITS = {
    "second": Grain(width=SECOND), "minute": Grain(width=60 * SECOND),
    "hour": Grain(width=3600 * SECOND), "day": Grain(width=DAY), "week": Grain(width=7 * DAY),
    "month": Grain(1), "quarter": Grain(3), "year": Grain(12),
}  # fmt: skip
_PARTS = _UNITS | {
    **dict.fromkeys(("dayofweek", "dow", "isodow", "weekday", "dayname"), _UNITS["day"]),
    **dict.fromkeys(("dayofmonth", "dayofyear", "doy"), _UNITS["day"]),
    **dict.fromkeys(("weekofyear", "yearweek", "isoyear"), _UNITS["week"]),
    **dict.fromkeys(("monthname", "last_day"), _UNITS["month"]),
    **dict.fromkeys(("decade", "century", "millennium"), _UNITS["year"]),
}
# The letters of strftime's formats, by the unit at which their text changes, finest first.
_LETTERS = {"second": "STX", "minute": "M", "hour": "HIp", "day": "djaAwuUWVGx", "month": "mbB"}
_INTERVAL = re.compile(r"(?:(\d+) years? ?)?(?:(\d+) months? ?)?(?:(\d+) days? ?)?(\d+:\d+:\d+)?")


def as_bucket_call(expr: Expr, bindings: Bindings) -> TimeBucketCall | None:
    """Return the expression as a `TimeBucketCall`, or None if it is not one.

    The result holds only if the time's type is one of `BUCKETED_TYPES`, which the caller must
    check.
    """
    if not isinstance(expr, FunctionExpr):
        return None
    name, arguments = expr.name, expr.arguments
    if name == CAST and "".join(expr.syntax).lower() == "cast( as date)":
        return TimeBucketCall(0, _UNITS["day"], is_start=True)
    if len(arguments) == 1:
        return TimeBucketCall(0, _PARTS[name]) if name in _PARTS else None
    position = int(name != "strftime")
    if name not in ("date_trunc", "date_part", "time_bucket", "strftime") or len(arguments) != 2:
        return None
    if not isinstance(given := arguments[1 - position], ConstantExpr) or given.reads_clock:
        return None
    if name == "time_bucket":
        grain = _interval_grain(bindings.converted([given], "CAST({} AS INTERVAL)")[0].text or "")
        return grain and TimeBucketCall(position, grain, is_start=True)
    [(type_, text)] = bindings.constants([given])
    if text is None or type_ != UNTYPED:
        return None
    unit = _finest_unit(text) if name == "strftime" else text.lower().removesuffix("s")
    is_start = name == "date_trunc" and unit in _UNITS
    return TimeBucketCall(position, _PARTS[unit], is_start) if unit in _PARTS else None


def _finest_unit(date_format: str) -> str:
    """Return the finest unit that a strftime format shows, or "" if it has an unknown letter."""
    letters = set(re.findall("%-?(.)", date_format)) - set("%Yy")
    if not letters <= set("".join(_LETTERS.values())):
        return ""
    return next((unit for unit, own in _LETTERS.items() if letters & set(own)), "year")


def _interval_grain(interval: str) -> Grain | None:
    """Return the grain of a printed interval, if it is positive whole months or whole seconds."""
    if not (match := _INTERVAL.fullmatch(interval)):
        return None
    years, months, days = (int(each or 0) for each in match.groups()[:3])
    hours, minutes, seconds = map(int, (match[4] or "0:0:0").split(":"))
    grain = Grain(
        12 * years + months, days * DAY + (hours * 3600 + minutes * 60 + seconds) * SECOND
    )
    return grain if bool(grain.months) != bool(grain.width) else None
