"""Writes the queries of materialized views that might answer the recorded aggregations.

A view groups by all that a query groups and filters by, so it serves any values in the filter. For
`SELECT a, sum(x) FROM t WHERE b = 1 GROUP BY a`, it groups by b and a. A second kind of view has
the conditions that never varied built in.

A query block here is one SELECT of a query, and not a row group.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from skipstone.common.identifiers import distinct, fold_case
from skipstone.maintain.advisor.candidates import SqlNames
from skipstone.maintain.advisor.workload import WorkloadQuery
from skipstone.model.schema.definitions import Column
from skipstone.model.schema.query_history import QueryStats
from skipstone.plan.analysis.opaque_operands import is_opaque
from skipstone.plan.analysis.query_blocks import DISTINCT, QueryBlock, TableColumn, aggregates_in
from skipstone.plan.expr.constants import string_constant
from skipstone.plan.expr.expressions import (
    Expr,
    FunctionExpr,
    call,
    columns_in,
    reads_clock,
    subexpressions,
)
from skipstone.plan.expr.predicates import HOLDS, comparisons_in, predicate_of
from skipstone.plan.matviews.canonical_form import readable
from skipstone.plan.matviews.rollups import as_conditional

# A condition that never varied is taken for a constant after this many runs of its query. Fewer
# are needed if the query's other literals did vary.
_RUNS_IF_OTHERS_VARY = 3
_RUNS_IF_NONE_VARY = 20


class Grouping(NamedTuple):
    """A query block that aggregates or ignores repeats, and its position `at` in its query."""

    query: WorkloadQuery
    at: int
    block: QueryBlock


@dataclass
class ViewCandidate:
    """The query of a possible view, in parts of SQL text. It is not yet matched or costed.

    Attributes:
        keys: A column name for each grouping expression, by the expression's SQL.
        totals: A column name for each aggregate, by the aggregate's SQL.
        seconds: The present time of the queries that it was derived from.
    """

    tables: tuple[str, ...]
    conditions: tuple[str, ...]
    keys: dict[str, str]
    totals: dict[str, str] = field(default_factory=dict)
    seconds: float = 0

    def query(self, names: SqlNames) -> str:
        columns = self.keys | (self.totals or {"count(*)": "count"})
        named = zip(columns, map(names.quoted, distinct(columns.values())), strict=True)
        items = (sql if sql == name else f"{sql} AS {name}" for sql, name in named)
        sql_text = f"SELECT {', '.join(items)} FROM {', '.join(self.tables)}"
        sql_text += f" WHERE {' AND '.join(self.conditions)}" * bool(self.conditions)
        return sql_text + " GROUP BY ALL" * bool(self.keys)


def view_candidates_for(
    groupings: Sequence[Grouping], names: SqlNames, takes_conditions: bool
) -> list[ViewCandidate]:
    """Return the possible views for these query blocks, those of the costliest queries first.

    Query blocks with the same tables, conditions and grouping keys share one view.

    Args:
        takes_conditions: Whether to return the views with built-in conditions, not the general
            ones.
    """
    texts: dict[object, set[str]] = defaultdict(set)
    for each in groupings:
        for number, expr in enumerate(each.block.conditions):
            texts[each.query.recorded.key, each.at, number].add(_sql(each, expr, names))
        for total in aggregates_in(*each.block.results):
            texts[each.query.recorded.key, each.at, total].add(_sql(each, total, names))
    candidates: dict[object, ViewCandidate] = {}
    for grouping in groupings:
        query, at, block = grouping
        joins = [expr for expr in block.conditions if _is_join(expr)]
        fixed = [
            expr
            for number, expr in enumerate(block.conditions)
            if takes_conditions and _has_run_often(query.recorded) and not reads_clock(expr)
            if not is_opaque(expr)
            and expr not in joins
            and len(texts[query.recorded.key, at, number]) == 1
        ]
        is_new = fixed or not takes_conditions
        drops_a_guard = len(joins) + len(fixed) < len(block.conditions) and _parses_text(block)
        if drops_a_guard or not (is_new and _connect_all(joins, set(block.tables))):
            continue
        varying = [
            total
            for total in aggregates_in(*block.results)
            if len(texts[query.recorded.key, at, total]) > 1
        ]
        for unit in ("day", "hour"):
            new = _candidate(grouping, [*joins, *fixed], varying, unit, names)
            candidate = candidates.setdefault((new.tables, new.conditions, *new.keys), new)
            candidate.totals |= new.totals
            candidate.seconds += query.seconds(sum(scan.work for scan in query.scans))
    return sorted(candidates.values(), key=lambda candidate: -candidate.seconds)


def _candidate(
    grouping: Grouping,
    fixed: Sequence[Expr],
    varying: Sequence[FunctionExpr],
    unit: str,
    names: SqlNames,
) -> ViewCandidate:
    """Return the view for one query block, with the `fixed` conditions built in.

    A timestamp that the other conditions test is truncated to the `unit`, such as "day". If an
    aggregate is `varying` between runs and has a condition, the view groups by what that tests.
    """
    block, totals = grouping.block, aggregates_in(*grouping.block.results)
    # The view is sorted by its first key, which an opaque condition could not use for skipping.
    tested = sorted((expr for expr in block.conditions if expr not in fixed), key=is_opaque)
    keys = [key for expr in tested for key in _keys_for(expr, unit)]
    keys += filter(columns_in, block.items) if block.ignores_repeats else block.group_keys or ()
    for at, total in enumerate(totals):
        if total in varying and (conditional := as_conditional(total, grouping.query.values)):
            totals[at] = conditional.plain
            keys += _keys_for(conditional.condition, unit)
    keys += (total.arguments[0] for total in totals if total.name.endswith(DISTINCT))
    plain = (total for total in totals if not total.name.endswith(DISTINCT))
    conditions = {
        f"({sql})" if isinstance(expr, FunctionExpr) and expr.name == "OR" else sql
        for expr in fixed
        for sql in [_sql(grouping, expr, names)]
    }
    return ViewCandidate(
        tuple(sorted(_from_item(block, occurrence, names) for occurrence in block.tables)),
        tuple(sorted(conditions)),
        {_sql(grouping, key, names): _name_of(key) for key in keys},
        {_sql(grouping, total, names): _name_of(total) for total in plain},
    )


def _from_item(block: QueryBlock, occurrence: str, names: SqlNames) -> str:
    table, alias = block.tables[occurrence], _alias(block, occurrence)
    return names.relation(table.schema, table.name) + f" AS {names.quoted(alias)}" * (
        alias != table.name
    )


def _alias(block: QueryBlock, occurrence: str) -> str:
    """Return the table's name, with a number if another occurrence has that."""
    occurrences = sorted(block.tables)
    return distinct(block.tables[each].name for each in occurrences)[occurrences.index(occurrence)]


