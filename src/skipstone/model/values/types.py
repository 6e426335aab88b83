"""SQL types as plain values, for the layers that do not import DuckDB."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class SqlType:
    """A DuckDB type.

    Attributes:
        id: DuckDB's name for the kind of type, such as "decimal".
        text: The whole type in SQL, such as "DECIMAL(9,2)".
        children: The names and types of what a nested type holds, such as a struct's fields.
    """

    id: str
    text: str
    children: tuple[tuple[str, SqlType], ...] = ()
    collation: str = ""

    def __hash__(self) -> int:
        return hash(self.text)

    @property
    def depth(self) -> int:
        """The levels of nesting: 1 for INTEGER, and 2 for INTEGER[]."""
        return 1 + max((child.depth for _, child in self.children), default=0)

    @property
    def has_structs(self) -> bool:
        return any(inner.id == "struct" for inner in self.walk())

    def walk(self) -> Iterator[SqlType]:
        """Yield this type, and every type inside it."""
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
"""The greatest precision of a DECIMAL."""

DOUBLE_DIGITS = 15
"""A decimal of up to this many digits survives a round trip through a DOUBLE."""

EXACT_POWERS = 22
"""A DOUBLE holds the powers of ten up to 10**22, so decimals up to this scale cast exactly."""
