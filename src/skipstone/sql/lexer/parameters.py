"""Finds and rewrites the parameters of a statement: `?`, `$1` and `$name`.

One statement of the user's may run as several in DuckDB, each with only some of the parameters.
Positions would shift, so the parameters are first given names.
"""

import datetime as dt
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import count, pairwise
from typing import Any
from uuid import UUID

from skipstone.common.identifiers import fold_case
from skipstone.common.lru import cached_if_short
from skipstone.errors import ProgrammingError
from skipstone.sql.lexer.text_edits import with_replacements
from skipstone.sql.lexer.tokenizer import tokenize
from skipstone.sql.quoting import literal

Params = list[Any] | dict[str, Any] | None
"""The values of a statement's parameters, by position or by name."""
NamedParameters = dict[str, Any]

_CAST_FROM_TEXT = {dt.date: "DATE", dt.time: "TIME", float: "DOUBLE", UUID: "UUID"}


def values_of(params: Params) -> list[Any]:
    return list(params.values() if isinstance(params, dict) else params or ())


def with_named_parameters(
    text: str, params: Sequence[Any] | Mapping[str, Any] | None
) -> tuple[str, NamedParameters]:
    """Return the statement with every parameter named `$p_...`, and the values by those names.

    For example, the first `?` becomes `$p_1`, and `$City` becomes `$p_city`. Raise ProgrammingError
    if a value is missing, or is left over.
    """
    given = params.items() if isinstance(params, Mapping) else enumerate(params or (), 1)
    values = {f"p_{fold_case(str(name))}": value for name, value in given}
    used = {f"p_{name}" for _, _, name in _parameters(text)}
    if missing := sorted(used - values.keys()):
        raise ProgrammingError(f"No value was given for the parameter ${missing[0][2:]}.")
    if excess := sorted(values.keys() - used):
        raise ProgrammingError(f"The statement has no parameter ${excess[0][2:]}.")
    edits = [(start, end, f"$p_{name} ") for start, end, name in _parameters(text)]
    return with_replacements(text, edits), values


def inline_parameters(text: str, params: Sequence[Any] | Mapping[str, Any] | None) -> str | None:
    """Return the statement with literals for its parameters, or None if a value has no literal."""
    text, values = with_named_parameters(text, params)
    literals = {name: sql for name, value in values.items() if (sql := _literal_of(value))}
    return with_expressions(text, literals) if len(literals) == len(values) else None


def with_expressions(text: str, expressions: Mapping[str, str]) -> str:
    """Return the statement with SQL in the place of each parameter, given by its name."""
    edits = ((start, end, expressions[name]) for start, end, name in _parameters(text))
    return with_replacements(text, edits)


def with_casts(text: str, types: Mapping[str, str]) -> str:
    """Return the statement with a cast around each parameter whose name is in `types`."""
    typed = [each for each in _parameters(text) if each[2] in types]
    edits = ((at, end, f" CAST({text[at:end]} AS {types[name]})") for at, end, name in typed)
    return with_replacements(text, edits)


def _literal_of(value: object) -> str | None:
    if isinstance(value, list | tuple):
        items = [each for each in map(_literal_of, value) if each]
        return f"[{', '.join(items)}]" if len(items) == len(value) else None
    if isinstance(value, dt.datetime):
        return f"{'TIMESTAMPTZ' if value.tzinfo else 'TIMESTAMP'} '{value}'"
    if isinstance(value, bytes):
        return f"from_hex('{value.hex()}')"
    if isinstance(value, dt.timedelta):
        return f"to_microseconds({value // dt.timedelta(microseconds=1)})"
    if isinstance(value, int | Decimal):
        return f"({value})"
    if isinstance(value, str | None):
        return "NULL" if value is None else literal(value)
    type_ = next((name for kind, name in _CAST_FROM_TEXT.items() if isinstance(value, kind)), None)
    return type_ and f"CAST('{value}' AS {type_})"


def values_used_in(text: str, values: NamedParameters) -> NamedParameters | None:
    """Return the values of the parameters that occur in `text`, or None if there are none."""
    return {name: values[name] for _, _, name in _parameters(text)} or None if values else None


def parameters_in(text: str) -> list[str]:
    """Return each occurrence of a parameter, as it is written."""
    return [text[start:end] for start, end, _ in _parameters(text)]


def parameter_names(text: str) -> list[str]:
    """Return each parameter's name once: by number if all are numbers, or else in text order."""
    names = list(dict.fromkeys(name for _, _, name in _parameters(text)))
    return sorted(names, key=int) if all(map(str.isdecimal, names)) else names


@cached_if_short
def _parameters(text: str) -> tuple[tuple[int, int, str], ...]:
    return tuple(_find_parameters(text))


def _find_parameters(text: str) -> Iterator[tuple[int, int, str]]:
    """Yield the start, end and name of each parameter. A bare `?` is named by its number."""
    if "?" not in text and "$" not in text:
        return
    tokens = list(tokenize(text))
    numbers = count(1)
    for token, after in pairwise([*tokens, tokens[-1]._replace(kind="end")]):
        is_labelled = after.start == token.end and after.kind in ("number", "word")
        if token.text == "$" and is_labelled:
            yield token.start, after.end, fold_case(after.text)
        elif token.text == "?" and is_labelled and after.kind == "number":
            yield token.start, after.end, after.text
        elif token.text == "?":
            yield token.start, token.end, str(next(numbers))
