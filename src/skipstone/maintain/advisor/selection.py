"""Chooses the candidates that together save the most time within a storage budget.

A candidate is an index or a materialized view that the advisor might propose. A design is a set of
candidates that would all be built. The choice is greedy, so it may miss the best design. Recorded
queries that differ only in their literals share a fingerprint.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from skipstone.maintain.advisor.candidates import Candidate
from skipstone.maintain.advisor.workload import WorkloadQuery
from skipstone.model.schema.definitions import Index, Table, View
from skipstone.model.state.snapshot import Snapshot
from skipstone.sql.ast_statements import AdviceBudget

Fits = Callable[[Sequence[Candidate]], bool]

MIN_SPEEDUP = 1.5  # a candidate must make some fingerprint this many times faster
_MIN_SPEEDUP_OF_A_VIEW = 1.15  # it often serves one of several like parts of a query
_TOLERATED_EXCESS = 0.1  # sizes swing between merges
_WORTH_MORE_SPACE = 1.2  # the design chosen by saving alone must be this many times faster


class Gain(NamedTuple):
    """A chosen candidate, how many `runs` would use it, and how much the design speeds them up."""

    candidate: Candidate
    runs: int
    speedup: float


def choose(
    candidates: Sequence[Candidate], fits: Fits, kept: Sequence[Candidate] = ()
) -> list[Gain]:
    """Return good additions to the `kept` candidates that fit, the one that saves the most first.

    Greedy selection by saving per byte can be far from the best, and so can greedy selection by
    saving alone. So both are run, and the second is taken only if it is clearly faster.
    """
    workload = {query for candidate in (*candidates, *kept) for query in candidate.savings}
    designs = [_greedy(candidates, fits, by_size, kept) for by_size in (True, False)]
    by_density, by_saving = (
        _seconds(workload, each) + sum(option.maintenance_seconds for option in each)
        for each in designs
    )
    design = designs[1] if by_saving * _WORTH_MORE_SPACE < by_density else designs[0]
    gains = []
    for candidate in design[len(kept) :]:
        helped = [each for each in candidate.savings if candidate in _plan(each, design)[1]]
        speedup = _seconds(helped, kept) / _seconds(helped, design)
        gains.append(Gain(candidate, round(sum(each.count for each in helped)), speedup))
    return sorted(gains, key=lambda gain: -_net_saving(gain.candidate, kept))


def _greedy(
    candidates: Sequence[Candidate], fits: Fits, by_size: bool, kept: Sequence[Candidate]
) -> list[Candidate]:
    """Add the best candidate that fits, until none is worthwhile. `by_size` ranks per byte."""
    design = list(kept)
    left = list(candidates)
    while True:
        # A new candidate may make earlier ones redundant, and can then use their space.
        ranked = sorted(
            (each for each in left if is_worthwhile(each, design)),
            key=lambda each: -_net_saving(each, design) / (each.bytes + 1 if by_size else 1),
        )
        designs = (_without_redundant([*design, each], len(kept)) for each in ranked)
        if (best := next(filter(fits, designs), None)) is None:
            return design
        left.remove((design := best)[-1])


def _without_redundant(design: list[Candidate], kept: int) -> list[Candidate]:
    """Return the design without those after the first `kept` that its last one makes needless."""
    for candidate in design[kept:-1]:
        others = [each for each in design if each is not candidate]
        shares_a_query = candidate.savings.keys() & design[-1].savings.keys()
        if shares_a_query and not is_worthwhile(candidate, others):
            design = others
    return design


def is_worthwhile(candidate: Candidate, design: Sequence[Candidate]) -> bool:
    """Whether adding the candidate makes some fingerprint clearly faster, and saves time in all."""
    by_fingerprint: dict[object, list[WorkloadQuery]] = {}
    for query in candidate.savings:
        by_fingerprint.setdefault(query.recorded.key, []).append(query)
    with_it = [*design, candidate]
    speedups = (
        _seconds(each, design) / _seconds(each, with_it) for each in by_fingerprint.values()
    )
    least = _MIN_SPEEDUP_OF_A_VIEW if candidate.is_view else MIN_SPEEDUP
    return any(each >= least for each in speedups) and _net_saving(candidate, design) > 0


def _net_saving(candidate: Candidate, design: Sequence[Candidate]) -> float:
    """Return the seconds that adding the candidate saves queries, less its cost to writes."""
    workload = candidate.savings
    return (
        _seconds(workload, design)
        - _seconds(workload, [*design, candidate])
        - candidate.maintenance_seconds
    )


def _seconds(workload: Iterable[WorkloadQuery], design: Sequence[Candidate]) -> float:
    return sum(_plan(query, design)[0] for query in workload)


def _plan(query: WorkloadQuery, design: Sequence[Candidate]) -> tuple[float, set[Candidate | None]]:
    """Return a query's seconds under a design, and the candidates that it would use.

    A view of a join must beat its tables as they are with their indexes, so it is considered last.
    None among the candidates stands for a scan that stays as it is.
    """
    works = [scan.work for scan in query.scans]
    users: list[Candidate | None] = [None] * len(works)
    joined = {at for at, scan in enumerate(query.scans) if scan.is_joined}
    savings = [(saving, each) for each in design for saving in each.savings.get(query, ())]
    lookups = [False] * len(works)
    savings.sort(key=lambda each: (len(each[0].scans), not each[0].is_lookup))
    for (scans, work, is_lookup), candidate in savings:
        if work < sum(works[at] for at in scans) and (is_lookup or not lookups[scans[0]]):
            joined.update(sorted(scans)[1:])
            for at in scans:
                works[at], users[at], lookups[at] = work / len(scans), candidate, is_lookup
    return query.seconds(sum(works), len(joined), sum(lookups)), set(users)


def indexes_and_views_of(snapshot: Snapshot, table: Table) -> Iterator[tuple[Index | View, int]]:
    """Yield what counts against a table's budget, each with its size in bytes.

    That is the table's indexes, and the materialized views of which it is the largest table.
    """
    definitions, table_data = snapshot.definitions, snapshot.table_data(table)
    for index in definitions.indexes(table):
        summaries = table_data.summaries.get(index.id, {}).values()
        yield index, table_data.cubes(index.id).bytes + sum(each.size for each in summaries)
    for view in definitions.views_of(table):
        used = (definitions.relations[need.schema, need.name] for need in view.dependencies)
        tables = (each for each in used if isinstance(each, Table))
        if max(tables, key=lambda each: snapshot.table_data(each).live_rows).id == table.id:
            yield view, snapshot.table_data(view).own_cubes.bytes


class StorageBudget:
    """The bytes that are left for more indexes and views of these tables.

    A budget in bytes is shared by all the tables. A factor applies to each by itself: at 1.5, a
    table of 100 MB may have 50 MB of indexes and views.
    """

    def __init__(self, budget: AdviceBudget, snapshot: Snapshot, tables: Sequence[Table]) -> None:
        self._is_shared = not budget.is_factor
        self._left: dict[str, float] = {"": budget.amount}
        for table in tables:
            if budget.is_factor:
                size = snapshot.table_data(table).own_cubes.bytes
                self._left[table.id] = (budget.amount - 1) * size
        self._allowed = dict(self._left)
        for table in tables:
            self.spend(table, sum(size for _, size in indexes_and_views_of(snapshot, table)))

    def spend(self, table: Table, size: int) -> None:
        """Charge `size` bytes to the table. A negative size frees them."""
        self._left[self._key(table)] -= size

    def has_room_for(self, sizes: Iterable[tuple[Table, float]]) -> bool:
        """Whether these sizes, each charged to its table, would all fit together."""
        left: dict[str, float] = {}
        for table, size in sizes:
            key = self._key(table)
            left[key] = left.get(key, self._left[key]) - size
        return all(each >= 0 for each in left.values())

    def is_exceeded(self, table: Table) -> bool:
        """Whether the table's indexes and views take so much more that some have to go."""
        key = self._key(table)
        return self._left.get(key, 0) < -_TOLERATED_EXCESS * self._allowed.get(key, 0)

    def _key(self, table: Table) -> str:
        return "" if self._is_shared else table.id
