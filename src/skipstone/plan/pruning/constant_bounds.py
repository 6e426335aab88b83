r"""Finds where a constant falls among the sort keys of a column.

Pruning compares sort keys (values, encoded as the min/max statistics are), but DuckDB compares
values, after casting the column and all the constants of a comparison to one common type. If that
type holds them all exactly, a constant has an exact position. If the cast may round, the position
is a band that is wide enough for any rounding, so that no matching row is pruned. A band runs from
`first` up to but not including `past`:

    column          constant              first    past     exact
    INTEGER         5                     5        6        yes
    INTEGER         4.5                   5        5        yes: no value equals it
    DECIMAL(9,2)    1.5                   150      151      yes
    VARCHAR         'ab'                  'ab'     'ab\0'   yes
    BIGINT          1e18, a DOUBLE        about 10,000 to either side
    TIMESTAMP       a time with a zone    two days to either side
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
    INT64_MAX,
    SECOND,
    Key,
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
# A cast to the type reads these texts just as they are written, so DuckDB need not be asked.
_VERBATIM_TEXT = {
    "INTEGER": re.compile("-?[0-9]{1,38}"),
    "DATE": ISO_DATE,
    "TIMESTAMP": re.compile(ISO_DATE.pattern + "( ([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9])?"),
    "UUID": re.compile("[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"),
}
_EPOCH = dt.date(1970, 1, 1).toordinal()
# Relative errors that are safely above those of rounding to each type.
_FLOAT_ERROR, _DOUBLE_ERROR = 1e-6, 1e-14
_EXACT_IN_FLOAT = 2**24
_MAX_DIGITS = 38


class KeyBand(NamedTuple):
    """The values of a column that may compare equal to a constant.

    The ends are byte strings for text and blobs. For other types they count the steps of the type's
    `SortKeyCodec`, such as hundredths or days, and may lie beyond what the type can hold.

    Attributes:
        first: Values below this are certainly less than the constant.
        past: Values from this one on are certainly greater.
        exact: Whether every value in between equals the constant.
    """

    first: int | bytes
    past: int | bytes
    exact: bool = True


def key_bands(
    type_: SqlType, codec: SortKeyCodec, operands: Sequence[ConstantExpr], bindings: Bindings
) -> list[KeyBand | None] | None:
    """Return the key band of each constant of one comparison with a column of `type_`.

    A NULL constant has None for its band. The whole result is None if the bands cannot be known.
    The constants are taken together because all of them decide the common type.
    """
    if codec.family is TypeFamily.INSTANT and (instants := bindings.instants(operands)):
        return list(map(_around, instants))
    constants = bindings.constants(operands)
    # Even a NULL has a say in the common type.
    nulls = {constant.type for constant in constants if constant.text is None}
    if not nulls <= {UNTYPED, '"NULL"', type_.text}:
        return None
    types = {constant.type for constant in constants if constant.text is not None}
    if codec.family is TypeFamily.INSTANT:
        if not types <= {UNTYPED, *_MOMENTS} - {"TIMESTAMP_NS"}:
            return None
        utc = bindings.converted(operands, _AS_UTC)
        return _with_nulls(utc, _moment_bands("TIMESTAMP", codec, _not_null(utc)))
    if UNTYPED in types and codec.family not in (TypeFamily.TEXT, TypeFamily.ENUM):
        if not types <= {UNTYPED, type_.text}:
            return None
        pattern = _VERBATIM_TEXT.get("INTEGER" if type_.text in _INTEGERS else type_.text)
        if pattern and all(pattern.fullmatch(text) for _, text in _not_null(constants)):
            constants = [Constant(type_.text, constant.text) for constant in constants]
        else:
            constants = bindings.converted(operands, f"CAST({{}} AS {type_.text})")
    return _with_nulls(constants, _bands(type_.text, codec, _not_null(constants)))


def plain_points(
    codec: SortKeyCodec, constants: Sequence[Constant]
) -> list[tuple[Key, Key]] | None:
    """Return each constant's range of sort keys, if all are plain texts, integers or UUIDs.

    This is a short cut through `key_bands` for the commonest lookups.
    """
    family, points = codec.family, list[tuple[Key, Key]]()
    is_integer = family is TypeFamily.NUMBER and not codec.is_decimal and codec.highest <= INT64_MAX
    for type_, text in constants:
        if text is None:
            return None
        if family is TypeFamily.TEXT and type_ == UNTYPED:
            key = text.encode()
        elif family is TypeFamily.UUID and (
            type_ == "UUID" or (type_ == UNTYPED and _VERBATIM_TEXT["UUID"].fullmatch(text))
        ):
            key = bytes.fromhex(text.replace("-", ""))
        elif is_integer and type_ == "INTEGER" and abs(number := int(text)) < INT64_MAX:
            points.append((number, number + 1))
            continue
        else:
            return None
        points.append((key, key + b"\0"))
    return points


def _not_null(constants: Sequence[Constant]) -> list[tuple[str, str]]:
    """Return the type and the text of each constant that is not NULL."""
    return [(type_, text) for type_, text in constants if text is not None]


def _with_nulls(
    constants: Sequence[Constant], bands: list[KeyBand] | None
) -> list[KeyBand | None] | None:
    """Return the bands of the non-NULL constants, with None put back for each NULL."""
    if bands is None:
        return None
    each = iter(bands)
    return [None if constant.text is None else next(each) for constant in constants]


def _bands(
    column_type: str, codec: SortKeyCodec, constants: list[tuple[str, str]]
) -> list[KeyBand] | None:
    """Return the bands of non-NULL constants, or None if one's type or text is not understood."""
    types = {type_ for type_, _ in constants}
    texts = [text for _, text in constants]
    match codec.family:
        case TypeFamily.NUMBER if all(map(_is_number, types)):
            return _number_bands(column_type, codec, constants)
        case TypeFamily.FLOAT if all(map(_is_number, types)):
            return _float_bands(column_type, constants)
        case TypeFamily.MOMENT if types <= _MOMENTS:
            return _moment_bands(column_type, codec, constants)
        case TypeFamily.TEXT | TypeFamily.ENUM if types <= {UNTYPED, "VARCHAR", column_type}:
            return [_bytes_band(text.encode(errors="surrogatepass")) for text in texts]
        case TypeFamily.BLOB if types <= {column_type}:
            return [
                _bytes_band(t.encode().decode("unicode_escape").encode("latin-1")) for t in texts
            ]
        case TypeFamily.BOOLEAN if types <= {column_type}:
            return [_around(int(text == "true")) for text in texts]
        case TypeFamily.UUID if types <= {column_type}:
            return [_around(int(text.replace("-", ""), 16)) for text in texts]
        case TypeFamily.TIME if types <= {column_type}:
            clocks = [match.groups() for text in texts if (match := _TIME.fullmatch(text))]
            ticks = [_around(_nanoseconds(*clock) // codec.tick) for clock in clocks]
            return ticks if len(ticks) == len(texts) else None
    return None


def _is_number(type_: str) -> bool:
    return type_ in _INTEGERS or type_ in ("FLOAT", "DOUBLE") or _is_decimal(type_)


def _is_decimal(type_: str) -> bool:
    return type_.startswith("DECIMAL") and not type_.endswith("]")


def _bytes_band(value: bytes) -> KeyBand:
    return KeyBand(value, value + b"\0")


def _around(steps: int | Fraction, slack: int | Fraction = 0) -> KeyBand:
    """Return the band of the whole numbers within `slack` of `steps`. With no slack it is exact."""
    return KeyBand(math.ceil(steps - slack), math.floor(steps + slack) + 1, exact=not slack)


def _number_bands(
    column_type: str, codec: SortKeyCodec, constants: list[tuple[str, str]]
) -> list[KeyBand] | None:
    """Return the bands for a column of integers or decimals."""
    types = {column_type, *(type_ for type_, _ in constants)}
    if types <= _INTEGERS and ("UHUGEINT" not in types or len(types) == 1):
        return [_around(int(text)) for _, text in constants]
    if not all(text[-1].isdigit() for _, text in constants):  # NaN or infinity
        return None
    steps = [Fraction(text) * 10**codec.scale for _, text in constants]
    if not types & {"FLOAT", "DOUBLE"}:
        sizes = [_digits(column_type, ""), *(_digits(type_, text) for type_, text in constants)]
        if max(whole for whole, _ in sizes) + max(scale for _, scale in sizes) <= _MAX_DIGITS:
            return [_around(step) for step in steps]
        # Too many digits for one DECIMAL, so the common type may drop the fraction.
        return [
            _around(step, abs(step) * Fraction(_DOUBLE_ERROR) + 10**codec.scale) for step in steps
        ]
    error = Fraction(_FLOAT_ERROR if "FLOAT" in types else _DOUBLE_ERROR)
    return [_around(step, abs(step) * error + Fraction(1, 2)) for step in steps]


def _digits(type_: str, text: str) -> tuple[int, int]:
    """Return how many digits the type may have before the point, and after it.

    A bare "DECIMAL" is a literal, whose `text` decides.
    """
    whole, _, fraction = text.lstrip("-").partition(".")
    if type_ == "DECIMAL":
        return len(whole), len(fraction)
    if _is_decimal(type_):
        precision, scale = decimal_size(type_)
        return precision - scale, scale
    return max(len(whole), 39 if type_.endswith("HUGEINT") else 20), 0


def _float_bands(column_type: str, constants: list[tuple[str, str]]) -> list[KeyBand]:
    """Return the bands for a FLOAT or DOUBLE column."""
    is_single = column_type == "FLOAT" or any(type_ == "FLOAT" for type_, _ in constants)
    error = _FLOAT_ERROR if is_single else _DOUBLE_ERROR

    def band(type_: str, value: float) -> KeyBand:
        is_small_integer = type_ in _INTEGERS and abs(value) <= _EXACT_IN_FLOAT
        if type_ == "DOUBLE" or is_small_integer or not math.isfinite(value):
            return _around(float_key(value))
        slack = abs(value) * error + 1e-37  # the added term covers subnormal FLOATs
        return KeyBand(float_key(value - slack), float_key(value + slack) + 1, exact=False)

    return [band(type_, float(text)) for type_, text in constants]


def _moment_bands(
    column_type: str, codec: SortKeyCodec, constants: list[tuple[str, str]]
) -> list[KeyBand] | None:
    """Return the bands for a column of dates or timestamps.

    Mixed precisions may round, so their bands are a second wider to either side.
    """
    types = {column_type, *(type_ for type_, _ in constants)}
    exact = len(types) == 1 or types == {"DATE", "TIMESTAMP"}
    # A zoned constant is read as local time. No change of a zone's offset has exceeded a day.
    slack = 2 * DAY if _ZONED in types else 0 if exact else SECOND
    bands = []
    for _, text in constants:
        if not (match := _MOMENT.fullmatch(text)):
            return None
        try:
            days = dt.date.fromisoformat(match[1]).toordinal() - _EPOCH
        except ValueError:
            return None
        time = days * DAY + (_nanoseconds(*match.groups()[1:]) if match[2] else 0)
        first, past = -((slack - time) // codec.tick), (time + slack) // codec.tick + 1
        # The outermost sort keys are the infinities, which a finite constant's band must not reach.
        if first <= codec.lowest + 1 or past >= codec.highest:
            return None
        bands.append(KeyBand(first, past, exact))
    return bands


def _nanoseconds(hours: str, minutes: str, seconds: str, fraction: str | None) -> int:
    whole = (int(hours) * 60 + int(minutes)) * 60 + int(seconds)
    return whole * SECOND + int((fraction or "").ljust(9, "0"))
