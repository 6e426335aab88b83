"""The recorded queries, planned again on the lake as it is now.

A query's time is taken to be a floor, plus a rate for each unit of the router's work. The floor is
measured on one row of each table, and the rate follows from its whole time.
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
from skipstone.plan.access_path import UseIndexes, work_of
from skipstone.plan.analysis.plan_cache import AnalyzedQuery, ScanRequest
from skipstone.plan.expr.constants import Bindings
from skipstone.plan.expr.parameterize import ParameterizedQuery
from skipstone.plan.pruning.pruning_predicates import PruningCondition
from skipstone.read.planner import Planner
from skipstone.read.planner_state import PlannerState
from skipstone.read.scan_plan import QueryContext, ScanPlan
from skipstone.sql.quoting import subquery

_MAX_SHAPES = 100
_SHORT_SECONDS = 0.5
_TIMED_RUNS = 3
_TIMED_ROWS = 100_000
_USUAL_RATE = 0.5e-9
_MIN_RATE = _USUAL_RATE / 8  # a streamed result is timed only up to its first rows
_WEIGHT_OF_THE_USUAL = 1e6  # a short query says little about the rate


class WorkloadScan(NamedTuple):
    """`condition` has all that is known of the rows, also from joins. `work` is today's.

    It `is_joined` if a view has it together with an earlier one.
    """

    use: ScanRequest
    condition: PruningCondition | None
    work: float
    is_joined: bool


@dataclass(eq=False)
class WorkloadQuery:
    """An example, for `count` runs of its `recorded` shape. It uses the `sources` today."""

    recorded: QueryStats
    count: float
    shape: AnalyzedQuery
    values: Bindings
    reads: Sequence[WorkloadScan]
    sources: set[str]
    floor: float = 0
    rate: float = 0

    def seconds(self, work: float, joins_spared: int = 0) -> float:
        """For all its runs. Each table has a share of the floor, and the rest about two."""
        floor = self.floor * (1 - joins_spared / (len(self.reads) + 2))
        return self.count * (floor + self.rate * work)


def demands_of(
    run: QueryContext, planner_state: PlannerState, history: Sequence[QueryStats]
) -> Iterator[WorkloadQuery]:
    """Of the shapes that took the most time. One that no longer runs is left out."""
    for recorded in [each for each in history if each.examples][:_MAX_SHAPES]:
        demands: list[WorkloadQuery] = []
        texts = Counter(each.sql for each in recorded.examples)
        for sql, times in texts.items():
            with suppress(Error):
                if demand := _planned(run, planner_state, recorded, sql):
                    demands.append(replace(demand, count=recorded.count * times / texts.total()))
        with suppress(Error):
            if demands:
                floor, rate = _timing(run, planner_state, demands[0])
                yield from [replace(each, floor=floor, rate=rate) for each in demands]


def _timing(
    run: QueryContext, planner_state: PlannerState, demand: WorkloadQuery
) -> tuple[float, float]:
    """A short query runs again, since its recorded time may be that of a cold start."""
    run, shape, runs = replace(run, values=demand.values), demand.shape, demand.recorded.examples
    floor = _best_time(run, shape, Planner(replace(run, mode=UseIndexes.NEVER), shape), _cut_short)
    seconds = statistics.median(each.seconds for each in runs)
    work = statistics.median(each.work for each in runs)
    if seconds <= _SHORT_SECONDS:
        planner = Planner(run, shape, views=planner_state.views(run.snapshot.definitions))
        seconds, work = _best_time(run, shape, planner), sum(read.work for read in demand.reads)
    above = max(seconds - floor, _MIN_RATE * work) + _USUAL_RATE * _WEIGHT_OF_THE_USUAL
    return floor, above / (work + _WEIGHT_OF_THE_USUAL)


def _planned(
    run: QueryContext, planner_state: PlannerState, recorded: QueryStats, sql: str
) -> WorkloadQuery | None:
    definitions, query = run.snapshot.definitions, ParameterizedQuery(sql)
    views = planner_state.views(definitions)
    shapes = planner_state.new_shapes(Namespace(definitions, recorded.search_path))
    shape = shapes.inspect(query, run.cursor.parse, partial(views.is_fresh, snapshot=run.snapshot))
    may_not_end = "recursive" in shapes.words(sql).names  # on one row
    if shape.unclear or shape.asks_catalog or not shape.uses or may_not_end:
        return None
    run = replace(run, values=Bindings(query.literals, None, run.cursor.evaluate))
    today = Planner(run, shape, views=views)
    eager = Planner(replace(run, mode=UseIndexes.ALWAYS), shape)
    for planner in (today, eager):
        with ExitStack() as stack:
            planner.plan(stack)
    access_paths = today.access_paths
    stores = [access_path.stands_for and access_path.use.table.id for access_path in access_paths]
    reads = [
        WorkloadScan(use, known.condition, work_of(access_path), is_joined=False)
        for use, access_path, known in zip(
            shape.uses, access_paths, eager.access_paths, strict=True
        )
    ]
    for at, store in ((at, each) for at, each in enumerate(stores) if each):
        work = reads[at].work / stores.count(store)
        reads[at] = reads[at]._replace(work=work, is_joined=store in stores[:at])
    sources = {id_ for access_path in access_paths for id_ in access_path.sources} | {
        v.id for v, _ in shape.views
    }
    return WorkloadQuery(recorded, 0, shape, run.values, reads, sources)


def _best_time(
    run: QueryContext,
    shape: AnalyzedQuery,
    planner: Planner,
    change: Callable[[ScanPlan], None] | None = None,
) -> float:
    times: list[float] = []
    while len(times) < _TIMED_RUNS and sum(times) < _SHORT_SECONDS / 4:
        started = time.perf_counter()
        with ExitStack() as stack:
            planner.plan(stack)
            if change:
                for access in planner.accesses:
                    change(access)
            run.cursor.arrow(f"FROM {subquery(planner.splice(shape.pieces))} LIMIT {_TIMED_ROWS}")
        times.append(time.perf_counter() - started)
    return min(times)


def _cut_short(access: ScanPlan) -> None:
    """To one row."""
    first = access.access_path.chosen.selections[:1]
    access.rows = access.some_rows(
        [each._replace(blocks=each.blocks[:1], stretches={0: [range(1)]}) for each in first]
    )
