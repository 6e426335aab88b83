"""Monotonic functions, through which the bounds of a column give bounds of an expression.

If a block's dates lie in 2023-11-05..2024-02-10, then `year(d)` lies in 2023..2024, so the block
can be skipped for `year(d) = 2020`. A function may rise or fall, since the new bounds are put in
order afterwards: 1..5 gives -5..-1 for `0 - x`.

Each call becomes a few steps of SQL from the bounds of a zone (a cube or block), `low` and `high`,
to new ones, which DuckDB evaluates. NULL means that the bounds are unknown, as those of `month(d)`
are in the block above. Where a function is only nearly monotonic, a step widens the bounds:

    a time zone's clock goes back      by a day, if its offset changes within a day of a bound
    30 and 31 January + 1 month        by a day, as both give February's last, at any hour
    floats round                       by more than any rounding
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from skipstone.model.values.sort_keys import TypeFamily, sort_key_codec
from skipstone.model.values.types import SqlType
from skipstone.plan.expr.constants import UNTYPED, Constant
from skipstone.plan.expr.expressions import CAST, SLICE

_NUMBERS = {TypeFamily.NUMBER, TypeFamily.FLOAT}
_TIMES = {TypeFamily.MOMENT, TypeFamily.INSTANT}
_ROUNDINGS = ("floor", "ceil", "round", "trunc", "sign", "round_even")
_FROM_NUMBERS = ("to_timestamp", "epoch_ms", "make_timestamp", "sqrt", "ln", "log10", "exp")
# These never fall as time goes on.
_RISING_PARTS = (
    "year", "isoyear", "yearweek", "decade", "century", "millennium", "epoch", "epoch_ms",
    "epoch_us", "epoch_ns", "julian", "last_day",
)  # fmt: skip
# These rise only within the period named: the month starts again with each year.
_CYCLIC_PARTS = {
    "quarter": "year", "month": "year", "dayofyear": "year", "day": "month", "dayofmonth": "month",
    "hour": "day", "minute": "hour",
}  # fmt: skip
# The strftime formats whose texts sort as the times do: year, month, day and so on, with no gap.
_SORTABLE_FORMAT = re.compile(
    r"%Y(?:[^%]*%m(?:[^%]*%d(?:[^%]*%H(?:[^%]*%M(?:[^%]*%S(?:[^%]*%[fg])?)?)?)?)?)?[^%]*"
)
_SHORTHANDS = {"%x": "%Y-%m-%d", "%X": "%H:%M:%S", "%T": "%H:%M:%S", "%j": "%m%d"}
# Years of four digits, outside which the text of a time does not sort as the time does.
_IN_CALENDAR = "year(low) >= 1000 AND year(high) <= 9999"
_A_DAY = "INTERVAL 26 HOUR"  # a day, with a margin


class BoundsStep(NamedTuple):
    """The SQL for a zone's new bounds, in terms of its present ones, `low` and `high`."""

    low: str
    high: str


class MonotonicCall(NamedTuple):
    """A call with one varying argument, which may be monotonic in that argument.

    Attributes:
        position: The index of the varying argument. It is 1 in `date_trunc('day', t)`.
        constants: The other arguments, in order.
        input_type: The type of the varying argument.
    """

    name: str
    position: int
    constants: Sequence[Constant]
    input_type: SqlType
    result_type: SqlType


def bounds_steps(call: MonotonicCall, of_low: str, of_high: str) -> list[BoundsStep] | None:
    """Return the steps from the argument's bounds to the call's, or None unless it is monotonic.

    Args:
        of_low: The call's SQL with `low` as its varying argument, such as "year(low)".
        of_high: The call's SQL with `high` as that argument.
    """
    input_codec, result_codec = sort_key_codec(call.input_type), sort_key_codec(call.result_type)
    has_null = any(each.text is None for each in call.constants)
    if input_codec is None or result_codec is None or has_null:
        return None
    name = _date_part_name(call) if call.name == "date_part" else call.name
    if not _keeps_order(name, call, input_codec.family, result_codec.family):
        return None
    guards = [_IN_CALENDAR] if input_codec.family in _TIMES else []
    if period := _CYCLIC_PARTS.get(name):
        guards.append(f"date_trunc('{period}', low) = date_trunc('{period}', high)")
    steps = [_widen_for_offset_changes()] if input_codec.family is TypeFamily.INSTANT else []
    steps.append(
        BoundsStep(f"CASE WHEN {' AND '.join(guards) or 'true'} THEN {of_low} END", of_high)
    )
    steps.append(
        BoundsStep(*(_if_both_known(f"{end}(low, high)") for end in ("least", "greatest")))
    )
    if result_codec.family is TypeFamily.INSTANT:
        steps.append(_widen_for_offset_changes())
    if name == "timezone" or (name in ("+", "-", "date_add") and _may_shift_months(call)):
        steps.append(BoundsStep(f"low - {_A_DAY}", f"high + {_A_DAY}"))
    if result_codec.family is TypeFamily.FLOAT:
        steps.append(_widen_for_rounding(call.result_type))
    return steps