def _sql(grouping: Grouping, expr: Expr, names: SqlNames) -> str:
    """Return an expression as readable SQL. A column is qualified only if its name is ambiguous."""
    tables = grouping.block.tables

    def name(column: Column) -> str:
        assert isinstance(column, TableColumn)
        owners = sum(fold_case(column.name) in table.columns_by_name for table in tables.values())
        qualifier = f"{names.quoted(_alias(grouping.block, column.occurrence))}."
        return qualifier * (owners > 1) + names.quoted(column.name)

    return readable(expr, grouping.query.values, name)


def _has_run_often(recorded: QueryStats) -> bool:
    has_varied = len({each.sql for each in recorded.samples}) > 1
    return recorded.count >= (_RUNS_IF_OTHERS_VARY if has_varied else _RUNS_IF_NONE_VARY)


def _parses_text(block: QueryBlock) -> bool:
    """Whether the results parse text. That may fail on rows which the query's filter leaves out."""
    calls = (
        part
        for expr in block.results
        for part in subexpressions(expr)
        if isinstance(part, FunctionExpr)
    )
    return any(
        any(column.type.id in ("varchar", "variant") for column in columns_in(each))
        for each in calls
        if each.syntax[0] == "CAST(" or each.name == "strptime"
    )


def _tables_of(expr: Expr) -> set[str]:
    return {column.occurrence for column in columns_in(expr)}


def _is_join(expr: Expr) -> bool:
    is_equality = isinstance(expr, FunctionExpr) and expr.name == "="
    return is_equality and len(_tables_of(expr)) > 1 and not is_opaque(expr)


def _connect_all(joins: Sequence[Expr], occurrences: set[str]) -> bool:
    """Whether the joins connect all the tables. If not, the view would hold a cross product."""
    reached = {min(occurrences)}
    for ids in [*map(_tables_of, joins)] * len(occurrences):
        reached |= ids if ids & reached else set()
    return reached == occurrences


def _keys_for(condition: Expr, unit: str) -> Iterator[Expr]:
    """Yield what a view must group by, so that a query can apply the condition to the view."""
    for test in comparisons_in(predicate_of(condition)):
        is_whole = not (test.operator.endswith(HOLDS) or is_opaque(test.subject))
        for key in [test.subject] if is_whole else columns_in(test.subject):
            is_time = isinstance(key, Column) and key.type.id == "timestamp"
            yield call("date_trunc", [string_constant(unit), key]) if is_time else key


def _name_of(expr: Expr) -> str:
    """Return a column name for an expression, such as `sum_price` for `sum(price)`."""
    column = next((each.name for each in columns_in(expr)), "")
    function = (
        expr.name.lower() if isinstance(expr, FunctionExpr) and expr.name.isidentifier() else ""
    )
    if function in ("date_trunc", "time_bucket"):
        return f"{column}_bucket"
    return "_".join(filter(None, (function, column))) or "value"
