"""The parser's entry point, which turns a script into statements.

Most scripts are one query that starts with SELECT or FROM, and has no semicolon except at its end.
A regular expression recognizes those, so a program that runs nothing else never imports the rest of
the parser. Any other script, even a query that starts with WITH or a comment, goes to `parser.py`.

This module also parses the table names of the Python API, and tells where a typed statement ends.
"""

import re
from dataclasses import replace
from itertools import accumulate

from skipstone.common.identifiers import DEFAULT_SCHEMA, HIVE_DEFAULT, Name
from skipstone.common.lru import cached_if_short
from skipstone.errors import ProgrammingError
from skipstone.sql.ast import Query, Statement
from skipstone.sql.lexer.size_limits import check_length
from skipstone.sql.lexer.text_edits import with_replacements
from skipstone.sql.lexer.tokenizer import syntax_error, tokenize

_ONE_QUERY = re.compile(r"\s*((?:select|from)\s[^;]*+);?\s*", re.IGNORECASE)
_HIVE_INSERT = re.compile(r"\A\s*from\s.*\binsert\s", re.IGNORECASE | re.DOTALL)
_NAME_PART = r'(?:[^\W\d]\w*|"(?:[^"]|"")+")'
_DOTTED_NAME = re.compile(rf"{_NAME_PART}(?:\.{_NAME_PART})*")
_DEFAULT_QUALIFIER = re.compile(rf"{HIVE_DEFAULT}\s*\.", re.IGNORECASE)


def parse_script(text: str) -> list[Statement]:
    """Return all statements of a script, so that a syntax error here is raised before any runs."""
    if query := _lone_query(text):
        return [query]
    if "\0" in text:
        raise syntax_error("SQL cannot hold a NUL character", text, text.index("\0"))
    script, text = text, _with_default_schema(text)
    from skipstone.sql.parser.parser import parse  # slow to import

    statements = list(parse(text))
    if text != script:  # the rewrite kept all offsets, so each `original` can be restored
        ends = accumulate(len(each.original) for each in statements)
        return [
            replace(each, original=script[end - len(each.original) : end])
            for each, end in zip(statements, ends, strict=True)
        ]
    return statements


@cached_if_short
def _lone_query(script: str) -> Query | None:
    if "\0" in script or not (query := _ONE_QUERY.fullmatch(script)):
        return None
    if _HIVE_INSERT.match(script):
        return None
    check_length(len(script))
    return Query(_with_default_schema(query[1]), original=script)


def parse_name(text: str) -> Name:
    """Parse a table's name as it is given to the Python API.

    It is read as SQL if it can be, so `sales.orders` has two parts. Any other text, such as `my
    table`, is one name as it stands.
    """
    if not text or "\0" in text:
        raise ProgrammingError(f"{text!r} cannot name a table.")
    if not _DOTTED_NAME.fullmatch(text):
        return (text,)
    return tuple(token.value for token in list(tokenize(text))[::2])


def split_script(text: str) -> list[str]:
    """Return the text of each statement of a script."""
    return [statement.text for statement in parse_script(text)]


def ends_statement(text: str) -> bool:
    """Whether the text ends in a semicolon that is outside any quotes or comment."""
    try:
        keywords = [token.keyword for token in tokenize(text)]
    except ProgrammingError:
        return False
    return keywords[-1:] == [";"] and not {"'", '"'} & set(keywords)


def _with_default_schema(text: str) -> str:
    """Rewrite Hive's `default.t` as `main.t`, since DuckDB reserves the word DEFAULT.

    The new name is padded with spaces, so that every offset in the text stays the same.
    """
    if HIVE_DEFAULT not in text.lower() or not _DEFAULT_QUALIFIER.search(text):
        return text
    tokens, edits = list(tokenize(text)), []
    for before, token, after in zip([None, *tokens], tokens, tokens[1:], strict=False):
        if (token.keyword, after.text) == ("DEFAULT", ".") and not (before and before.text == "."):
            edits.append((token.start, token.end, DEFAULT_SCHEMA.rjust(len(token.text))))
    return with_replacements(text, edits)
