"""Makes current_query() give the user's statement, not the SQL that Skipstone has made of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from skipstone.engine.cursor import EngineCursor
from skipstone.sql.lexer.time_functions import CURRENT_QUERY
from skipstone.sql.quoting import literal

STATEMENT: ContextVar[str] = ContextVar("statement", default="")
"""The text of the statement that this thread is running; empty for a call such as `write`."""


@contextmanager
def current_query_as(cursor: EngineCursor, text: str) -> Iterator[None]:
    """Make current_query() return `text` on the cursor, for the `with` block.

    A temporary macro shadows the function, and so also applies in views and column defaults.
    """
    with cursor.temporary("MACRO", CURRENT_QUERY) as name:
        cursor.run(f"CREATE OR REPLACE TEMP MACRO {name}() AS CAST({literal(text)} AS VARCHAR)")
        yield
