"""Puts the advice together: what to build within the budget, and what nothing uses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from skipstone.catalog.history import Writes
from skipstone.engine.engine import Engine
from skipstone.maintain.advice.choice import choose
from skipstone.maintain.advice.indexes import Indexes
from skipstone.maintain.advice.proposals import Names, Proposal
from skipstone.maintain.advice.samples import Samples
from skipstone.maintain.advice.views import Views
from skipstone.maintain.advice.workload import Demand, demands_of
from skipstone.model.definitions import Definition, Index, Table, View
from skipstone.model.names import fold
from skipstone.model.namespace import Namespace
from skipstone.model.queries import QueryShape
from skipstone.model.snapshot import Snapshot
from skipstone.read.access import Run
from skipstone.read.outlook import Outlook
from skipstone.sql.statements import Budget
from skipstone.table.lake import Lake

_MARGIN = 1.05  # sizes are estimates


class Advice(NamedTuple):
    """A DROP has negative `bytes`. APPLY runs the statement if it `is_ours`."""

    statement: str
    bytes: int
    queries_helped: int
    expected_speedup: float
    table: Table
    is_ours: bool = True


def extras_of(snapshot: Snapshot, table: Table) -> Iterator[tuple[Index | View, int]]:
    """Its indexes, and the views of which it is the largest table, with their bytes."""
    definitions, contents = snapshot.definitions, snapshot.contents(table)
    for index in definitions.indexes(table):
        summaries = contents.summaries.get(index.id, {}).values()
        yield index, contents.cubes(index.id).bytes + sum(each.size for each in summaries)
    for view in definitions.views_of(table):
        read = (definitions.relations[need.schema, need.name] for need in view.needs)
        tables = (each for each in read if isinstance(each, Table))
        if max(tables, key=lambda each: snapshot.contents(each).live_rows).id == table.id:
            yield view, snapshot.contents(view).own.bytes


def is_within(
    budget: Budget, snapshot: Snapshot, tables: Sequence[Table], more: dict[str, float]
) -> bool:
    """With so many `more` bytes for some tables, by id. One that gains none may be over it."""
    used = {
        t.id: sum(size for _, size in extras_of(snapshot, t)) + more.get(t.id, 0) for t in tables
    }
    if not budget.is_factor:
        return sum(used.values()) <= budget.amount
    limits = ((t.id, (budget.amount - 1) * snapshot.contents(t).own.bytes) for t in tables)
    return all(used[id_] <= limit for id_, limit in limits if id_ in more)


def _used(snapshot: Snapshot, history: Sequence[QueryShape], demands: Sequence[Demand]) -> set[str]:
    """The advisor made its own for the examples, so there it counts only what they use today."""
    ours = {id_ for id_, each in snapshot.definitions.by_id.items() if _is_advised(each)}
    planned = {demand.recorded.key for demand in demands}
    used = {id_ for demand in demands for id_ in demand.sources}
    return used.union(*(set(s.sources) - ours if s.key in planned else s.sources for s in history))


def _is_advised(definition: Definition) -> bool:
    if isinstance(definition, View):
        return definition.materialization is not None and definition.materialization.is_advised
    return isinstance(definition, Index) and definition.is_advised


class Advisor:
    """`namespace` is that in which its statements will run."""

    def __init__(
        self, lake: Lake, engine: Engine, outlook: Outlook, snapshot: Snapshot, namespace: Namespace
    ) -> None:
        self._lake = lake
        self._engine = engine
        self._outlook = outlook
        self._snapshot = snapshot
        self._namespace = namespace

    def advise(
        self, history: Sequence[QueryShape], tables: Sequence[Table], budget: Budget
    ) -> list[Advice]:
        lake, snapshot = self._lake, self._snapshot
        writes = lake.catalog.history.writes_since(min(each.first_seen for each in history))
        with ExitStack() as stack:
            link = stack.enter_context(self._engine.link())
            run = Run.of_our_own(lake, snapshot, self._outlook.evaluator, link)
            samples, names = Samples(run, stack), Names(link, self._namespace)
            demands = list(demands_of(run, self._outlook, history))
            proposals = list(
                Views(run, self._outlook, samples, names, demands, writes).proposals(tables)
            )
            for table in tables:
                own = writes.get(table.id, Writes())
                proposals += Indexes(run, samples, names, table, demands, own).proposals()
        used = _used(snapshot, history, demands)
        drops = [each for table in tables for each in self._unused(table, used, names)]

        def fits(design: Sequence[Proposal]) -> bool:
            more = dict.fromkeys((each.table.id for each in design), 0.0)
            for each in design:
                more[each.table.id] += each.bytes * _MARGIN
            for drop in drops:
                if drop.is_ours and (drop.table.id in more or not budget.is_factor):
                    more[drop.table.id] = more.get(drop.table.id, 0) + drop.bytes
            return is_within(budget, snapshot, tables, more)

        advice = []
        for proposal, runs, speedup in choose([each for each in proposals if each.savings], fits):
            table, name = proposal.table, names.new(proposal.stem)
            what = (
                f"MATERIALIZED VIEW {names.relation(table.schema, name)}"
                if proposal.is_view
                else f"INDEX {names.one(name)}"
            )
            statement = f"CREATE {what} {proposal.definition}"
            advice.append(Advice(statement, proposal.bytes, runs, round(speedup, 1), table))
        return [*advice, *drops]

    def _unused(self, table: Table, used: set[str], names: Names) -> Iterator[Advice]:
        """Only of a table that has been queried. Upserts use the summaries of a primary key."""
        definitions, extras = self._snapshot.definitions, list(extras_of(self._snapshot, table))
        if used.isdisjoint([table.id, *(each.id for each, _ in extras)]):
            return
        needed = {(n.schema, n.name) for view in definitions.materialized for n in view.needs}
        key_ids, on = {c.id for c in table.key_columns}, names.relation(table.schema, table.name)
        for extra, size in (each for each in extras if each[0].id not in used):
            if isinstance(extra, Index):
                if extra.is_summary and extra.input_ids <= key_ids:
                    continue
                what = f"INDEX {names.one(extra.name)} ON {on}"
            elif (fold(extra.schema), fold(extra.name)) in needed:
                continue
            elif extra.index:
                what = f"INDEX {names.one(extra.index.name)} ON {on}"
            else:
                what = f"MATERIALIZED VIEW {names.relation(extra.schema, extra.name)}"
            is_ours = _is_advised(extra)
            remark = "no recorded query uses it" + ("" if is_ours else "; APPLY leaves it to you")
            yield Advice(f"DROP {what} -- {remark}", -size, 0, 1.0, table, is_ours)
