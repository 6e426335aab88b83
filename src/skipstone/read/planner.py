"""Turns an analyzed query and its literals into SQL: the user's text, with scans for tables.

Each table reference gets a scan plan, pruned by the reference's own filter. Materialized views may
then replace parts of the query, and *probe queries*, which are small and run while planning, may
prune the remaining scans further. None of this changes the answer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from skipstone.errors import InternalError
from skipstone.model.schema.definitions import DefinerView
from skipstone.plan.access_path import AccessPath, UseIndexes
from skipstone.plan.analysis.analyzed_query import AnalyzedQuery
from skipstone.plan.analysis.query_blocks import QueryBlock, QueryBlockEnd, QueryBlockStart
from skipstone.plan.analysis.sql_template import FileName
from skipstone.plan.analysis.table_refs import CountStar, MetadataAggregate, TableRef, TopK
from skipstone.read.dynamic.join_filters import JoinFilterPlanner
from skipstone.read.dynamic.metadata_aggregates import use_metadata_aggregates
from skipstone.read.dynamic.topk import prune_for_limit
from skipstone.read.expression_evaluator import SQL_ERRORS
from skipstone.read.scan_plan import QueryContext, ScanPlaceholder, ScanPlan

if TYPE_CHECKING:
    from skipstone.read.matviews.query_rewrite import Rewrite, ViewRewriter
    from skipstone.read.matviews.registry import MatviewRegistry


def _no_file(path: str) -> str:
    raise InternalError(f'The file "{path}" cannot be read here.')


def _no_view(view: DefinerView) -> str:
    raise InternalError(f'The view "{view.name}" cannot be read here.')


class Planner:
    """Plans the scans of one run of a query. Call `plan`, and then `render`.

    Args:
        read_file: Returns the FROM item for a file that the query names in place of a table.
        views: The materialized views that may replace parts of the query. With None, none do.
        open_view: Returns the FROM item for a definer-rights view.
    """

    def __init__(
        self,
        context: QueryContext,
        analyzed: AnalyzedQuery,
        read_file: Callable[[str], str] = _no_file,
        views: MatviewRegistry | None = None,
        open_view: Callable[[DefinerView], str] = _no_view,
    ) -> None:
        self.scan_plans: list[ScanPlan] = []
        self.scanner = context.scanner
        self._views = views
        self._rewriter: ViewRewriter | None = None
        self._rewrites: dict[QueryBlock, Rewrite] = {}
        self._context = context
        self._analyzed = analyzed
        self._read_file, self._open_view = read_file, open_view
        self._repeated: dict[object, str] = {}

    def plan(self, stack: ExitStack) -> None:
        """Make a scan plan for each table reference. The query must run before `stack` closes.

        If SQL that the planner runs fails, it tries again with less: first without probe queries
        and materialized views, and then without pruning. So planning adds no SQL error of its own.
        A cursor that is already in a DuckDB transaction starts at the second of these tries.
        """
        context, analyzed = self._context, self._analyzed
        is_planned = context.use_indexes is not UseIndexes.NEVER and not analyzed.unplannable_reason
        # A failed probe query aborts the transaction, and only one begun here can be restarted.
        tries = (False,) if context.cursor.in_transaction else (True, False)
        for runs_probes in tries if is_planned else ():
            with suppress(*SQL_ERRORS), ExitStack() as clock:
                if analyzed.reads_clock:
                    # now() stands still in a transaction, so the query sees the same time.
                    clock.enter_context(context.cursor.transaction())
                self._start(is_planned=True)
                if runs_probes:
                    self._optimize()
                stack.push(clock.pop_all())
                return
        self._start(is_planned=False)

    @property
    def access_paths(self) -> list[AccessPath]:
        """The access path of each table reference, or of the view that replaces the reference."""
        access_paths = [scan_plan.access_path for scan_plan in self.scan_plans]
        for _, access_path, references in self._rewrites.values():
            for reference in references:
                access_paths[self._analyzed.request_numbers[reference]] = replace(
                    access_path, stands_for=reference.table
                )
        return access_paths

    def unused_views(self) -> list[str]:
        return (
            list(self._rewriter.explain(self._analyzed, self._rewrites)) if self._rewriter else []
        )

    def render(self, template: Sequence[Any], placeholder: ScanPlaceholder | None = None) -> str:
        """Return the SQL for these parts of the query's template.

        With a `placeholder`, scans are left as names, for workers to run.
        """
        texts, numbers, rest = [], self._analyzed.request_numbers, iter(template)
        for part in rest:
            if isinstance(part, str):
                texts.append(part)
            elif isinstance(part, QueryBlockStart) and part.query_block in self._rewrites:
                subqueries = [self.render(e, placeholder) for e in part.query_block.subqueries]
                texts.append(self._rewrites[part.query_block].sql(placeholder, subqueries))
                next(
                    each
                    for each in rest
                    if isinstance(each, QueryBlockEnd) and each.query_block is part.query_block
                )
            elif isinstance(part, QueryBlockStart | QueryBlockEnd):
                continue
            elif isinstance(part, TableRef):
                texts.append(self._from_item(part, placeholder))
            elif isinstance(part, CountStar):
                texts.append(self.scan_plans[numbers[part.reference]].count_sql or part.text)
            elif isinstance(part, FileName):
                texts.append(self._read_file(part.path))
            elif isinstance(part, DefinerView):
                texts.append(self._open_view(part))
            else:
                texts.append(self._context.values.sql([part]))
        return "".join(texts)

    def _from_item(self, reference: TableRef, placeholder: ScanPlaceholder | None) -> str:
        sql = self._scan_sql(reference, placeholder)
        scan_plan = self.scan_plans[self._analyzed.request_numbers[reference]]
        # DuckDB can turn a table's join with itself into a grouping, but not that of a subquery.
        is_read_twice = self._analyzed.reference_counts[reference.table.id] > 1
        return (is_read_twice and scan_plan.as_cached_table(sql)) or f"({sql})"

    def _scan_sql(self, reference: TableRef, placeholder: ScanPlaceholder | None) -> str:
        scan_plan = self.scan_plans[self._analyzed.request_numbers[reference]]
        if not reference.is_repeated:
            return scan_plan.sql(placeholder)
        # Each scan registers its log rows under a new name, so reuse the SQL to keep it identical.
        table_data = scan_plan.access_path.table_data
        key = (
            reference.table.generation,
            scan_plan.request.projection,
            table_data.next_row,
            table_data.deleted.count,
            placeholder,
        )
        return self._repeated.get(key) or self._repeated.setdefault(key, scan_plan.sql(placeholder))

    def _start(self, is_planned: bool) -> None:
        self.scan_plans = [
            ScanPlan(self._context, request, is_planned) for request in self._analyzed.requests
        ]
        self._rewrites = {}

    def _optimize(self) -> None:
        """Substitute materialized views, and then prune the remaining scans dynamically."""
        analyzed, scan_plans = self._analyzed, self.scan_plans
        if self._views and analyzed.query_blocks:
            by_reference = dict(zip(analyzed.request_numbers, scan_plans, strict=True))
            from skipstone.read.matviews.query_rewrite import ViewRewriter

            self._rewriter = ViewRewriter(self._context, self._views, by_reference)
            self._rewrites = self._rewriter.rewrite(analyzed)
        replaced = {
            analyzed.request_numbers[each] for block in self._rewrites for each in block.references
        }
        for scan_plan in (each for at, each in enumerate(scan_plans) if at not in replaced):
            if isinstance(pushdown := scan_plan.request.pushdown, TopK):
                prune_for_limit(scan_plan, pushdown)
            elif isinstance(pushdown, MetadataAggregate):
                use_metadata_aggregates(scan_plan, pushdown)
        if joins := [
            each
            for each in analyzed.joins
            if analyzed.request_numbers[each.target.source] not in replaced
        ]:
            JoinFilterPlanner(
                self._context,
                joins,
                dict(zip(analyzed.request_numbers, scan_plans, strict=True)),
                self.render,
            ).apply_all()
