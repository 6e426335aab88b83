"""How current a materialized view is: the state of its tables at its last refresh.

A refresh brings the view's stored rows up to date, and records two counters for each table that the
view reads. Comparing those with the present counters tells how far the view is behind. They compare
only within one *generation* of a table, which lasts until all its rows are replaced.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from skipstone.model.values.expression_settings import ExpressionSettings


class TableState(NamedTuple):
    """How far a table had got at one version, as two counters.

    Within a generation both counters only rise, so comparing two states tells how many rows were
    added and deleted between them.

    Attributes:
        next_row: The id that the table's next row would get.
        deleted: How many of its row ids had been deleted.
    """

    table_id: str
    generation: str
    next_row: int
    deleted: int


@dataclass(frozen=True)
class RefreshState:
    """The point in its tables' history that a materialized view's stored rows reflect.

    Attributes:
        table_id: The id of the view, which is also that of the hidden table that has its rows.
        version: The version of the lake at which the view's tables had these `states`.
        expr_settings: The settings under which the stored rows are valid. An empty `timezone` means
            that they are valid in any time zone.
    """

    id: str
    table_id: str
    version: int
    states: tuple[TableState, ...]
    expr_settings: ExpressionSettings

    def is_valid_under(self, expr_settings: ExpressionSettings) -> bool:
        """Whether the stored rows are valid for a connection with these settings."""
        stored = self.expr_settings
        return stored[:-1] == expr_settings[:-1] and stored.timezone in ("", expr_settings.timezone)


class Lag(NamedTuple):
    """How far a materialized view is behind one of its tables.

    Attributes:
        added: The rows that the table has gained since the view's last refresh.
        removed: The rows that it has lost since then.
        rows: The live rows that it has now.
    """

    added: int
    removed: int
    rows: int

    @property
    def changes(self) -> int:
        return self.added + self.removed
