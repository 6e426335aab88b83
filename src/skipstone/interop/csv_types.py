"""Gives the text columns of a CSV file their types, judging by every row.

A column gets a type only if that type holds each of its values unchanged. Otherwise it stays
text: so do numbers with leading zeros, and those with more digits than their type keeps.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import IntFlag, auto

from skipstone.engine.link import Link
from skipstone.interop.options import FileOptions
from skipstone.model.types import SqlType
from skipstone.sql.quoting import identifier, literal

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N")
"""NULL among numbers and dates, and text among text."""

_FIRST_ROWS = 2048
_WHOLE = "[+-]?(0|[1-9][0-9]*)"
_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
_TIME = "[0-9]{2}:[0-9]{2}(:[0-9]{2}([.][0-9]{1,6})?)?"
_DOUBLE_DIGITS = 17
_FRACTIONS = ("float", "double", "decimal")


class Looks(IntFlag):
    INTEGER = auto()
    LONG_INTEGER = auto()  # too long for a DOUBLE
    FRACTION = auto()
    COMMA_FRACTION = auto()
    COMMA_OR_THOUSANDS = auto()
    BOOLEAN = auto()
    DATE = auto()
    TIMESTAMP = auto()
    ZONED = auto()
    TIME = auto()
    TEXT = auto()


_TYPES = (
    ("BIGINT", Looks.INTEGER | Looks.LONG_INTEGER),
    ("DOUBLE", Looks.INTEGER | Looks.FRACTION),
    ("BOOLEAN", Looks.BOOLEAN),
    ("DATE", Looks.DATE),
    ("TIMESTAMP", Looks.DATE | Looks.TIMESTAMP),
    ("TIMESTAMPTZ", Looks.ZONED),
    ("TIME", Looks.TIME),
)
_WITH_COMMAS = Looks.INTEGER | Looks.COMMA_FRACTION | Looks.COMMA_OR_THOUSANDS


def typed(link: Link, source: str, names: Sequence[str]) -> str:
    """`source` is a query of text columns."""
    looks = _survey(link, f"{source} LIMIT {_FIRST_ROWS}", names)
    looks |= _survey(link, source, [name for name in names if Looks.TEXT not in looks[name]])
    columns = (f"{_converted(name, looks[name])} AS {identifier(name)}" for name in names)
    return f"SELECT {', '.join(columns)} FROM ({source})"


def for_types(
    link: Link,
    source: str,
    types: Mapping[str, SqlType],
    options: FileOptions,
    may_have_commas: bool,
) -> str:
    """The columns of `source`, ready for a cast to the types of an existing table."""
    fractions = [name for name, type_ in types.items() if type_.id in _FRACTIONS]
    looks = _survey(link, source, fractions) if may_have_commas else {}

    def prepared(name: str, type_: SqlType) -> str:
        if type_.id in ("varchar", "enum", "blob"):
            return identifier(name)
        if _has_decimal_commas(looks.get(name, Looks.TEXT)):
            return f"replace({_value(name)}, ',', '.')"
        pattern = options.date_format if type_.id == "date" else options.timestamp_format
        if pattern and type_.id.startswith(("date", "timestamp")):
            return f"strptime({_value(name)}, {literal(pattern)})"
        return _value(name)

    columns = (f"{prepared(name, type_)} AS {identifier(name)}" for name, type_ in types.items())
    return f"SELECT {', '.join(columns)} FROM ({source})"


def _has_decimal_commas(looks: Looks) -> bool:
    """1,234 alone may be a thousand or a fraction; 1,5 beside it settles that."""
    return Looks.COMMA_FRACTION in looks and looks in _WITH_COMMAS


def _value(name: str) -> str:
    text = f"trim({identifier(name)})"
    return f"CASE WHEN {text} NOT IN ({', '.join(map(literal, MISSING))}) THEN {text} END"


def _converted(name: str, looks: Looks) -> str:
    value = _value(name)
    for type_, allowed in _TYPES:
        if looks and looks in allowed:
            return f"CAST({value} AS {type_})"
    if _has_decimal_commas(looks):
        return f"CAST(replace({value}, ',', '.') AS DOUBLE)"
    return identifier(name)


def _survey(link: Link, source: str, names: Sequence[str]) -> dict[str, Looks]:
    if not names:
        return {}
    trimmed = ", ".join(f"trim({identifier(name)}) AS c{i}" for i, name in enumerate(names))
    found = ", ".join(f"bit_or({_looks(f'c{i}')})" for i in range(len(names)))
    [row] = link.run(f"SELECT {found} FROM (SELECT {trimmed} FROM ({source}))")
    return {name: Looks(bits or 0) for name, bits in zip(names, row, strict=True)}


def _looks(text: str) -> str:
    def matches(pattern: str, type_: str = "") -> str:
        casts = f" AND TRY_CAST({text} AS {type_}) IS NOT NULL" if type_ else ""
        return f"regexp_full_match({text}, {literal(pattern)}){casts}"

    digits = f"length(trim(regexp_replace({text}, '[eE].*|[^0-9]', '', 'g'), '0'))"
    fits = f"(length({text}) <= {_DOUBLE_DIGITS} OR {digits} <= {_DOUBLE_DIGITS})"
    fraction = f"({_WHOLE}([.][0-9]*)?|[+-]?[.][0-9]+)([eE][+-]?[0-9]{{1,3}})?"
    is_integer = f"CAST(TRY_CAST({text} AS BIGINT) AS VARCHAR) = {text}"
    cases = (
        (f"{text} IS NULL OR {text} IN ({', '.join(map(literal, MISSING))})", Looks(0)),
        (f"{is_integer} AND length({text}) <= 15", Looks.INTEGER),
        (is_integer, Looks.LONG_INTEGER),
        (matches("[+-]?[0-9]+"), Looks.TEXT),
        (
            f"{matches(fraction)} AND {fits} AND isfinite(TRY_CAST({text} AS DOUBLE))",
            Looks.FRACTION,
        ),
        (f"lower({text}) IN ('nan', '-nan', 'inf', '-inf')", Looks.FRACTION),
        (f"lower({text}) IN ('true', 'false')", Looks.BOOLEAN),
        (matches(_DATE, "DATE"), Looks.DATE),
        (matches(f"{_DATE}[ T]{_TIME}", "TIMESTAMP"), Looks.TIMESTAMP),
        (matches(f"{_DATE}[ T]{_TIME}(Z|[+-][0-9:]{{2,5}})", "TIMESTAMPTZ"), Looks.ZONED),
        (matches(_TIME, "TIME"), Looks.TIME),
        (matches("[+-]?[1-9][0-9]{0,2},[0-9]{3}"), Looks.COMMA_OR_THOUSANDS),
        (f"{matches(f'{_WHOLE},[0-9]+')} AND {fits}", Looks.COMMA_FRACTION),
    )
    whens = " ".join(f"WHEN {test} THEN {looks.value}" for test, looks in cases)
    return f"CASE {whens} ELSE {Looks.TEXT.value} END"
