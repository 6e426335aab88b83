"""Where a constant falls among a column's keys.

DuckDB compares a column with its constants in one common type. Where that type holds both
exactly, a constant has an exact place. Where it rounds (a DOUBLE against a BIGINT, a zoned time
against a local one), the place is a band wide enough for any rounding.
"""

from __future__ import annotations

import datetime as dt
import math
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from skipstone.model.values.sort_keys import (
    DAY,
    SECOND,
    SortKeyCodec,
    TypeFamily,
    decimal_size,
    float_key,
)
from skipstone.model.values.types import SqlType
from skipstone.plan.expr.constants import ISO_DATE, UNTYPED, Bindings, Constant, ConstantExpr

_INTEGERS = frozenset({
    "TINYINT", "SMALLINT", "INTEGER", "BIGINT", "HUGEINT", "UTINYINT", "USMALLINT", "UINTEGER",
    "UBIGINT", "UHUGEINT",
})  # fmt: skip
_ZONED = "TIMESTAMP WITH TIME ZONE"
_MOMENTS = frozenset({"DATE", "TIMESTAMP", "TIMESTAMP_S", "TIMESTAMP_MS", "TIMESTAMP_NS", _ZONED})
_CLOCK = r"([0-9]{2}):([0-9]{2}):([0-9]{2})(?:\.([0-9]{1,9}))?"
_MOMENT = re.compile(rf"([0-9]{{4}}-[0-9]{{2}}-[0-9]{{2}})(?: {_CLOCK}(?:[+-][0-9:]+)?)?")
_TIME = re.compile(_CLOCK)
# epoch_us gives NULL for infinity, which must not pass for a NULL constant.
_AS_UTC = (
    "CASE WHEN {} IS NOT NULL THEN"
    " coalesce(make_timestamp(epoch_us(CAST({} AS TIMESTAMPTZ))), TIMESTAMP 'infinity') END"
)
# Texts that a cast to the type takes just as they are.
_PLAIN_TEXT = {
    "INTEGER": re.compile("-?[0-9]{1,38}"),
    "DATE": ISO_DATE,
    "TIMESTAMP": re.compile(ISO_DATE.pattern + "( [0-9]{2}:[0-5][0-9]:[0-5][0-9])?"),
    "UUID": re.compile("[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"),
}
_EPOCH = dt.date(1970, 1, 1).toordinal()
_FLOAT_ERROR, _DOUBLE_ERROR = 1e-6, 1e-14
_EXACT_IN_FLOAT = 2**24
_MAX_DIGITS = 38


class KeyBand(NamedTuple):
    """Values below `first` are surely less than the constant, and from `past` on surely greater.

    Those between are equal to it if the place is `exact`. The ends are steps of the key space,
    or byte strings.
    """

    first: int | bytes
    past: int | bytes
    exact: bool = True


def places(
    type_: SqlType, space: SortKeyCodec, operands: Sequence[ConstantExpr], values: Bindings
) -> list[KeyBand | None] | None:
    """The places of the constants of one comparison: None for a NULL, or for all if unknown."""
    constants = values.constants(operands)
    # Even a NULL has a say in the common type.
    nulls = {constant.type for constant in constants if constant.text is None}
    if not nulls <= {UNTYPED, '"NULL"', type_.text}:
        return None
    types = {constant.type for constant in constants if constant.text is not None}
    if space.family is TypeFamily.INSTANT:
        if not types <= {UNTYPED, *_MOMENTS} - {"TIMESTAMP_NS"}:
            return None
        utc = values.converted(operands, _AS_UTC)
        return _in_order(utc, _moments("TIMESTAMP", space, _known(utc)))
    if UNTYPED in types and space.family not in (TypeFamily.TEXT, TypeFamily.ENUM):
        if not types <= {UNTYPED, type_.text}:
            return None
        plain = _PLAIN_TEXT.get("INTEGER" if type_.text in _INTEGERS else type_.text)
        if plain and all(plain.fullmatch(text) for _, text in _known(constants)):
            constants = [Constant(type_.text, constant.text) for constant in constants]
        else:
            constants = values.converted(operands, f"CAST({{}} AS {type_.text})")
    return _in_order(constants, _places(type_.text, space, _known(constants)))


def _known(constants: Sequence[Constant]) -> list[tuple[str, str]]:
    return [(type_, text) for type_, text in constants if text is not None]


def _in_order(
    constants: Sequence[Constant], found: list[KeyBand] | None
) -> list[KeyBand | None] | None:
    if found is None:
        return None
    each = iter(found)
    return [None if constant.text is None else next(each) for constant in constants]


