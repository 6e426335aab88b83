"""The advisor's workload: the recorded queries, planned again on the lake as it is now.

Queries that differ only in their literals share a fingerprint, of which a few examples are
recorded.

A query's time is modelled as a floor, plus a rate for each unit of work (roughly the bytes that it
scans, plus one for each row). The floor is measured by running the query on one row of each table,
and the rate follows from the query's full time.
"""

from __future__ import annotations

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from skipstone.errors import Error
from skipstone.model.schema.query_history import QueryStats
from skipstone.model.state.name_resolution import Namespace
from skipstone.plan.access_path import UseIndexes, access_path_work
from skipstone.plan.analysis.analyzed_query import AnalyzedQuery, ScanRequest
from skipstone.plan.expr.constants import Bindings
from skipstone.plan.expr.parameterize import ParameterizedQuery
from skipstone.plan.pruning.pruning_predicates import PruningCondition
from skipstone.read.planner import Planner
from skipstone.read.planner_state import PlannerState
from skipstone.read.scan_plan import QueryContext, ScanPlan
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.quoting import subquery
from skipstone.store.interrupts import time_limit

_MAX_FINGERPRINTS = 100
_SHORT_SECONDS = 0.5
_LEAST_SECONDS_ALLOWED, _SLOWDOWN_ALLOWED = 10, 5
_TIMED_RUNS = 3
_TIMED_ROWS = 100_000
_USUAL_RATE = 0.5e-9  # seconds for each unit of work
_MIN_RATE = _USUAL_RATE / 8  # a streamed result is timed only up to its first rows
_CACHED_SCAN_RATE = _USUAL_RATE / 2
_SAVED_BY_A_LOOKUP = 0.7
_WEIGHT_OF_THE_USUAL = 1e6  # pulls a short query's unreliable rate towards the usual one


class WorkloadScan(NamedTuple):
    """One table reference of a recorded query.

    Attributes:
        condition: All that is known about the rows that it needs, including from dynamic pruning.
        work: Its work with the indexes and views that exist now.
        is_joined: Whether a materialized view already serves it together with an earlier scan.
    """

    request: ScanRequest
    condition: PruningCondition | None
    work: float
    is_joined: bool


@dataclass(eq=False)
class WorkloadQuery:
    """One example of a recorded fingerprint, which stands for `count` of its runs.

    Attributes:
        values: The example's literals.
        sources: The ids of the tables, indexes and views that it uses now.
        floor: The seconds that a run takes with no work.
        rate: The seconds that each unit of work adds.
        scan_rate: The most of that which goes on reading and filtering.
    """

    recorded: QueryStats
    count: float
    analyzed: AnalyzedQuery
    values: Bindings
    scans: Sequence[WorkloadScan]
    sources: set[str]
    floor: float = 0
    rate: float = 0
    scan_rate: float = 0

    @property
    def scan_share(self) -> float:
        """The share of `rate` that skipping rows saves. The rest goes on joining the others."""
        if len(self.scans) == 1:
            return 1
        return min(1, max(self.scan_rate, _MIN_RATE) / self.rate)

    def seconds(self, work: float, joins_saved: int = 0, lookups: int = 0) -> float:
        """Return the time of all the query's runs, if each took this much work.

        A join that a view saves also lowers the floor. Each table is taken to cause one share of
        the floor, and the rest of the query two. So do `lookups`, the scans that become direct
        lookups, since most of the floor is DuckDB's.
        """
        floor = self.floor * (1 - joins_saved / (len(self.scans) + 2))
        floor *= 1 - _SAVED_BY_A_LOOKUP * lookups / len(self.scans)
        return self.count * (floor + self.rate * work)


def seconds_allowed(recorded: QueryStats) -> float:
    """Return how long a replay may take. On today's rows, a query might run for ever."""
    return _LEAST_SECONDS_ALLOWED + _SLOWDOWN_ALLOWED * recorded.seconds / recorded.count


def may_not_end(sql: str) -> bool:
    """Whether a query is recursive, and so may run for ever on other rows than it has seen."""
    return "recursive" in scan_names(sql).names


def replan_workload(
    context: QueryContext, planner_state: PlannerState, history: Sequence[QueryStats]
) -> Iterator[WorkloadQuery]:
    """Yield the examples of the costliest fingerprints. One that now fails is left out."""
    for recorded in [each for each in history if each.samples][:_MAX_FINGERPRINTS]:
        workload: list[WorkloadQuery] = []
        texts = Counter(each.sql for each in recorded.samples)
        for sql, times in texts.items():
            with suppress(Error), time_limit(seconds_allowed(recorded)):
                if query := _replanned(context, planner_state, recorded, sql):
                    workload.append(replace(query, count=recorded.count * times / texts.total()))
        with suppress(Error):
            if workload:
                with time_limit(seconds_allowed(recorded)):
                    floor, rate = _timing(context, planner_state, workload[0])
                is_cached = context.scanner.cache_reader is not None
                scan_rate = _CACHED_SCAN_RATE if is_cached else 2 * _USUAL_RATE
                yield from [
                    replace(e, floor=floor, rate=rate, scan_rate=scan_rate) for e in workload
                ]


