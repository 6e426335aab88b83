"""The materialized views that might answer the recorded queries that group.

A view groups by what a query groups and filters by, so that it serves any values. Where that leaves
too many groups, it also takes over the conditions that never varied.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from skipstone.catalog.history import Writes
from skipstone.errors import Error
from skipstone.maintain.advice.proposals import Names, Proposal, Saving
from skipstone.maintain.advice.samples import Mock, Sample, Samples
from skipstone.maintain.advice.workload import Demand
from skipstone.maintain.view_upkeep import ADDED_ROWS, REMOVED_ROWS
from skipstone.model.coverage import Lag
from skipstone.model.cube import CubeSet
from skipstone.model.definitions import Column, Materialization, Table, View
from skipstone.model.layout import Layout
from skipstone.model.names import distinct, fold, new_id
from skipstone.model.snapshot import Definitions
from skipstone.plan import view_sql
from skipstone.plan.binding import Binder
from skipstone.plan.blocks import DISTINCT, Block, TableColumn, aggregates_in, column_sql
from skipstone.plan.blueprints import Blueprint
from skipstone.plan.matching import Matcher
from skipstone.plan.operands import text_operand
from skipstone.plan.predicates import HOLDS, predicate_of, tests_in
from skipstone.plan.shape import Use
from skipstone.plan.spelling import readable
from skipstone.plan.terms import Call, Term, call, leaves, reads_clock
from skipstone.read.access import Access, Run
from skipstone.read.catch_up import rows_to_read
from skipstone.read.outlook import Outlook
from skipstone.sql.projection import Projection
from skipstone.write.conform import conform

_MOST_DRAFTS = 40
# From so many on, a value that has never varied is taken for a constant.
_RUNS_OF_A_SHAPE = 3
_RUNS_OF_A_TEXT = 20
_SMALL_SHARE = 1 / 20
_SECONDS_A_REFRESH = 0.02
_SECONDS_A_ROW_READ = 30e-9


class _Form(NamedTuple):
    """As SQL. Queries of one form share a view."""

    tables: tuple[str, ...]
    conditions: tuple[str, ...]
    keys: tuple[str, ...]


@dataclass
class _Draft:
    """`totals` has a name for each, by its SQL."""

    key_names: list[str]
    totals: dict[str, str] = field(default_factory=dict)
    seconds: float = 0


class Views:
    def __init__(
        self,
        run: Run,
        outlook: Outlook,
        samples: Samples,
        names: Names,
        demands: Sequence[Demand],
        writes: Mapping[str, Writes],
    ) -> None:
        self._run = run
        self._outlook = outlook
        self._samples = samples
        self._names = names
        self._writes = writes
        self._blocks = [
            (demand, at, block)
            for demand in demands
            for at, block in enumerate(demand.shape.blocks.found if demand.shape.blocks else ())
            if block.keys is not None
            and not any(r.keeps_order or r.is_repeated for r in block.references)
        ]
        self._served: set[Block] = set()

    def proposals(self, tables: Sequence[Table]) -> Iterator[Proposal]:
        """Those whose largest table is one of these."""
        for takes_conditions in (False, True):
            drafts = self._drafts(tables, takes_conditions)
            for form in sorted(drafts, key=lambda form: -drafts[form].seconds)[:_MOST_DRAFTS]:
                with suppress(Error):  # it may fail on a row that the query's filter left out
                    yield from self._proposal(form, drafts[form])

    def _drafts(self, tables: Sequence[Table], takes_conditions: bool) -> dict[_Form, _Draft]:
        texts: dict[object, set[str]] = defaultdict(set)
        for demand, at, block in self._blocks:
            for number, term in enumerate(block.conditions):
                texts[demand.recorded.key, at, number].add(self._sql(demand, block, term))
        drafts: dict[_Form, _Draft] = {}
        for demand, at, block in self._blocks:
            if block in self._served or self._largest(list(block.tables.values())) not in tables:
                continue
            recorded = demand.recorded
            has_varied = len({each.sql for each in recorded.examples}) > 1
            is_known = recorded.count >= (_RUNS_OF_A_SHAPE if has_varied else _RUNS_OF_A_TEXT)
            joins = [term for term in block.conditions if _is_join(term)]
            fixed = [
                term
                for number, term in enumerate(block.conditions)
                if takes_conditions and is_known and not (term in joins or reads_clock(term))
                if len(texts[recorded.key, at, number]) == 1
            ]
            free = [term for term in block.conditions if term not in (*joins, *fixed)]
            is_new = (fixed or not takes_conditions) and _connect(joins, set(block.tables))
            for unit in ("day", "hour") if is_new else ():
                keys = [key for term in free for key in _keys_for(term, unit)]
                self._add(drafts, demand, block, [*joins, *fixed], keys)
        return drafts

    def _add(
        self,
        drafts: dict[_Form, _Draft],
        demand: Demand,
        block: Block,
        fixed: list[Term],
        keys: list[Term],
    ) -> None:
        totals = aggregates_in(*block.results)
        keys += (
            *(block.keys or ()),
            *(t.arguments[0] for t in totals if t.name.endswith(DISTINCT)),
        )
        named = {self._sql(demand, block, key): _name_of(key) for key in keys}
        form = _Form(
            tuple(sorted(self._names.relation(t.schema, t.name) for t in block.tables.values())),
            tuple(sorted({self._sql(demand, block, term, is_bare=False) for term in fixed})),
            tuple(named),
        )
        draft = drafts.setdefault(form, _Draft(list(named.values())))
        draft.seconds += demand.seconds(sum(read.work for read in demand.reads))
        for total in (each for each in totals if not each.name.endswith(DISTINCT)):
            draft.totals[self._sql(demand, block, total)] = _name_of(total)

    def _sql(self, demand: Demand, block: Block, term: Term, is_bare: bool = True) -> str:
        def name(column: Column) -> str:
            assert isinstance(column, TableColumn)
            owners = sum(fold(column.name) in t.columns_by_name for t in block.tables.values())
            owner = f"{self._names.one(block.tables[column.table_id].name)}." * (owners > 1)
            return owner + self._names.one(column.name)

        text = readable(term, demand.values, name)
        return (
            text if is_bare or not (isinstance(term, Call) and term.name == "OR") else f"({text})"
        )

    def _proposal(self, form: _Form, draft: _Draft) -> Iterator[Proposal]:
        totals = draft.totals or {"count(*)": "count"}
        names = map(self._names.one, distinct([*draft.key_names, *totals.values()]))
        items = (
            sql if sql == name else f"{sql} AS {name}"
            for sql, name in zip((*form.keys, *totals), names, strict=True)
        )
        query = f"SELECT {', '.join(items)} FROM {', '.join(form.tables)}"
        query += f" WHERE {' AND '.join(form.conditions)}" * bool(form.conditions)
        query += " GROUP BY ALL" * bool(form.keys)
        view = View(new_id(), "main", f"trial_{new_id()}", query, (), Materialization(()))
        definitions = Definitions([*self._run.snapshot.definitions.by_id.values(), view])
        blueprint = self._outlook.views(definitions).blueprint(view)
        matches = [
            (demand, block, Matcher(block, demand.values, self._run.evaluator).match(blueprint))
            for demand, _, block in self._blocks
        ]
        if blueprint.store is None or all(isinstance(match, str) for _, _, match in matches):
            return
        table, store = self._largest(blueprint.tables), blueprint.store
        if (groups := self._groups(blueprint, table)) is None:
            return
        mock = Mock(self._run, Layout.of_table(store), groups)
        stem = "_".join([table.name, "by" if form.keys else "totals", *draft.key_names])
        size = mock.bytes(frozenset(store.columns_by_id))
        proposal = Proposal(table, True, stem, f"AS {query}", size, self._upkeep(blueprint))
        for demand, block, match in matches:
            if not isinstance(match, str):
                use = match.use(store)
                condition = Binder(CubeSet(), (), demand.values, self._run.evaluator).bind(
                    use.predicate
                )
                replaced = (each for each in block.references if each.table in blueprint.tables)
                saving = Saving(
                    tuple(map(demand.shape.numbers.__getitem__, replaced)),
                    mock.work(use, condition),
                )
                proposal.saves(demand, saving)
                if saving.work <= _SMALL_SHARE * sum(demand.reads[at].work for at in saving.reads):
                    self._served.add(block)
        yield proposal

    def _groups(self, blueprint: Blueprint, sampled: Table) -> Sample | None:
        """Those of a sample of one table, with a guess at how many it has not met."""
        run, block, store, sample = (
            self._run,
            blueprint.block,
            blueprint.store,
            self._samples.of(sampled),
        )
        assert block is not None and store is not None
        sources = []
        for use in blueprint.shape.uses:
            columns = block.columns_of(use.table)
            if use.table == sampled:
                rows = f"SELECT {Projection(columns).items({}, '')} FROM {sample.name}"
            else:
                rows = Access(run, Use(use.table, columns, use.predicate, False), True).sql()
            sources.append(view_sql.source(use.table, columns, rows))
        given = [(column.name, column.type) for column in store.columns]
        query = conform(store, view_sql.stored_rows(blueprint, sources), given, store.columns)
        groups, count = self._samples.keep(query), column_sql(blueprint.partials[0].column)
        if not groups.rows:
            return None
        [(once, twice)] = run.link.run(
            f"SELECT countif({count} = 1), countif({count} = 2) FROM {groups.name}"
        )
        # Chao and Lin's estimate, for a sample without replacement.
        share = sample.rows / sample.total
        unmet = once**2 / (2 * twice + once * share / (1 - share)) if once and share < 1 else 0
        return groups._replace(total=groups.rows + round(unmet))

    def _upkeep(self, blueprint: Blueprint) -> float:
        seconds, snapshot = 0.0, self._run.snapshot
        for table in blueprint.tables:
            commits, added, removed = self._writes.get(table.id, Writes())
            if refreshes := min(commits, added / ADDED_ROWS + removed / REMOVED_ROWS):
                lags = [
                    Lag(0, 0, snapshot.contents(t).live_rows)
                    for t in blueprint.tables
                    if t != table
                ]
                own = Lag(
                    int(added / refreshes),
                    int(removed / refreshes),
                    snapshot.contents(table).live_rows,
                )
                rows = rows_to_read([own, *lags], subtracts=True)
                seconds += refreshes * (_SECONDS_A_REFRESH + rows * _SECONDS_A_ROW_READ)
        return seconds

    def _largest(self, tables: Sequence[Table]) -> Table:
        return max(tables, key=lambda table: self._run.snapshot.contents(table).live_rows)


def _tables_of(term: Term) -> set[str]:
    return {column.table_id for column in leaves(term)}


def _is_join(term: Term) -> bool:
    return isinstance(term, Call) and term.name == "=" and len(_tables_of(term)) > 1


def _connect(joins: Sequence[Term], table_ids: set[str]) -> bool:
    """If not, the view would hold a product of tables."""
    reached = {min(table_ids)}
    for ids in [*map(_tables_of, joins)] * len(table_ids):
        reached |= ids if ids & reached else set()
    return reached == table_ids


def _keys_for(condition: Term, unit: str) -> Iterator[Term]:
    """What a view must group by, for a query to apply the condition to it."""
    for test in tests_in(predicate_of(condition)):
        for key in leaves(test.subject) if test.operator.endswith(HOLDS) else [test.subject]:
            is_time = isinstance(key, Column) and key.type.id == "timestamp"
            yield call("date_trunc", [text_operand(unit), key]) if is_time else key


def _name_of(term: Term) -> str:
    column = next((each.name for each in leaves(term)), "")
    function = term.name.lower() if isinstance(term, Call) and term.name.isidentifier() else ""
    if function in ("date_trunc", "time_bucket"):
        return f"{column}_bucket"
    return "_".join(filter(None, (function, column))) or "value"
