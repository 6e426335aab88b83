"""Sequences, types and macros: what a schema holds besides tables and views."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from skipstone.errors import DataError


class ObjectKind(StrEnum):
    """A kind of schema object, as DROP spells it. In a schema, each kind has names of its own."""

    SEQUENCE = "SEQUENCE"
    TYPE = "TYPE"
    MACRO = "MACRO"
    TABLE_MACRO = "MACRO TABLE"

    @property
    def noun(self) -> str:
        return "table macro" if self is ObjectKind.TABLE_MACRO else self.lower()


class Progression(NamedTuple):
    """The values of a sequence. A value's *position* counts those before it."""

    start: int
    increment: int
    least: int
    greatest: int
    cycles: bool

    @property
    def first_lap(self) -> range:
        """The values from the start to the limit."""
        return self._from(self.start)

    def as_options(self) -> str:
        """Return the options of the CREATE SEQUENCE that has these values."""
        limits = f"MINVALUE {self.least} MAXVALUE {self.greatest}{' CYCLE' * self.cycles}"
        return f"START {self.start} INCREMENT {self.increment} {limits}"

    def values(self, positions: range, name: str) -> list[range]:
        """Return the values at some positions, or raise if the sequence `name` ends before."""
        lap, found = self.first_lap, []
        at, left, length = positions.start, len(positions), _length(lap)
        while left:
            if at >= length:
                if not self.cycles:
                    limit = "maximum" if self.increment > 0 else "minimum"
                    raise DataError(f'The sequence "{name}" has reached its {limit}, {lap[-1]}.')
                lap = self._from(self.least if self.increment > 0 else self.greatest)
                at, length = (at - length) % _length(lap), _length(lap)
            found.append(part := lap[at : at + left])
            at, left = at + len(part), left - len(part)
        return found

    def _from(self, first: int) -> range:
        end = self.greatest + 1 if self.increment > 0 else self.least - 1
        return range(first, end, self.increment)


def _length(values: range) -> int:
    return values.index(values[-1]) + 1  # `len` stops at 63 bits


@dataclass(frozen=True)
class SchemaObject:
    """The definition of a sequence, a type or a macro.

    Attributes:
        sql: What follows the name in its CREATE statement. That of a type names no other one.
        progression: The values of a sequence. How many are taken is in no version, so that neither
            a rollback nor RESTORE can give one out again.
        table_id: The table that owns a sequence, as for an identity column.
    """

    id: str
    schema: str
    name: str
    kind: ObjectKind
    sql: str
    progression: Progression | None = None
    table_id: str | None = None
    comment: str | None = None
    creator_id: str | None = None
