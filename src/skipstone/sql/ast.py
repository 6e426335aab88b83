"""What all statements have, and the one kind that a program which only reads needs."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

QUERY_STARTS = frozenset({
    "(", "SELECT", "FROM", "WITH", "VALUES", "TABLE", "PIVOT", "PIVOT_WIDER", "UNPIVOT",
    "PIVOT_LONGER", "DESCRIBE", "DESC", "SUMMARIZE", "SHOW",
})  # fmt: skip


@dataclass(frozen=True)
class Statement:
    """One that `steers` the connection runs in no transaction.

    `reads` says of which external tables it needs the rows. `original` is its part of the script,
    with the comments, spaces and semicolon around it, as current_query() gives it.
    """

    takes_parameters: ClassVar[bool] = False
    is_session_control: ClassVar[bool] = False
    reads: ClassVar[Literal["none", "named", "all"]] = "named"

    text: str
    original: str = field(default="", compare=False, kw_only=True)


class Query(Statement):
    takes_parameters = True
