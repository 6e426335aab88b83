"""For LIMIT: reads a little of a table first, to learn which files cannot be among the first rows.

Bounds only suggest where to look. What counts is that enough live rows which pass the filter were
really found there, so no guess can lose a row.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from skipstone.model.schema.definitions import Column
from skipstone.model.values.sort_keys import TypeFamily, key_space
from skipstone.model.values.types import SqlType
from skipstone.model.values.zone_maps import Positions
from skipstone.plan.access_path import FILE_COST, cost_of
from skipstone.plan.analysis.table_refs import Order, TopK
from skipstone.plan.expr.constants import ConstantExpr
from skipstone.plan.expr.predicates import Comparison, Predicate, expr_of, group, tests_in
from skipstone.plan.pruning.topk_pruning import TopKOrder
from skipstone.plan.pruning.zone_pruning import RowGroupSelection, select
from skipstone.read.scan_plan import ScanPlan
from skipstone.sql.quoting import literal

_WORTH_A_LOOK = 4 * FILE_COST
_SHARE_AT_RISK = 1 / 16
_FEW_BLOCKS = 4


class _Look(NamedTuple):
    """`cost` is that of the blocks to look at, and of those that are then left to read."""

    cost: float
    ranking: TopKOrder
    blocks: Positions
    type: SqlType


def take_top(access: ScanPlan, top: TopK) -> None:
    counts = [text or "" for _, text in access.run.values.constants(top.counts)]
    if not all(text.isascii() and text.isdecimal() for text in counts):
        return
    rows = sum(map(int, counts))
    if top.order is None or not rows:
        _take_first_files(access, rows)
    else:
        take_extremes(access, [top.order], rows, "top")


def take_extremes(access: ScanPlan, orders: Sequence[Order], rows: int, label: str) -> None:
    """Leave only what may be among the first so many rows of one of the orders."""
    if access.access_path.cost < _WORTH_A_LOOK and not access.run.spares_no_cost:
        return
    found = []
    for order in orders:
        found.append(_threshold(access, order, rows))
        if found[-1] is None:
            return
    predicate = group(True, found)
    assert predicate is not None
    note = f"a first look found {rows:,} that no row of the other blocks can pass"
    access.restrict(access.binder.bind(predicate), (label, note))
    if all(isinstance(test.subject, Column) for test in tests_in(predicate)):  # it cannot fail
        access.filter = access.run.sql(expr_of(predicate))


def is_ordered(access: ScanPlan, type_: SqlType) -> bool:
    """Whether ORDER BY follows the type's keys."""
    space = key_space(type_)
    if space is None or space.family is TypeFamily.ENUM:
        return False
    return space.family is not TypeFamily.TEXT or access.run.evaluator.expr_settings.binary_text


def _threshold(access: ScanPlan, order: Order, rows: int) -> Predicate | None:
    run, expr_settings = access.run, access.run.evaluator.expr_settings
    descends = expr_settings.descends(order.direction)
    look = min(_looks(access, order, descends, rows), key=lambda each: each.cost, default=None)
    if look is None:
        return None
    tries = [look.blocks]
    more = max(_FEW_BLOCKS, int(look.ranking.count * _SHARE_AT_RISK))
    if len(look.blocks) < more:
        tries.append(look.ranking.first(more))
    is_risky = access.use.predicate is not None and len(look.blocks) > more
    if (is_risky or look.cost > access.access_path.cost / 2) and not run.spares_no_cost:
        return None
    for blocks in tries:
        passing = access.passing(
            access.some_rows([s.narrowed() for s in look.ranking.selections(blocks)])
        )
        values = f"FROM (SELECT {run.sql(order.expr)} AS v {passing}) WHERE v IS NOT NULL"
        last = f"{values} ORDER BY v {'DESC' if descends else 'ASC'} LIMIT 1 OFFSET {rows - 1}"
        texts = f"SELECT v, CAST(v AS VARCHAR) AS text FROM ({last})"
        is_exact = f"TRY_CAST(text AS {look.type.text}) = v AND NOT contains(text, chr(0))"
        for (text,) in (
            run.attempt(run.cursor.run, f"SELECT text FROM ({texts}) WHERE {is_exact}") or ()
        ):
            limit = ConstantExpr((f"CAST({literal(text)} AS {look.type.text})",))
            tests = [Comparison(order.expr, ">=" if descends else "<=", (limit,))]
            if expr_settings.has_nulls_first(order.nulls, descends):
                tests.append(Comparison(order.expr, "IS NULL"))
            return group(True, tests)
    return None


def _looks(access: ScanPlan, order: Order, descends: bool, rows: int) -> Iterator[_Look]:
    access_path, load = access.access_path, access.run.lake.manifest
    fields = [each for each in access.binder.fields.of(order.expr) if is_ordered(access, each.type)]
    for candidate in (access_path.chosen, *access_path.losers) if fields else ():
        if not candidate.layout.column_ids.issuperset(access.use.column_ids):
            continue
        selections = candidate.selections
        if candidate is not access_path.chosen:
            selections = select(candidate.cubes, access_path.condition, load)
        for field in fields:
            ranking = TopKOrder(selections, field.id, descends)
            if ranking.count:
                blocks, left = ranking.sure_of(rows)
                read = [*ranking.selections(blocks), *ranking.selections(left), *ranking.unbounded]
                yield _Look(cost_of(read, access.use), ranking, blocks, field.type)


def _take_first_files(access: ScanPlan, rows: int) -> None:
    """The rows come in the same order, so the answer stays the same."""
    selections, deleted = (
        access.access_path.chosen.selections,
        access.access_path.table_data.deleted,
    )
    sizes = [file.rows for each in selections for file in each.files()]
    count = int(np.searchsorted(np.cumsum(sizes), rows)) + 1 if rows else 0
    if count >= len(sizes):
        return
    first = _first_files(selections, count)
    is_sure = access.use.predicate is None
    if rows and not (is_sure and not any(s.first_row or deleted.count_in(s.cube) for s in first)):
        at_risk = (
            len(sizes) - 1
            if access.run.spares_no_cost
            else max(len(sizes) >= 8, int(len(sizes) * _SHARE_AT_RISK))
        )
        tries = (
            _first_files(selections, n)
            for n in dict.fromkeys([count, at_risk])
            if count <= n <= at_risk
        )
        enough = (each for each in tries if _has_rows(access, each, rows))
        if not (first := next(enough, [])):
            return
    access.keep_only(first, ("limit", f"the first files have the {rows:,} rows that it needs"))


def _has_rows(access: ScanPlan, selections: Sequence[RowGroupSelection], rows: int) -> bool:
    passing = access.passing(access.some_rows(selections))
    query = f"SELECT count(*) FROM (SELECT 1 {passing} LIMIT {rows})"
    return access.run.attempt(access.run.cursor.run, query) == [(rows,)]


def _first_files(selections: Sequence[RowGroupSelection], count: int) -> list[RowGroupSelection]:
    first = []
    for selection in selections:
        if numbers := selection.file_numbers()[:count]:
            is_first = selection.manifest.block_file[selection.blocks] <= numbers[-1]
            first.append(selection._replace(blocks=selection.blocks[is_first]))
        if not (count := count - len(numbers)):
            break
    return first
