"""Opaque operands: the parts of a query block's conditions that view matching passes on unchanged.

There are two kinds. Both have one value for all the rows of the query block:

    an outer reference    p.id, in `FROM parts p WHERE 5 < (SELECT sum(n) FROM t WHERE k = p.id)`
    a subquery            in `FROM t WHERE k IN (SELECT id FROM parts)`, unless it is correlated

Each is a call with no arguments, so the rules for expressions need not know of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from skipstone.common.identifiers import Name, fold_case
from skipstone.plan.expr.constants import ConstantExpr
from skipstone.plan.expr.expressions import COMPARISONS, Expr, FunctionExpr, subexpressions
from skipstone.plan.expr.parameterize import Node
from skipstone.sql.quoting import identifier

_OUTER, _SUBQUERY = "OUTER ", "SUBQUERY "


def outer_reference(name: Name) -> FunctionExpr:
    """Return the operand for a column of a query around. No part of the name may have a space."""
    return FunctionExpr(_OUTER + fold_case(" ".join(name)), (identifier(*name),), ())


def read_subquery(node: Node, number: int, read: Callable[[Node], Expr]) -> Expr:
    """Return a scalar subquery, an EXISTS or an ANY. `number` is the subquery's in its block."""
    operand = FunctionExpr(f"{_SUBQUERY}{number}", ("(SELECT ...)",), ())
    match node["subquery_type"]:
        case "SCALAR":
            return operand
        case "EXISTS":
            return FunctionExpr("EXISTS", ("(EXISTS ", ")"), (operand,))
        case "ANY" if operator := COMPARISONS.get(node["comparison_type"]):
            syntax = ("(", f" {operator} ANY ", ")")
            return FunctionExpr(f"{operator} ANY", syntax, (read(node["child"]), operand))
    return None


def is_opaque(*exprs: Expr) -> bool:
    """Whether any of the expressions has an opaque operand."""
    return any(each.name.startswith((_OUTER, _SUBQUERY)) for each in _calls(exprs))


def outer_names(*exprs: Expr) -> set[str]:
    """Return the first part of each outer reference's name, case-folded."""
    return {each.name.split(" ")[1] for each in _calls(exprs) if each.name.startswith(_OUTER)}


def with_subqueries(expr: Expr, texts: Sequence[str]) -> Expr:
    """Return the expression with the SQL of each subquery filled in."""
    if not isinstance(expr, FunctionExpr):
        return expr
    if expr.name.startswith(_SUBQUERY):
        return ConstantExpr((texts[int(expr.name.removeprefix(_SUBQUERY))],))
    arguments = tuple(with_subqueries(each, texts) for each in expr.arguments)
    return FunctionExpr(expr.name, expr.syntax, arguments)


def _calls(exprs: Sequence[Expr]) -> Iterator[FunctionExpr]:
    parts = (part for expr in exprs for part in subexpressions(expr))
    return (part for part in parts if isinstance(part, FunctionExpr))
