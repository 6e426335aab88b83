"""Decides whether a query is a direct lookup, and otherwise leaves it to `QueryRunner`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from skipstone.engine.results import ArrowRows, Rows
from skipstone.model.state.layout import Layout
from skipstone.plan.access_path import AccessPath
from skipstone.plan.analysis.plan_cache import AnalyzedQuery
from skipstone.plan.expr.constants import Bindings
from skipstone.plan.expr.parameterize import ParameterizedQuery
from skipstone.read.direct.known_query import KnownQuery
from skipstone.read.query_runner import PreparedQuery, QueryRunner
from skipstone.sql.lexer.parameters import Params

if TYPE_CHECKING:
    from skipstone.read.direct.lookup import DirectLookup, Found
    from skipstone.table.scan.row_finder import Match


class LookupRunner(QueryRunner):
    """A `QueryRunner` that also runs direct lookups, under the same privileges and history."""

    def run(self, text: str, params: Params) -> tuple[Rows, Sequence[AccessPath]]:
        """Run a user's query, as a direct lookup if it can be. Return its rows and what it read."""
        started, query = time.perf_counter(), ParameterizedQuery(text)
        analyzed = self._plan_cache.find(query, self._is_fresh)
        known: KnownQuery | None = analyzed.direct_state if analyzed else None
        if analyzed and known and known.header and known.accepts(params) and self._may_look_up:
            lookup = self._lookup_of(known, analyzed)
            if lookup and (found := self._look_up(lookup, query, params, analyzed)):
                rows, access_paths = lookup.result(found, known.header), [found.access_path]
                self._record(query, None, params, access_paths, started, can_repeat=True)
                return rows, access_paths
        with self.prepare(query, params) as prepared:
            result = self.rows(prepared, params)
            if prepared.analyzed.direct_shape and isinstance(result, ArrowRows):
                KnownQuery.of(prepared.analyzed).note_run(params, result)
            return result, prepared.access_paths

    def find_rows(
        self, text: str, params: Params, recorded_as: str
    ) -> tuple[Sequence[Match], AccessPath] | None:
        """Return the rows that pass a query's filter, if a direct lookup finds them.

        This is for a write whose validity has been checked. It finds none the first time.

        Args:
            recorded_as: The user's statement, if the query is to go into the query history.
        """
        if not self._may_look_up:
            return None
        started, query = time.perf_counter(), ParameterizedQuery(text)
        analyzed = self._plan_cache.find(query, self._is_fresh) or self._analyze(query, params)
        if not analyzed.direct_shape:
            return None
        is_first, known = analyzed.direct_state is None, KnownQuery.of(analyzed)
        lookup = None if is_first else self._lookup_of(known, analyzed)
        if not (lookup and (found := self._look_up(lookup, query, params, analyzed))):
            return None
        if recorded_as:
            self._record(query, recorded_as, params, [found.access_path], started, can_repeat=True)
        return found.matches, found.access_path

    def direct_layout(self, prepared: PreparedQuery, text: str, params: Params) -> Layout | None:
        """Return the layout that a direct lookup would search, if one could answer the query."""
        if not ((analyzed := prepared.analyzed).direct_shape and self._may_look_up):
            return None
        lookup = KnownQuery().lookup(self._engine, self._snapshot, analyzed)
        values = Bindings(ParameterizedQuery(text).literals, params, self._evaluate)
        return planned[0].layout if lookup.routes and (planned := lookup.search(values)) else None

    def _lookup_of(self, known: KnownQuery, analyzed: AnalyzedQuery) -> DirectLookup | None:
        is_worth_it = self._lake.shared.expects_lookups()
        return known.lookup(self._engine, self._snapshot, analyzed) if is_worth_it else None

    def _look_up(
        self,
        lookup: DirectLookup,
        query: ParameterizedQuery,
        params: Params,
        analyzed: AnalyzedQuery,
    ) -> Found | None:
        self._authorize(analyzed, query.text)
        values = Bindings(query.literals, params, self._evaluate)
        return lookup.find(self._lake, self._snapshot, values)

    def _evaluate(
        self, expressions: Sequence[str], params: dict[str, Any] | None
    ) -> Sequence[tuple[str, str | None]]:
        with self._engine.cursor() as cursor:
            return cursor.evaluate(expressions, params)
