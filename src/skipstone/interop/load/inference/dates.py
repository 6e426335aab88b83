"""Dates that are not spelled as in ISO 8601, such as 31/01/2024 and Jan 31, 2024 2:30 PM."""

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
_SHAPES = {"[0-9]{4}": "#", "[0-9]+": "9", "[A-Za-z]{4,}": "@", "[A-Za-z]{3}": "%"}
_ISO = "^[0-9]{4}-[0-9]{2}-[0-9]{2}([ T][0-9]{2}:[0-9:.]+)?$"


class DateFormats(NamedTuple):
    """`patterns` for strptime read a column's dates, but for some `failures`."""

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
        """What no pattern reads stays as it is."""
        return f"coalesce(CAST({_parsed(text, self.patterns)} AS VARCHAR), {text})"


class _Readings(NamedTuple):
    """`needs` says whether some value is a date only the first way, and some only the second.

    `in_doubt` is a value that is a date either way, and not the same one. `stray` is one of a
    few that are dates neither way.
    """

    day_first: DateFormats
    month_first: DateFormats
    needs: Sequence[bool]
    ambiguous: str | None
    outlier: str | None
    example: str

    @property
    def is_day_first(self) -> bool | None:
        """None unless some values need the one order, and none the other."""
        return None if self.needs[0] == self.needs[1] else self.needs[0]


def given_formats(
    cursor: EngineCursor, source: str, texts: Mapping[str, str], options: FileOptions
) -> dict[str, DateFormats]:
    """For the columns in which a format of the options reads some value."""
    formats = [each for each in (options.date_format, options.timestamp_format) if each]
    if not (formats and texts):
        return {}
    cells = f"unnest([{', '.join(texts.values())}]) AS cell, unnest(range({len(texts)})) AS place"
    rows = f"SELECT {trimmed('cell')} AS cell, place FROM (SELECT {cells} FROM ({source}))"
    uses = ", ".join(f"bool_or({_parsed('cell', [each])} IS NOT NULL)" for each in formats)
    fails = f"{_parsed('cell', formats)} IS NULL AND NOT regexp_matches(cell, '{_ISO}')"
    query = f"SELECT place, [{uses}], count(*) FILTER ({fails}) FROM ({rows})"
    names = list(texts)
    return {
        names[place]: DateFormats(
            [f for f, is_used in zip(formats, used, strict=True) if is_used], n
        )
        for place, used, n in cursor.run(f"{query} WHERE {is_present('cell')} GROUP BY 1")
        if any(used)
    }


def infer_formats(
    cursor: EngineCursor,
    source: str,
    texts: Mapping[str, str],
    options: FileOptions,
    must_be: Collection[str],
) -> dict[str, DateFormats]:
    """For the columns whose values are all dates, and for those that `must_be`.

    Any value that is a date only with the day first, or only with it second, settles its file.
    """
    found = {name: _readings(cursor, source, text) for name, text in texts.items()}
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
            raise _in_doubt(name, each, "may have the day or the month first", must_be)
        chosen[name] = each.day_first if is_day_first else each.month_first
        if "%y" in "".join(chosen[name].patterns) and "%y" not in given:
            raise _in_doubt(name, each, "has a year of two digits", must_be)
    return chosen


def _in_doubt(name: str, readings: _Readings, cause: str, must_be: Collection[str]) -> DataError:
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


def _readings(cursor: EngineCursor, source: str, text: str) -> _Readings:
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
    [(*failures, neither, in_doubt, stray, total)] = cursor.run(
        f"SELECT {counts}, min(cell) FILTER (days <> months), "
        "min(cell) FILTER (days IS NULL AND months IS NULL), count(*) "
        f"FROM (SELECT cell, {days} AS days, {months} AS months {rows})"
    )
    day_first, month_first = map(DateFormats, both, failures)
    needs = month_first.failures > neither, day_first.failures > neither
    stray = stray if 2 * neither <= total else None
    return _Readings(day_first, month_first, needs, in_doubt, stray, examples[-1])


def _pattern(example: str, is_day_first: bool) -> str:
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
    """strptime would take 24 for the year 24, so it gets that pattern only with four digits."""
    tries = [
        f"CASE WHEN {test} THEN try_strptime({text}, {literal_list(alike)}) END"
        for is_long, test in ((True, f"regexp_matches({text}, '[0-9]{{4}}')"), (False, "true"))
        if (alike := [each for each in patterns if ("%Y" in each) == is_long])
    ]
    return f"coalesce({', '.join(tries)})"
