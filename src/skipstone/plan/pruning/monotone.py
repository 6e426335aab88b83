"""The calls that keep order, in either direction, so that bounds pass through them.

Each becomes steps of SQL from a zone's `low` and `high` to new ones, which DuckDB evaluates. NULL
ends are unknown. Where a call is only nearly in order, a step first widens the ends:

    a time zone's clock goes back      by a day, if its offset changes within a day of an end
    30 and 31 January + 1 month        by a day
    floats round                       by more than any rounding
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from skipstone.model.values.sort_keys import TypeFamily, key_space
from skipstone.model.values.types import SqlType
from skipstone.plan.expr.constants import UNTYPED, Constant
from skipstone.plan.expr.expressions import CAST, SLICE

_NUMBERS = {TypeFamily.NUMBER, TypeFamily.FLOAT}
_TIMES = {TypeFamily.MOMENT, TypeFamily.INSTANT}
_ROUNDINGS = ("floor", "ceil", "round", "trunc", "sign", "round_even")
_FROM_NUMBERS = ("to_timestamp", "epoch_ms", "make_timestamp", "sqrt", "ln", "log10", "exp")
_COUNTS = (
    "year", "isoyear", "yearweek", "decade", "century", "millennium", "epoch", "epoch_ms",
    "epoch_us", "epoch_ns", "julian", "last_day",
)  # fmt: skip
# These rise only within one period of the next size.
_CYCLES = {
    "quarter": "year", "month": "year", "dayofyear": "year", "day": "month", "dayofmonth": "month",
    "hour": "day", "minute": "hour",
}  # fmt: skip
_SORTABLE = re.compile(
    r"%Y(?:[^%]*%m(?:[^%]*%d(?:[^%]*%H(?:[^%]*%M(?:[^%]*%S(?:[^%]*%[fg])?)?)?)?)?)?[^%]*"
)
_SHORTHANDS = {"%x": "%Y-%m-%d", "%X": "%H:%M:%S", "%T": "%H:%M:%S", "%j": "%m%d"}
_IN_CALENDAR = "year(low) >= 1000 AND year(high) <= 9999"
_A_DAY = "INTERVAL 26 HOUR"


class BoundsStep(NamedTuple):
    low: str
    high: str


class MonotonicCall(NamedTuple):
    """A call of one varying value, at `position`. Its other arguments are the `constants`."""

    name: str
    position: int
    constants: Sequence[Constant]
    given: SqlType
    result: SqlType


def steps_through(rule: MonotonicCall, of_low: str, of_high: str) -> list[BoundsStep] | None:
    """`of_low` and `of_high` are the call's SQL for either end. None if it may not keep order."""
    given, result = key_space(rule.given), key_space(rule.result)
    if given is None or result is None or any(each.text is None for each in rule.constants):
        return None
    name = _part(rule) if rule.name == "date_part" else rule.name
    if not _keeps_order(name, rule, given.family, result.family):
        return None
    guards = [_IN_CALENDAR] if given.family in _TIMES else []
    if period := _CYCLES.get(name):
        guards.append(f"date_trunc('{period}', low) = date_trunc('{period}', high)")
    steps = [_around_changes()] if given.family is TypeFamily.INSTANT else []
    steps.append(
        BoundsStep(f"CASE WHEN {' AND '.join(guards) or 'true'} THEN {of_low} END", of_high)
    )
    steps.append(BoundsStep(*(_if_both(f"{end}(low, high)") for end in ("least", "greatest"))))
    if result.family is TypeFamily.INSTANT:
        steps.append(_around_changes())
    if name == "timezone" or (name in ("+", "-", "date_add") and _may_shift_months(rule)):
        steps.append(BoundsStep(f"low - {_A_DAY}", f"high + {_A_DAY}"))
    if result.family is TypeFamily.FLOAT:
        steps.append(_beyond_rounding(rule.result))
    return steps


def _keeps_order(name: str, rule: MonotonicCall, given: TypeFamily, result: TypeFamily) -> bool:
    position, texts = rule.position, [constant.text or "" for constant in rule.constants]
    if given is TypeFamily.TEXT:
        if name == "||":
            return position == 1 and result is TypeFamily.TEXT
        counts = texts if name == "left" else texts[1:] if texts[:1] == ["1"] else []
        is_prefix = name in ("left", "substring", SLICE) and position == 0 and len(counts) == 1
        return is_prefix and counts[0].isdecimal() and result is TypeFamily.TEXT
    if name == CAST:
        is_iso_text = result is TypeFamily.TEXT and given is TypeFamily.MOMENT
        return is_iso_text or {given, result} <= _NUMBERS or {given, result} <= _TIMES
    if given in _NUMBERS:
        if name in ("+", "-"):
            return result in _TIMES or all(map(_is_finite, texts))
        if name in ("*", "/", "//"):
            is_sound = all(_is_finite(text) and float(text) for text in texts)
            return is_sound and (name == "*" or position == 0) and result in _NUMBERS
        is_rounding = name in _ROUNDINGS and position == 0
        return is_rounding or (name in _FROM_NUMBERS and not texts)
    if given not in _TIMES:
        return False
    if name == "strftime":
        form = re.sub("%[xXTj]", lambda match: _SHORTHANDS[match[0]], texts[0])
        return bool(_SORTABLE.fullmatch(form))
    if name in ("date_trunc", "time_bucket", "timezone"):
        return position == 1 and len(texts) == 1
    if name == "date_diff":
        return position > 0 and len(texts) == 2
    if name in ("+", "-", "date_add"):
        return result is not TypeFamily.TEXT
    return (name in _COUNTS or name in _CYCLES) and len(texts) == (rule.name == "date_part")


def _part(rule: MonotonicCall) -> str:
    part = (rule.constants[0].text or "").lower().removesuffix("s") if rule.position == 1 else ""
    return part if part in _COUNTS or part in _CYCLES else ""


def _is_finite(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


def _may_shift_months(rule: MonotonicCall) -> bool:
    return rule.given.id.startswith("timestamp") and any(
        type_ == UNTYPED or (type_ == "INTERVAL" and re.search("month|year", text or ""))
        for type_, text in rule.constants
    )


def _beyond_rounding(type_: SqlType) -> BoundsStep:
    error, is_finite = (
        "1e-6" if type_.id == "float" else "1e-14",
        "isfinite(low) AND isfinite(high)",
    )
    ends = f"low - abs(low) * {error}", f"high + abs(high) * {error}"
    return BoundsStep(
        *(f"CASE WHEN {is_finite} THEN CAST({end} AS {type_.text}) END" for end in ends)
    )


def _if_both(end: str) -> str:
    return f"CASE WHEN low IS NOT NULL AND high IS NOT NULL THEN {end} END"


def _around_changes() -> BoundsStep:
    def widened(end: str, sign: str) -> str:
        is_steady = f"timezone({end} - {_A_DAY}) = timezone({end} + {_A_DAY})"
        return f"CASE WHEN {is_steady} THEN {end} ELSE {end} {sign} {_A_DAY} END"

    return BoundsStep(widened("low", "-"), widened("high", "+"))
