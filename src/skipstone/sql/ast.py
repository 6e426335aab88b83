"""The base class of parsed statements, and `Query`.

The other statements are in `ast_statements.py`, so that a program which only runs plain SELECTs
does not have to import them.
"""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

QUERY_STARTS = frozenset({
    "(", "SELECT", "FROM", "WITH", "VALUES", "TABLE", "PIVOT", "PIVOT_WIDER", "UNPIVOT",
    "PIVOT_LONGER", "DESCRIBE", "DESC", "SUMMARIZE", "SHOW",
})  # fmt: skip


@dataclass(frozen=True)
class Statement:
    """One parsed SQL statement. Each kind of statement is a subclass.

    Attributes:
        takes_parameters: Whether this kind of statement may be given parameters.
        is_session_control: Whether it controls the connection's transaction or account. Such a
            statement does not itself run in a transaction.
        is_stored_as_written: Whether its text is kept for later, and so is not expanded.
        reads: The external tables that must be checked for changed files before it runs: none,
            those that it names, or all.
        text: The statement's SQL, without a semicolon.
        original: The statement's part of the script, with the comments, spaces and semicolon around
            it, as current_query() gives it.
    """

    takes_parameters: ClassVar[bool] = False
    is_session_control: ClassVar[bool] = False
    is_stored_as_written: ClassVar[bool] = False
    reads: ClassVar[Literal["none", "named", "all"]] = "named"

    text: str
    original: str = field(default="", compare=False, kw_only=True)


class Query(Statement):
    """`SELECT ...`, or another statement that DuckDB runs as a query, such as `DESCRIBE t`."""

    takes_parameters = True
