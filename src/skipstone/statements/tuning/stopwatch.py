"""Times recorded queries on two states of a lake: without a new index or view, and with it.

The queries take the same path as a user's, on a connection of their own. Both states are timed as
they will be once the scan cache has filled.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from skipstone.common.identifiers import fold_case
from skipstone.errors import Error
from skipstone.maintain.advisor.workload import may_not_end, seconds_allowed
from skipstone.model.schema.definitions import Index, View
from skipstone.model.schema.query_history import QueryStats
from skipstone.plan.analysis.table_refs import TableRef
from skipstone.plan.expr.expressions import columns_in
from skipstone.read.query_runner import PreparedQuery
from skipstone.sql.quoting import identifier, literal
from skipstone.statements.context.connection_state import ConnectionState
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.store.interrupts import check_interrupt, time_limit
from skipstone.table.cache_fill.filler import fill_due
from skipstone.table.scan_cache.demand import Demand
from skipstone.write.transaction import Transaction

_EXAMPLES = 2  # of each fingerprint
_PLANS_THAT_FILL = 4  # a query that is planned this often makes the scan cache fill
_MOST_RUNS, _ENOUGH_SECONDS, _LONG_SECONDS = 30, 0.1, 1.0
_TIMED_ROWS = 100_000


class Timing(NamedTuple):
    """The seconds that a run of a fingerprint takes, without the index or view and with it."""

    query: QueryStats
    examples: Sequence[str]
    before: float
    after: float


class Stopwatch:
    """Compares queries with and without what one transaction has built.

    Args:
        connection_state: A connection that is used for nothing else.
        without: A transaction that has changed nothing, at the version on which `built` builds.
        new: What `built` has made.
    """

    def __init__(
        self,
        connection_state: ConnectionState,
        without: Transaction,
        built: Transaction,
        new: Sequence[Index | View],
    ) -> None:
        self._new = new
        self._state = connection_state
        self._contexts = [TransactionContext(connection_state, e, False) for e in (without, built)]
        self._pending = built.snapshot.folder_ids() - built.base.folder_ids()
        connection_state.query_log.is_on = False

    def timings(self, history: Sequence[QueryStats]) -> Iterator[Timing]:
        """Time each of the queries whose plan `new` changes. One that fails is left out."""
        affected = [(each, found) for each in history if (found := self._affected(each))]
        self._fill_cache(affected)
        for query, examples in affected:
            try:
                yield self.time(query, examples)
            except Error:
                check_interrupt()

    def time(self, query: QueryStats, examples: Sequence[str]) -> Timing:
        """Return the best times of the examples, on average. The two states take turns."""
        self._use_search_path(query)
        best = []
        for sql in examples:
            runs: list[list[float]] = []
            while len(runs) < 2 or not _are_enough(runs):
                runs.append(self._run_both(query, sql))
            best.append([min(each) for each in zip(*runs, strict=True)])
            if sum(best[-1]) > _LONG_SECONDS:
                break
        before, after = (sum(each) / len(best) for each in zip(*best, strict=True))
        return Timing(query, examples, before, after)

    def _run_both(self, query: QueryStats, sql: str) -> list[float]:
        """Time one run in each state. Raise if it fails or overruns in the old one."""
        without, built = self._contexts
        with time_limit(limit := seconds_allowed(query)):
            before = self._seconds(without, sql)
        try:
            with time_limit(2 * limit):
                return [before, self._seconds(built, sql)]
        except Error:
            check_interrupt()
            return [before, 2 * limit]

    def _affected(self, query: QueryStats) -> list[str]:
        """Return some examples of a query whose plans read `new`, or probe on its account."""
        found: list[str] = []
        if may_not_end(query.text):
            return found
        for sql in list(dict.fromkeys(each.sql for each in query.samples))[: 2 * _EXAMPLES]:
            if prepared := self._plan(query, sql, self._contexts[1]):
                if any(_depends_on(prepared, e) for e in self._new) and len(found) < _EXAMPLES:
                    found.append(sql)
                if not any(_reads_tables_of(prepared, each) for each in self._new):
                    return []
        return found

    def _fill_cache(self, affected: Sequence[tuple[QueryStats, list[str]]]) -> None:
        shared, planner_state = self._state.lake.shared, self._state.planner_state
        shared.cache_thread.stop()  # it would slow some runs down
        planner_state.cache_demand = demand = Demand()
        for query, examples in affected:
            for context in self._contexts * _PLANS_THAT_FILL:
                self._plan(query, examples[0], context)
        fill_due(shared, demand, self._contexts[1].snapshot, self._pending, in_background=False)

    def _plan(
        self, query: QueryStats, sql: str, context: TransactionContext
    ) -> PreparedQuery | None:
        """Return the plan of one example, or None if planning fails."""
        check_interrupt()
        try:
            self._use_search_path(query)
            runner = context.query_runner
            with time_limit(seconds_allowed(query)), runner.prepare(sql, None) as prepared:
                return prepared
        except Error:
            return None

    def _use_search_path(self, query: QueryStats) -> None:
        state = self._state
        if state.planner_state.shadow_catalog.search_path != query.search_path:
            path = literal(",".join(map(identifier, query.search_path)))
            with self._contexts[0].shadow_catalog.session_cursor("") as cursor:
                state.engine.apply_setting("search_path", f"SET search_path = {path}")
                state.planner_state.reread_settings(cursor, is_search_path=True)

    def _seconds(self, context: TransactionContext, sql: str) -> float:
        started, count = time.perf_counter(), 0
        rows, _ = context.query_runner.run(sql, None, may_look_up=True)
        for batch in rows.arrow_reader() if rows.is_streaming else ():
            if (count := count + batch.num_rows) > _TIMED_ROWS:
                break
        return time.perf_counter() - started


def _are_enough(runs: Sequence[Sequence[float]]) -> bool:
    """Whether to stop timing. The first runs are slow, and a short query needs many."""
    spent = sum(map(sum, runs[1:]))
    return len(runs) >= _MOST_RUNS or spent > (_ENOUGH_SECONDS if len(runs) > 2 else _LONG_SECONDS)


def _depends_on(prepared: PreparedQuery, new: Index | View) -> bool:
    if any(new.id in path.sources for path in prepared.access_paths):
        return True
    return isinstance(new, Index) and any(
        isinstance(target := join.target.source, TableRef)
        and target.table.id == new.table_id
        and any(column.id in new.input_ids for column in columns_in(join.target.expr))
        for join in prepared.analyzed.joins
    )


def _reads_tables_of(prepared: PreparedQuery, new: Index | View) -> bool:
    tables = [request.table for request in prepared.analyzed.requests]
    if isinstance(new, Index):
        return any(table.id == new.table_id for table in tables)
    return {each.name for each in new.dependencies} <= {fold_case(each.name) for each in tables}
