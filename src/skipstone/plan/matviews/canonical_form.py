"""Canonical text for expressions, by which a query is compared with a materialized view.

Two expressions have the same canonical text only if they certainly mean the same.
`a > b` and `b < a` have the same text, and so have `a * b` and `b * a`. Under the join `t.k = u.k`,
so have `t.k` and `u.k`, if equal values of their type are identical.

The module also finds an expression's type, and prints an expression for people to read.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter

from skipstone.model.schema.definitions import Column
from skipstone.model.values.sort_keys import TypeFamily, sort_key_codec
from skipstone.model.values.types import SqlType
from skipstone.plan.analysis.query_blocks import column_sql, is_aggregate
from skipstone.plan.expr.constants import Bindings, ConstantExpr
from skipstone.plan.expr.expressions import Expr, FunctionExpr, columns_in, sql_parts
from skipstone.plan.pruning.prunable_fields import Evaluator

_COMMUTATIVE = frozenset({"=", "<>", "*", "AND", "OR", "IS DISTINCT FROM", "IS NOT DISTINCT FROM"})
_MIRRORED = {">": "<", ">=": "<="}
_OUTSIDE_QUOTES = re.compile(r"('[^']*')|[^']+")
_LIKES = {"~~": "LIKE", "!~~": "NOT LIKE", "~~*": "ILIKE"}
_LITERAL = re.compile(r"""(?<![\w"])\((-?[0-9.]+|(?:'[^']*')+)\)|(?:'[^']*')+""")
_QUOTED_FUNCTION = re.compile(r'^"([a-z_]+)"\(')

EquivalenceClasses = Mapping[str, str]
"""For each column that joins make equal to others, the one that stands for them all, as SQL."""


class Canonicalizer:
    """Returns the canonical text of an expression, when it is called.

    Texts are cached by the expression's `id`. The cache keeps the expression alive, so that no
    other object gets that id.
    """

    def __init__(self, bindings: Bindings, classes: EquivalenceClasses) -> None:
        self._bindings = bindings
        self._classes = classes
        self._cache: dict[int, tuple[Expr, str]] = {}

    def __call__(self, expr: Expr) -> str:
        if (cached := self._cache.get(id(expr))) is None:
            cached = self._cache[id(expr)] = expr, self._canonical_text(expr)
        return cached[1]

    def _canonical_text(self, expr: Expr) -> str:
        if isinstance(expr, Column):
            return self._classes.get(name := column_sql(expr), name)
        if isinstance(expr, ConstantExpr):
            text = self._bindings.sql(expr.parts)
            return _OUTSIDE_QUOTES.sub(lambda match: match[1] or match[0].lower(), text)
        assert isinstance(expr, FunctionExpr)
        name, arguments = expr.name, list(map(self, expr.arguments))
        if name in _MIRRORED:
            name, arguments = _MIRRORED[name], arguments[::-1]
        elif name in _COMMUTATIVE:
            arguments.sort()
        elif name == "CAST":
            name = "".join(expr.syntax).lower()
        return f"{name}({', '.join(arguments)})"


def equal_means_identical(type_: SqlType) -> bool:
    """Whether equal values of the type are certainly identical, which 0.0 and -0.0 are not."""
    space = sort_key_codec(type_)
    return space is not None and space.family is not TypeFamily.FLOAT


def equated_columns(expr: Expr) -> tuple[str, str] | None:
    """Return the SQL of both columns, if the expression is an `a = b` that makes them identical."""
    if isinstance(expr, FunctionExpr) and expr.name == "=":
        one, other = expr.arguments
        if isinstance(one, Column) and isinstance(other, Column) and one != other:
            are_interchangeable = one.type == other.type and equal_means_identical(one.type)
            return (column_sql(one), column_sql(other)) if are_interchangeable else None
    return None


def equivalence_classes(conditions: Iterable[Expr]) -> EquivalenceClasses:
    """Return the classes of columns that the conditions make equal.

    `a = b` and `b = c` map all three columns to a, which sorts first.
    """
    classes: dict[str, str] = {}
    for pair in filter(None, map(equated_columns, conditions)):
        first, second = sorted(classes.setdefault(each, each) for each in pair)
        classes = {
            column: first if representative == second else representative
            for column, representative in classes.items()
        }
    return classes


def type_of(expr: Expr, bindings: Bindings, evaluator: Evaluator) -> SqlType | None:
    """Return the type of an expression of a query block, or None if DuckDB rejects it."""
    if isinstance(expr, Column):
        return expr.type
    sql = bindings.sql(sql_parts(expr, column_sql))
    types = {column_sql(column): column.type for column in columns_in(expr)}
    return evaluator.type_of(sql, types, bindings.params_of(sql))


def readable(
    expr: Expr, bindings: Bindings, name: Callable[[Column], str] = attrgetter("name")
) -> str:
    """Return the expression's SQL for people to read, with fewer brackets and quotes."""

    def simplified(part: Expr) -> Expr:
        if isinstance(part, ConstantExpr):
            return ConstantExpr((_LITERAL.sub(lambda m: m[1] or m[0], bindings.sql(part.parts)),))
        if not isinstance(part, FunctionExpr):
            return part
        syntax = (_QUOTED_FUNCTION.sub(r"\1(", part.syntax[0]), *part.syntax[1:])
        if part.name in _LIKES and len(part.arguments) == 2:
            syntax = ("(", f" {_LIKES[part.name]} ", ")")
        arguments = tuple(map(simplified, part.arguments))
        return FunctionExpr(
            part.name,
            syntax,
            tuple(map(_without_brackets, arguments)) if is_aggregate(part) else arguments,
        )

    return bindings.sql(sql_parts(_without_brackets(simplified(expr)), name))


def _without_brackets(expr: Expr) -> Expr:
    """Return the expression without its outer brackets."""
    if isinstance(expr, FunctionExpr) and expr.syntax[0] == "(" and expr.syntax[-1][-1] == ")":
        return FunctionExpr(
            expr.name, ("", *expr.syntax[1:-1], expr.syntax[-1][:-1]), expr.arguments
        )
    return expr
