"""Rewrites a statement's text before its handler runs.

The lake's macros, types and sequences are expanded, and each of Skipstone's SHOW statements that
stands as a subquery is run, and replaced by its rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

from skipstone.engine.cursor import RegisteredData
from skipstone.errors import NotSupportedError
from skipstone.sql.ast import Query, Statement
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.lexer.parameters import Params, values_used_in, with_named_parameters
from skipstone.sql.lexer.text_edits import with_replacements
from skipstone.sql.lexer.tokenizer import TokenReader, tokenize
from skipstone.sql.parser.script import parse_script
from skipstone.statements.context.transaction_context import Handler, TransactionContext


@contextmanager
def rewritten(
    context: TransactionContext, statement: Statement, params: Params, run: Handler
) -> Iterator[tuple[Statement, Params, bool]]:
    """Yield the statement and its parameters as its handler needs them.

    The third item tells whether it reads the rows of a SHOW, which last only until the exit.

    Args:
        run: Runs a SHOW.
    """
    expander, reports = context.plan_cache.expander, list[RegisteredData]()
    text = expander.expand(statement.text)
    if params and text != statement.text:  # a macro may repeat an argument, or leave one out
        named, values = with_named_parameters(statement.text, params)
        params = values_used_in(text := expander.expand(named), values)
    (reader := TokenReader(text)).until("RETURNING")
    lasting = context.namespace.macro_names - context.namespace.temp_objects.macros
    if calls := not reader.at_end and scan_names(reader.rest()).calls & lasting:
        raise NotSupportedError(f"RETURNING cannot call the macro {min(calls)}() in this way.")
    text = with_replacements(text, list(_reports(context, text, run, reports)))
    if text != statement.text:
        statement = replace(parse_script(text)[0], original=statement.original)
    yield statement, params, bool(reports)


def _reports(
    context: TransactionContext, text: str, run: Handler, reports: list[RegisteredData]
) -> Iterator[tuple[int, int, str]]:
    """Run each SHOW that is a subquery. Yield its start and end, and a query of its rows."""
    for opening, first in pairwise(tokenize(text) if "show" in text.lower() else ()):
        if (opening.text, first.keyword) != ("(", "SHOW"):
            continue
        inner = TokenReader(text, first.start).until(")")
        [show] = parse_script(inner)
        if isinstance(show, Query) and show.text != inner:
            yield first.start, first.start + len(inner), show.text
        elif not isinstance(show, Query) and (rows := run(context, show, None).rows):
            with context.engine.cursor() as cursor:
                reports.append(cursor.register(rows.arrow_table()))
            yield first.start, first.start + len(inner), f"FROM {reports[-1].name}"
