"""Offers each block of a query to the materialized views, and lets the cheapest take its place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from skipstone.model.schema.definitions import View
from skipstone.model.state.matview_state import Lag
from skipstone.plan.access_path import AccessPath, work_of
from skipstone.plan.analysis.plan_cache import AnalyzedQuery, ScanRequest
from skipstone.plan.analysis.query_block_finder import Blocks
from skipstone.plan.analysis.query_blocks import QueryBlock, column_sql
from skipstone.plan.analysis.sql_template import without_rows
from skipstone.plan.analysis.table_refs import MetadataAggregate
from skipstone.plan.expr.constants import ConstantExpr, Parameter
from skipstone.plan.expr.expressions import Expr, parts_of
from skipstone.plan.matviews import view_sql
from skipstone.plan.matviews.matching import Matcher, ViewMatch
from skipstone.read.matviews.delta_cache import Delta
from skipstone.read.matviews.delta_queries import rows_to_read
from skipstone.read.matviews.registry import MatviewRegistry
from skipstone.read.reporting.explain import size_text
from skipstone.read.scan_plan import QueryContext, ScanPlaceholder, ScanPlan

_MAX_ROUTED = 4
_WORK_A_VALUE = 2


class Rewrite(NamedTuple):
    """`route` is that of the view's store, which stands for the tables with these ids."""

    sql: Callable[[ScanPlaceholder | None], str]
    access_path: AccessPath
    table_ids: frozenset[str]


class _Offer(NamedTuple):
    work: float
    match: ViewMatch
    access: ScanPlan
    lags: Sequence[Lag]


