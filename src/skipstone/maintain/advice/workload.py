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
_USUAL_RATE = 1e-9
_WEIGHT_OF_THE_USUAL = 1e6  # a short query says little about the rate


class Read(NamedTuple):
    """`condition` has all that is known of the rows, also from joins. `work` is today's."""

    use: Use
    condition: Condition | None
    work: float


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

    def seconds(self, work: float) -> float:
        """For all its runs."""
        return self.count * (self.floor + self.rate * work)


def demands_of(run: Run, outlook: Outlook, history: Sequence[QueryShape]) -> Iterator[Demand]:
    """Of the shapes that took the most time. One that no longer runs is left out."""
    for recorded in [each for each in history if each.examples][:_MOST_SHAPES]:
        demands: list[Demand] = []
        for example in recorded.examples:
            with suppress(Error):
                demands += filter(None, [_planned(run, outlook, recorded, example.sql)])
        with suppress(Error):
            floor = (
                _floor(replace(run, values=demands[0].values), demands[0].shape) if demands else 0
            )
            seconds = statistics.median(each.seconds for each in recorded.examples)
            work = statistics.median(each.work for each in recorded.examples)
            above = (
                max(seconds - floor, _USUAL_RATE * work / 16) + _USUAL_RATE * _WEIGHT_OF_THE_USUAL
            )
            rate = above / (work + _WEIGHT_OF_THE_USUAL)
            count = recorded.count / max(1, len(demands))
            yield from [replace(each, count=count, floor=floor, rate=rate) for each in demands]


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
    stores = [route.use.table.id for route in routes if route.stands_for]
    reads = [
        Read(use, known.condition, work_of(route) / max(1, stores.count(route.use.table.id)))
        for use, route, known in zip(shape.uses, routes, eager.routes, strict=True)
    ]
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
