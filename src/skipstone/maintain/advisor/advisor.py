"""Puts the advice together: what to build within the budget, and what nothing uses."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from skipstone.catalog.versions.history import WriteCounts
from skipstone.common.identifiers import fold_case
from skipstone.engine.engine import Engine
from skipstone.maintain.advisor.candidates import Candidate, Names
from skipstone.maintain.advisor.index_candidates import Indexes
from skipstone.maintain.advisor.selection import Gain, StorageBudget, choose, extras_of
from skipstone.maintain.advisor.view_costing import Views
from skipstone.maintain.advisor.what_if import Samples
from skipstone.maintain.advisor.workload import WorkloadQuery, demands_of
from skipstone.model.schema.definitions import Index, Table, View
from skipstone.model.schema.query_history import QueryStats
from skipstone.model.state.name_resolution import Namespace
from skipstone.model.state.snapshot import Snapshot
from skipstone.read.planner_state import PlannerState
from skipstone.read.scan_plan import QueryContext
from skipstone.sql.ast_statements import AdviceBudget
from skipstone.sql.lexer.name_scan import words_in
from skipstone.table.lake import Lake

_log = logging.getLogger("skipstone")
_MARGIN = 1.05  # sizes are estimates


class Advice(NamedTuple):
    """A DROP has negative `bytes`. APPLY runs the statement if it `is_ours`."""

    statement: str
    bytes: int
    queries_helped: int
    expected_speedup: float
    table: Table
    is_ours: bool = True


class Advisor:
    """`namespace` is that in which its statements will run."""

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
        with self._engine.cursor() as cursor:
            names = Names(cursor, self._namespace)
            run = QueryContext.of_our_own(
                self._lake, self._snapshot, self._planner_state.evaluator, cursor
            )
            demands = list(demands_of(run, self._planner_state, history))
            proposals = self._proposals(run, names, demands, tables)
        used = {id_ for each in history for id_ in each.sources}
        used |= {id_ for demand in demands for id_ in demand.sources}
        drops = [each for table in tables for each in self._unused(table, used, names)]
        room = StorageBudget(budget, self._snapshot, tables)
        for drop in drops:
            room.take(drop.table, drop.bytes if drop.is_ours else 0)
        gains = choose(
            proposals, lambda design: room.has((p.table, p.bytes * _MARGIN) for p in design)
        )
        if not gains:
            why = "fits the budget" if choose(proposals, lambda _: True) else "would clearly pay"
            _log.warning("No new index or view %s.", why)
        return [*(_advice(gain, names) for gain in gains), *drops]

    def _proposals(
        self,
        run: QueryContext,
        names: Names,
        demands: Sequence[WorkloadQuery],
        tables: Sequence[Table],
    ) -> list[Candidate]:
        if not demands:
            return []
        writes = self._lake.catalog.history.writes_since(
            min(d.recorded.first_seen for d in demands)
        )
        with ExitStack() as stack:
            samples = Samples(run, stack)
            found = [
                *Views(run, self._planner_state, samples, names, demands, writes).proposals(tables)
            ]
            for table in tables:
                own = writes.get(table.id, WriteCounts())
                found += Indexes(run, samples, names, table, demands, own).proposals()
        return [each for each in found if each.savings]

    def _unused(self, table: Table, used: set[str], names: Names) -> Iterator[Advice]:
        """Only of a table that has been queried."""
        extras, on = (
            list(extras_of(self._snapshot, table)),
            names.relation(table.schema, table.name),
        )
        if used.isdisjoint([table.id, *(each.id for each, _ in extras)]):
            return
        for extra, size in extras:
            if extra.id in used or self._serves_otherwise(table, extra):
                continue
            if isinstance(extra, View) and not extra.index:
                what = f"MATERIALIZED VIEW {names.relation(extra.schema, extra.name)}"
            else:
                index = extra.index if isinstance(extra, View) and extra.index else extra
                what = f"INDEX {names.one(index.name)} ON {on}"
            remark = "" if extra.is_advised else ", but it is yours to drop"
            statement = f"DROP {what} -- no recorded query uses it{remark}"
            yield Advice(statement, -size, 0, 1.0, table, extra.is_advised)

    def _serves_otherwise(self, table: Table, extra: Index | View) -> bool:
        """Upserts use the summaries of a primary key, and views may name a view."""
        if isinstance(extra, Index):
            return extra.is_summary and extra.input_ids <= {each.id for each in table.key_columns}
        views = (
            each for each in self._snapshot.definitions.by_id.values() if isinstance(each, View)
        )
        return any(
            fold_case(extra.name) in words_in(view.sql).names for view in views if view is not extra
        )


def _advice(gain: Gain, names: Names) -> Advice:
    proposal, table = gain.proposal, gain.proposal.table
    name = names.new(proposal.stem)
    what = f"INDEX {names.one(name)}"
    if proposal.is_view:
        what = f"MATERIALIZED VIEW {names.relation(table.schema, name)}"
    statement = f"CREATE {what} {proposal.definition}"
    return Advice(statement, proposal.bytes, gain.runs, round(gain.speedup, 1), table)
