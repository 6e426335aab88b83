"""Prunes for LIMIT: probes a little of a table, to learn what cannot be among the first rows.

For ORDER BY x DESC LIMIT 10, a probe of the most promising blocks may find that their tenth highest
x is 95. The scan is then pruned by x >= 95.

Statistics only suggest where to probe. What counts is that enough live rows which pass the filter
were really found there, so no guess can lose a row.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from skipstone.model.schema.definitions import Column
from skipstone.model.values.sort_keys import TypeFamily, sort_key_codec
from skipstone.model.values.types import SqlType
from skipstone.model.values.zone_maps import Positions
from skipstone.plan.access_path import FILE_COST, scan_cost
from skipstone.plan.analysis.table_refs import Order, TopK
from skipstone.plan.expr.constants import ConstantExpr
from skipstone.plan.expr.predicates import (
    Comparison,
    Predicate,
    combine_predicates,
    comparisons_in,
    expr_of,
)
from skipstone.plan.pruning.topk_pruning import TopKOrder
from skipstone.plan.pruning.zone_pruning import RowGroupSelection, select_blocks
from skipstone.read.scan_plan import ScanPlan
from skipstone.sql.quoting import literal

_WORTH_A_PROBE = 4 * FILE_COST  # the least cost of a scan that is probed for an ORDER BY
_SHARE_AT_RISK = 1 / 16  # of the blocks or files, how many to spend on a probe that may fail
_FEW_BLOCKS = 4  # a probe may always risk this many blocks


class _Probe(NamedTuple):
    """A possible probe. `cost` covers its `blocks`, and those that would be left to read."""

    cost: float
    ranking: TopKOrder
    blocks: Positions
    type: SqlType


def prune_for_limit(scan_plan: ScanPlan, top_k: TopK) -> None:
    """Prune the scan for a LIMIT and OFFSET, with or without ORDER BY."""
    counts = [text or "" for _, text in scan_plan.context.values.constants(top_k.counts)]
    if not all(text.isascii() and text.isdecimal() for text in counts):
        return
    rows = sum(map(int, counts))
    if top_k.order is None or not rows:
        _keep_first_files(scan_plan, rows)
    else:
        prune_for_top_k(scan_plan, [top_k.order], rows, "top")


def prune_for_top_k(scan_plan: ScanPlan, orders: Sequence[Order], rows: int, label: str) -> None:
    """Prune the scan to what may be among the first `rows` rows in any of the orders.

    `label` heads the note in EXPLAIN.
    """
    if scan_plan.access_path.cost < _WORTH_A_PROBE and not scan_plan.context.ignores_cost:
        return
    found = []
    for order in orders:
        found.append(_threshold(scan_plan, order, rows))
        if found[-1] is None:
            return
    predicate = combine_predicates(True, found)
    assert predicate is not None
    note = f"a probe query found {rows:,} that no row of the other blocks can pass"
    scan_plan.restrict(scan_plan.binder.bind(predicate), (label, note))
    # A test of bare columns cannot raise an error, so DuckDB may apply it to every row too.
    if all(isinstance(test.subject, Column) for test in comparisons_in(predicate)):
        scan_plan.filter_sql = scan_plan.context.sql(expr_of(predicate))


def is_ordered(scan_plan: ScanPlan, type_: SqlType) -> bool:
    """Whether ORDER BY sorts values of this type as their sort keys do."""
    codec = sort_key_codec(type_)
    if codec is None or codec.family is TypeFamily.ENUM:
        return False
    return (
        codec.family is not TypeFamily.TEXT or scan_plan.context.evaluator.expr_settings.binary_text
    )


def _threshold(scan_plan: ScanPlan, order: Order, rows: int) -> Predicate | None:
    """Probe for a predicate that the first `rows` rows in this order all pass, or return None."""
    context, expr_settings = scan_plan.context, scan_plan.context.evaluator.expr_settings
    descends = expr_settings.descends(order.direction)
    probe = min(_probes(scan_plan, order, descends, rows), key=lambda each: each.cost, default=None)
    if probe is None:
        return None
    tries = [probe.blocks]
    more = max(_FEW_BLOCKS, int(probe.ranking.count * _SHARE_AT_RISK))
    if len(probe.blocks) < more:
        tries.append(probe.ranking.first(more))
    is_risky = scan_plan.request.predicate is not None and len(probe.blocks) > more
    if (is_risky or probe.cost > scan_plan.access_path.cost / 2) and not context.ignores_cost:
        return None
    for blocks in tries:
        passing = scan_plan.filtered(
            scan_plan.scan_of([s.with_row_ranges() for s in probe.ranking.selections(blocks)])
        )
        values = f"FROM (SELECT {context.sql(order.expr)} AS v {passing}) WHERE v IS NOT NULL"
        last = f"{values} ORDER BY v {'DESC' if descends else 'ASC'} LIMIT 1 OFFSET {rows - 1}"
        texts = f"SELECT v, CAST(v AS VARCHAR) AS text FROM ({last})"
        is_exact = f"TRY_CAST(text AS {probe.type.text}) = v AND NOT contains(text, chr(0))"
        for (text,) in (
            context.try_probe(context.cursor.run, f"SELECT text FROM ({texts}) WHERE {is_exact}")
            or ()
        ):
            limit = ConstantExpr((f"CAST({literal(text)} AS {probe.type.text})",))
            tests = [Comparison(order.expr, ">=" if descends else "<=", (limit,))]
            if expr_settings.has_nulls_first(order.nulls, descends):
                tests.append(Comparison(order.expr, "IS NULL"))
            return combine_predicates(True, tests)
    return None


def _probes(scan_plan: ScanPlan, order: Order, descends: bool, rows: int) -> Iterator[_Probe]:
    """Yield a probe for each layout with the needed columns, and each field that ranks blocks."""
    access_path, load = scan_plan.access_path, scan_plan.context.lake.manifest
    fields = [
        each
        for each in scan_plan.binder.fields.fields_for(order.expr)
        if is_ordered(scan_plan, each.type)
    ]
    for candidate in (access_path.chosen, *access_path.rejected) if fields else ():
        if not candidate.layout.column_ids.issuperset(scan_plan.request.column_ids):
            continue
        selections = candidate.selections
        if candidate is not access_path.chosen:
            if candidate.last_damage(scan_plan.context.lake.damage):
                continue
            selections = select_blocks(candidate.cubes, access_path.condition, load)
        for field in fields:
            ranking = TopKOrder(selections, field.id, descends)
            if ranking.count:
                blocks, left = ranking.blocks_to_probe(rows)
                read = [*ranking.selections(blocks), *ranking.selections(left), *ranking.unbounded]
                yield _Probe(scan_cost(read, scan_plan.request), ranking, blocks, field.type)


def _keep_first_files(scan_plan: ScanPlan, rows: int) -> None:
    """Keep only the first files, for a LIMIT with no ORDER BY, if they surely have enough rows.

    The rows come in the same order, so the answer stays the same.
    """
    selections = scan_plan.access_path.chosen.selections
    deleted = scan_plan.access_path.table_data.deleted
    sizes = [file.rows for each in selections for file in each.files()]
    count = int(np.searchsorted(np.cumsum(sizes), rows)) + 1 if rows else 0
    if count >= len(sizes):
        return
    first = _first_files(selections, count)
    is_sure = scan_plan.request.predicate is None
    if rows and not (is_sure and not any(s.first_row or deleted.count_in(s.cube) for s in first)):
        at_risk = (
            len(sizes) - 1
            if scan_plan.context.ignores_cost
            else max(len(sizes) >= 8, int(len(sizes) * _SHARE_AT_RISK))
        )
        tries = (
            _first_files(selections, n)
            for n in dict.fromkeys([count, at_risk])
            if count <= n <= at_risk
        )
        enough = (each for each in tries if _has_rows(scan_plan, each, rows))
        if not (first := next(enough, [])):
            return
    scan_plan.keep_only(first, ("limit", f"the first files have the {rows:,} rows that it needs"))


def _has_rows(scan_plan: ScanPlan, selections: Sequence[RowGroupSelection], rows: int) -> bool:
    """Whether at least `rows` live rows of these blocks pass the reference's filter."""
    passing = scan_plan.filtered(scan_plan.scan_of(selections))
    query = f"SELECT count(*) FROM (SELECT 1 {passing} LIMIT {rows})"
    return scan_plan.context.try_probe(scan_plan.context.cursor.run, query) == [(rows,)]


def _first_files(selections: Sequence[RowGroupSelection], count: int) -> list[RowGroupSelection]:
    first = []
    for selection in selections:
        if numbers := selection.file_numbers()[:count]:
            is_first = selection.manifest.block_file[selection.blocks] <= numbers[-1]
            first.append(selection._replace(blocks=selection.blocks[is_first]))
        if not (count := count - len(numbers)):
            break
    return first
