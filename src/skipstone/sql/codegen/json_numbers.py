"""SQL that carries the digits of JSON numbers through DuckDB's JSON functions.

Those functions parse a fraction as a DOUBLE and print it anew, so 1.50 would become 1.5. To prevent
that, each number is first marked: made a string behind a prefix, as in "MARK1.50". The quotes and
the prefix are taken off afterwards.

A *long* number may change its value when it is parsed as a DOUBLE and printed: it has over 15
digits, counting the point, or an exponent of over two digits. Every function here takes and returns
SQL.
"""

import secrets

from skipstone.sql.quoting import literal

MARK = secrets.token_hex(8)
"""Random, so that no string in a user's file starts with it."""

STRING_PATTERN = r'"(?:[^"\\]|\\.)*"'
SHORT_NUMBER_PATTERN = "-?[0-9.]{1,15}(?:[eE][+-]?[0-9]{1,2})?"
"""Matches the numbers that are not long, which keep their value when parsed and printed."""

_BEFORE = r"(^|[:,\[])\s*"
_LONG = "-?([0-9.]{16}|[0-9.]+[eE][+-]?[0-9]{3})"
# The numbers that DuckDB may print in another way, such as 1e3, 1.50, 0.00001 and -0.
_REPRINTED = rf"{_LONG}|-?([0-9.]+[eE]|[0-9]+[.][0-9]+0\b|0[.]0000)|-0\b"
_UP_TO_A_NUMBER = rf'((?:{STRING_PATTERN}|[^"0-9-]|-[a-zA-Z])*)(-?[0-9][0-9.eE+-]*)'


def has_long_number(json: str) -> str:
    """Return a quick test for a long number. It can also be true for digits inside a string."""
    return f"regexp_matches({json}, {literal(_BEFORE + _LONG)})"


def may_have_inexact_number(json: str) -> str:
    """Return SQL for whether a text may have a long integer, or a number that a DOUBLE changes.

    Programs mostly write a DOUBLE as DuckDB does, so it is quickest to have DuckDB print it again.
    """
    # Apart from numbers, the two texts can differ only in spaces, and in the escapes of strings.
    emptied = f"""regexp_replace({json}, {literal(STRING_PATTERN)}, '""', 'g')"""
    text = f"if(contains({json}, chr(92)), {emptied}, CAST({json} AS VARCHAR))"
    given = f"replace(replace({text}, ' ', ''), chr(10), '')"
    differs = f"{given} <> replace(CAST(json({text}) AS VARCHAR), ' ', '')"
    # DuckDB prints a long integer, or a number that overflows, as it was given.
    is_large = (
        f"regexp_matches({json}, {literal(_BEFORE + '-?([0-9]{16}|[0-9.]+[eE][+]?[0-9]{3})')})"
    )
    return f"if({has_long_number(json)}, {is_large} OR {differs}, false)"


def marked(json: str) -> str:
    """Return the JSON as text, with its numbers marked if DuckDB might print one differently."""
    # With a number at the end, each match starts where the last ended, and never inside a string.
    quoted = literal(rf'\1"{MARK}\2"')
    replaced = f"regexp_replace({json} || ' 0', {literal(_UP_TO_A_NUMBER)}, {quoted}, 'g')"
    is_needed = f"regexp_matches({json}, {literal(f'{_BEFORE}({_REPRINTED})')})"
    # `left` cuts off the added number: a space, two quotes, the mark and the 0.
    return f"if({is_needed}, left({replaced}, -{len(MARK) + 4}), CAST({json} AS VARCHAR))"


def unmarked(json: str) -> str:
    """Return the text of marked JSON, with its numbers as they were."""
    replaced = f"""regexp_replace({json}, '"{MARK}([^"]*)"', '\\1', 'g')"""
    return f"if(contains({json}, '{MARK}'), {replaced}, CAST({json} AS VARCHAR))"


def with_numbers_quoted(json: str) -> str:
    """Return the JSON with strings for its numbers, if DuckDB might print one differently."""
    return f"CAST(replace({marked(json)}, '{MARK}', '') AS JSON)"


def survives_parsing(json: str) -> str:
    """Return a test of whether every number keeps its value as a 64-bit integer or a DOUBLE."""

    def digits(number: str) -> str:
        return f"trim(regexp_replace({number}, '[eE].*|[^0-9]', '', 'g'), '0')"

    integer = "coalesce(TRY_CAST(n AS BIGINT)::VARCHAR, TRY_CAST(n AS UBIGINT)::VARCHAR)"
    double = "CAST(TRY_CAST(n AS DOUBLE) AS VARCHAR)"
    same = f"coalesce({integer} = n, false) OR {digits(double)} = {digits('n')}"
    each = f"list_transform({long_numbers(marked(json))}, lambda n: coalesce({same}, false))"
    return f"if({has_long_number(json)}, coalesce(list_bool_and({each}), true), true)"


def long_numbers(json: str) -> str:
    """Return a list of the long numbers in marked JSON."""
    return f"""regexp_extract_all({json}, '"{MARK}({_LONG}[^"]*)"', 1)"""
