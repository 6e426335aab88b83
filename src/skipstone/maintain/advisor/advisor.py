"""ADVISE: which indexes and materialized views to create within a budget, and which to drop.

The advice comes from the recorded queries, and the budget limits storage. Creating something is
advised only if it clearly speeds up a query, and saves more time than it costs the writes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from skipstone.catalog.versions.history import WriteCounts
from skipstone.common.identifiers import fold_case
from skipstone.engine.engine import Engine
from skipstone.maintain.advisor.candidates import Candidate, SqlNames
from skipstone.maintain.advisor.index_candidates import IndexCandidates
from skipstone.maintain.advisor.selection import (
    Gain,
    StorageBudget,
    choose,
    indexes_and_views_of,
    is_worthwhile,
)
from skipstone.maintain.advisor.view_costing import ViewCosting
from skipstone.maintain.advisor.what_if import Samples
from skipstone.maintain.advisor.workload import WorkloadQuery, replan_workload
from skipstone.model.schema.definitions import Index, Table, View
from skipstone.model.schema.query_history import QueryStats
from skipstone.model.state.name_resolution import Namespace
from skipstone.model.state.snapshot import Snapshot
from skipstone.read.planner_state import PlannerState
from skipstone.read.scan_plan import QueryContext
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.quoting import identifier
from skipstone.table.lake import Lake
from skipstone.table.scan.scanner import Scanner
from skipstone.table.scan_cache.cached_scans import CacheReader

_MARGIN = 1.05  # sizes are estimates


class Advice(NamedTuple):
    """One statement that the advisor recommends.

    Attributes:
        bytes: The estimated size of what it creates, or minus the size of what it drops.
        queries_helped: How many recorded runs would have used what it creates.
        table: The table whose budget it counts against.
        may_apply: Whether APPLY runs it. That is false for dropping what a user has created.
        candidate: What it creates, or None if it is a DROP.
    """

    statement: str
    bytes: int
    queries_helped: int
    expected_speedup: float
    table: Table
    may_apply: bool = True
    candidate: Candidate | None = None


class Study:
    """The candidates for one workload, from which designs are chosen.

    Attributes:
        drops: The advice on existing indexes and views that no recorded query uses.
    """

    def __init__(self, candidates: list[Candidate], drops: list[Advice], names: SqlNames) -> None:
        self.drops = drops
        self._candidates, self._names = candidates, names
        self._kept: list[Candidate] = []
        self._untried: list[Advice] | None = None
        self._statements: dict[Candidate, str] = {}

    @property
    def would_pay_with_room(self) -> bool:
        return bool(choose(self._candidates, lambda _: True))

    def design(self, room: StorageBudget) -> list[Advice]:
        """Return what to create beside what has been kept, the most useful first."""

        def fits(design: Sequence[Candidate]) -> bool:
            return room.has_room_for((each.table, each.bytes * _MARGIN) for each in design)

        return list(map(self._advice, choose(self._candidates, fits, self._kept)))

    def next_trial(self, room: StorageBudget) -> list[Advice]:
        """Return the next proposals to try together, or none at the end.

        Those are one index, or the views that serve just the same queries, since each of them alone
        may gain too little to measure. A design holds until one of its parts is rejected.
        """
        if self._untried is None:
            self._untried = self.design(room)
        if not (untried := self._untried):
            return []
        trial = [each for each in untried if each is untried[0] or _go_together(each, untried[0])]
        self._untried = [each for each in untried if each not in trial]
        return trial

    def rule_out(self, is_hopeless: Callable[[Candidate, object], bool]) -> None:
        """Expect no saving of a candidate for the fingerprints, by key, where that is hopeless."""
        for each in self._candidates:
            savings = each.savings.items()
            each.savings = {q: s for q, s in savings if not is_hopeless(each, q.recorded.key)}

    def note_tried(self, advice: Advice, is_kept: bool) -> None:
        """Take a candidate out of later designs, which then build on it or do without it.

        The rest of a rejected candidate's family would fail the same queries.
        """
        tried = advice.candidate
        assert tried is not None
        self._candidates.remove(tried)
        if is_kept:
            self._kept.append(tried)
            return
        self._untried = None
        failed = tried.fingerprints
        self.rule_out(lambda each, key: each.family == tried.family and key in failed)

    def _advice(self, gain: Gain) -> Advice:
        candidate, table, names = gain.candidate, gain.candidate.table, self._names
        if candidate not in self._statements:
            # A view's name is readable even in an encrypted catalog, and its stem names columns.
            hides_stem = candidate.is_view and names.is_tuning
            name = names.unused(table.name if hides_stem else candidate.stem)
            what = f"INDEX {names.quoted(name)}"
            if candidate.is_view:
                what = f"MATERIALIZED VIEW {names.relation(table.schema, name)}"
            self._statements[candidate] = f"CREATE {what} {candidate.definition}"
        statement, speedup = self._statements[candidate], round(gain.speedup, 1)
        return Advice(statement, candidate.bytes, gain.runs, speedup, table, True, candidate)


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

    def study(
        self, history: Sequence[QueryStats], tables: Sequence[Table], is_tuning: bool = False
    ) -> Study:
        """Return what could be created and dropped for these tables.

        Args:
            is_tuning: Whether new names are to be ones that no user would choose.
        """
        with self._engine.cursor() as cursor:
            names = SqlNames(cursor, self._namespace, is_tuning)
            context = QueryContext.for_internal_query(
                self._lake, self._snapshot, self._planner_state.evaluator, cursor
            )
            timed = replace(context, scanner=Scanner(self._lake, cursor))
            if (cache := self._lake.shared.scan_cache).is_enabled:
                timed.scanner.cache_reader = CacheReader(cache, cursor)
            workload = list(replan_workload(timed, self._planner_state, history))
            candidates = self._candidates(context, names, workload, tables)
        used = {id_ for each in history for id_ in each.sources}
        used |= {id_ for query in workload for id_ in query.sources}
        drops = [each for table in tables for each in self._unused(table, used, names)]
        return Study(candidates, drops, names)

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
        return [each for each in found if is_worthwhile(each, ())]

    def _unused(self, table: Table, used: set[str], names: SqlNames) -> Iterator[Advice]:
        """Yield a DROP for each of the table's indexes and views whose id is not in `used`.

        A table that no recorded query has read gets none, since nothing is known about it.
        """
        extras = list(indexes_and_views_of(self._snapshot, table))
        if used.isdisjoint([table.id, *(each.id for each, _ in extras)]):
            return
        for extra, size in extras:
            if extra.id in used or self._serves_otherwise(table, extra):
                continue
            remark = "" if extra.is_advised else ", but it is yours to drop"
            statement = (
                f"{drop_statement(table, extra, names)} -- no recorded query uses it{remark}"
            )
            yield Advice(statement, -size, 0, 1.0, table, extra.is_advised)

    def _serves_otherwise(self, table: Table, extra: Index | View) -> bool:
        """Whether `extra` has a use besides queries: for a constraint, upserts or a view."""
        if isinstance(extra, Index) and (extra.is_unique or extra.is_implicit):
            return True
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


def _go_together(one: Advice, other: Advice) -> bool:
    ours, theirs = one.candidate, other.candidate
    assert ours is not None and theirs is not None
    return ours.is_view and theirs.is_view and ours.fingerprints == theirs.fingerprints


def drop_statement(table: Table, extra: Index | View, names: SqlNames | None = None) -> str:
    """Return the statement that drops an index or a view. Without `names`, all is quoted."""
    relation, quoted = (names.relation, names.quoted) if names else (identifier, identifier)
    if isinstance(extra, View) and not extra.index:
        return f"DROP MATERIALIZED VIEW {relation(extra.schema, extra.name)}"
    index = extra.index if isinstance(extra, View) and extra.index else extra
    return f"DROP INDEX {quoted(index.name)} ON {relation(table.schema, table.name)}"
