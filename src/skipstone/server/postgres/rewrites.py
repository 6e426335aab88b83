"""Rewrites of a client's SQL, where drivers count on something that only PostgreSQL does."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from skipstone.sql.lexer.text_edits import with_replacements
from skipstone.sql.lexer.tokenizer import Token, tokenize

_HEXADECIMAL = re.compile(r"'\\x((?:[0-9a-fA-F]{2})*+)'")
_CASTS_TO_BYTEA = ([":", ":", "BYTEA"], ["AS", "BYTEA", ")"])
_ISO_TIMES = {
    ("TO_DATE", "'YYYY-MM-DD'"): "DATE",
    ("TO_TIMESTAMP", "'YYYY-MM-DD HH24:MI:SS.US'"): "TIMESTAMP",
}
# These match a statement with one letter for each token, as `_letter` gives.
_OPERAND = r"(?:w(?:\.w)*(?:\(\))?|n)"
# Beside another operator or a cast, the operand may be of another type than it seems.
_ALONE = r"(?<![o:.$|^&])(?:{})(?![o:.(\[|^&])"
_ARITHMETIC = re.compile(
    _ALONE.format(rf"(?P<a>{_OPERAND})o(?P<b>\$n)|(?P<c>\$n)o(?P<d>{_OPERAND})")
)
_ANY = re.compile(_ALONE.format(rf"(?P<a>{_OPERAND})[=<>!]+A\((?P<b>\$n)\)"))
_LETTERS = {"ANY": "A", "ALL": "A", **dict.fromkeys("+-*/%", "o")}


def with_duckdb_literals(text: str) -> str:
    """Rewrite the constants that tools spell in ways which DuckDB lacks, or reads otherwise."""
    return _with_times_cast(_with_bytes_decoded(text))


def _with_times_cast(text: str) -> str:
    """Rewrite `TO_DATE('2024-05-01', 'YYYY-MM-DD')` and the like, as Superset spells times."""
    if "'YYYY-MM-DD" not in text:
        return text
    tokens = list(tokenize(text))
    calls = zip(*(tokens[at:] for at in range(6)), strict=False)
    edits = [
        (name.start, end.end, f"{type_} {value.text}")
        for name, start, value, comma, format, end in calls
        if (type_ := _ISO_TIMES.get((name.keyword, format.text)))
        and (start.text, value.kind, comma.text, end.text) == ("(", "string", ",", ")")
    ]
    return with_replacements(text, edits)


def _with_bytes_decoded(text: str) -> str:
    r"""Rewrite `'\x6869'::bytea`, as psycopg2 quotes bytes. DuckDB would decode only the first."""
    if "'\\x" not in text:
        return text
    tokens = list(tokenize(text))
    edits = [
        (token.start, token.end, f"from_hex('{found[1]}')")
        for at, token in enumerate(tokens)
        if (found := _HEXADECIMAL.fullmatch(token.text))
        and [each.keyword for each in tokens[at + 1 : at + 4]] in _CASTS_TO_BYTEA
    ]
    return with_replacements(text, edits)


def showing_parameter_types(text: str) -> str:
    """Return a statement that is only to be bound, and from which DuckDB infers more types.

    As in PostgreSQL, a parameter takes the type of the other operand. So `n + $1` becomes
    `coalesce(n, $1)`, and `id = ANY($1)` becomes `[id] = $1`.
    """
    for pattern, template in ((_ARITHMETIC, "coalesce({}, {})"), (_ANY, "[{}] = {}")):
        text = with_replacements(text, _edits(text, list(tokenize(text)), pattern, template))
    return text


def _edits(
    text: str, tokens: Sequence[Token], pattern: re.Pattern[str], template: str
) -> Iterator[tuple[int, int, str]]:
    for match in pattern.finditer("".join(map(_letter, tokens))):
        spans = (match.span(name) for name, found in match.groupdict().items() if found)
        operands = (text[tokens[start].start : tokens[end - 1].end] for start, end in spans)
        yield tokens[match.start()].start, tokens[match.end() - 1].end, template.format(*operands)


def _letter(token: Token) -> str:
    by_kind = {"word": "w", "quoted": "w", "number": "n", "string": "s"}
    return _LETTERS.get(token.keyword) or by_kind.get(token.kind, token.text)
