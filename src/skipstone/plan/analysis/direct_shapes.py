"""Recognises the queries that a *direct lookup* can answer, which is one without DuckDB.

    SELECT <columns or *> FROM t WHERE <comparisons> [ORDER BY <columns>] [LIMIT n [OFFSET m]]
    SELECT <count, min, max and sum of columns> FROM t WHERE <comparisons>
    SELECT count(*) FROM t

The comparisons are joined by AND, and each compares a bare column with constants. This set of
shapes is closed: anything else, and any type that is in doubt, is left to DuckDB.
"""

from __future__ import annotations

from typing import NamedTuple

from skipstone.common.identifiers import fold_case
from skipstone.model.schema.definitions import Column, IndexTable
from skipstone.model.values.sort_keys import TypeFamily, decimal_size, sort_key_codec
from skipstone.model.values.types import SqlType
from skipstone.plan.analysis.limit_pushdown import Trace, combines_rows, ordered_by
from skipstone.plan.analysis.predicate_pushdown import BARE_STAR
from skipstone.plan.analysis.table_refs import Order, TableRef, TopK
from skipstone.plan.expr.constants import ConstantExpr
from skipstone.plan.expr.expressions import simple_call_arguments
from skipstone.plan.expr.parameterize import Node
from skipstone.plan.expr.predicates import HOLDS, Comparison, conjuncts
from skipstone.sql.codegen.storage_encoding import CAST_FROM_STORED, is_native

KEY_OPERATORS = frozenset({"=", "IN", "<", "<=", ">", ">=", "BETWEEN"})
"""The operators by which a sorted column can be searched."""

_OPERATORS = KEY_OPERATORS | {"<>", "NOT IN", "IS NULL", "IS NOT NULL", HOLDS, f"NOT {HOLDS}"}
_CLAUSES = {"type", "cte_map", "select_list", "from_table", "where_clause", "modifiers"}
_SUMMED_DIGITS = 30  # so that a sum cannot overflow


class Aggregate(NamedTuple):
    """A call of count, min, max or sum. `column` is None for count(*)."""

    function: str
    column: Column | None


class DirectShape(NamedTuple):
    """A query that a direct lookup can answer. It has either `outputs` or `aggregates`.

    Attributes:
        outputs: The column of each item of the select list.
        order: The ORDER BY, each expression of which is a column.
        counts: The LIMIT and any OFFSET, or nothing.
    """

    comparisons: tuple[Comparison, ...]
    outputs: tuple[Column, ...] = ()
    aggregates: tuple[Aggregate, ...] = ()
    order: tuple[Order, ...] = ()
    counts: tuple[ConstantExpr, ...] = ()


def find_direct_shape(select: Node, reference: TableRef, trace: Trace) -> DirectShape | None:
    """Return the shape of a SELECT whose whole filter is the predicates of its one table."""
    table, parts = reference.table, [p for each in reference.predicates for p in conjuncts(each)]
    comparisons = tuple(each for each in parts if isinstance(each, Comparison) and _is_simple(each))
    if (
        len(comparisons) < len(parts)
        or select["from_table"]["type"] != "BASE_TABLE"
        or combines_rows(select)
        or not select.keys() - {"aggregate_handling"} <= _CLAUSES
        or isinstance(table, IndexTable)
        or table.external
        or reference.past_snapshot
        or reference.id_names
    ):
        return None
    items, modifiers = select["select_list"], select.get("modifiers", [])
    if all(item["class"] == "FUNCTION" for item in items):
        aggregates = tuple(filter(None, (_aggregate(item, trace) for item in items)))
        is_whole = len(aggregates) == len(items) and not modifiers
        counts_all = "where_clause" not in select and not any(e.column for e in aggregates)
        is_direct = is_whole and (comparisons or counts_all)
        return DirectShape(comparisons, aggregates=aggregates) if is_direct else None

    selected = [
        column
        for item in items
        for column in (table.columns if _is_bare_star(item, select) else [trace(item)])
    ]
    outputs = tuple(e for e in selected if isinstance(e, Column) and can_return(e.type))
    if len(outputs) < len(selected) or not comparisons:
        return None
    if not modifiers:
        return DirectShape(comparisons, outputs)
    top_k = reference.pushdown if isinstance(reference.pushdown, TopK) else None
    orders = modifiers[0].get("orders", [])
    kinds = ["ORDER_MODIFIER"] * bool(orders) + ["LIMIT_MODIFIER"] * bool(top_k)
    if [each["type"] for each in modifiers] != kinds:
        return None
    order = tuple(filter(None, (_order(select, each, trace) for each in orders)))
    if len(order) < len(orders):
        return None
    return DirectShape(comparisons, outputs, order=order, counts=top_k.counts if top_k else ())


def _is_bare_star(item: Node, select: Node) -> bool:
    """Whether an item is `*` or `t.*`. With another name, it has the fields of a struct."""
    table = select["from_table"]
    name = table.get("alias") or table["qualified_name"]["path"][-1]
    is_own = fold_case(item.get("relation_name", name)) == fold_case(name)
    return item["class"] == "STAR" and item.keys() <= BARE_STAR and is_own


def _is_simple(comparison: Comparison) -> bool:
    subject = comparison.subject
    return (
        isinstance(subject, Column)
        and sort_key_codec(subject.type) is not None
        and comparison.operator in _OPERATORS
        and not any(each.reads_clock for each in comparison.operands)
    )


def can_return(type_: SqlType) -> bool:
    """Whether Arrow reads the type's stored form as values that a cast turns into the type."""
    if type_.children and type_.id != "enum":
        inner = [part for _, child in type_.children for part in child.walk()]
        has_extension = any(part.id == "uuid" or part.text == "JSON" for part in inner)
        return is_native(type_) and not has_extension
    return is_native(type_) or type_.id in CAST_FROM_STORED


def _is_ordered(type_: SqlType) -> bool:
    """Whether the type's sort keys are in the order of its values."""
    codec = sort_key_codec(type_)
    return codec is not None and codec.family is not TypeFamily.ENUM


def _order(select: Node, item: Node, trace: Trace) -> Order | None:
    """Return an item of ORDER BY, if it names a column. A number might vary between runs."""
    is_name = item["expression"]["class"] == "COLUMN_REF"
    column = trace(node) if is_name and (node := ordered_by(select, item["expression"])) else None
    is_known = isinstance(column, Column) and _is_ordered(column.type)
    return Order(column, item["type"], item["null_order"]) if is_known else None


def _aggregate(call: Node, trace: Trace) -> Aggregate | None:
    function, arguments = fold_case(call["function_name"]), simple_call_arguments(call)
    if arguments == [] and function in ("count", "count_star"):
        return Aggregate("count", None)
    if not arguments or len(arguments) > 1 or not isinstance(column := trace(arguments[0]), Column):
        return None
    type_, codec = column.type, sort_key_codec(column.type)
    if codec is None or not (_is_ordered(type_) and can_return(type_)):
        return None
    is_small = not codec.is_decimal or decimal_size(type_.text)[0] <= _SUMMED_DIGITS
    has_extremes = codec.family is not TypeFamily.FLOAT  # Arrow and DuckDB differ on NaN
    is_exact = {
        "count": True,
        "min": has_extremes,
        "max": has_extremes,
        "sum": codec.family is TypeFamily.NUMBER and is_small,
    }
    return Aggregate(function, column) if is_exact.get(function) else None
