"""Chooses the proposals that together save the most time within a budget."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from skipstone.maintain.advisor.candidates import Candidate
from skipstone.maintain.advisor.workload import WorkloadQuery
from skipstone.model.schema.definitions import Index, Table, View
from skipstone.model.state.snapshot import Snapshot
from skipstone.sql.ast_statements import AdviceBudget

Fits = Callable[[Sequence[Candidate]], bool]

_MIN_SPEEDUP = 1.5
_WORTH_MORE_SPACE = 1.2


class Gain(NamedTuple):
    """Of the runs that use a proposal: their number, and how much faster the design makes them."""

    proposal: Candidate
    runs: int
    speedup: float


def choose(proposals: Sequence[Candidate], fits: Fits) -> list[Gain]:
    """Greedily, by gain for a byte and by gain alone: either can be far from the best by itself."""
    demands = {demand for proposal in proposals for demand in proposal.savings}
    designs = [_greedy(proposals, fits, by_size) for by_size in (True, False)]
    frugal, bold = (_seconds(demands, each) + sum(p.compactor for p in each) for each in designs)
    design = designs[1] if bold * _WORTH_MORE_SPACE < frugal else designs[0]
    gains = []
    for proposal in design:
        helped = [each for each in proposal.savings if proposal in _plan(each, design)[1]]
        speedup = _seconds(helped, ()) / _seconds(helped, design)
        gains.append(Gain(proposal, round(sum(each.count for each in helped)), speedup))
    return sorted(gains, key=lambda gain: -_net(gain.proposal, ()))


def _greedy(proposals: Sequence[Candidate], fits: Fits, by_size: bool) -> list[Candidate]:
    design: list[Candidate] = []
    left = list(proposals)
    while True:
        # One may outdo earlier ones, whose space it then has.
        options = [(_net(p, design), p, _needed([*design, p])) for p in left if _pays(p, design)]
        options = [each for each in options if each[1] in each[2] and fits(each[2])]
        if not options:
            return design
        _, best, design = max(options, key=lambda o: o[0] / (o[1].bytes + 1 if by_size else 1))
        left.remove(best)


def _needed(design: list[Candidate]) -> list[Candidate]:
    for proposal in design[:-1]:
        others = [each for each in design if each is not proposal]
        if proposal.savings.keys() & design[-1].savings.keys() and not _pays(proposal, others):
            design = others
    return design


def _pays(proposal: Candidate, design: Sequence[Candidate]) -> bool:
    """It must make some shape clearly faster, and save more than it costs the writes."""
    shapes: dict[object, list[WorkloadQuery]] = {}
    for demand in proposal.savings:
        shapes.setdefault(demand.recorded.key, []).append(demand)
    with_it = [*design, proposal]
    speedups = (_seconds(each, design) / _seconds(each, with_it) for each in shapes.values())
    return any(each >= _MIN_SPEEDUP for each in speedups) and _net(proposal, design) > 0


def _net(proposal: Candidate, design: Sequence[Candidate]) -> float:
    demands = proposal.savings
    return _seconds(demands, design) - _seconds(demands, [*design, proposal]) - proposal.compactor


def _seconds(demands: Iterable[WorkloadQuery], design: Sequence[Candidate]) -> float:
    return sum(_plan(demand, design)[0] for demand in demands)


def _plan(
    demand: WorkloadQuery, design: Sequence[Candidate]
) -> tuple[float, set[Candidate | None]]:
    """Its seconds, and what it would use. A view of a join is weighed after its tables' indexes."""
    works = [read.work for read in demand.reads]
    users: list[Candidate | None] = [None] * len(works)
    joined = {at for at, read in enumerate(demand.reads) if read.is_joined}
    savings = [(saving, each) for each in design for saving in each.savings.get(demand, ())]
    for (reads, work), proposal in sorted(savings, key=lambda each: len(each[0].reads)):
        if work < sum(works[at] for at in reads):
            joined.update(sorted(reads)[1:])
            for at in reads:
                works[at], users[at] = work / len(reads), proposal
    return demand.seconds(sum(works), len(joined)), set(users)


def extras_of(snapshot: Snapshot, table: Table) -> Iterator[tuple[Index | View, int]]:
    """Its indexes, and the views of which it is the largest table, with their bytes."""
    definitions, table_data = snapshot.definitions, snapshot.table_data(table)
    for index in definitions.indexes(table):
        summaries = table_data.summaries.get(index.id, {}).values()
        yield index, table_data.cubes(index.id).bytes + sum(each.size for each in summaries)
    for view in definitions.views_of(table):
        read = (definitions.relations[need.schema, need.name] for need in view.needs)
        tables = (each for each in read if isinstance(each, Table))
        if max(tables, key=lambda each: snapshot.table_data(each).live_rows).id == table.id:
            yield view, snapshot.table_data(view).own.bytes


class StorageBudget:
    """For the indexes and views of these tables: of each by itself, or of all together."""

    def __init__(self, budget: AdviceBudget, snapshot: Snapshot, tables: Sequence[Table]) -> None:
        self._is_shared = not budget.is_factor
        self._left: dict[str, float] = {"": budget.amount}
        for table in tables:
            if budget.is_factor:
                self._left[table.id] = (budget.amount - 1) * snapshot.table_data(table).own.bytes
            self.take(table, sum(size for _, size in extras_of(snapshot, table)))

    def take(self, table: Table, size: int) -> None:
        self._left[self._key(table)] -= size

    def has(self, sizes: Iterable[tuple[Table, float]]) -> bool:
        left: dict[str, float] = {}
        for table, size in sizes:
            key = self._key(table)
            left[key] = left.get(key, self._left[key]) - size
        return all(each >= 0 for each in left.values())

    def _key(self, table: Table) -> str:
        return "" if self._is_shared else table.id
