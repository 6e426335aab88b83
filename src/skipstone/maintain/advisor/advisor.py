"""ADVISE: which indexes and materialized views to create within a budget, and which to drop.

The advice comes from the recorded queries, and the budget limits storage. Creating something is
advised only if it clearly speeds up a query, and saves more time than it costs the writes.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from skipstone.catalog.versions.history import WriteCounts
from skipstone.common.identifiers import fold_case
from skipstone.engine.engine import Engine
from skipstone.maintain.advisor.candidates import Candidate, SqlNames
from skipstone.maintain.advisor.index_candidates import IndexCandidates
from skipstone.maintain.advisor.selection import Gain, StorageBudget, choose, indexes_and_views_of
from skipstone.maintain.advisor.view_costing import ViewCosting
from skipstone.maintain.advisor.what_if import Samples
from skipstone.maintain.advisor.workload import WorkloadQuery, replan_workload
from skipstone.model.schema.definitions import Index, Table, View
from skipstone.model.schema.query_history import QueryStats
from skipstone.model.state.name_resolution import Namespace
from skipstone.model.state.snapshot import Snapshot
from skipstone.read.planner_state import PlannerState
from skipstone.read.scan_plan import QueryContext
from skipstone.sql.ast_statements import AdviceBudget
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.table.lake import Lake

_log = logging.getLogger("skipstone")
_MARGIN = 1.05  # sizes are estimates


class Advice(NamedTuple):
    """One statement that the advisor recommends.

    Attributes:
        bytes: The estimated size of what it creates, or minus the size of what it drops.
        queries_helped: How many recorded runs would have used what it creates.
        table: The table whose budget it counts against.
        may_apply: Whether APPLY runs it. That is false for dropping what a user has created.
    """

    statement: str
    bytes: int
    queries_helped: int
    expected_speedup: float
    table: Table
    may_apply: bool = True


class Advisor:
    """Derives advice from the query history, for one snapshot. It changes nothing in the lake.

    Args:
        namespace: Where the advised statements will run, which decides how they qualify names.
    """

    def __init__(
        self,
        lake: Lake,
        engine: Engine,
        planner_state: PlannerState,
        snapshot: Snapshot,
        namespace: Namespace,
    ) -> None:
        self._lake = lake
        self._engine = engine
        self._planner_state = planner_state
        self._snapshot = snapshot
        self._namespace = namespace

    def advise(
        self, history: Sequence[QueryStats], tables: Sequence[Table], budget: AdviceBudget
    ) -> list[Advice]:
        """Return the advice for these tables: what to create, best first, and then what to drop."""
        with self._engine.cursor() as cursor:
            names = SqlNames(cursor, self._namespace)
            context = QueryContext.for_internal_query(
                self._lake, self._snapshot, self._planner_state.evaluator, cursor
            )
            workload = list(replan_workload(context, self._planner_state, history))
            candidates = self._candidates(context, names, workload, tables)
        used = {id_ for each in history for id_ in each.sources}
        used |= {id_ for query in workload for id_ in query.sources}
        drops = [each for table in tables for each in self._unused(table, used, names)]
        storage_budget = StorageBudget(budget, self._snapshot, tables)
        for drop in drops:
            storage_budget.spend(drop.table, drop.bytes if drop.may_apply else 0)
        gains = choose(
            candidates,
            lambda design: storage_budget.has_room_for(
                (p.table, p.bytes * _MARGIN) for p in design
            ),
        )
        if not gains:
            why = "fits the budget" if choose(candidates, lambda _: True) else "would clearly pay"
            _log.warning("No new index or view %s.", why)
        return [*(_advice(gain, names) for gain in gains), *drops]

    def _candidates(
        self,
        context: QueryContext,
        names: SqlNames,
        workload: Sequence[WorkloadQuery],
        tables: Sequence[Table],
    ) -> list[Candidate]:
        """Return the indexes and views that would save some recorded query any work."""
        if not workload:
            return []
        writes = self._lake.catalog.history.writes_since(
            min(d.recorded.first_seen for d in workload)
        )
        with ExitStack() as stack:
            samples = Samples(context, stack)
            found = [
                *ViewCosting(
                    context, self._planner_state, samples, names, workload, writes
                ).candidates(tables)
            ]
            for table in tables:
                own = writes.get(table.id, WriteCounts())
                found += IndexCandidates(context, samples, names, table, workload, own).candidates()
        return [each for each in found if each.savings]

    def _unused(self, table: Table, used: set[str], names: SqlNames) -> Iterator[Advice]:
        """Yield a DROP for each of the table's indexes and views whose id is not in `used`.

        A table that no recorded query has read gets none, since nothing is known about it.
        """
        extras = list(indexes_and_views_of(self._snapshot, table))
        on = names.relation(table.schema, table.name)
        if used.isdisjoint([table.id, *(each.id for each, _ in extras)]):
            return
        for extra, size in extras:
            if extra.id in used or self._serves_otherwise(table, extra):
                continue
            if isinstance(extra, View) and not extra.index:
                what = f"MATERIALIZED VIEW {names.relation(extra.schema, extra.name)}"
            else:
                index = extra.index if isinstance(extra, View) and extra.index else extra
                what = f"INDEX {names.quoted(index.name)} ON {on}"
            remark = "" if extra.is_advised else ", but it is yours to drop"
            statement = f"DROP {what} -- no recorded query uses it{remark}"
            yield Advice(statement, -size, 0, 1.0, table, extra.is_advised)

    def _serves_otherwise(self, table: Table, extra: Index | View) -> bool:
        """Whether `extra` has a use besides queries: it speeds up upserts, or a view names it."""
        if isinstance(extra, Index):
            return extra.is_summary and extra.input_ids <= {
                each.id for each in table.primary_key_columns
            }
        views = (
            each for each in self._snapshot.definitions.by_id.values() if isinstance(each, View)
        )
        return any(
            fold_case(extra.name) in scan_names(view.sql).names
            for view in views
            if view is not extra
        )


def _advice(gain: Gain, names: SqlNames) -> Advice:
    candidate, table = gain.candidate, gain.candidate.table
    name = names.unused(candidate.stem)
    what = f"INDEX {names.quoted(name)}"
    if candidate.is_view:
        what = f"MATERIALIZED VIEW {names.relation(table.schema, name)}"
    statement = f"CREATE {what} {candidate.definition}"
    return Advice(statement, candidate.bytes, gain.runs, round(gain.speedup, 1), table)
