"""What a connection knows of each materialized view: what it stores, and how stale that is.

A refresh stores the view's rows, or its partial aggregates, in a *backing table*. A view whose
answer may change while its tables do not, as with random(), gets none. The registry also analyzes
plain views, for their columns and dependencies.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from skipstone.common.identifiers import fold_case
from skipstone.engine.cursor import Columns
from skipstone.engine.engine import Engine
from skipstone.model.schema.definitions import Dependency, IndexTable, View
from skipstone.model.state.matview_state import Lag
from skipstone.model.state.snapshot import Snapshot
from skipstone.plan.analysis.analyzed_query import AnalyzedQuery
from skipstone.plan.analysis.plan_cache import PlanCache
from skipstone.plan.analysis.sql_template import FileName, render_without_rows
from skipstone.plan.expr.constants import Bindings
from skipstone.plan.expr.duckdb_ast import DETERMINISTIC_TABLE_FUNCTIONS
from skipstone.plan.expr.parameterize import ParameterizedQuery
from skipstone.plan.matviews.storage_plan import ViewStoragePlan, ViewStoragePlanner
from skipstone.plan.pruning.prunable_fields import Evaluator
from skipstone.read.matviews.delta_cache import DeltaCache
from skipstone.sql.codegen.ddl import full_name
from skipstone.sql.lexer.name_scan import MentionedNames
from skipstone.sql.lexer.time_functions import clock_functions

# Prefixes of the names of functions whose results may differ between two runs of a query.
_VARYING_PREFIXES = ("age", "current_", "getvariable", "txid_", "version")


class MatviewRegistry:
    """The materialized views of one set of definitions, under one connection's settings.

    Args:
        plan_cache: Analyzes the views. It must know no temporary object and no search path, since a
            view means the same in every connection.
    """

    def __init__(self, engine: Engine, evaluator: Evaluator, plan_cache: PlanCache) -> None:
        self.deltas = DeltaCache()
        self._engine = engine
        self._evaluator = evaluator
        self._plan_cache = plan_cache
        self._storage_plans: dict[str, ViewStoragePlan] = {}

    def storage_plan(self, view: View) -> ViewStoragePlan:
        """Return what the view stores, which is derived from its SQL on first use."""
        if (found := self._storage_plans.get(view.id)) is None:
            found = self._storage_plans[view.id] = self._plan_storage(view)
        return found

    def lags(self, view: View, snapshot: Snapshot) -> list[Lag] | str:
        """Return how far each of the view's tables has moved on, or why the view is unusable."""
        storage_plan = self.storage_plan(view)
        refresh_state = snapshot.table_data(view).refresh_state
        if storage_plan.backing_table is None:
            return storage_plan.remark
        if refresh_state is None or view.backing_table is None:
            return "it has not been refreshed yet"
        if not refresh_state.is_valid_under(self._engine.expr_settings):
            return "it was refreshed under another time zone, or other settings"
        lags = snapshot.lags(view)
        if lags is None or view.backing_table.generation != storage_plan.backing_table.generation:
            return "a table of it was replaced or altered since its refresh"
        return lags

    def is_fresh(self, view: View, snapshot: Snapshot) -> bool:
        """Whether the backing table has exactly the view's rows, and so can be read as the view.

        That is never so if it stores partial aggregates, even right after a refresh.
        """
        lags = self.lags(view, snapshot)
        is_current = not isinstance(lags, str) and not any(lag.changes for lag in lags)
        return is_current and not self.storage_plan(view).partials_by_expr

    def dependencies(self, view: View) -> tuple[Dependency, ...]:
        """Return the tables, columns and views that the view depends on, by name."""
        analyzed = self.storage_plan(view).query
        columns: dict[tuple[str, str], set[str]] = {}
        for request in analyzed.requests:
            names = columns.setdefault(
                (fold_case(request.table.schema), fold_case(request.table.name)), set()
            )
            names.update(fold_case(column.name) for column in request.columns)
        views = [each for each, _ in analyzed.views]
        if analyzed.unplannable_reason:
            words = self._plan_cache.mentioned_names(view.sql)
            relations = self._plan_cache.namespace.definitions.by_id
            views = [
                v
                for v in relations.values()
                if isinstance(v, View) and fold_case(v.name) in words.names
            ]
        columns |= {
            (fold_case(v.schema), fold_case(v.name)): set() for v in views if v.id != view.id
        }
        return tuple(Dependency(*name, tuple(sorted(own))) for name, own in sorted(columns.items()))

    def analyze(self, view: View) -> AnalyzedQuery:
        """Return the analysis of a view, materialized or not, expanded down to its tables."""
        with self._engine.cursor() as cursor:
            return self._plan_cache.inspect(
                ParameterizedQuery(f"FROM {full_name(view)}"), cursor.parse
            )

    def columns_of(self, analyzed: AnalyzedQuery) -> Columns | None:
        return self._evaluator.columns_of(render_without_rows(analyzed.parts), None)

    def _plan_storage(self, view: View) -> ViewStoragePlan:
        analyzed = self.analyze(view)
        if why := self._why_it_varies(view, analyzed):
            return ViewStoragePlan(view, analyzed, remark=why)
        if (columns := self.columns_of(analyzed)) is None:
            return ViewStoragePlan(view, analyzed, remark="its query fails")
        values = Bindings((), None, self._evaluate)
        return ViewStoragePlanner(view, analyzed, columns, values, self._evaluator).plan()

    def _why_it_varies(self, view: View, analyzed: AnalyzedQuery) -> str:
        """Return why the view's answer may change while its tables do not, or "" if it cannot.

        A view that is a query block has only pure functions and the clock, so needs fewer checks.
        """
        words = self._plan_cache.mentioned_names(view.sql)
        if analyzed.unplannable_reason:
            return analyzed.unplannable_reason
        reads_more = (
            analyzed.table_functions - DETERMINISTIC_TABLE_FUNCTIONS
            or any(isinstance(piece, FileName) for piece in analyzed.parts)
            or any(
                isinstance(request.table, IndexTable) or request.id_names
                for request in analyzed.requests
            )
        )
        if reads_more or analyzed.reads_catalog:
            return "it reads more than the rows of the lake's tables"
        varies = _reads_clock(words)
        if not (
            analyzed.query_blocks
            and any(each.view_id == view.id for each in analyzed.query_blocks.found)
        ):
            varies |= "tablesample" in words.names or {"using", "sample"} <= words.names
            varies |= any(name.startswith(_VARYING_PREFIXES) for name in words.calls)
            varies |= self._engine.are_volatile(words.calls)
        return "its answer may vary, as with random() or now()" if varies else ""

    def _evaluate(self, expressions: Sequence[str], params: Any) -> list[tuple[str, str | None]]:
        with self._engine.cursor() as cursor:
            return cursor.evaluate(expressions, params)


def _reads_clock(words: MentionedNames) -> bool:
    """Whether the text reads the clock. `now`, `today` and `ago` count only as calls."""
    return bool(clock_functions(words.calls | words.names - {"now", "today", "ago"}))
