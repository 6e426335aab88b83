"""The recorded queries, planned again on the lake as it is now.

A query's time is taken to be a floor, plus a rate for each unit of the router's work. The floor is
measured on one row of each table, and the rate follows from the recorded times.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from skipstone.errors import Error
from skipstone.model.namespace import Namespace
from skipstone.model.queries import QueryShape
from skipstone.plan.conditions import Condition
from skipstone.plan.literals import SplitQuery
from skipstone.plan.operands import Values
from skipstone.plan.routing import UseIndexes, work_of
from skipstone.plan.shape import Shape, Use
from skipstone.read.access import Run
from skipstone.read.outlook import Outlook
from skipstone.read.planner import Planner

_MOST_SHAPES = 100
_USUAL_RATE = 0.5e-9
_LEAST_RATE = _USUAL_RATE / 8  # a streamed result is timed only up to its first rows
_WEIGHT_OF_THE_USUAL = 1e6  # a short query says little about the rate


class Read(NamedTuple):
    """`condition` has all that is known of the rows, also from joins. `work` is today's.

    It `is_joined` if a view has it together with an earlier one.
    """

    use: Use
    condition: Condition | None
    work: float
    is_joined: bool


@dataclass(eq=False)
class Demand:
    """An example, for `count` runs of its `recorded` shape. It uses the `sources` today."""

    recorded: QueryShape
    count: float
    shape: Shape
    values: Values
    reads: Sequence[Read]
    sources: set[str]
    floor: float = 0
    rate: float = 0

    def seconds(self, work: float, joins_spared: int = 0) -> float:
        """For all its runs. Each table has a share of the floor, and the rest about two."""
        floor = self.floor * (1 - joins_spared / (len(self.reads) + 2))
        return self.count * (floor + self.rate * work)


def demands_of(run: Run, outlook: Outlook, history: Sequence[QueryShape]) -> Iterator[Demand]:
    """Of the shapes that took the most time. One that no longer runs is left out."""
    for recorded in [each for each in history if each.examples][:_MOST_SHAPES]:
        demands: list[Demand] = []
        for sql in dict.fromkeys(each.sql for each in recorded.examples):
            with suppress(Error):
                demands += filter(None, [_planned(run, outlook, recorded, sql)])
        with suppress(Error):
            yield from _timed(run, recorded, demands) if demands else ()


def _timed(run: Run, recorded: QueryShape, demands: Sequence[Demand]) -> list[Demand]:
    """The rate is best taken from runs that had about as much to read as there is today."""
    floor = _floor(replace(run, values=demands[0].values), demands[0].shape)
    today = statistics.median(sum(read.work for read in each.reads) for each in demands)
    runs = [each for each in recorded.examples if each.work >= today / 2] or recorded.examples
    seconds = statistics.median(each.seconds for each in runs)
    work = statistics.median(each.work for each in runs)
    above = max(seconds - floor, _LEAST_RATE * work) + _USUAL_RATE * _WEIGHT_OF_THE_USUAL
    rate, count = above / (work + _WEIGHT_OF_THE_USUAL), recorded.count / len(demands)
    return [replace(each, count=count, floor=floor, rate=rate) for each in demands]


def _planned(run: Run, outlook: Outlook, recorded: QueryShape, sql: str) -> Demand | None:
    definitions, query = run.snapshot.definitions, SplitQuery(sql)
    views = outlook.views(definitions)
    shapes = outlook.new_shapes(Namespace(definitions, recorded.search_path))
    shape = shapes.inspect(query, run.link.parse, partial(views.is_fresh, snapshot=run.snapshot))
    if shape.unclear or shape.asks_catalog or not shape.uses:
        return None
    run = replace(run, values=Values(query.literals, None, run.link.evaluate))
    today = Planner(run, shape, views=views)
    eager = Planner(replace(run, mode=UseIndexes.ALWAYS), shape)
    for planner in (today, eager):
        with ExitStack() as stack:
            planner.plan(stack)
    routes = today.routes
    stores = [route.stands_for and route.use.table.id for route in routes]
    reads = [
        Read(use, known.condition, work_of(route), is_joined=False)
        for use, route, known in zip(shape.uses, routes, eager.routes, strict=True)
    ]
    for at, store in ((at, each) for at, each in enumerate(stores) if each):
        work = reads[at].work / stores.count(store)
        reads[at] = reads[at]._replace(work=work, is_joined=store in stores[:at])
    sources = {id_ for route in routes for id_ in route.sources} | {v.id for v, _ in shape.views}
    return Demand(recorded, 0, shape, run.values, reads, sources)


def _floor(run: Run, shape: Shape) -> float:
    times = []
    for _ in range(3):
        started, planner = time.perf_counter(), Planner(replace(run, mode=UseIndexes.NEVER), shape)
        with ExitStack() as stack:
            planner.plan(stack)
            for access in planner.accesses:
                first = access.route.chosen.selections[:1]
                one_row = [
                    s._replace(blocks=s.blocks[:1], stretches={0: [range(1)]}) for s in first
                ]
                access.rows = access.some_rows(one_row)
            run.link.arrow(f"FROM ({planner.splice(shape.pieces)}\n) LIMIT 1000")
        times.append(time.perf_counter() - started)
    return min(times)
