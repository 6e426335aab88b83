"""Costs the materialized views that the advisor might propose for the recorded queries.

For each view, it finds which query blocks (single SELECTs) the view really matches, and estimates
from samples the view's size, the work that it saves and the time that its refreshes take. "Work" is
the planner's measure of a scan: roughly its bytes, plus one for each row. A view's backing table is
the hidden table that would store its rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from skipstone.catalog.versions.history import WriteCounts
from skipstone.common.identifiers import DEFAULT_SCHEMA, new_id
from skipstone.errors import Error
from skipstone.maintain.advisor.candidates import Candidate, Saving, SqlNames
from skipstone.maintain.advisor.view_candidates import Grouping, ViewCandidate, view_candidates_for
from skipstone.maintain.advisor.what_if import HypotheticalLayout, Sample, Samples
from skipstone.maintain.advisor.workload import WorkloadQuery
from skipstone.maintain.matviews.auto_refresh import ADDED_ROWS, REMOVED_ROWS
from skipstone.model.schema.definitions import Materialization, Table, View
from skipstone.model.state.cube import CubeSet
from skipstone.model.state.layout import Layout
from skipstone.model.state.matview_state import Lag
from skipstone.model.state.snapshot import Definitions
from skipstone.plan.analysis.analyzed_query import ScanRequest
from skipstone.plan.analysis.query_blocks import QueryBlock, column_sql
from skipstone.plan.matviews import view_sql
from skipstone.plan.matviews.matching import ViewMatch, ViewMatcher
from skipstone.plan.matviews.storage_plan import ViewStoragePlan
from skipstone.plan.pruning.predicate_binding import PredicateBinder
from skipstone.read.matviews.delta_queries import rows_to_read
from skipstone.read.planner_state import PlannerState
from skipstone.read.scan_plan import QueryContext, ScanPlan
from skipstone.sql.codegen.projection import Projection
from skipstone.write.coercion import conform

_MAX_CANDIDATES = 150
_MAX_FAN_OUT = 16  # a view whose joins multiply its largest table's rows by more is not proposed
_SMALL_SHARE = 1 / 20  # a query block is well served by a view that leaves this share of its work
SECONDS_A_REFRESH = 0.02
_SECONDS_A_ROW_READ = 30e-9


def refreshes_for(written: WriteCounts) -> float:
    """Return about how many refreshes of a view these writes to one of its tables cause."""
    return min(written.commits, written.added / ADDED_ROWS + written.removed / REMOVED_ROWS)


class ViewCosting:
    """Turns the queries from `view_candidates.py` into candidates with costs and savings.

    Each is tried with the planner's own view matching, so a proposed view does serve its queries.

    Args:
        writes: What has been written to each table since the workload began, by the table's id.
    """

    def __init__(
        self,
        context: QueryContext,
        planner_state: PlannerState,
        samples: Samples,
        names: SqlNames,
        workload: Sequence[WorkloadQuery],
        writes: Mapping[str, WriteCounts],
    ) -> None:
        self._context = context
        self._planner_state = planner_state
        self._samples = samples
        self._names = names
        self._writes = writes
        self._groupings = [
            Grouping(query, at, block)
            for query in workload
            for at, block in enumerate(
                query.analyzed.query_blocks.found if query.analyzed.query_blocks else ()
            )
            if (block.group_keys is not None or block.ignores_repeats)
            and not any(each.keeps_order or each.is_repeated for each in block.references)
        ]
        self._served: set[QueryBlock] = set()

    def candidates(self, tables: Sequence[Table]) -> Iterator[Candidate]:
        """Yield the candidate views whose largest table is one of these.

        Views that serve any filter values come first. Views with conditions built in are tried only
        for the query blocks that none of those makes much cheaper.
        """
        for takes_conditions in (False, True):
            open_ = [
                each
                for each in self._groupings
                if each.block not in self._served
                and self._largest(list(each.block.tables.values())) in tables
            ]
            for view_candidate in view_candidates_for(open_, self._names, takes_conditions)[
                :_MAX_CANDIDATES
            ]:
                with suppress(Error):  # it may fail on a row that the query's filter left out
                    yield from self._candidate(view_candidate)

    def _candidate(self, view_candidate: ViewCandidate) -> Iterator[Candidate]:
        """Yield the view's candidate, unless it matches no query or has no estimate of its size."""
        sql, context = view_candidate.query(self._names), self._context
        view = View(new_id(), DEFAULT_SCHEMA, f"trial_{new_id()}", sql, (), Materialization(()))
        definitions = Definitions([*context.snapshot.definitions.by_id.values(), view])
        storage_plan = self._planner_state.matviews(definitions).storage_plan(view)
        matches = [
            (query, block, match)
            for query, _, block in self._groupings
            if isinstance(
                match := ViewMatcher(block, query.values, context.evaluator).match(storage_plan),
                ViewMatch,
            )
        ]
        if not matches or (backing_table := storage_plan.backing_table) is None:
            return
        table = self._largest(storage_plan.tables)
        if (groups := self._groups(storage_plan, table)) is None:
            return
        hypothetical = HypotheticalLayout(context, Layout.from_table(backing_table), groups, groups)
        stem = "_".join(
            [table.name, "by" if view_candidate.keys else "totals", *view_candidate.keys.values()]
        )
        size = hypothetical.bytes(frozenset(backing_table.columns_by_id))
        candidate = Candidate(
            table, True, stem, f"AS {sql}", size, self._maintenance_seconds(storage_plan)
        )
        for query, block, match in matches:
            request = match.scan_request(backing_table)
            binder = PredicateBinder(CubeSet(), (), query.values, context.evaluator)
            work = hypothetical.work(request, binder.bind(request.predicate))
            scans = [query.analyzed.request_numbers[each] for each in match.split(block)[0]]
            candidate.add_saving(query, Saving(tuple(scans), work))
            if work <= _SMALL_SHARE * sum(query.scans[at].work for at in scans):
                self._served.add(block)
        yield candidate

    def _groups(self, storage_plan: ViewStoragePlan, sampled: Table) -> Sample | None:
        """Return a sample of the view's rows, computed from a sample of the table `sampled`.

        Returns None if the view's sample is empty, or if joins multiply the table's rows too much.
        """
        cursor, block, backing_table = (
            self._context.cursor,
            storage_plan.query_block,
            storage_plan.backing_table,
        )
        assert block is not None and backing_table is not None
        sample, whole, sources = self._samples.for_table(sampled), [], []
        for occurrence, request in storage_plan.requests.items():
            columns = request.columns
            rows = ScanPlan(
                self._context, ScanRequest(request.table, columns, request.predicate, False), True
            ).sql()
            whole.append(view_sql.from_item(occurrence, columns, rows))
            if occurrence == sampled.id:
                rows = f"SELECT {Projection(columns).items({}, '')} FROM {sample.name}"
            sources.append(view_sql.from_item(occurrence, columns, rows))
        most = sample.rows * _MAX_FAN_OUT
        if cursor.run(f"SELECT 1 {view_sql.from_where(block, sources)} LIMIT 1 OFFSET {most}"):
            return None
        given = [(column.name, column.type) for column in backing_table.columns]
        sql = conform(
            backing_table, view_sql.stored_rows(storage_plan, sources), given, backing_table.columns
        )
        groups, count = self._samples.materialize(sql), column_sql(storage_plan.partials[0].column)
        [(once,)] = cursor.run(f"SELECT count(*) FROM {groups.name} WHERE {count} = 1")
        # Groups with one sampled row suggest unseen ones, and only a full scan can count those.
        if sample.rows < sample.total and once * sample.total / sample.rows > groups.rows / 2:
            counts = view_sql.estimate_groups(storage_plan, view_sql.from_where(block, whole))
            [(total, first_keys)] = cursor.run(counts)
            groups = groups._replace(total=max(total, groups.rows), first_keys=first_keys)
        return groups if groups.rows else None

    def _maintenance_seconds(self, storage_plan: ViewStoragePlan) -> float:
        """Return the time that refreshing the view would have added to the recorded writes."""
        rows = {
            each.id: self._context.snapshot.table_data(each).live_rows
            for each in storage_plan.tables
        }
        seconds = 0.0
        for id_ in rows:
            _, added, removed = written = self._writes.get(id_, WriteCounts())
            if refreshes := refreshes_for(written):
                lags = [Lag(0, 0, count) for other, count in rows.items() if other != id_]
                lags.append(Lag(int(added / refreshes), int(removed / refreshes), rows[id_]))
                rows_read = rows_to_read(lags, subtracts=True)
                seconds += refreshes * (SECONDS_A_REFRESH + rows_read * _SECONDS_A_ROW_READ)
        return seconds

    def _largest(self, tables: Sequence[Table]) -> Table:
        return max(tables, key=lambda table: self._context.snapshot.table_data(table).live_rows)
