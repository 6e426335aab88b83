"""Reads a window function, or `grouping(...)`, as an expression of a query block.

Both are computed after the grouping. So where a materialized view supplies the groups, they need
only be printed again around their rewritten arguments. No view stores them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from skipstone.common.identifiers import fold_case
from skipstone.plan.expr.constants import call_arguments
from skipstone.plan.expr.expressions import Expr, FunctionExpr, subexpressions
from skipstone.plan.expr.parameterize import Node

GROUPING = "GROUPING"
ORDER_KEYWORDS = {
    "ORDER_DEFAULT": "", "ASCENDING": "ASC", "DESCENDING": "DESC", "NULLS FIRST": "NULLS FIRST",
    "NULLS LAST": "NULLS LAST",
}  # fmt: skip

_WINDOW = "WINDOW "
_FUNCTIONS = frozenset({
    "avg", "count", "cume_dist", "dense_rank", "first_value", "lag", "last_value", "lead", "max",
    "min", "ntile", "percent_rank", "rank", "row_number", "sum",
})  # fmt: skip
_UNDERSTOOD_KEYS = frozenset({
    "class", "type", "alias", "query_location", "query_location_length", "function_name",
    "qualified_name", "arguments", "partitions", "orders", "start", "end",
})  # fmt: skip
_FRAMES = {
    ("UNBOUNDED_PRECEDING", "CURRENT_ROW_RANGE"): "",
    ("UNBOUNDED_PRECEDING", "CURRENT_ROW_ROWS"): "ROWS UNBOUNDED PRECEDING",
    ("UNBOUNDED_PRECEDING", "UNBOUNDED_FOLLOWING"): (
        "ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING"
    ),
}


def read_window(node: Node, read: Callable[[Node], Expr]) -> FunctionExpr | None:
    """Return a window function's expression, or None if it has a part that is not understood."""
    function, frame = fold_case(node["function_name"]), _FRAMES.get((node["start"], node["end"]))
    arguments = call_arguments(node)
    if function not in _FUNCTIONS or frame is None or arguments is None:
        return None
    if node.keys() - _UNDERSTOOD_KEYS:
        return None
    partitions, orders = node.get("partitions", ()), node.get("orders", ())
    hole = "\0"
    listed = ", ".join(hole * len(arguments)) or "*" * (function == "count")
    order = (
        f"{hole} {ORDER_KEYWORDS[each['type']]} {ORDER_KEYWORDS[each['null_order']]}"
        for each in orders
    )
    clauses = [
        f"PARTITION BY {', '.join(hole * len(partitions))}" * bool(partitions),
        f"ORDER BY {', '.join(order)}" * bool(orders),
        frame,
    ]
    text = f"({function}({listed}) OVER ({' '.join(clauses)}))"
    nodes = *arguments, *partitions, *(each["expression"] for each in orders)
    return FunctionExpr(_WINDOW + text, tuple(text.split(hole)), tuple(map(read, nodes)))


def read_grouping(node: Node, read: Callable[[Node], Expr]) -> FunctionExpr:
    keys = tuple(map(read, node["children"]))
    return FunctionExpr(GROUPING, ("grouping(", *[", "] * (len(keys) - 1), ")"), keys)


def has_window(exprs: Iterable[Expr]) -> bool:
    return any(name.startswith(_WINDOW) for name in _calls_in(exprs))


def has_grouping(exprs: Iterable[Expr]) -> bool:
    return GROUPING in _calls_in(exprs)


def _calls_in(exprs: Iterable[Expr]) -> Iterable[str]:
    parts = (part for expr in exprs for part in subexpressions(expr))
    return (part.name for part in parts if isinstance(part, FunctionExpr))
