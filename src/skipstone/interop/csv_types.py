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
from skipstone.sql.quoting import identifier, identifiers, literal

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N")
"""NULL among numbers and dates, and text among text."""

_FIRST_ROWS = 2048
_WHOLE = "[+-]?(0|[1-9][0-9]*)"
_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
_TIME = "[0-9]{2}:[0-9]{2}(:[0-9]{2}([.][0-9]{1,6})?)?"
_DOUBLE_DIGITS = 17
_TEXTS = ("varchar", "enum", "blob")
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
    conversions = {name: sql for name in names if (sql := _conversion(name, looks[name]))}
    return _converted(source, names, conversions)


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
    conversions = {}
    for name, type_ in types.items():
        pattern = options.date_format if type_.id == "date" else options.timestamp_format
        if _has_decimal_commas(looks.get(name, Looks.TEXT)):
            conversions[name] = f"replace({identifier(name)}, ',', '.')"
        elif pattern and type_.id.startswith(("date", "timestamp")):
            conversions[name] = f"strptime({identifier(name)}, {literal(pattern)})"
        elif type_.id not in _TEXTS:
            conversions[name] = identifier(name)
    return _converted(source, list(types), conversions)


def _converted(source: str, names: Sequence[str], conversions: Mapping[str, str]) -> str:
    """A column that is converted first loses the spaces around it, and its missing values."""
    columns = {name: identifier(name) for name in conversions}
    steps = (
        {name: _trimmed(each) for name, each in columns.items()},
        {name: f"CASE WHEN {_is_present(each)} THEN {each} END" for name, each in columns.items()},
        conversions,
    )
    for values in steps:
        items = (f"{values.get(name, identifier(name))} AS {identifier(name)}" for name in names)
        source = f"SELECT {', '.join(items)} FROM ({source})"
    return source


def _has_decimal_commas(looks: Looks) -> bool:
    """1,234 alone may be a thousand or a fraction; 1,5 beside it settles that."""
    return Looks.COMMA_FRACTION in looks and looks in _WITH_COMMAS


def _trimmed(text: str) -> str:
    """trim() is slow, and few values need it."""
    return f"CASE WHEN contains({text}, ' ') THEN trim({text}) ELSE {text} END"


def _is_present(text: str) -> str:
    """Not NOT IN: DuckDB plans that as a join, and one for each column takes quadratic time."""
    others = " AND ".join(f"{text} <> {literal(missing)}" for missing in MISSING)
    return f"(strlen({text}) > {max(map(len, MISSING))} OR ({others}))"


def _conversion(name: str, looks: Looks) -> str | None:
    """None for a column that stays text."""
    for type_, allowed in _TYPES:
        if looks and looks in allowed:
            return f"CAST({identifier(name)} AS {type_})"
    if _has_decimal_commas(looks):
        return f"CAST(replace({identifier(name)}, ',', '.') AS DOUBLE)"
    return None


def _survey(link: Link, source: str, names: Sequence[str]) -> dict[str, Looks]:
    if not names:
        return {}
    # As one column of all the cells, so that the test is planned once however wide the file is.
    cells = f"unnest([{identifiers(names)}]) AS cell, unnest(range({len(names)})) AS position"
    trimmed = f"SELECT {_trimmed('cell')} AS cell, position FROM (SELECT {cells} FROM ({source}))"
    survey = f"SELECT position, bit_or({_looks('cell')}) FROM ({trimmed}) GROUP BY 1"
    found = {row[0]: row[1] for row in link.run(survey)}
    return {name: Looks(found.get(position, 0)) for position, name in enumerate(names)}


def _looks(text: str) -> str:
    def matches(pattern: str, type_: str = "") -> str:
        casts = f" AND TRY_CAST({text} AS {type_}) IS NOT NULL" if type_ else ""
        return f"regexp_full_match({text}, {literal(pattern)}){casts}"

    digits = f"length(trim(regexp_replace({text}, '[eE].*|[^0-9]', '', 'g'), '0'))"
    fits = f"(length({text}) <= {_DOUBLE_DIGITS} OR {digits} <= {_DOUBLE_DIGITS})"
    fraction = f"({_WHOLE}([.][0-9]*)?|[+-]?[.][0-9]+)([eE][+-]?([0-2]?[0-9]?[0-9]|30[0-7]))?"
    is_integer = f"CAST(TRY_CAST({text} AS BIGINT) AS VARCHAR) = {text}"
    cases = (
        (f"{text} IS NULL OR NOT {_is_present(text)}", Looks(0)),
        (f"{is_integer} AND length({text}) <= 15", Looks.INTEGER),
        (is_integer, Looks.LONG_INTEGER),
        (matches("[+-]?[0-9]+"), Looks.TEXT),
        (
            f"{matches(fraction)} AND {fits} AND isfinite(TRY_CAST({text} AS DOUBLE))",
            Looks.FRACTION,
        ),
        (matches("(?i)-?(nan|inf)"), Looks.FRACTION),
        (matches("(?i)true|false"), Looks.BOOLEAN),
        (matches(_DATE, "DATE"), Looks.DATE),
        (matches(f"{_DATE}[ T]{_TIME}", "TIMESTAMP"), Looks.TIMESTAMP),
        (matches(f"{_DATE}[ T]{_TIME}(Z|[+-][0-9:]{{2,5}})", "TIMESTAMPTZ"), Looks.ZONED),
        (matches(_TIME, "TIME"), Looks.TIME),
        (matches("[+-]?[1-9][0-9]{0,2},[0-9]{3}"), Looks.COMMA_OR_THOUSANDS),
        (f"{matches(f'{_WHOLE},[0-9]+')} AND {fits}", Looks.COMMA_FRACTION),
    )
    whens = " ".join(f"WHEN {test} THEN {looks.value}" for test, looks in cases)
    return f"CASE {whens} ELSE {Looks.TEXT.value} END"
