"""CHECK, UNIQUE and FOREIGN KEY constraints, as immutable values. A primary key is none."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum


class ConstraintKind(StrEnum):
    """A kind of constraint, as SQL spells it."""

    CHECK = "CHECK"
    UNIQUE = "UNIQUE"
    FOREIGN_KEY = "FOREIGN KEY"


@dataclass(frozen=True)
class Constraint:
    """A rule that all rows of a table keep.

    Attributes:
        name: Unique within the table, in any letter case.
        column_ids: The columns of the key, or those that a CHECK reads.
        sql: The condition of a CHECK. It refers to columns by id, so that they can be renamed.
        parent_id: The id of the table that a foreign key refers to, or None for its own table.
        parent_column_ids: The columns there, in the order of `column_ids`.
        is_enforced: If not, the constraint is only recorded, and nothing may rely on it.
    """

    kind: ConstraintKind
    name: str
    column_ids: tuple[int, ...]
    sql: str = ""
    parent_id: str | None = None
    parent_column_ids: tuple[int, ...] = ()
    is_enforced: bool = True
