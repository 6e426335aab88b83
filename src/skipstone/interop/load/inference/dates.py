"""Infers the formats of dates that are not ISO 8601, such as 31/01/2024 or Jan 31, 2024 2:30 PM.

Where the day and the month could be either way round, or a year has two digits, it raises unless
the options settle that. Here `source` is a query, and `texts` has the SQL of its columns, by name.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from skipstone.engine.cursor import EngineCursor
from skipstone.errors import DataError
from skipstone.interop.load.inference.type_notices import report_outlier
from skipstone.interop.load.inference.value_profile import SPELLED_DATE, is_present, trimmed
from skipstone.interop.load.options import FileOptions, how_to_give
from skipstone.sql.quoting import literal, literal_list

_PART = re.compile(r"[0-9]+|(?<=[0-9])T(?=[0-9])|[A-Za-z]+")
# Replacements that reduce a date to its shape, so that one example of each shape gives a pattern.
_SHAPES = {"[0-9]{4}": "#", "[0-9]+": "9", "[A-Za-z]{4,}": "@", "[A-Za-z]{3}": "%"}
_ISO = "^[0-9]{4}-[0-9]{2}-[0-9]{2}([ T][0-9]{2}:[0-9:.]+)?$"


class DateFormats(NamedTuple):
    """The strptime `patterns` that read a column's dates, and how many values none reads."""

    patterns: Sequence[str]
    failures: int

    @property
    def type(self) -> str:
        joined = "".join(self.patterns)
        if re.search("%[zZ]", joined):
            return "TIMESTAMPTZ_NS" if "%n" in joined else "TIMESTAMPTZ"
        if "%n" in joined:
            return "TIMESTAMP_NS"
        return "TIMESTAMP" if re.search("%-?[HIMSTXc]", joined) else "DATE"

    def as_iso(self, text: str) -> str:
        """Return SQL for the text in ISO 8601. A text that no pattern reads stays as it is."""
        return f"coalesce(CAST({_parsed(text, self.patterns)} AS VARCHAR), {text})"


class _Orders(NamedTuple):
    """The formats of one column with the day first, and with the month first.

    Attributes:
        needs: Whether some value is a date only the first way, and whether some only the second.
        ambiguous: A value that is a date either way, but not the same one.
        outlier: One of a few values that are dates neither way.
    """

    day_first: DateFormats
    month_first: DateFormats
    needs: Sequence[bool]
    ambiguous: str | None
    outlier: str | None
    example: str

    @property
    def is_day_first(self) -> bool | None:
        """Which order the values need. None if they need neither, or both."""
        return None if self.needs[0] == self.needs[1] else self.needs[0]


def given_formats(
    cursor: EngineCursor, source: str, texts: Mapping[str, str], options: FileOptions
) -> dict[str, DateFormats]:
    """Return the formats from the options, for each column in which they read a value."""
    formats = [each for each in (options.date_format, options.timestamp_format) if each]
    if not (formats and texts):
        return {}
    cells = (
        f"unnest([{', '.join(texts.values())}]) AS cell, unnest(range({len(texts)})) AS column_at"
    )
    rows = f"SELECT {trimmed('cell')} AS cell, column_at FROM (SELECT {cells} FROM ({source}))"
    uses = ", ".join(f"bool_or({_parsed('cell', [each])} IS NOT NULL)" for each in formats)
    fails = f"{_parsed('cell', formats)} IS NULL AND NOT regexp_matches(cell, '{_ISO}')"
    query = f"SELECT column_at, [{uses}], count(*) FILTER ({fails}) FROM ({rows})"
    names = list(texts)
    return {
        names[position]: DateFormats(
            [f for f, is_used in zip(formats, used, strict=True) if is_used], n
        )
        for position, used, n in cursor.run(f"{query} WHERE {is_present('cell')} GROUP BY 1")
        if any(used)
    }


