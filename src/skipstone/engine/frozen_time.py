"""Freezes DuckDB's clock, so that now() is the same throughout a transaction of the lake."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager

from skipstone.engine.cursor import EngineCursor
from skipstone.sql.lexer.time_functions import CLOCK_FUNCTIONS


@contextmanager
def frozen_clock(
    cursor: EngineCursor, functions: Collection[str], microseconds: int
) -> Iterator[None]:
    """Make these clock functions return a fixed time on the cursor, for the `with` block.

    Temporary macros shadow the functions. So a table that is created meanwhile, with one of the
    functions in a column's default, must not outlive the `with` block.
    """
    with ExitStack() as stack:
        for function in functions:
            name = stack.enter_context(cursor.temporary("MACRO", function))
            value = CLOCK_FUNCTIONS[function].format(f"make_timestamptz({microseconds})")
            cursor.run(f"CREATE TEMP MACRO {name}() AS {value}")
        stack.callback(setattr, cursor, "frozen_at", cursor.frozen_at)
        cursor.frozen_at = microseconds
        yield


def current_time(cursor: EngineCursor) -> int:
    """Return the time that now() gives on this cursor, in microseconds since 1970."""
    return cursor.frozen_at or int(cursor.run("SELECT epoch_us(now())")[0][0])
