"""Refuses a remote user's SQL if it could reach the server's files or DuckDB's internals.

A table function is refused unless it is on the allowlist. A few scalar functions and system views
are refused by name. The check works on tokens, so it covers every part of a statement, including
column defaults and the text of views.
"""

from __future__ import annotations

import re
from functools import cache
from itertools import pairwise

from skipstone.common.identifiers import REGISTERED_PREFIX, fold_case
from skipstone.engine.engine import Engine
from skipstone.engine.introspection import BuiltinFunctions
from skipstone.engine.sandbox import NO_FILES, REMOTE_USER_SETTINGS
from skipstone.errors import AccessError
from skipstone.sql.lexer.tokenizer import Token, tokenize

_ALLOWED_IN_FROM = frozenset({
    "duckdb_keywords", "icu_calendar_names", "json_each", "json_tree", "pg_timezone_names",
    "pragma_collations", "pragma_table_info", "pragma_version", "repeat_row", "summary",
    "test_all_types", "unnest",
})  # fmt: skip
# Each runs SQL that is given as a value, cannot be interrupted, or reveals paths or statistics.
_REFUSED_CALLS = frozenset({
    "current_query", "current_setting", "json_serialize_plan", "pg_get_viewdef", "pg_sleep",
    "sleep_ms", "stats", "write_log",
})  # fmt: skip
_REFUSED_NAMES = (
    f"{REGISTERED_PREFIX}\\w*|duckdb_(columns|constraints|databases|indexes|logs|schemas|tables|types|views)"
    "|pg_settings|pg_views|sqlite_(temp_)?(master|schema)"
)
_SECRET_SETTINGS = r"http_proxy\w*|\w+_director(y|ies)"
# After these words, `name (` starts a list of columns, and is not a call.
_BEFORE_A_NEW_NAME = frozenset({"EXISTS", "INTO", "REFERENCES", "TABLE", "VIEW", "WITH"})
_IS_REFUSED_NAME = re.compile(_REFUSED_NAMES).fullmatch
_END = Token("end", "", 0)


def check_allowed(engine: Engine, text: str) -> None:
    """Raise an AccessError if the text has a function or a name that remote users may not use."""
    calls, suspects = _refused(engine.functions())
    if not suspects.search(text.lower()):
        return
    tokens = [_END, *tokenize(text, joins_numbers=True), _END, _END, _END]
    for at, (before, token) in enumerate(pairwise(tokens), 1):
        name = fold_case(token.value)
        if _IS_REFUSED_NAME(name) and (
            token.kind != "string"
            or name.startswith(REGISTERED_PREFIX)
            or before.keyword in ("FROM", "SHOW")
        ):
            raise AccessError(f"A remote user cannot use {name}. See information_schema.")
        if before.keyword == "SHOW" and re.fullmatch(_SECRET_SETTINGS, name):
            raise AccessError(NO_FILES)
        if name in calls and tokens[at + 1].text == "(" and not _starts_column_list(tokens, at):
            _check_call(name, before, *tokens[at + 2 : at + 4])


def _starts_column_list(tokens: list[Token], at: int) -> bool:
    """Whether a name before a parenthesis is a table's, as in `INSERT INTO glob (a)`."""
    while tokens[at - 1].text == "." and tokens[at - 2].kind in ("word", "quoted"):
        at -= 2
    if tokens[at - 1].keyword != "ON":
        return tokens[at - 1].keyword in _BEFORE_A_NEW_NAME
    keywords = [each.keyword for each in tokens[1:at]]
    return "INDEX" in keywords[1:3] and keywords[0] == "CREATE" and keywords.count("ON") == 1


def _check_call(name: str, before: Token, argument: Token, after: Token) -> None:
    """Refuse the call, unless it is `current_setting('x')` and remote users may set x."""
    takes_one_literal = before.text != "." and argument.kind == "string" and after.text == ")"
    if not (
        name == "current_setting"
        and takes_one_literal
        and fold_case(argument.value) in REMOTE_USER_SETTINGS
    ):
        reads_files = name.startswith(("read_", "parquet_", "sniff_", "glob"))
        raise AccessError(NO_FILES if reads_files else f"A remote user cannot call {name}().")


@cache
def _refused(functions: BuiltinFunctions) -> tuple[frozenset[str], re.Pattern[str]]:
    """Return the functions that are refused, and a pattern that finds any suspect word.

    A name has no escapes, so a text that the pattern does not match need not be tokenized.
    """
    calls = functions.tables - _ALLOWED_IN_FROM | _REFUSED_CALLS
    return calls, re.compile("|".join([_REFUSED_NAMES, "http_proxy|_director", *sorted(calls)]))