def infer_formats(
    cursor: EngineCursor,
    source: str,
    texts: Mapping[str, str],
    options: FileOptions,
    must_be: Collection[str],
) -> dict[str, DateFormats]:
    """Return the formats of the columns that hold only dates, and of those in `must_be`.

    A value in any column that is a date in only one order, such as 31/01/2024, settles the order
    for the columns that do not show their own. The columns in `must_be` are to fill dates, whatever
    they hold.
    """
    found = {name: _both_orders(cursor, source, text) for name, text in texts.items()}
    dates = {
        name: each
        for name, each in found.items()
        if name in must_be or not (each.day_first.failures and each.month_first.failures)
    }
    for name, each in found.items():
        if name not in dates and each.outlier:
            report_outlier(name, "dates", each.outlier)
    given = options.date_format or options.timestamp_format or ""
    orders = {each.is_day_first for each in dates.values()} - {None}
    if order := re.search("%-?([dm]).*%-?[dm].*%[Yy]", given):
        orders = {order[1] == "d"}
    chosen = {}
    for name, each in dates.items():
        is_day_first = each.is_day_first
        if is_day_first is None or (order and name in must_be):
            # Nowhere is a date with dots written with its month first.
            is_clear = each.ambiguous is None or re.match(r"[0-9]+\.", each.ambiguous)
            is_day_first = next(iter(orders)) if len(orders) == 1 else bool(is_clear) or None
        if is_day_first is None:
            raise _ambiguity_error(name, each, "may have the day or the month first", must_be)
        chosen[name] = each.day_first if is_day_first else each.month_first
        if "%y" in "".join(chosen[name].patterns) and "%y" not in given:
            raise _ambiguity_error(name, each, "has a year of two digits", must_be)
    return chosen


def _ambiguity_error(
    name: str, readings: _Orders, cause: str, must_be: Collection[str]
) -> DataError:
    example = readings.ambiguous or readings.example
    orders = [True, False] if readings.is_day_first is None else [readings.is_day_first]
    patterns = dict.fromkeys(
        _pattern(example, each).split("%H")[0].split("%I")[0] for each in orders
    )
    hint = how_to_give("date_format", *(each.rstrip(" ,T") for each in patterns))
    as_text = "" if name in must_be else " To keep all as text, give --all-varchar."
    return DataError(
        f"In column \"{name}\", the date '{example}' is ambiguous: it {cause}. "
        f"Give {hint}.{as_text}"
    )


def _both_orders(cursor: EngineCursor, source: str, text: str) -> _Orders:
    """Read a column's dates with the day first and with the month first, and compare."""
    cells = f"SELECT DISTINCT {trimmed(text)} AS cell FROM ({source})"
    shape = "cell"
    for pattern, mark in _SHAPES.items():
        shape = f"regexp_replace({shape}, '{pattern}', '{mark}', 'g')"
    is_spelled = f"regexp_full_match(cell, {literal(SPELLED_DATE)})"
    rows = f"FROM ({cells}) WHERE {is_spelled}"
    examples = sorted(each for (each,) in cursor.run(f"SELECT min(cell) {rows} GROUP BY {shape}"))
    both = [sorted({_pattern(each, order) for each in examples}) for order in (True, False)]
    days, months = (_parsed("cell", patterns) for patterns in both)
    counts = ", ".join(
        f"count(*) - count({c})" for c in ("days", "months", "coalesce(days, months)")
    )
    [(*failures, neither, ambiguous, outlier, total)] = cursor.run(
        f"SELECT {counts}, min(cell) FILTER (days <> months), "
        "min(cell) FILTER (days IS NULL AND months IS NULL), count(*) "
        f"FROM (SELECT cell, {days} AS days, {months} AS months {rows})"
    )
    day_first, month_first = map(DateFormats, both, failures)
    needs = month_first.failures > neither, day_first.failures > neither
    outlier = outlier if 2 * neither <= total else None
    return _Orders(day_first, month_first, needs, ambiguous, outlier, examples[-1])


def _pattern(example: str, is_day_first: bool) -> str:
    """Return the strptime pattern for an example: "%d/%m/%Y" for "31/01/2024"."""
    parts = _PART.findall(example)
    first, second, third = parts[:3]
    year = "%Y" if len(third) == 4 else "%y"
    if first.isalpha() or second.isalpha():
        month = "%b" if len(first if first.isalpha() else second) == 3 else "%B"
        codes = [month, "%d", year] if first.isalpha() else ["%d", month, year]
    elif len(first) == 4:
        codes = ["%Y", "%m", "%d"]
    else:
        codes = ["%d", "%m", year] if is_day_first else ["%m", "%d", year]
    clock = iter(["%I" if example[-1] in "mM" else "%H", "%M", "%S", "%f"])
    codes += (next(clock) if p.isdigit() else "T" if p in "tT" else "%p" for p in parts[3:])
    in_turn = iter(codes)
    return _PART.sub(lambda _: next(in_turn), example)


def _parsed(text: str, patterns: Sequence[str]) -> str:
    """Return SQL for a text as read by the first pattern that fits, or NULL.

    strptime would take 24 for the year 24, so %Y is tried only on a text with four digits in a row.
    """
    tries = [
        f"CASE WHEN {test} THEN try_strptime({text}, {literal_list(alike)}) END"
        for is_long, test in ((True, f"regexp_matches({text}, '[0-9]{{4}}')"), (False, "true"))
        if (alike := [each for each in patterns if ("%Y" in each) == is_long])
    ]
    return f"coalesce({', '.join(tries)})"
