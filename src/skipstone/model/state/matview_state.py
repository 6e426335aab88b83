"""The state of its tables that a materialized view's stored rows stand for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from skipstone.model.values.expression_settings import ExpressionSettings


class TableState(NamedTuple):
    """Within a generation both counts only rise, so they tell what has happened since."""

    table_id: str
    generation: str
    next_row: int
    deleted: int


@dataclass(frozen=True)
class RefreshState:
    """`table_id` is the view's. Its tables had these `states` at `version`.

    The rows hold only under `semantics`, and in any time zone if that names none.
    """

    id: str
    table_id: str
    version: int
    states: tuple[TableState, ...]
    expr_settings: ExpressionSettings

    def suits(self, expr_settings: ExpressionSettings) -> bool:
        own = self.expr_settings
        return own[:-1] == expr_settings[:-1] and own.timezone in ("", expr_settings.timezone)


class Lag(NamedTuple):
    """The rows that a table has gained and lost since a refresh, and those that it has."""

    added: int
    removed: int
    rows: int

    @property
    def changes(self) -> int:
        return self.added + self.removed
