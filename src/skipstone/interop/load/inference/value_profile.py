"""Classifies every value of text columns, inside DuckDB, as an integer, a date and so on.

A column's profile has all the kinds that occur in it. column_types.py turns that into a type.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from enum import IntFlag, auto
from typing import NamedTuple

from skipstone.engine.cursor import EngineCursor
from skipstone.sql.quoting import literal
from skipstone.write.time_texts import with_offset_joined

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N")
"""NULL among numbers and dates, and text among text."""

_WHOLE = "[+-]?(0|[1-9][0-9]*)"
_DIGITS = "[+-]?[0-9.,]+"  # any number without an exponent
# A number as a DOUBLE prints it without an exponent, apart from trailing zeros.
_USUAL_NUMBER = "-?([1-9][0-9]*([.,][0-9]+)*|0([.,](0+|0{0,3}[1-9][0-9]*))?)"
_LEADING = "[+-]?[1-9][0-9]{0,2}"
_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
_SECONDS = "[0-9]{2}:[0-9]{2}:[0-9]{2}"
_TIME = "[0-9]{2}:[0-9]{2}(:[0-9]{2}([.][0-9]{1,6})?)?"
_ZONED = f"{_DATE}[ T]{_TIME}(Z| UTC|[+-][0-9:]{{2,8}})"
_OFFSET = " ?(Z|[+-][0-9:]{2,8})| UTC"
_NANOSECONDS = f"{_DATE}[ T]{_SECONDS}[.][0-9]{{7,9}}"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_SPELLED_DAY = (
    "[0-9]{1,2}[/.-][0-9]{1,2}[/.-][0-9]{4}|[0-9]{4}[/.-][0-9]{1,2}[/.-][0-9]{1,2}"
    "|[0-9]{1,2}/[0-9]{1,2}/[0-9]{2}|[0-9]{2}[.-][0-9]{2}[.-][0-9]{2}"
    f"|[0-9]{{1,2}}[ /-]{_MONTH},?[ /-]([0-9]{{2}}){{1,2}}|{_MONTH} [0-9]{{1,2}},? [0-9]{{4}}"
)
_SPELLED_TIME = "(,? |T)[0-9]{1,2}:[0-9]{2}(:[0-9]{2}([.][0-9]{1,6})?)?( ?[AP]M)?"
SPELLED_DATE = f"(?i)({_SPELLED_DAY})({_SPELLED_TIME})?"
_SURE_DIGITS = 15
_LONGEST_TYPED = 400  # enough for any DOUBLE that is written without an exponent


class ValueKinds(IntFlag):
    """A set of kinds of text value.

    Each value has one kind, and may be SPACED on top of that. As for any flag, `a in b` tests that
    all the kinds of `a` are in `b`.
    """

    NULL = auto()
    MISSING = auto()
    EMPTY = auto()  # ""
    SPACED = auto()  # with spaces around it
    INTEGER = auto()
    LONG_INTEGER = auto()  # too long for a DOUBLE
    FRACTION = auto()  # 1.5
    COMMA_FRACTION = auto()  # 1,5 or 1.234,5
    GROUPED_FRACTION = auto()  # 1,234.5
    ONE_POINT = auto()  # 1.234, which may be a thousand
    ONE_COMMA = auto()
    POINTS = auto()  # 1.234.567
    COMMAS = auto()
    BOOLEAN = auto()
    DATE = auto()
    TIMESTAMP = auto()
    NANOSECONDS = auto()
    ZONED = auto()
    ZONED_APART = auto()  # with a space before its offset
    ZONED_NANOSECONDS = auto()
    SPELLED_DATE = auto()
    TIME = auto()
    TEXT = auto()
    CODE = auto()  # 12E3: a number beside fractions, and otherwise text


ANY = ~ValueKinds(0)
ABSENT = ValueKinds.NULL | ValueKinds.MISSING | ValueKinds.EMPTY | ValueKinds.SPACED
"""The kinds that rule out no type."""
NUMERIC = (
    ABSENT
    | ValueKinds.INTEGER
    | ValueKinds.LONG_INTEGER
    | ValueKinds.FRACTION
    | ValueKinds.ONE_POINT
)
ISO_DATES = ValueKinds.DATE | ValueKinds.TIMESTAMP
ZONED = ValueKinds.ZONED | ValueKinds.ZONED_APART | ValueKinds.ZONED_NANOSECONDS
TEMPORAL = (
    ABSENT | ISO_DATES | ValueKinds.NANOSECONDS | ZONED | ValueKinds.SPELLED_DATE | ValueKinds.TIME
)


class ColumnProfile(NamedTuple):
    """The kinds of value in a column, and the scales of its numbers.

    A number's *scale* is how many digits it has after its decimal mark.

    Attributes:
        padded_scale: The largest scale of a number that ends in a zero, as 1.10 does, or else 0.
        has_odd_numbers: Whether some number is not written as a DOUBLE prints it, trailing zeros
            apart. `5.`, `.5`, `+1.5`, `1e3` and `0.00001` are not.
    """

    kinds: ValueKinds
    smallest_scale: int = _LONGEST_TYPED
    padded_scale: int = 0
    has_odd_numbers: bool = False

    @property
    def may_have_equal_numbers(self) -> bool:
        """Whether two of the texts may be one number, as 1.1 and 1.10 are, or .5 and 0.5."""
        return self.has_odd_numbers or self.smallest_scale < self.padded_scale


def profile_columns(
    cursor: EngineCursor,
    source: str,
    texts: Mapping[str, str],
    seen: Mapping[str, ColumnProfile] | None = None,
) -> dict[str, ColumnProfile]:
    """Return the profile of each column of `source`, over all its rows.

    Args:
        texts: The SQL of each column, by name.
        seen: The profiles of the first rows. A quick test passes over rows that add nothing.
    """
    if not texts:
        return {}
    if seen:
        tests = (f"({_is_nothing_new(f'({text})', seen[name])})" for name, text in texts.items())
        source = f"FROM ({source}) WHERE NOT ({' AND '.join(tests)})"
    rows = _cells(source, texts.values())
    spaced = f"CASE WHEN cell <> given THEN {ValueKinds.SPACED.value} ELSE 0 END"
    digits_after_mark = "strlen(regexp_extract(cell, '[.,]([0-9]*)$', 1))"
    scale = f"CASE WHEN regexp_full_match(cell, '{_DIGITS}') THEN {digits_after_mark} END"
    query = (
        f"SELECT column_at, bit_or({_kind_of()} | {spaced}), "
        f"coalesce(min(scale), {_LONGEST_TYPED}), coalesce(max(scale) FILTER (cell LIKE '%0'), 0), "
        f"bool_or({_is_odd_number('cell')}) "
        f"FROM (SELECT *, {scale} AS scale FROM ({rows})) GROUP BY 1"
    )
    found = {at: ColumnProfile(ValueKinds(kinds), *rest) for at, kinds, *rest in cursor.run(query)}
    nothing = ColumnProfile(ValueKinds(0))
    return {
        name: _merged(seen[name] if seen else nothing, found.get(at, nothing))
        for at, name in enumerate(texts)
    }


def equal_numbers(
    cursor: EngineCursor, source: str, texts: Sequence[str], marks: Sequence[str]
) -> list[tuple[int, str, str]]:
    """Find the columns in which two texts are the same number.

    Return the position of each in `texts`, with such a pair. `marks` are their decimal marks.
    """
    mark = f"{literal(''.join(marks))}[column_at + 1]"
    ungrouped = f"replace(cell, CASE {mark} WHEN '.' THEN ',' ELSE '.' END, '')"
    number = f"TRY_CAST(replace({ungrouped}, ',', '.') AS DOUBLE)"
    # Rounding leaves -0.0 beside 0.0, and a DOUBLE keeps the sign.
    key = f"{number}, starts_with(cell, '-'), cell = {ungrouped}"
    pairs = (
        f"SELECT column_at, min(cell) AS one, max(cell) AS other FROM ({_cells(source, texts)}) "
        f"WHERE isfinite({number}) GROUP BY 1, {key} HAVING one <> other"
    )
    query = f"SELECT column_at, min(one), arg_min(other, one) FROM ({pairs}) GROUP BY 1 ORDER BY 1"
    return [(at, one, other) for at, one, other in cursor.run(query)]


def classify_cells(source: str, texts: Collection[str], skipping: ValueKinds | None = None) -> str:
    """Return a query of each `cell` of these columns, with its `kind`.

    `column_at` is the position of its column. Cells of the kinds in `skipping` may be left out.
    """
    rows = _cells(source, texts)
    any_scale = ColumnProfile(skipping or ValueKinds(0), 0, _LONGEST_TYPED)
    is_wanted = f"NOT ({_is_nothing_new('cell', any_scale)})"
    return f"SELECT column_at, cell, {_kind_of()} AS kind FROM ({rows}) WHERE {is_wanted}"


def _cells(source: str, texts: Collection[str]) -> str:
    """Return a query of all the cells as one column, so that a test is planned only once."""
    cells = f"unnest([{', '.join(texts)}]) AS cell, unnest(range({len(texts)})) AS column_at"
    items = f"{trimmed('cell')} AS cell, cell AS given, column_at"
    return f"SELECT {items} FROM (SELECT {cells} FROM ({source}))"


def _merged(one: ColumnProfile, other: ColumnProfile) -> ColumnProfile:
    return ColumnProfile(
        _with_codes_resolved(one.kinds | other.kinds),
        min(one.smallest_scale, other.smallest_scale),
        max(one.padded_scale, other.padded_scale),
        one.has_odd_numbers or other.has_odd_numbers,
    )


def _with_codes_resolved(kinds: ValueKinds) -> ValueKinds:
    """Return the kinds with CODE as FRACTION if there are fractions, and otherwise as TEXT."""
    if ValueKinds.CODE not in kinds:
        return kinds
    is_number = kinds & (ValueKinds.FRACTION | ValueKinds.ONE_POINT)
    return kinds & ~ValueKinds.CODE | (ValueKinds.FRACTION if is_number else ValueKinds.TEXT)


def trimmed(text: str) -> str:
    """Return SQL for the text without spaces around it. trim() is slow, and few values need it."""
    return f"CASE WHEN contains({text}, ' ') THEN trim({text}) ELSE {text} END"


def is_present(text: str) -> str:
    """Return SQL for whether a text is none of those that mean a missing value.

    It avoids NOT IN: DuckDB plans that as a join, and one join for each column takes quadratic
    time.
    """
    others = " AND ".join(f"{text} <> {literal(missing)}" for missing in MISSING)
    return f"(strlen({text}) > {max(map(len, MISSING))} OR ({others}))"


def _is_odd_number(text: str) -> str:
    """Return SQL, never NULL, for whether a text is such a number as `has_odd_numbers` means."""
    number = f"replace({text}, ',', '.')"
    is_usual = (
        f"strlen(rtrim({text}, '0')) <= {_SURE_DIGITS + 1} "
        f"AND regexp_full_match({text}, '{_USUAL_NUMBER}')"
    )
    return (
        f"CASE WHEN {is_usual} THEN false "
        f"WHEN regexp_full_match({text}, '{_DIGITS}([eE][+-]?[0-9]+)?') "
        f"THEN CAST(TRY_CAST({number} AS DOUBLE) AS VARCHAR) IS DISTINCT FROM {number} "
        "ELSE false END"
    )


def _known_decimals(seen: ColumnProfile) -> str:
    """Return a pattern for the digits after a mark that cannot change `may_have_equal_numbers`."""
    if seen.may_have_equal_numbers:
        return "[0-9]+"
    before_last = f"[0-9]{{{max(seen.smallest_scale - 1, 0)}}}"
    is_padded = seen.padded_scale > 0  # then it equals the smallest scale
    return f"{before_last}([0-9]*[1-9]{'|0' * is_padded})"


def _is_nothing_new(text: str, seen: ColumnProfile) -> str:
    """Return a quick SQL test, never NULL, for the commonest values that add nothing to `seen`."""

    def reads_back(type_: str) -> str:
        return f"CAST(TRY_CAST({text} AS {type_}) AS VARCHAR) = {text}"

    def matches(pattern: str) -> str:
        return f"regexp_full_match({text}, {literal(pattern)})"

    fraction = matches(f"-?(0|[1-9][0-9]*)[.]{_known_decimals(seen)}")
    is_short = f"strlen({text}) <= {_SURE_DIGITS + 1}"
    if seen.may_have_equal_numbers:
        other = matches(f"-?[0-9][.][0-9]{{1,{_SURE_DIGITS - 1}}}[eE][+-]?[0-9]{{1,2}}")
    else:  # a DOUBLE prints a number below 0.0001 with an exponent
        is_short += f" AND NOT (prefix({text}, '0.0000') OR prefix({text}, '-0.0000'))"
        other = "false"
    tests = {
        ValueKinds.FRACTION: f"CASE WHEN NOT {fraction} THEN {other} WHEN {is_short} THEN true "
        f"ELSE {reads_back('DOUBLE')} END",
        ValueKinds.INTEGER: f"strlen({text}) <= 15 AND {reads_back('BIGINT')}",
        ValueKinds.DATE: f"strlen({text}) = 10 AND {reads_back('DATE')}",
        ValueKinds.TIMESTAMP: f"{matches(f'{_DATE}[ T]{_TIME}')} AND "
        f"TRY_CAST({text} AS TIMESTAMP) IS NOT NULL",
        ValueKinds.ZONED: f"{matches(_ZONED)} AND TRY_CAST({text} AS TIMESTAMPTZ) IS NOT NULL",
        ValueKinds.TIME: f"strlen({text}) = 8 AND {reads_back('TIME')}",
        ValueKinds.LONG_INTEGER: reads_back("BIGINT"),
        ValueKinds.BOOLEAN: f"{text} = 'true' OR {text} = 'false'",
        ValueKinds.MISSING: f"{text} = 'NA'",
        ValueKinds.NULL: f"{text} IS NULL",
    }
    whens = " ".join(
        f"WHEN {test} THEN true" for kinds, test in tests.items() if kinds in seen.kinds
    )
    return f"CASE {whens} ELSE false END" if whens else "false"


def _kind_of(text: str = "cell") -> str:
    """Return SQL for the main kind of a row of `_cells`. The first test that holds decides."""

    def matches(pattern: str, type_: str = "") -> str:
        casts = f" AND TRY_CAST({text} AS {type_}) IS NOT NULL" if type_ else ""
        return f"regexp_full_match({text}, {literal(pattern)}){casts}"

    def is_zoned(pattern: str, type_: str) -> str:
        cast = f"TRY_CAST({with_offset_joined(text)} AS {type_})"
        return f"{matches(f'{pattern}({_OFFSET})')} AND {cast} IS NOT NULL"

    def digits_of(number: str) -> str:
        return f"trim(regexp_replace({number}, '[eE].*|[^0-9]', '', 'g'), '0')"

    # Beyond 15 digits, only those that a DOUBLE prints.
    digits, value = digits_of(text), f"TRY_CAST(replace({text}, ',', '.') AS DOUBLE)"
    printed = (
        f"CAST({value} AS VARCHAR)",
        f"printf('%.16e', {value})",
        f"printf('%.18e', {value})",
    )
    fits = " OR ".join(f"{digits} = {digits_of(each)}" for each in printed)
    fits = f"(length({text}) <= {_SURE_DIGITS} OR length({digits}) <= {_SURE_DIGITS} OR {fits})"
    fraction = f"({_WHOLE}([.][0-9]*)?|[+-]?[.][0-9]+)([eE][+-]?0?([0-2]?[0-9]?[0-9]|30[0-8]))?"
    is_double = f"{matches(fraction)} AND {fits} AND isfinite(TRY_CAST({text} AS DOUBLE))"
    is_integer = f"CAST(TRY_CAST({text} AS BIGINT) AS VARCHAR) = {text}"
    points, commas = f"{_LEADING}([.][0-9]{{3}})+", f"{_LEADING}(,[0-9]{{3}})+"
    cases = (
        (f"{text} IS NULL", ValueKinds.NULL),
        ("given = ''", ValueKinds.EMPTY),
        (
            f"strlen({text}) > {_LONGEST_TYPED}",
            ValueKinds.TEXT,
        ),  # the tests below would be slow on it
        (f"NOT {is_present(text)}", ValueKinds.MISSING),
        (f"{is_integer} AND length({text}) <= 15", ValueKinds.INTEGER),
        (is_integer, ValueKinds.LONG_INTEGER),
        (matches("[+-]?[0-9]+"), ValueKinds.TEXT),
        (f"{matches('[0-9]+E[0-9]+|[0-9]{2,}e[0-9]+')} AND {is_double}", ValueKinds.CODE),
        (matches(f"{_LEADING}[.][0-9]{{3}}"), ValueKinds.ONE_POINT),
        (is_double, ValueKinds.FRACTION),
        (matches("(?i)-?(nan|inf|infinity)"), ValueKinds.FRACTION),
        (matches("(?i)true|false"), ValueKinds.BOOLEAN),
        (matches(_DATE, "DATE"), ValueKinds.DATE),
        (matches(f"{_DATE}[ T]{_TIME}", "TIMESTAMP"), ValueKinds.TIMESTAMP),
        (matches(_NANOSECONDS, "TIMESTAMP_NS"), ValueKinds.NANOSECONDS),
        (matches(_ZONED, "TIMESTAMPTZ"), ValueKinds.ZONED),
        (is_zoned(f"{_DATE}[ T]{_TIME}", "TIMESTAMPTZ"), ValueKinds.ZONED_APART),
        (is_zoned(_NANOSECONDS, "TIMESTAMPTZ_NS"), ValueKinds.ZONED_NANOSECONDS),
        (matches(_TIME, "TIME"), ValueKinds.TIME),
        (matches(SPELLED_DATE), ValueKinds.SPELLED_DATE),
        (f"NOT coalesce({fits}, false)", ValueKinds.TEXT),
        (matches(f"{_LEADING},[0-9]{{3}}"), ValueKinds.ONE_COMMA),
        (matches(f"({_WHOLE}|{points}),[0-9]+([eE][+-]?[0-9]{{1,2}})?"), ValueKinds.COMMA_FRACTION),
        (matches(f"{commas}[.][0-9]+"), ValueKinds.GROUPED_FRACTION),
        (matches(points), ValueKinds.POINTS),
        (matches(commas), ValueKinds.COMMAS),
    )
    whens = " ".join(f"WHEN {test} THEN {kinds.value}" for test, kinds in cases)
    return f"CASE {whens} ELSE {ValueKinds.TEXT.value} END"


class UntypedColumn(NamedTuple):
    """A column whose type is to be inferred from its text.

    `sql` gives the text. The column gets a type only if all its values are of kinds that it
    `may_be`. If it `has_only_numbers`, the file itself says that 1.10 and 1.1 are the same.
    """

    sql: str
    may_be: ValueKinds = ANY
    has_only_numbers: bool = False
