"""Runs one connection's direct lookups, and puts them into the query history.

Every connection imports this module. Most of the package `direct` is slow to import, and is needed
only once a query of a direct shape has come again.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from skipstone.common.lru import cached_if_short
from skipstone.engine.engine import Engine
from skipstone.engine.results import Rows
from skipstone.errors import ConflictError
from skipstone.model.state.layout import Layout
from skipstone.model.state.privileges import Privilege
from skipstone.model.state.snapshot import Snapshot
from skipstone.plan.access_path import AccessPath, UseIndexes
from skipstone.plan.analysis.analyzed_query import AnalyzedQuery
from skipstone.plan.expr.constants import Bindings
from skipstone.plan.expr.parameterize import ParameterizedQuery
from skipstone.read.direct.known_query import KnownQuery
from skipstone.read.planner_state import PlannerState
from skipstone.read.reporting.query_log import QueryLog
from skipstone.sql.lexer.parameters import Params
from skipstone.table.lake import DamagedFolderError, Lake

if TYPE_CHECKING:
    from skipstone.read.direct.join import DirectJoin
    from skipstone.read.direct.lookup import DirectLookup, Found

Answer = tuple[Rows, Sequence[AccessPath]]
"""A query's rows, and how its tables were read."""

parameterized = cached_if_short(ParameterizedQuery)


class Lookups:
    """One connection's direct lookups. Each method returns None to leave the query to DuckDB.

    Only `answer_alone` checks privileges.
    """

    def __init__(
        self, lake: Lake, engine: Engine, planner_state: PlannerState, log: QueryLog
    ) -> None:
        self._lake, self._engine, self._planner_state, self._log = lake, engine, planner_state, log
        self._shared, self._catalog = lake.shared, lake.catalog

    def answer_alone(self, text: str, params: Params) -> Answer | None:
        """Answer a query on the latest version, with no transaction, and meter its time."""
        started, query = time.perf_counter(), parameterized(text)
        definitions = self._catalog.last_seen.definitions
        analyzed = self._planner_state.plan_cache(definitions).find(query, _is_never_fresh)
        if analyzed is None or analyzed.direct_state is None:
            return None
        if (snapshot := self._catalog.snapshot()).definitions is not definitions:
            return None
        if privileges := self._planner_state.privileges:
            for request in analyzed.requests:
                if not privileges.may(Privilege.SELECT, request.table, definitions):
                    return None
        try:
            return self.answer(snapshot, query, analyzed, params, started, meters_time=True)
        except DamagedFolderError as error:  # the scan finds it again, and tells the user
            self._shared.damage.pop(error.folder_id, None)
        except ConflictError:  # and a transaction can be run again
            pass
        return None

    def answer(
        self,
        snapshot: Snapshot,
        query: ParameterizedQuery,
        analyzed: AnalyzedQuery,
        params: Params,
        started: float,
        meters_time: bool = False,
    ) -> Answer | None:
        """Answer a query, if DuckDB has run it before with parameters of these types."""
        known: KnownQuery | None = analyzed.direct_state
        if not (known and known.header and known.accepts(params)):
            return None
        if (found := self.find(snapshot, query, analyzed, params)) is None:
            return None
        result = known.lookup(self._engine, snapshot, analyzed).result
        rows, paths = result.rows(found.matches, found.window, known.header), found.access_paths
        if rows is None:
            return None
        search_path = self._planner_state.shadow_catalog.search_path
        seconds = time.perf_counter() - started
        self._log.record(query, None, params, search_path, paths, seconds, True, meters_time)
        return rows, paths

    def find(
        self, snapshot: Snapshot, query: ParameterizedQuery, analyzed: AnalyzedQuery, params: Params
    ) -> Found | None:
        """Return the rows that pass the filter of a query whose analysis has a `direct_state`."""
        if not self._shared.expects_lookups():
            return None
        lookup = self._lookup(analyzed.direct_state, snapshot, analyzed)
        values = Bindings(query.literals, params, self._evaluate)
        return lookup.find(self._lake, snapshot, values) if lookup else None

    def layout_searched(
        self, snapshot: Snapshot, query: ParameterizedQuery, analyzed: AnalyzedQuery, params: Params
    ) -> Layout | None:
        """Return the layout that a lookup would search, for a query of a direct shape."""
        lookup = self._lookup(KnownQuery(), snapshot, analyzed)
        values = Bindings(query.literals, params, self._evaluate)
        return lookup.layout_searched(self._lake, snapshot, values) if lookup else None

    def _lookup(
        self, known: KnownQuery, snapshot: Snapshot, analyzed: AnalyzedQuery
    ) -> DirectLookup | DirectJoin | None:
        """Return the query's plan, if the connection's settings allow it."""
        if not (state := self._planner_state).may_look_up(self._lake):
            return None
        lookup = known.lookup(self._engine, snapshot, analyzed)
        wants_copy = state.use_indexes is UseIndexes.ALWAYS
        return None if wants_copy and not (lookup.route and lookup.route.is_sorted) else lookup

    def _evaluate(
        self, expressions: Sequence[str], params: dict[str, Any] | None
    ) -> Sequence[tuple[str, str | None]]:
        with self._engine.cursor() as cursor:
            return cursor.evaluate(expressions, params)


def _is_never_fresh(_: object) -> bool:
    """An `IsFresh`. It makes no difference, since a query of a view is never direct."""
    return False
