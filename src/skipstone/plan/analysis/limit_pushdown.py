"""Recognises a SELECT over one table that needs only a few of the table's rows.

    SELECT * FROM t WHERE ... ORDER BY a LIMIT 10     a TopK
    SELECT count(*), max(a) FROM t WHERE ...          a MetadataAggregate

The first needs only the rows that come first, and the second can often be answered from row counts
and min/max statistics. This module only records the `TopK` or `MetadataAggregate` for the table
reference. `read/dynamic` acts on it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from skipstone.common.identifiers import fold_case
from skipstone.plan.analysis.sql_template import SqlTemplate
from skipstone.plan.analysis.table_refs import MetadataAggregate, Order, TableRef, TopK
from skipstone.plan.expr import duckdb_ast
from skipstone.plan.expr.constants import ConstantExpr
from skipstone.plan.expr.expressions import (
    Expr,
    ExprBuilder,
    columns_in,
    is_understood,
    simple_call_arguments,
)
from skipstone.plan.expr.parameterize import Node, SourceText

Trace = Callable[[Node], Expr]
"""Returns a node as an expression of the table's columns, or None if it is not one."""

_CLAUSES_THAT_COMBINE = {"group_expressions", "group_sets", "having", "qualify", "sample"}
_EXTREMES = {"min": "ASCENDING", "max": "DESCENDING"}
# Stands for an aggregate that can be pushed down, so that any column left over is outside one.
_AGGREGATE_PLACEHOLDER = ConstantExpr(())


def passes_rows(select: Node, exprs: ExprBuilder) -> bool:
    """Whether the SELECT gives one row for each row that passes its filter, before any LIMIT."""
    modifiers = select.get("modifiers", ())
    if combines_rows(select) or any(each["type"] == "DISTINCT_MODIFIER" for each in modifiers):
        return False
    return all(
        node.get("class") not in ("WINDOW", "SUBQUERY")
        and (node.get("class") != "FUNCTION" or _is_scalar(fold_case(node["function_name"]), exprs))
        for node in duckdb_ast.walk([select["select_list"], modifiers], into_subqueries=False)
    )


def find_top_k(select: Node, exprs: ExprBuilder, trace: Trace, source: SourceText) -> TopK | None:
    """Return the SELECT's LIMIT as a `TopK`, if it can be pushed down. `passes_rows` must hold."""
    modifiers = {each["type"]: each for each in select.get("modifiers", ())}
    limit = modifiers.get("LIMIT_MODIFIER", {})
    if "limit" not in limit or limit.get("limit_type") == "PERCENTAGE":
        return None
    given = [exprs.constant(limit[key]) for key in ("limit", "offset") if key in limit]
    counts = tuple(filter(None, given))
    if len(counts) < len(given) or len(modifiers) < len(select["modifiers"]):
        return None
    if "ORDER_MODIFIER" not in modifiers:
        return TopK(counts, None)
    first = modifiers["ORDER_MODIFIER"]["orders"][0]
    if first["expression"]["class"] == "CONSTANT" and (span := source.span(first["expression"])):
        source.pin_between(*span)  # in ORDER BY 2, another number would mean another column
    expr = trace(ordered) if (ordered := ordered_by(select, first["expression"])) else None
    return TopK(counts, Order(expr, first["type"], first["null_order"])) if expr else None


def push_down_aggregates(
    select: Node, reference: TableRef, exprs: ExprBuilder, trace: Trace, template: SqlTemplate
) -> None:
    """Push the aggregates down, if each select item is made of count(*), min, max and constants.

    Each count(*) also becomes a hole in the template, for a count from metadata to fill.
    """
    if combines_rows(select) or any(
        m["type"] != "LIMIT_MODIFIER" for m in select.get("modifiers", ())
    ):
        return
    counts: list[tuple[tuple[int, int], bool]] = []
    extremes: list[Order] = []
    for item in select["select_list"]:

        def note_aggregate(node: Node, item: Node = item) -> Expr:
            if node["class"] != "FUNCTION":
                return None
            name, arguments = fold_case(node["function_name"]), simple_call_arguments(node) or ()
            if name in _EXTREMES and len(arguments) == 1 and (expr := trace(arguments[0])):
                extremes.append(Order(expr, _EXTREMES[name]))
                return _AGGREGATE_PLACEHOLDER
            is_named = "alias" in item
            if (is_named or node is item) and (span := template.count_at(node, is_named)):
                counts.append((span, is_named))
                return _AGGREGATE_PLACEHOLDER
            return None

        expr = replace(exprs, special=note_aggregate).read(item)
        if not is_understood(expr) or columns_in(expr):
            return
    if counts or extremes:
        reference.pushdown = MetadataAggregate(bool(counts), tuple(extremes))
    for span, is_named in counts:
        template.replace_count(span, reference, is_named)


def _is_scalar(function: str, exprs: ExprBuilder) -> bool:
    return function in ("now", "today", "random", "uuid", "hash") or exprs.is_pure_scalar(function)


def combines_rows(select: Node) -> bool:
    """Whether the SELECT has a clause that makes its rows depend on each other."""
    is_grouped = select.get("aggregate_handling") != "STANDARD_HANDLING"
    return is_grouped or bool(select.keys() & _CLAUSES_THAT_COMBINE)


def ordered_by(select: Node, expression: Node) -> Node | None:
    """Return the expression that an item of ORDER BY stands for, or None if that is not certain.

    In ORDER BY, a number or an alias means an item of the select list before anything else.
    """
    items: list[Node] = select["select_list"]
    stars = [node for node in duckdb_ast.walk(items, False) if node.get("class") == "STAR"]
    if any(
        star.keys() & {"alias", "expr", "columns", "replace_list", "rename_list"} for star in stars
    ):
        return None
    if expression["class"] == "CONSTANT":
        literal = expression.get("literal", {})
        text = literal["text"] if literal.get("kind") == "INTEGER" else ""
        at = int(text) if text.isascii() and text.isdecimal() and not stars else 0
        return items[at - 1] if 0 < at <= len(items) else None
    names = duckdb_ast.column_names(expression)
    named = [item for item in items if fold_case(item.get("alias", "")) in names]
    is_bare = expression["class"] == "COLUMN_REF" and len(expression["column_names"]) == 1
    if is_bare and len(named) == 1 and not stars:
        return named[0]
    return None if named else expression
