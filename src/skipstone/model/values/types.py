"""A DuckDB type as a plain value."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class SqlType:
    """`id` is DuckDB's family name, such as "decimal"; `text` is the type in SQL."""

    id: str
    text: str
    children: tuple[tuple[str, SqlType], ...] = ()
    collation: str = ""

    @property
    def depth(self) -> int:
        return 1 + max((child.depth for _, child in self.children), default=0)

    @property
    def has_structs(self) -> bool:
        return any(part.id == "struct" for part in self.walk())

    def walk(self) -> Iterator[SqlType]:
        """This type and every type inside it."""
        yield self
        for _, child in self.children:
            yield from child.walk()


BOOLEAN = SqlType("boolean", "BOOLEAN")
DATE = SqlType("date", "DATE")
INTEGER = SqlType("integer", "INTEGER")
BIGINT = SqlType("bigint", "BIGINT")
DOUBLE = SqlType("double", "DOUBLE")
TIMESTAMPTZ = SqlType("timestamp with time zone", "TIMESTAMP WITH TIME ZONE")
VARCHAR = SqlType("varchar", "VARCHAR")

DECIMAL_DIGITS = 38
"""The most that one has."""

DOUBLE_DIGITS = 15
"""A decimal of so many digits is the same after a way through a DOUBLE."""

EXACT_POWERS = 22
"""A DOUBLE holds the powers of ten up to this one, so casts of decimals of that scale are exact."""
