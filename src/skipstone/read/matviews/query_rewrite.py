"""Rewrites a query to read materialized views, where that costs less than reading its tables.

The unit that is replaced is a *query block*: one SELECT, and not a Parquet block. It then reads the
view's *backing table*, which stores the rows of the last refresh. If the view is stale, the changes
since then (its *delta*) are worked in, so the answer is always that of the tables.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from skipstone.model.schema.definitions import View
from skipstone.model.state.matview_state import Lag
from skipstone.plan.access_path import AccessPath, access_path_work, last_damage
from skipstone.plan.analysis.analyzed_query import AnalyzedQuery, ScanRequest
from skipstone.plan.analysis.query_block_finder import QueryBlocks
from skipstone.plan.analysis.query_blocks import QueryBlock, column_sql
from skipstone.plan.analysis.sql_template import render_without_rows
from skipstone.plan.analysis.table_refs import MetadataAggregate, TableRef
from skipstone.plan.expr.constants import ConstantExpr, Parameter
from skipstone.plan.expr.expressions import Expr, subexpressions
from skipstone.plan.matviews import view_sql
from skipstone.plan.matviews.matching import ViewMatch, ViewMatcher
from skipstone.read.matviews.delta_cache import Delta
from skipstone.read.matviews.delta_queries import rows_to_read
from skipstone.read.matviews.registry import MatviewRegistry
from skipstone.read.reporting.explain import size_text
from skipstone.read.scan_plan import QueryContext, ScanPlaceholder, ScanPlan

_MAX_COSTED_VIEWS = 4  # of the matching views, only this many of the smallest are costed
_WORK_PER_VALUE = 2  # for each value read to compute a delta, in the units of `access_path_work`


class Rewrite(NamedTuple):
    """The replacement of one query block by a read of a materialized view.

    Attributes:
        sql: Returns the block's new SQL, given that of its subqueries.
        access_path: How the view's backing table is read.
        references: The table references that the view stands in for.
    """

    sql: Callable[[ScanPlaceholder | None, Sequence[str]], str]
    access_path: AccessPath
    references: Sequence[TableRef]


class _Offer(NamedTuple):
    """A view that matches a query block, with the estimated work of answering from it."""

    work: float
    match: ViewMatch
    access: ScanPlan
    lags: Sequence[Lag]


class ViewRewriter:
    """Picks the cheapest matching view for each query block, for one run of a query.

    Args:
        scan_plans: The plan of each table reference, against whose cost the views compete.

    Attributes:
        rejections: Why each view was not used, by its id.
    """

    def __init__(
        self, context: QueryContext, views: MatviewRegistry, scan_plans: Mapping[object, ScanPlan]
    ) -> None:
        self.rejections: dict[str, str] = {}
        self._context = context
        self._views = views
        self._scan_plans = scan_plans

    def rewrite(self, analyzed: AnalyzedQuery) -> dict[QueryBlock, Rewrite]:
        """Return the rewrites of the query's blocks. An outer block wins over those inside it."""
        rewrites: dict[QueryBlock, Rewrite] = {}
        for block in reversed(analyzed.query_blocks.found if analyzed.query_blocks else ()):
            is_free = all(block.references[0] not in each.references for each in rewrites)
            if is_free and block.can_be_replaced and (found := self._best(block)):
                rewrites[block] = found
        return rewrites

    def explain(
        self, analyzed: AnalyzedQuery, rewrites: Mapping[QueryBlock, Rewrite]
    ) -> Iterator[str]:
        """Yield a line for each unused view of the query's tables, which says why."""
        if (blocks := analyzed.query_blocks) is None:
            return
        views_of = blocks.definitions.views_of
        views = {view.id: view for request in analyzed.requests for view in views_of(request.table)}
        read = {each.access_path.request.table.id for each in rewrites.values()}
        read |= {request.table.id for request in analyzed.requests}
        for view in (view for view in views.values() if view.id not in read):
            why = self.rejections.get(view.id) or self._why_not(view, analyzed, blocks)
            yield f"{view.name}: not used, since {why}"

    def _why_not(self, view: View, analyzed: AnalyzedQuery, blocks: QueryBlocks) -> str:
        context, storage_plan = self._context, self._views.storage_plan(view)
        if isinstance(lags := self._views.lags(view, context.snapshot), str):
            return lags
        if storage_plan.query_block is None and any(
            view.id == each.id for each, _ in analyzed.views
        ):
            return "its tables have changed since its refresh"
        near = [
            b for b in blocks.found if any(table.id in b.tables for table in storage_plan.tables)
        ]
        needs_rows = bool(near) and near[-1].passes_rows and not near[-1].ignores_repeats
        if not near or (needs_rows and storage_plan.partials_by_expr and blocks.obstacles):
            return (
                storage_plan.remark
                or f"the query {[*blocks.obstacles.values(), 'is no SELECT'][0]}"
            )
        match = ViewMatcher(near[-1], context.values, context.evaluator).match(storage_plan)
        return match if isinstance(match, str) else "this part of the query must stay as it is"

    def _best(self, block: QueryBlock) -> Rewrite | None:
        context = self._context
        matcher, matches = ViewMatcher(block, context.values, context.evaluator), []
        for view in block.views:
            match = matcher.match(self._views.storage_plan(view))
            if isinstance(match, str):
                self.rejections[view.id] = match
            elif isinstance(lags := self._views.lags(view, context.snapshot), str):
                self.rejections[view.id] = lags
            elif last_damage(context.snapshot.table_data(view).own_cubes, context.lake.damage):
                self.rejections[view.id] = "its stored rows are damaged"
            else:
                self.rejections[view.id] = "another view has less to read"
                matches.append((match, lags))
        matches.sort(
            key=lambda each: context.snapshot.table_data(each[0].storage_plan.view).own_cubes.bytes
        )
        offers = [self._offer(block, *each) for each in matches[:_MAX_COSTED_VIEWS]]
        for offer in sorted(offers, key=lambda each: each.work):
            if not isinstance(found := self._try_offer(block, matcher, offer), str):
                return found
            self.rejections[offer.match.storage_plan.view.id] = found
        return None

    def _offer(self, block: QueryBlock, match: ViewMatch, lags: Sequence[Lag]) -> _Offer:
        context, storage_plan = self._context, match.storage_plan
        scan_plan = _backing_scan(context, match)
        _, others = match.split(block)
        work = access_path_work(scan_plan.access_path) + sum(
            access_path_work(self._scan_plans[each].access_path) for each in others.values()
        )
        if self._views.deltas.cached(context.snapshot, storage_plan) is None:
            assert storage_plan.query_block is not None
            rows = rows_to_read(lags, subtracts=bool(storage_plan.partials_by_expr))
            work += rows * _WORK_PER_VALUE * max(1, len(storage_plan.query_block.columns))
        return _Offer(work, match, scan_plan, lags)

    def _try_offer(self, block: QueryBlock, matcher: ViewMatcher, offer: _Offer) -> Rewrite | str:
        """Return the rewrite that uses this offer, or words for EXPLAIN that say why not."""
        context, (work, match, scan_plan, lags) = self._context, offer
        storage_plan = match.storage_plan
        base = [self._scan_plans[each] for each in block.references]
        is_needed = any(each.access_path.chosen.last_damage(context.lake.damage) for each in base)
        if not (context.ignores_cost or is_needed):
            if (
                any(_needs_few_rows(each.request) for each in base)
                and block.view_id != storage_plan.view.id
            ):
                return "the table's bounds leave next to nothing to read"
            if work > (base_work := sum(access_path_work(each.access_path) for each in base)):
                return f"it has more to read ({size_text(work)}, against {size_text(base_work)})"
        if (names := self._names(block, matcher)) is None:
            return "this part of the query must stay as it is"
        delta: Delta | str = Delta(context.snapshot)
        if changes := sum(lag.changes for lag in lags):
            delta = self._views.deltas.get(context, storage_plan)
        if isinstance(delta, str):
            return delta
        if delta.is_in_doubt and match.structure.needs_extremes:
            return "deleted rows cannot be taken out of its min, max, or sum of floats"
        access_path, rows = self._stored_rows(match, scan_plan, delta)
        if changes:
            note = f"{changes:,} rows have come or gone since its refresh, and are worked in"
            access_path.notes.append(("changes", note))
        access_path.reason = "it has the answer, and the least to read"
        replaced, others = match.split(block)
        has_one_row_per_group = delta.has_one_row_per_group

        def sql(placeholder: ScanPlaceholder | None, subqueries: Sequence[str]) -> str:
            sources = [f"{rows(placeholder)} AS {view_sql.BACKING_TABLE_ALIAS}"]
            for occurrence, reference in others.items():
                each = self._scan_plans[reference]
                columns = each.projection.columns
                sources.append(view_sql.from_item(occurrence, columns, each.sql(placeholder)))
            return view_sql.rewritten_query(
                match, block, names, sources, has_one_row_per_group, context.values, subqueries
            )

        return Rewrite(sql, access_path, replaced)

    def _stored_rows(
        self, match: ViewMatch, scan_plan: ScanPlan, delta: Delta
    ) -> tuple[AccessPath, Callable[[ScanPlaceholder | None], str]]:
        """Return the view's access path, and a maker of the FROM item for its up-to-date rows."""
        context, backing_table = self._context, scan_plan.request.table
        if delta.snapshot.table_data(backing_table) is not scan_plan.access_path.table_data:
            scan_plan = _backing_scan(context := replace(context, snapshot=delta.snapshot), match)
        columns = ", ".join(map(column_sql, scan_plan.projection.columns))
        if in_memory := self._views.deltas.stored_rows_in_memory(context, backing_table):
            scan_plan.replacement_sql = (
                f"SELECT {columns} FROM {context.scanner.keep_alive(in_memory)}"
            )
        if delta.registered:
            context.scanner.keep_alive(delta.registered)
            scan_plan.extra_rows_sql = f"SELECT {columns} FROM ({delta.rows})"
        name = in_memory.name if in_memory and not delta.registered else None
        return scan_plan.access_path, lambda placeholder: name or f"({scan_plan.sql(placeholder)})"

    def _names(self, block: QueryBlock, matcher: ViewMatcher) -> list[str] | None:
        """Return the block's column names, or None if they cannot be kept through a rewrite.

        DuckDB derives them from the block's original text, and so also checks that text.
        """
        context = self._context
        if block.outer_names or block.ignores_repeats:  # nobody sees a subquery's names
            return [f"skipstone column {at}" for at in range(len(block.items))]
        if (names := matcher.cache.names) is None:
            unnamed = (
                item for item, name in zip(block.items, block.names, strict=True) if not name
            )
            if any(map(_has_parameter, unnamed)):
                return None
            query = render_without_rows(block.text or (), context.values)
            columns = context.evaluator.columns_of(query, context.values.params_of(query))
            if columns is None or len(columns) != len(block.items):
                return None
            names = matcher.cache.names = [name for name, _ in columns]
        return list(names)


def _backing_scan(context: QueryContext, match: ViewMatch) -> ScanPlan:
    assert match.storage_plan.view.backing_table is not None
    return ScanPlan(
        context, match.scan_request(match.storage_plan.view.backing_table), is_planned=True
    )


def _needs_few_rows(request: ScanRequest) -> bool:
    """Whether limit pushdown or metadata aggregates are likely to leave little to scan."""
    return request.pushdown is not None and not (
        isinstance(request.pushdown, MetadataAggregate) and request.predicate
    )


def _has_parameter(expr: Expr) -> bool:
    operands = (part for part in subexpressions(expr) if isinstance(part, ConstantExpr))
    return any(isinstance(piece, Parameter) for each in operands for piece in each.parts)
