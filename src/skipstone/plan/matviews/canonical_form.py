"""A text for each term of a block, which is the same for terms that surely mean the same."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter

from skipstone.model.schema.definitions import Column
from skipstone.model.values.sort_keys import TypeFamily, key_space
from skipstone.model.values.types import SqlType
from skipstone.plan.analysis.query_blocks import column_sql, is_aggregate
from skipstone.plan.expr.constants import Bindings, ConstantExpr
from skipstone.plan.expr.expressions import Expr, FunctionExpr, leaves, pieces_of
from skipstone.plan.pruning.prunable_fields import Evaluator

_IN_ANY_ORDER = frozenset({"=", "<>", "*", "AND", "OR", "IS DISTINCT FROM", "IS NOT DISTINCT FROM"})
_MIRRORED = {">": "<", ">=": "<="}
_OUTSIDE_QUOTES = re.compile(r"('[^']*')|[^']+")
_LIKES = {"~~": "LIKE", "!~~": "NOT LIKE", "~~*": "ILIKE"}
_LITERAL = re.compile(r"""(?<![\w"])\((-?[0-9.]+|(?:'[^']*')+)\)|(?:'[^']*')+""")
_QUOTED_FUNCTION = re.compile(r'^"([a-z_]+)"\(')

Classes = Mapping[str, str]
"""For each column that a join makes equal to others, the one that stands for them all."""


class Canonicalizer:
    """It keeps its terms alive, so that their ids stay theirs."""

    def __init__(self, values: Bindings, classes: Classes) -> None:
        self._values = values
        self._classes = classes
        self._known: dict[int, tuple[Expr, str]] = {}

    def __call__(self, expr: Expr) -> str:
        if (known := self._known.get(id(expr))) is None:
            known = self._known[id(expr)] = expr, self._spelled(expr)
        return known[1]

    def _spelled(self, expr: Expr) -> str:
        if isinstance(expr, Column):
            return self._classes.get(name := column_sql(expr), name)
        if isinstance(expr, ConstantExpr):
            text = self._values.sql(expr.pieces)
            return _OUTSIDE_QUOTES.sub(lambda match: match[1] or match[0].lower(), text)
        assert isinstance(expr, FunctionExpr)
        name, arguments = expr.name, list(map(self, expr.arguments))
        if name in _MIRRORED:
            name, arguments = _MIRRORED[name], arguments[::-1]
        elif name in _IN_ANY_ORDER:
            arguments.sort()
        elif name == "CAST":
            name = "".join(expr.form).lower()
        return f"{name}({', '.join(arguments)})"


def is_exact(type_: SqlType) -> bool:
    """Whether equal values are the same, as the two zeros are not."""
    space = key_space(type_)
    return space is not None and space.family is not TypeFamily.FLOAT


def equated(expr: Expr) -> tuple[str, str] | None:
    """The two columns, if it says that either can stand for the other."""
    if isinstance(expr, FunctionExpr) and expr.name == "=":
        one, other = expr.arguments
        if isinstance(one, Column) and isinstance(other, Column) and one != other:
            is_sure = one.type == other.type and is_exact(one.type)
            return (column_sql(one), column_sql(other)) if is_sure else None
    return None


def classes_of(conditions: Iterable[Expr]) -> Classes:
    classes: dict[str, str] = {}
    for pair in filter(None, map(equated, conditions)):
        first, second = sorted(classes.setdefault(each, each) for each in pair)
        classes = {column: first if own == second else own for column, own in classes.items()}
    return classes


def type_of(expr: Expr, values: Bindings, evaluator: Evaluator) -> SqlType | None:
    if isinstance(expr, Column):
        return expr.type
    sql = values.sql(pieces_of(expr, column_sql))
    types = {column_sql(column): column.type for column in leaves(expr)}
    return evaluator.type_of(sql, types, values.params_of(sql))


def readable(
    expr: Expr, values: Bindings, name: Callable[[Column], str] = attrgetter("name")
) -> str:
    """For people, with fewer brackets and quotes than DuckDB is otherwise given."""

    def plain(part: Expr) -> Expr:
        if isinstance(part, ConstantExpr):
            return ConstantExpr((_LITERAL.sub(lambda m: m[1] or m[0], values.sql(part.pieces)),))
        if not isinstance(part, FunctionExpr):
            return part
        form = (_QUOTED_FUNCTION.sub(r"\1(", part.form[0]), *part.form[1:])
        if part.name in _LIKES and len(part.arguments) == 2:
            form = ("(", f" {_LIKES[part.name]} ", ")")
        arguments = tuple(map(plain, part.arguments))
        return FunctionExpr(
            part.name, form, tuple(map(_bare, arguments)) if is_aggregate(part) else arguments
        )

    return values.sql(pieces_of(_bare(plain(expr)), name))


def _bare(expr: Expr) -> Expr:
    if isinstance(expr, FunctionExpr) and expr.form[0] == "(" and expr.form[-1][-1] == ")":
        return FunctionExpr(expr.name, ("", *expr.form[1:-1], expr.form[-1][:-1]), expr.arguments)
    return expr