def _timing(
    context: QueryContext, planner_state: PlannerState, query: WorkloadQuery
) -> tuple[float, float]:
    """Return the floor and the rate of a query.

    A short query is run again, since its recorded time may be that of a cold start.
    """
    context = replace(context, values=query.values)
    analyzed = query.analyzed
    runs = query.recorded.samples
    floor = _best_time(
        context,
        analyzed,
        Planner(replace(context, use_indexes=UseIndexes.NEVER), analyzed),
        _limit_to_one_row,
    )
    seconds = statistics.median(each.seconds for each in runs)
    work = statistics.median(each.work for each in runs)
    if seconds <= _SHORT_SECONDS:
        planner = Planner(
            context, analyzed, views=planner_state.matviews(context.snapshot.definitions)
        )
        seconds = _best_time(context, analyzed, planner)
        work = sum(scan.work for scan in query.scans)
    above = max(seconds - floor, _MIN_RATE * work) + _USUAL_RATE * _WEIGHT_OF_THE_USUAL
    return floor, above / (work + _WEIGHT_OF_THE_USUAL)


def _replanned(
    context: QueryContext, planner_state: PlannerState, recorded: QueryStats, sql: str
) -> WorkloadQuery | None:
    """Plan one example, or return None if it is a query that the advisor cannot judge."""
    definitions, parameterized = context.snapshot.definitions, ParameterizedQuery(sql)
    views = planner_state.matviews(definitions)
    plan_cache = planner_state.new_plan_cache(Namespace(definitions, recorded.search_path))
    analyzed = plan_cache.inspect(
        parameterized, context.cursor.parse, partial(views.is_fresh, snapshot=context.snapshot)
    )
    if (
        analyzed.unplannable_reason
        or analyzed.reads_catalog
        or not analyzed.requests
        or may_not_end(sql)
    ):
        return None
    context = replace(
        context, values=Bindings(parameterized.literals, None, context.cursor.evaluate)
    )
    current = Planner(context, analyzed, views=views)
    eager = Planner(replace(context, use_indexes=UseIndexes.ALWAYS), analyzed)
    for planner in (current, eager):
        with ExitStack() as stack:
            planner.plan(stack)
    access_paths = current.access_paths
    backing_ids = [
        access_path.stands_for and access_path.request.table.id for access_path in access_paths
    ]
    scans = [
        WorkloadScan(request, known.condition, access_path_work(access_path), is_joined=False)
        for request, access_path, known in zip(
            analyzed.requests, access_paths, eager.access_paths, strict=True
        )
    ]
    for at, backing_id in ((at, each) for at, each in enumerate(backing_ids) if each):
        work = scans[at].work / backing_ids.count(backing_id)
        scans[at] = scans[at]._replace(work=work, is_joined=backing_id in backing_ids[:at])
    sources = {id_ for access_path in access_paths for id_ in access_path.sources} | {
        v.id for v, _ in analyzed.views
    }
    return WorkloadQuery(recorded, 0, analyzed, context.values, scans, sources)


def _best_time(
    context: QueryContext,
    analyzed: AnalyzedQuery,
    planner: Planner,
    change: Callable[[ScanPlan], None] | None = None,
) -> float:
    """Return the least time of a few runs of the query. `change` may alter each scan first."""
    times: list[float] = []
    while len(times) < _TIMED_RUNS and sum(times) < _SHORT_SECONDS / 4:
        started = time.perf_counter()
        with ExitStack() as stack:
            planner.plan(stack)
            if change:
                for scan_plan in planner.scan_plans:
                    change(scan_plan)
            context.cursor.arrow(
                f"FROM {subquery(planner.render(analyzed.parts))} LIMIT {_TIMED_ROWS}"
            )
        times.append(time.perf_counter() - started)
    return min(times)


def _limit_to_one_row(scan_plan: ScanPlan) -> None:
    """Make the scan read just one row."""
    first = scan_plan.access_path.chosen.selections[:1]
    scan_plan.replacement_sql = scan_plan.scan_of(
        [each._replace(blocks=each.blocks[:1], row_ranges={0: [range(1)]}) for each in first]
    )