def _places(
    column: str, space: SortKeyCodec, constants: list[tuple[str, str]]
) -> list[KeyBand] | None:
    types = {type_ for type_, _ in constants}
    texts = [text for _, text in constants]
    match space.family:
        case TypeFamily.NUMBER if all(map(_is_number, types)):
            return _numbers(column, space, constants)
        case TypeFamily.FLOAT if all(map(_is_number, types)):
            return _floats(column, constants)
        case TypeFamily.MOMENT if types <= _MOMENTS:
            return _moments(column, space, constants)
        case TypeFamily.TEXT | TypeFamily.ENUM if types <= {UNTYPED, "VARCHAR", column}:
            return [_of_bytes(text.encode(errors="surrogatepass")) for text in texts]
        case TypeFamily.BLOB if types <= {column}:
            return [_of_bytes(t.encode().decode("unicode_escape").encode("latin-1")) for t in texts]
        case TypeFamily.BOOLEAN if types <= {column}:
            return [_around(int(text == "true")) for text in texts]
        case TypeFamily.UUID if types <= {column}:
            return [_around(int(text.replace("-", ""), 16)) for text in texts]
        case TypeFamily.TIME if types <= {column}:
            clocks = [match.groups() for text in texts if (match := _TIME.fullmatch(text))]
            ticks = [_around(_nanoseconds(*clock) // space.tick) for clock in clocks]
            return ticks if len(ticks) == len(texts) else None
    return None


def _is_number(type_: str) -> bool:
    return type_ in _INTEGERS or type_ in ("FLOAT", "DOUBLE") or _is_decimal(type_)


def _is_decimal(type_: str) -> bool:
    return type_.startswith("DECIMAL") and not type_.endswith("]")


def _of_bytes(value: bytes) -> KeyBand:
    return KeyBand(value, value + b"\0")


def _around(steps: int | Fraction, slack: int | Fraction = 0) -> KeyBand:
    return KeyBand(math.ceil(steps - slack), math.floor(steps + slack) + 1, exact=not slack)


def _numbers(
    column: str, space: SortKeyCodec, constants: list[tuple[str, str]]
) -> list[KeyBand] | None:
    types = {column, *(type_ for type_, _ in constants)}
    if types <= _INTEGERS and ("UHUGEINT" not in types or len(types) == 1):
        return [_around(int(text)) for _, text in constants]
    if not all(text[-1].isdigit() for _, text in constants):  # NaN or infinity
        return None
    steps = [Fraction(text) * 10**space.scale for _, text in constants]
    if not types & {"FLOAT", "DOUBLE"}:
        sizes = [_digits(column, ""), *(_digits(type_, text) for type_, text in constants)]
        if max(whole for whole, _ in sizes) + max(scale for _, scale in sizes) <= _MAX_DIGITS:
            return [_around(step) for step in steps]
        # Too many digits for one DECIMAL, so the common type may drop the fraction.
        return [
            _around(step, abs(step) * Fraction(_DOUBLE_ERROR) + 10**space.scale) for step in steps
        ]
    error = Fraction(_FLOAT_ERROR if "FLOAT" in types else _DOUBLE_ERROR)
    return [_around(step, abs(step) * error + Fraction(1, 2)) for step in steps]


def _digits(type_: str, text: str) -> tuple[int, int]:
    """How many digits the type has before the point, and after."""
    whole, _, fraction = text.lstrip("-").partition(".")
    if type_ == "DECIMAL":
        return len(whole), len(fraction)
    if _is_decimal(type_):
        precision, scale = decimal_size(type_)
        return precision - scale, scale
    return max(len(whole), 39 if type_.endswith("HUGEINT") else 20), 0


def _floats(column: str, constants: list[tuple[str, str]]) -> list[KeyBand]:
    is_single = column == "FLOAT" or any(type_ == "FLOAT" for type_, _ in constants)
    error = _FLOAT_ERROR if is_single else _DOUBLE_ERROR

    def place(type_: str, value: float) -> KeyBand:
        is_small_integer = type_ in _INTEGERS and abs(value) <= _EXACT_IN_FLOAT
        if type_ == "DOUBLE" or is_small_integer or not math.isfinite(value):
            return _around(float_key(value))
        slack = abs(value) * error + 1e-37  # the sum covers subnormal FLOATs
        return KeyBand(float_key(value - slack), float_key(value + slack) + 1, exact=False)

    return [place(type_, float(text)) for type_, text in constants]


def _moments(
    column: str, space: SortKeyCodec, constants: list[tuple[str, str]]
) -> list[KeyBand] | None:
    types = {column, *(type_ for type_, _ in constants)}
    exact = len(types) == 1 or types == {"DATE", "TIMESTAMP"}
    # A zoned constant is read as local time. No change of a zone's offset has exceeded a day.
    slack = 2 * DAY if _ZONED in types else 0 if exact else SECOND
    found = []
    for _, text in constants:
        if not (match := _MOMENT.fullmatch(text)):
            return None
        try:
            days = dt.date.fromisoformat(match[1]).toordinal() - _EPOCH
        except ValueError:
            return None
        time = days * DAY + (_nanoseconds(*match.groups()[1:]) if match[2] else 0)
        first, past = -((slack - time) // space.tick), (time + slack) // space.tick + 1
        # The last key of all is infinity, which no finite constant may pass.
        if first <= space.lowest + 1 or past >= space.highest:
            return None
        found.append(KeyBand(first, past, exact))
    return found


def _nanoseconds(hours: str, minutes: str, seconds: str, fraction: str | None) -> int:
    whole = (int(hours) * 60 + int(minutes)) * 60 + int(seconds)
    return whole * SECOND + int((fraction or "").ljust(9, "0"))