def _keeps_order(
    name: str, call: MonotonicCall, input_family: TypeFamily, result_family: TypeFamily
) -> bool:
    """Whether the call is monotonic, given the guards and the widening of `bounds_steps`.

    `x / 2` is, and `2 / x` is not. `'a' || s` and `left(s, 3)` are, and `s || 'a'` is not.
    """
    position, texts = call.position, [constant.text or "" for constant in call.constants]
    if input_family is TypeFamily.TEXT:
        if name == "||":
            return position == 1 and result_family is TypeFamily.TEXT
        counts = texts if name == "left" else texts[1:] if texts[:1] == ["1"] else []
        is_prefix = name in ("left", "substring", SLICE) and position == 0 and len(counts) == 1
        return is_prefix and counts[0].isdecimal() and result_family is TypeFamily.TEXT
    if name == CAST:
        is_iso_text = result_family is TypeFamily.TEXT and input_family is TypeFamily.MOMENT
        families = {input_family, result_family}
        return is_iso_text or families <= _NUMBERS or families <= _TIMES
    if input_family in _NUMBERS:
        if name in ("+", "-"):
            return result_family in _TIMES or all(map(_is_finite, texts))
        if name in ("*", "/", "//"):
            are_nonzero = all(_is_finite(text) and float(text) for text in texts)
            return are_nonzero and (name == "*" or position == 0) and result_family in _NUMBERS
        is_rounding = name in _ROUNDINGS and position == 0
        return is_rounding or (name in _FROM_NUMBERS and not texts)
    if input_family not in _TIMES:
        return False
    if name == "strftime":
        date_format = re.sub("%[xXTj]", lambda match: _SHORTHANDS[match[0]], texts[0])
        return bool(_SORTABLE_FORMAT.fullmatch(date_format))
    if name in ("date_trunc", "time_bucket", "timezone"):
        return position == 1 and len(texts) == 1
    if name == "date_diff":
        return position > 0 and len(texts) == 2
    if name in ("+", "-", "date_add"):
        return result_family is not TypeFamily.TEXT
    expected_constants = 1 if call.name == "date_part" else 0
    return (name in _RISING_PARTS or name in _CYCLIC_PARTS) and len(texts) == expected_constants


def _date_part_name(call: MonotonicCall) -> str:
    """Return the function that a call of date_part amounts to, such as "year", or else ""."""
    part = (call.constants[0].text or "").lower().removesuffix("s") if call.position == 1 else ""
    return part if part in _RISING_PARTS or part in _CYCLIC_PARTS else ""


def _is_finite(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


def _may_shift_months(call: MonotonicCall) -> bool:
    """Whether the call may add months or years to a timestamp."""
    return call.input_type.id.startswith("timestamp") and any(
        type_ == UNTYPED or (type_ == "INTERVAL" and re.search("month|year", text or ""))
        for type_, text in call.constants
    )


def _widen_for_rounding(type_: SqlType) -> BoundsStep:
    """Return a step that widens float bounds by more than any rounding error."""
    error = "1e-6" if type_.id == "float" else "1e-14"
    is_finite = "isfinite(low) AND isfinite(high)"
    ends = f"low - abs(low) * {error}", f"high + abs(high) * {error}"
    return BoundsStep(
        *(f"CASE WHEN {is_finite} THEN CAST({end} AS {type_.text}) END" for end in ends)
    )


def _if_both_known(end: str) -> str:
    return f"CASE WHEN low IS NOT NULL AND high IS NOT NULL THEN {end} END"


def _widen_for_offset_changes() -> BoundsStep:
    """Return a step that widens a zoned bound by a day, if the UTC offset changes near it."""

    def widened(end: str, sign: str) -> str:
        has_one_offset = f"timezone({end} - {_A_DAY}) = timezone({end} + {_A_DAY})"
        return f"CASE WHEN {has_one_offset} THEN {end} ELSE {end} {sign} {_A_DAY} END"

    return BoundsStep(widened("low", "-"), widened("high", "+"))
