"""Decides whether a query is a direct lookup, and otherwise leaves it to `QueryRunner`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from skipstone.engine.results import ArrowRows
from skipstone.model.state.layout import Layout
from skipstone.plan.access_path import AccessPath
from skipstone.read.direct.known_query import KnownQuery
from skipstone.read.lookups import Answer, Lookups, parameterized
from skipstone.read.query_runner import PreparedQuery, QueryRunner
from skipstone.sql.lexer.parameters import Params

if TYPE_CHECKING:
    from skipstone.table.direct.search import Match


class LookupRunner(QueryRunner):
    """A `QueryRunner` that also runs direct lookups, under the same privileges and history."""

    @property
    def _lookups(self) -> Lookups:
        return Lookups(self._lake, self._engine, self._planner_state, self._log)

    def run(self, text: str, params: Params, may_look_up: bool) -> Answer:
        """Run a user's query, as a direct lookup if it may be and can be."""
        started, query = time.perf_counter(), parameterized(text)
        analyzed = self._plan_cache.find(query, self._is_fresh) if may_look_up else None
        if analyzed and analyzed.direct_state:
            self._authorize(analyzed, text)
            if answer := self._lookups.answer(self._snapshot, query, analyzed, params, started):
                return answer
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
        if not self._planner_state.may_look_up(self._lake):
            return None
        started, query = time.perf_counter(), parameterized(text)
        analyzed = self._plan_cache.find(query, self._is_fresh) or self._analyze(query, params)
        if not analyzed.direct_shape:
            return None
        if analyzed.direct_state is None:
            KnownQuery.of(analyzed)
            return None
        self._authorize(analyzed, text)
        if not (found := self._lookups.find(self._snapshot, query, analyzed, params)):
            return None
        if recorded_as:
            self._record(query, recorded_as, params, found.access_paths, started, can_repeat=True)
        return found.matches, found.access_paths[0]

    def direct_layout(self, prepared: PreparedQuery, text: str, params: Params) -> Layout | None:
        """Return the layout that a direct lookup would search, if one could answer the query."""
        if not (analyzed := prepared.analyzed).direct_shape:
            return None
        return self._lookups.layout_searched(self._snapshot, parameterized(text), analyzed, params)