class ViewRewriter:
    """`accesses` are by reference. `verdicts` say why views lost, by their ids."""

    def __init__(
        self, run: QueryContext, views: MatviewRegistry, accesses: Mapping[object, ScanPlan]
    ) -> None:
        self.verdicts: dict[str, str] = {}
        self._run = run
        self._views = views
        self._accesses = accesses

    def rewrite(self, shape: AnalyzedQuery) -> dict[QueryBlock, Rewrite]:
        """Outer blocks first, since one may hold others."""
        rewrites: dict[QueryBlock, Rewrite] = {}
        for block in reversed(shape.blocks.found if shape.blocks else ()):
            is_free = all(block.references[0] not in each.references for each in rewrites)
            if is_free and block.can_be_replaced and (found := self._best(block)):
                rewrites[block] = found
        return rewrites

    def explain(
        self, shape: AnalyzedQuery, rewrites: Mapping[QueryBlock, Rewrite]
    ) -> Iterator[str]:
        """A line for each view of the query's tables that it does not read."""
        if (blocks := shape.blocks) is None:
            return
        views_of = blocks.definitions.views_of
        views = {view.id: view for use in shape.uses for view in views_of(use.table)}
        read = {each.access_path.use.table.id for each in rewrites.values()}
        read |= {use.table.id for use in shape.uses}
        for view in (view for view in views.values() if view.id not in read):
            why = self.verdicts.get(view.id) or self._why_not(view, shape, blocks)
            yield f"{view.name}: not used, since {why}"

    def _why_not(self, view: View, shape: AnalyzedQuery, blocks: Blocks) -> str:
        run, storage_plan = self._run, self._views.storage_plan(view)
        if isinstance(lags := self._views.lags(view, run.snapshot), str):
            return lags
        if storage_plan.block is None and any(view.id == each.id for each, _ in shape.views):
            return "its tables have changed since its refresh"
        near = [
            b for b in blocks.found if any(table.id in b.tables for table in storage_plan.tables)
        ]
        if not near or (near[-1].passes_rows and storage_plan.totals and blocks.obstacles):
            return (
                storage_plan.remark
                or f"the query {[*blocks.obstacles.values(), 'is no SELECT'][0]}"
            )
        match = Matcher(near[-1], run.values, run.evaluator).match(storage_plan)
        return match if isinstance(match, str) else "this part of the query must stay as it is"

    def _best(self, block: QueryBlock) -> Rewrite | None:
        run = self._run
        matcher, matches = Matcher(block, run.values, run.evaluator), []
        for view in block.views:
            match = matcher.match(self._views.storage_plan(view))
            if isinstance(match, str):
                self.verdicts[view.id] = match
            elif isinstance(lags := self._views.lags(view, run.snapshot), str):
                self.verdicts[view.id] = lags
            else:
                self.verdicts[view.id] = "another view has less to read"
                matches.append((match, lags))
        matches.sort(key=lambda each: run.snapshot.table_data(each[0].storage_plan.view).own.bytes)
        offers = [self._offer(block, *each) for each in matches[:_MAX_ROUTED]]
        for offer in sorted(offers, key=lambda each: each.work):
            if not isinstance(found := self._take(block, matcher, offer), str):
                return found
            self.verdicts[offer.match.storage_plan.view.id] = found
        return None

    def _offer(self, block: QueryBlock, match: ViewMatch, lags: Sequence[Lag]) -> _Offer:
        run, storage_plan = self._run, match.storage_plan
        access = _access(run, match)
        others = (each for each in block.references if each.table not in storage_plan.tables)
        work = work_of(access.access_path) + sum(
            work_of(self._accesses[each].access_path) for each in others
        )
        if self._views.deltas.known(run.snapshot, storage_plan) is None:
            assert storage_plan.block is not None
            rows = rows_to_read(lags, subtracts=bool(storage_plan.totals))
            work += rows * _WORK_A_VALUE * max(1, len(storage_plan.block.columns))
        return _Offer(work, match, access, lags)

    def _take(self, block: QueryBlock, matcher: Matcher, offer: _Offer) -> Rewrite | str:
        run, (work, match, access, lags) = self._run, offer
        storage_plan, base = match.storage_plan, [self._accesses[each] for each in block.references]
        if not run.spares_no_cost:
            if (
                any(_needs_few_rows(each.use) for each in base)
                and block.view_id != storage_plan.view.id
            ):
                return "the table's bounds leave next to nothing to read"
            if work > (theirs := sum(work_of(each.access_path) for each in base)):
                return f"it has more to read ({size_text(work)}, against {size_text(theirs)})"
        if (names := self._names(block, matcher)) is None:
            return "this part of the query must stay as it is"
        delta: Delta | str = Delta(run.snapshot)
        if changes := sum(lag.changes for lag in lags):
            delta = self._views.deltas.get(run, storage_plan)
        if isinstance(delta, str):
            return delta
        if delta.is_in_doubt and match.outline.needs_extremes:
            return "deleted rows cannot be taken out of its min, max, or sum of floats"
        access_path, rows = self._stored_rows(match, access, delta)
        if changes:
            note = f"{changes:,} rows have come or gone since its refresh, and are worked in"
            access_path.notes.append(("changes", note))
        access_path.reason = "it has the answer, and the least to read"
        ids = frozenset(table.id for table in storage_plan.tables)
        is_one_a_group = delta.has_one_row_a_group

        def sql(place: ScanPlaceholder | None) -> str:
            sources = [f"{rows(place)} AS {view_sql.STORE}"]
            for each in (each for each in base if each.use.table.id not in ids):
                columns = each.projection.columns
                sources.append(view_sql.source(each.use.table, columns, each.sql(place)))
            return view_sql.answer(match, block, names, sources, is_one_a_group, run.values)

        return Rewrite(sql, access_path, ids)

    def _stored_rows(
        self, match: ViewMatch, access: ScanPlan, delta: Delta
    ) -> tuple[AccessPath, Callable[[ScanPlaceholder | None], str]]:
        """With an item of FROM for the view as it is now."""
        run, store = self._run, access.use.table
        if delta.snapshot.table_data(store) is not access.access_path.table_data:
            access = _access(run := replace(run, snapshot=delta.snapshot), match)
        columns = ", ".join(map(column_sql, access.projection.columns))
        if held := self._views.deltas.held(run, store):
            access.rows = f"SELECT {columns} FROM {run.scanner.hold(held)}"
        if delta.registered:
            run.scanner.hold(delta.registered)
            access.more_rows = f"SELECT {columns} FROM ({delta.rows})"
        name = held.name if held and not delta.registered else None
        return access.access_path, lambda place: name or f"({access.sql(place)})"

    def _names(self, block: QueryBlock, matcher: Matcher) -> list[str] | None:
        """DuckDB makes them of the block's own text, and so also checks that."""
        run = self._run
        if (names := matcher.known.names) is None:
            unnamed = (
                item for item, name in zip(block.items, block.names, strict=True) if not name
            )
            if any(map(_has_parameter, unnamed)):
                return None
            query = without_rows(block.text or (), run.values)
            columns = run.evaluator.columns_of(query, run.values.params_of(query))
            if columns is None or len(columns) != len(block.items):
                return None
            names = matcher.known.names = [name for name, _ in columns]
        return list(names)


def _access(run: QueryContext, match: ViewMatch) -> ScanPlan:
    assert match.storage_plan.view.store is not None
    return ScanPlan(run, match.use(match.storage_plan.view.store), is_planned=True)


def _needs_few_rows(use: ScanRequest) -> bool:
    return use.goal is not None and not (isinstance(use.goal, MetadataAggregate) and use.predicate)


def _has_parameter(expr: Expr) -> bool:
    operands = (part for part in parts_of(expr) if isinstance(part, ConstantExpr))
    return any(isinstance(piece, Parameter) for each in operands for piece in each.pieces)
