"""The drafts of views that really match the recorded queries, with their sizes and savings."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from skipstone.catalog.versions.history import WriteCounts
from skipstone.common.identifiers import DEFAULT_SCHEMA, new_id
from skipstone.errors import Error
from skipstone.maintain.advisor.candidates import Candidate, Names, Saving
from skipstone.maintain.advisor.view_candidates import Grouping, ViewCandidate, drafts_for
from skipstone.maintain.advisor.what_if import HypotheticalLayout, Sample, Samples
from skipstone.maintain.advisor.workload import WorkloadQuery
from skipstone.maintain.matviews.auto_refresh import ADDED_ROWS, REMOVED_ROWS
from skipstone.model.schema.definitions import Materialization, Table, View
from skipstone.model.state.cube import CubeSet
from skipstone.model.state.layout import Layout
from skipstone.model.state.matview_state import Lag
from skipstone.model.state.snapshot import Definitions
from skipstone.plan.analysis.plan_cache import ScanRequest
from skipstone.plan.analysis.query_blocks import QueryBlock, column_sql
from skipstone.plan.matviews import view_sql
from skipstone.plan.matviews.matching import Matcher, ViewMatch
from skipstone.plan.matviews.storage_plan import ViewStoragePlan
from skipstone.plan.pruning.predicate_binding import Binder
from skipstone.read.matviews.delta_queries import rows_to_read
from skipstone.read.planner_state import PlannerState
from skipstone.read.scan_plan import QueryContext, ScanPlan
from skipstone.sql.codegen.projection import Projection
from skipstone.write.coercion import conform

_MAX_DRAFTS = 40
_MAX_FAN_OUT = 16
_SMALL_SHARE = 1 / 20
_SECONDS_A_REFRESH = 0.02
_SECONDS_A_ROW_READ = 30e-9


class Views:
    def __init__(
        self,
        run: QueryContext,
        planner_state: PlannerState,
        samples: Samples,
        names: Names,
        demands: Sequence[WorkloadQuery],
        writes: Mapping[str, WriteCounts],
    ) -> None:
        self._run = run
        self._planner_state = planner_state
        self._samples = samples
        self._names = names
        self._writes = writes
        self._groupings = [
            Grouping(demand, at, block)
            for demand in demands
            for at, block in enumerate(demand.shape.blocks.found if demand.shape.blocks else ())
            if block.keys is not None
            and not any(each.keeps_order or each.is_repeated for each in block.references)
        ]
        self._served: set[QueryBlock] = set()

    def proposals(self, tables: Sequence[Table]) -> Iterator[Candidate]:
        """Whose largest table is one of these. They take over conditions only where they must."""
        for takes_conditions in (False, True):
            open_ = [
                each
                for each in self._groupings
                if each.block not in self._served
                and self._largest(list(each.block.tables.values())) in tables
            ]
            for draft in drafts_for(open_, self._names, takes_conditions)[:_MAX_DRAFTS]:
                with suppress(Error):  # it may fail on a row that the query's filter left out
                    yield from self._proposal(draft)

    def _proposal(self, draft: ViewCandidate) -> Iterator[Candidate]:
        query, run = draft.query(self._names), self._run
        view = View(new_id(), DEFAULT_SCHEMA, f"trial_{new_id()}", query, (), Materialization(()))
        definitions = Definitions([*run.snapshot.definitions.by_id.values(), view])
        storage_plan = self._planner_state.views(definitions).storage_plan(view)
        matches = [
            (demand, block, match)
            for demand, _, block in self._groupings
            if isinstance(
                match := Matcher(block, demand.values, run.evaluator).match(storage_plan), ViewMatch
            )
        ]
        if not matches or (store := storage_plan.store) is None:
            return
        table = self._largest(storage_plan.tables)
        if (groups := self._groups(storage_plan, table)) is None:
            return
        mock = HypotheticalLayout(run, Layout.of_table(store), groups, groups)
        stem = "_".join([table.name, "by" if draft.keys else "totals", *draft.keys.values()])
        size = mock.bytes(frozenset(store.columns_by_id))
        proposal = Candidate(table, True, stem, f"AS {query}", size, self._compactor(storage_plan))
        for demand, block, match in matches:
            use, binder = match.use(store), Binder(CubeSet(), (), demand.values, run.evaluator)
            work = mock.work(use, binder.bind(use.predicate))
            reads = [
                demand.shape.numbers[r] for r in block.references if r.table in storage_plan.tables
            ]
            proposal.saves(demand, Saving(tuple(reads), work))
            if work <= _SMALL_SHARE * sum(demand.reads[at].work for at in reads):
                self._served.add(block)
        yield proposal

    def _groups(self, storage_plan: ViewStoragePlan, sampled: Table) -> Sample | None:
        """Those of a sample of one table. None if the joins multiply its rows."""
        cursor, block, store = self._run.cursor, storage_plan.block, storage_plan.store
        assert block is not None and store is not None
        sample, whole, sources = self._samples.of(sampled), [], []
        for use in storage_plan.shape.uses:
            columns = block.columns_of(use.table)
            rows = ScanPlan(
                self._run, ScanRequest(use.table, columns, use.predicate, False), True
            ).sql()
            whole.append(view_sql.source(use.table, columns, rows))
            if use.table == sampled:
                rows = f"SELECT {Projection(columns).items({}, '')} FROM {sample.name}"
            sources.append(view_sql.source(use.table, columns, rows))
        most = sample.rows * _MAX_FAN_OUT
        if cursor.run(f"SELECT 1 {view_sql.joined(block, sources)} LIMIT 1 OFFSET {most}"):
            return None
        given = [(column.name, column.type) for column in store.columns]
        query = conform(store, view_sql.stored_rows(storage_plan, sources), given, store.columns)
        groups, count = self._samples.keep(query), column_sql(storage_plan.partials[0].column)
        [(once,)] = cursor.run(f"SELECT count(*) FROM {groups.name} WHERE {count} = 1")
        # Groups that were met once stand for any number that were not. Only a scan can tell.
        if sample.rows < sample.total and once * sample.total / sample.rows > groups.rows / 2:
            counts = view_sql.groups_in(storage_plan, view_sql.joined(block, whole))
            [(total, first_keys)] = cursor.run(counts)
            groups = groups._replace(total=max(total, groups.rows), first_keys=first_keys)
        return groups if groups.rows else None

    def _compactor(self, storage_plan: ViewStoragePlan) -> float:
        rows = {
            each.id: self._run.snapshot.table_data(each).live_rows for each in storage_plan.tables
        }
        seconds = 0.0
        for id_ in rows:
            commits, added, removed = self._writes.get(id_, WriteCounts())
            if refreshes := min(commits, added / ADDED_ROWS + removed / REMOVED_ROWS):
                lags = [Lag(0, 0, count) for other, count in rows.items() if other != id_]
                lags.append(Lag(int(added / refreshes), int(removed / refreshes), rows[id_]))
                read = rows_to_read(lags, subtracts=True)
                seconds += refreshes * (_SECONDS_A_REFRESH + read * _SECONDS_A_ROW_READ)
        return seconds

    def _largest(self, tables: Sequence[Table]) -> Table:
        return max(tables, key=lambda table: self._run.snapshot.table_data(table).live_rows)
