"""From a query's shape and values to its SQL: the user's text, with a scan for each table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from skipstone.errors import InternalError
from skipstone.model.schema.definitions import DefinerView
from skipstone.plan.access_path import AccessPath, UseIndexes
from skipstone.plan.analysis.plan_cache import AnalyzedQuery
from skipstone.plan.analysis.query_blocks import BlockEnd, BlockStart, QueryBlock
from skipstone.plan.analysis.sql_template import FileName
from skipstone.plan.analysis.table_refs import Count, MetadataAggregate, TableRef, TopK
from skipstone.read.dynamic.join_filters import JoinFilterPlanner
from skipstone.read.dynamic.metadata_aggregates import take_totals
from skipstone.read.dynamic.topk import take_top
from skipstone.read.expression_evaluator import OF_THE_SQL
from skipstone.read.matviews.query_rewrite import Rewrite, ViewRewriter
from skipstone.read.matviews.registry import MatviewRegistry
from skipstone.read.scan_plan import QueryContext, ScanPlaceholder, ScanPlan


def _no_file(path: str) -> str:
    raise InternalError(f'The file "{path}" cannot be read here.')


def _no_view(view: DefinerView) -> str:
    raise InternalError(f'The view "{view.name}" cannot be read here.')


class Planner:
    """`read_file` and `open_view` give items of FROM. With no `views`, it uses none."""

    def __init__(
        self,
        run: QueryContext,
        shape: AnalyzedQuery,
        read_file: Callable[[str], str] = _no_file,
        views: MatviewRegistry | None = None,
        open_view: Callable[[DefinerView], str] = _no_view,
    ) -> None:
        self.accesses: list[ScanPlan] = []
        self._views = views
        self._choice: ViewRewriter | None = None
        self._rewrites: dict[QueryBlock, Rewrite] = {}
        self._run = run
        self._shape = shape
        self._read_file, self._open_view = read_file, open_view
        self._repeated: dict[object, str] = {}

    def plan(self, stack: ExitStack) -> None:
        """The query must run before the `stack` is closed."""
        run, shape = self._run, self._shape
        is_planned = run.mode is not UseIndexes.NEVER and not shape.unclear
        # A look that fails would end a transaction, and only our own can be begun again.
        tries = (False,) if run.cursor.in_transaction else (True, False)
        for takes_looks in tries if is_planned else ():
            with suppress(*OF_THE_SQL), ExitStack() as clock:
                if shape.reads_clock:
                    # now() stands still in a transaction, so the query sees the same time.
                    clock.enter_context(run.cursor.transaction())
                self._start(is_planned=True)
                if takes_looks:
                    self._narrow()
                stack.push(clock.pop_all())
                return
        self._start(is_planned=False)

    @property
    def access_paths(self) -> list[AccessPath]:
        """One for each reference."""
        access_paths = [access.access_path for access in self.accesses]
        for block, (_, access_path, table_ids) in self._rewrites.items():
            for reference in (each for each in block.references if each.table.id in table_ids):
                access_paths[self._shape.numbers[reference]] = replace(
                    access_path, stands_for=reference.table
                )
        return access_paths

    def unused_views(self) -> list[str]:
        return list(self._choice.explain(self._shape, self._rewrites)) if self._choice else []

    def splice(self, pieces: Sequence[Any], place: ScanPlaceholder | None = None) -> str:
        parts, numbers, rest = [], self._shape.numbers, iter(pieces)
        for piece in rest:
            if isinstance(piece, str):
                parts.append(piece)
            elif isinstance(piece, BlockStart) and piece.block in self._rewrites:
                parts.append(self._rewrites[piece.block].sql(place))
                next(
                    each
                    for each in rest
                    if isinstance(each, BlockEnd) and each.block is piece.block
                )
            elif isinstance(piece, BlockStart | BlockEnd):
                continue
            elif isinstance(piece, TableRef):
                parts.append(f"({self._rows(piece, place)})")
            elif isinstance(piece, Count):
                parts.append(self.accesses[numbers[piece.reference]].count or piece.text)
            elif isinstance(piece, FileName):
                parts.append(self._read_file(piece.path))
            elif isinstance(piece, DefinerView):
                parts.append(self._open_view(piece))
            else:
                parts.append(self._run.values.sql([piece]))
        return "".join(parts)

    def _rows(self, reference: TableRef, place: ScanPlaceholder | None) -> str:
        access = self.accesses[self._shape.numbers[reference]]
        if not reference.is_repeated:
            return access.sql(place)
        # Each scan lends its rows of the log under a name of its own.
        table_data = access.access_path.table_data
        key = (
            reference.table.generation,
            access.use.projection,
            table_data.next_row,
            table_data.deleted.count,
            place,
        )
        return self._repeated.get(key) or self._repeated.setdefault(key, access.sql(place))

    def _start(self, is_planned: bool) -> None:
        self.accesses = [ScanPlan(self._run, use, is_planned) for use in self._shape.uses]
        self._rewrites = {}

    def _narrow(self) -> None:
        shape, accesses = self._shape, self.accesses
        if self._views and shape.blocks:
            by_reference = dict(zip(shape.numbers, accesses, strict=True))
            self._choice = ViewRewriter(self._run, self._views, by_reference)
            self._rewrites = self._choice.rewrite(shape)
        settled = {shape.numbers[each] for block in self._rewrites for each in block.references}
        for access in (each for at, each in enumerate(accesses) if at not in settled):
            if isinstance(goal := access.use.goal, TopK):
                take_top(access, goal)
            elif isinstance(goal, MetadataAggregate):
                take_totals(access, goal)
        if joins := [
            each for each in shape.joins if shape.numbers[each.target.source] not in settled
        ]:
            JoinFilterPlanner(
                self._run, joins, dict(zip(shape.numbers, accesses, strict=True)), self.splice
            ).follow()
