"""The materialized views of one set of definitions, as one connection's settings see them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from skipstone.common.identifiers import fold_case
from skipstone.engine.cursor import Columns
from skipstone.engine.engine import Engine
from skipstone.model.schema.definitions import Dependency, IndexTable, View
from skipstone.model.state.matview_state import Lag
from skipstone.model.state.snapshot import Snapshot
from skipstone.plan.analysis.plan_cache import AnalyzedQuery, PlanCache
from skipstone.plan.analysis.sql_template import FileName, without_rows
from skipstone.plan.expr.constants import Bindings
from skipstone.plan.expr.duckdb_ast import STEADY_SOURCES
from skipstone.plan.expr.parameterize import ParameterizedQuery
from skipstone.plan.matviews.storage_plan import ViewStoragePlan, ViewStoragePlanner
from skipstone.plan.pruning.prunable_fields import Evaluator
from skipstone.read.matviews.delta_cache import Deltas
from skipstone.sql.codegen.ddl import full_name
from skipstone.sql.lexer.name_scan import MentionedNames
from skipstone.sql.lexer.time_functions import clock_functions

_VARYING = ("age", "current_", "getvariable", "txid_", "version")


class MatviewRegistry:
    """`shapes` must know no temporary object, and no USE."""

    def __init__(self, engine: Engine, evaluator: Evaluator, shapes: PlanCache) -> None:
        self.deltas = Deltas()
        self._engine = engine
        self._evaluator = evaluator
        self._shapes = shapes
        self._storage_plans: dict[str, ViewStoragePlan] = {}

    def storage_plan(self, view: View) -> ViewStoragePlan:
        if (found := self._storage_plans.get(view.id)) is None:
            found = self._storage_plans[view.id] = self._design(view)
        return found

    def lags(self, view: View, snapshot: Snapshot) -> list[Lag] | str:
        """How far each of its tables has moved on; or why its stored rows are of no use."""
        storage_plan, refresh_state = (
            self.storage_plan(view),
            snapshot.table_data(view).refresh_state,
        )
        if storage_plan.store is None:
            return storage_plan.remark
        if refresh_state is None or view.store is None:
            return "it has not been refreshed yet"
        if not refresh_state.suits(self._engine.expr_settings):
            return "it was refreshed under another time zone, or other settings"
        lags = snapshot.lags(view)
        if lags is None or view.store.generation != storage_plan.store.generation:
            return "a table of it was replaced or altered since its refresh"
        return lags

    def is_fresh(self, view: View, snapshot: Snapshot) -> bool:
        """Whether its store has just its rows."""
        lags = self.lags(view, snapshot)
        is_current = not isinstance(lags, str) and not any(lag.changes for lag in lags)
        return is_current and not self.storage_plan(view).totals

    def needs(self, view: View) -> tuple[Dependency, ...]:
        shape = self.storage_plan(view).shape
        columns: dict[tuple[str, str], set[str]] = {}
        for use in shape.uses:
            names = columns.setdefault(
                (fold_case(use.table.schema), fold_case(use.table.name)), set()
            )
            names.update(fold_case(column.name) for column in use.columns)
        views = [each for each, _ in shape.views]
        if shape.unclear:
            words, relations = (
                self._shapes.words(view.sql),
                self._shapes.namespace.definitions.by_id,
            )
            views = [
                v
                for v in relations.values()
                if isinstance(v, View) and fold_case(v.name) in words.names
            ]
        columns |= {
            (fold_case(v.schema), fold_case(v.name)): set() for v in views if v.id != view.id
        }
        return tuple(Dependency(*name, tuple(sorted(own))) for name, own in sorted(columns.items()))

    def shape_of(self, view: View) -> AnalyzedQuery:
        """That of any view, down to its tables."""
        with self._engine.cursor() as cursor:
            return self._shapes.inspect(ParameterizedQuery(f"FROM {full_name(view)}"), cursor.parse)

    def columns_of(self, shape: AnalyzedQuery) -> Columns | None:
        return self._evaluator.columns_of(without_rows(shape.pieces), None)

    def _design(self, view: View) -> ViewStoragePlan:
        shape = self.shape_of(view)
        if why := self._why_it_varies(view, shape):
            return ViewStoragePlan(view, shape, remark=why)
        if (columns := self.columns_of(shape)) is None:
            return ViewStoragePlan(view, shape, remark="its query fails")
        values = Bindings((), None, self._evaluate)
        return ViewStoragePlanner(view, shape, columns, values, self._evaluator).design()

    def _why_it_varies(self, view: View, shape: AnalyzedQuery) -> str:
        """A block has only pure functions, and the clock."""
        words = self._shapes.words(view.sql)
        if shape.unclear:
            return shape.unclear
        reads_more = (
            shape.table_functions - STEADY_SOURCES
            or any(isinstance(piece, FileName) for piece in shape.pieces)
            or any(isinstance(use.table, IndexTable) or use.id_names for use in shape.uses)
        )
        if reads_more or shape.asks_catalog:
            return "it reads more than the rows of the lake's tables"
        varies = _reads_clock(words)
        if not (shape.blocks and any(each.view_id == view.id for each in shape.blocks.found)):
            varies |= "tablesample" in words.names or {"using", "sample"} <= words.names
            varies |= any(name.startswith(_VARYING) for name in words.calls)
            varies |= self._engine.are_volatile(words.calls)
        return "its answer may vary, as with random() or now()" if varies else ""

    def _evaluate(self, expressions: Sequence[str], params: Any) -> list[tuple[str, str | None]]:
        with self._engine.cursor() as cursor:
            return cursor.evaluate(expressions, params)


def _reads_clock(words: MentionedNames) -> bool:
    """`now` and `today` may also be columns, or texts."""
    return bool(clock_functions(words.calls | words.names - {"now", "today", "ago"}))
