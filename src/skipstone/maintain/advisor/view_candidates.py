"""The queries of the materialized views that might answer the recorded queries that group.

A view groups by what a query groups and filters by, so that it serves any values. It may also take
over the conditions that never varied.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from skipstone.common.identifiers import distinct, fold_case
from skipstone.maintain.advisor.candidates import Names
from skipstone.maintain.advisor.workload import WorkloadQuery
from skipstone.model.schema.definitions import Column
from skipstone.model.schema.query_history import QueryStats
from skipstone.plan.analysis.query_blocks import DISTINCT, QueryBlock, TableColumn, aggregates_in
from skipstone.plan.expr.constants import text_operand
from skipstone.plan.expr.expressions import Expr, FunctionExpr, call, leaves, parts_of, reads_clock
from skipstone.plan.expr.predicates import HOLDS, predicate_of, tests_in
from skipstone.plan.matviews.canonical_form import readable

# From so many on, a value that has never varied is taken for a constant.
_RUNS_OF_A_SHAPE = 3
_RUNS_OF_A_TEXT = 20


class Grouping(NamedTuple):
    """A block that groups, and its place `at` among those of the demand."""

    demand: WorkloadQuery
    at: int
    block: QueryBlock


@dataclass
class ViewCandidate:
    """`keys` and `totals` have a name for each, by its SQL. `seconds` are its queries' today."""

    tables: tuple[str, ...]
    conditions: tuple[str, ...]
    keys: dict[str, str]
    totals: dict[str, str] = field(default_factory=dict)
    seconds: float = 0

    def query(self, names: Names) -> str:
        columns = self.keys | (self.totals or {"count(*)": "count"})
        named = zip(columns, map(names.one, distinct(columns.values())), strict=True)
        items = (sql if sql == name else f"{sql} AS {name}" for sql, name in named)
        query = f"SELECT {', '.join(items)} FROM {', '.join(self.tables)}"
        query += f" WHERE {' AND '.join(self.conditions)}" * bool(self.conditions)
        return query + " GROUP BY ALL" * bool(self.keys)


def drafts_for(
    groupings: Sequence[Grouping], names: Names, takes_conditions: bool
) -> list[ViewCandidate]:
    """Queries with the same tables, conditions and keys share one. The costliest come first."""
    texts: dict[object, set[str]] = defaultdict(set)
    for each in groupings:
        for number, expr in enumerate(each.block.conditions):
            texts[each.demand.recorded.key, each.at, number].add(_sql(each, expr, names))
    drafts: dict[object, ViewCandidate] = {}
    for grouping in groupings:
        demand, at, block = grouping
        joins = [expr for expr in block.conditions if _is_join(expr)]
        fixed = [
            expr
            for number, expr in enumerate(block.conditions)
            if takes_conditions and _has_run_often(demand.recorded) and not reads_clock(expr)
            if expr not in joins and len(texts[demand.recorded.key, at, number]) == 1
        ]
        is_new = fixed or not takes_conditions
        drops_a_guard = len(joins) + len(fixed) < len(block.conditions) and _parses_text(block)
        if drops_a_guard or not (is_new and _connect(joins, set(block.tables))):
            continue
        for unit in ("day", "hour"):
            new = _draft(grouping, [*joins, *fixed], unit, names)
            draft = drafts.setdefault((new.tables, new.conditions, *new.keys), new)
            draft.totals |= new.totals
            draft.seconds += demand.seconds(sum(read.work for read in demand.reads))
    return sorted(drafts.values(), key=lambda draft: -draft.seconds)


def _draft(grouping: Grouping, fixed: Sequence[Expr], unit: str, names: Names) -> ViewCandidate:
    """Times that the query filters by are cut to the `unit`."""
    block, totals = grouping.block, aggregates_in(*grouping.block.results)
    keys = [key for expr in block.conditions if expr not in fixed for key in _keys_for(expr, unit)]
    keys += block.keys or ()
    keys += (total.arguments[0] for total in totals if total.name.endswith(DISTINCT))
    plain = (total for total in totals if not total.name.endswith(DISTINCT))
    conditions = {
        f"({sql})" if isinstance(expr, FunctionExpr) and expr.name == "OR" else sql
        for expr in fixed
        for sql in [_sql(grouping, expr, names)]
    }
    return ViewCandidate(
        tuple(sorted(names.relation(t.schema, t.name) for t in block.tables.values())),
        tuple(sorted(conditions)),
        {_sql(grouping, key, names): _name_of(key) for key in keys},
        {_sql(grouping, total, names): _name_of(total) for total in plain},
    )


def _sql(grouping: Grouping, expr: Expr, names: Names) -> str:
    tables = grouping.block.tables

    def name(column: Column) -> str:
        assert isinstance(column, TableColumn)
        owners = sum(fold_case(column.name) in table.columns_by_name for table in tables.values())
        return f"{names.one(tables[column.table_id].name)}." * (owners > 1) + names.one(column.name)

    return readable(expr, grouping.demand.values, name)


def _has_run_often(shape: QueryStats) -> bool:
    has_varied = len({each.sql for each in shape.examples}) > 1
    return shape.count >= (_RUNS_OF_A_SHAPE if has_varied else _RUNS_OF_A_TEXT)


def _parses_text(block: QueryBlock) -> bool:
    """That may fail on the rows which its filter leaves out."""
    calls = (
        part for expr in block.results for part in parts_of(expr) if isinstance(part, FunctionExpr)
    )
    return any(
        any(column.type.id in ("varchar", "variant") for column in leaves(each))
        for each in calls
        if each.form[0] == "CAST(" or each.name == "strptime"
    )


def _tables_of(expr: Expr) -> set[str]:
    return {column.table_id for column in leaves(expr)}


def _is_join(expr: Expr) -> bool:
    return isinstance(expr, FunctionExpr) and expr.name == "=" and len(_tables_of(expr)) > 1


def _connect(joins: Sequence[Expr], table_ids: set[str]) -> bool:
    """If not, the view would hold a product of tables."""
    reached = {min(table_ids)}
    for ids in [*map(_tables_of, joins)] * len(table_ids):
        reached |= ids if ids & reached else set()
    return reached == table_ids


def _keys_for(condition: Expr, unit: str) -> Iterator[Expr]:
    """What a view must group by, for a query to apply the condition to it."""
    for test in tests_in(predicate_of(condition)):
        for key in leaves(test.subject) if test.operator.endswith(HOLDS) else [test.subject]:
            is_time = isinstance(key, Column) and key.type.id == "timestamp"
            yield call("date_trunc", [text_operand(unit), key]) if is_time else key


def _name_of(expr: Expr) -> str:
    column = next((each.name for each in leaves(expr)), "")
    function = (
        expr.name.lower() if isinstance(expr, FunctionExpr) and expr.name.isidentifier() else ""
    )
    if function in ("date_trunc", "time_bucket"):
        return f"{column}_bucket"
    return "_".join(filter(None, (function, column))) or "value"
