"""Predicates: what a filter demands of a table's columns, before its constants have values.

A predicate is a tree of AND and OR over comparisons with constants. It has no NOT, which is pushed
down into the operators. What the planner does not understand becomes None, which every row
satisfies. So a predicate holds on every row that passes its filter, and maybe on more:

    filter                       predicate
    NOT (a < 5 OR b IS NULL)     a >= 5 AND b IS NOT NULL
    5 < a AND random() < 0.1     a > 5
    5 < a OR random() < 0.1      None
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from skipstone.plan.expr.constants import Bindings, ConstantExpr
from skipstone.plan.expr.expressions import (
    Expr,
    FunctionExpr,
    call,
    cast,
    columns_in,
    is_understood,
    propagates_null,
)

HOLDS = "HOLDS"
"""The operator for a filter that is just a boolean expression, as in `WHERE is_active`."""

AMONG = "AMONG"
"""Like IN, but NULL equals NULL. It only ever stands beside a comparison that implies it."""

IN_LIST = "IN LIST"
"""Like IN, with one operand, a parameter that is a list. Only a direct lookup has it."""

_FUNCTIONS = {
    "~~": "LIKE", "!~~": "NOT LIKE", "~~*": "ILIKE", "!~~*": "NOT ILIKE",
    "starts_with": "STARTS WITH", "ends_with": "ENDS WITH", "contains": "CONTAINS",
}  # fmt: skip
_OPPOSITES = {
    "=": "<>",
    "<": ">=",
    ">": "<=",
    "IS DISTINCT FROM": "IS NOT DISTINCT FROM",
    "IS NULL": "IS NOT NULL",
    **{each: f"NOT {each}" for each in ("IN", "BETWEEN", HOLDS)},
    **{each: f"NOT {each}" for each in _FUNCTIONS.values() if not each.startswith("NOT")},
}
_NEGATED = _OPPOSITES | {negated: positive for positive, negated in _OPPOSITES.items()}
_FUNCTION_OF = {operator: name for name, operator in _FUNCTIONS.items()}
_SYMMETRIC = ("=", "<>", "IS DISTINCT FROM", "IS NOT DISTINCT FROM")
SWAPPED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="} | {each: each for each in _SYMMETRIC}
"""For each operator, the one that means the same with its sides exchanged."""

NEVER_NULL = ("IS NULL", "IS NOT NULL", "IS DISTINCT FROM", "IS NOT DISTINCT FROM")
"""The operators whose result is always true or false."""


@dataclass(frozen=True)
class Comparison:
    """One comparison of an expression with constants, such as `lower(a) IN ('x', 'y')`.

    The `subject` is the expression, and is fully understood: it has no None in it.
    """

    subject: Expr
    operator: str
    operands: tuple[ConstantExpr, ...] = ()

    @property
    def negated(self) -> Comparison:
        """The comparison that is true where this one is false. Both are NULL on the same rows."""
        return replace(self, operator=_NEGATED[self.operator])


@dataclass(frozen=True)
class BooleanPredicate:
    """The AND of some predicates or, if `is_or`, their OR."""

    is_or: bool
    parts: tuple[Comparison | BooleanPredicate, ...]


Predicate = Comparison | BooleanPredicate


def combine_predicates(is_or: bool, parts: Sequence[Predicate | None]) -> Predicate | None:
    """Return the AND or the OR of the parts, of which None stands for "any row".

    So an AND drops its None parts, and an OR with such a part is None.
    """
    known = tuple(part for part in parts if part is not None)
    if not known or (is_or and len(known) < len(parts)):
        return None
    return known[0] if len(known) == 1 else BooleanPredicate(is_or, known)


def comparisons_in(predicate: Predicate | None) -> Iterator[Comparison]:
    """Yield every comparison in the predicate."""
    if isinstance(predicate, BooleanPredicate):
        for part in predicate.parts:
            yield from comparisons_in(part)
    elif predicate is not None:
        yield predicate


def conjuncts(predicate: Predicate | None) -> Iterator[Predicate]:
    """Yield the parts of the predicate that are joined by AND, at any depth."""
    if isinstance(predicate, BooleanPredicate) and not predicate.is_or:
        for part in predicate.parts:
            yield from conjuncts(part)
    elif predicate is not None:
        yield predicate


def project(predicate: Predicate, subject: Callable[[Comparison], Expr]) -> Predicate | None:
    """Return what the predicate implies once `subject` has given each comparison a new subject.

    A comparison for which `subject` returns None is dropped. Projected onto the table t,
    `(t.a = 1 AND u.b = 2) OR t.a = 3` is `a = 1 OR a = 3`.
    """
    if isinstance(predicate, BooleanPredicate):
        return combine_predicates(
            predicate.is_or, [project(part, subject) for part in predicate.parts]
        )
    new = subject(predicate)
    return replace(predicate, subject=new) if is_understood(new) else None


def may_accept_null(comparison: Comparison) -> bool:
    """Whether the comparison may be true on a row in which all its columns are NULL.

    `a IS NULL` and `coalesce(a, 0) = 0` may; `a * 2 = 4` cannot.
    """
    accepts = comparison.operator in (*NEVER_NULL, AMONG) and comparison.operator != "IS NOT NULL"
    return accepts or not propagates_null(comparison.subject)


def failure_of(predicate: Predicate | None, bindings: Bindings) -> Predicate | None:
    """Return a predicate that holds on every row where this one is false or NULL.

    This is more than the negation, since a filter also rejects the rows on which it is NULL:

        a < 5               a >= 5 OR a IS NULL
        a IS NULL           a IS NOT NULL
        a IN (1, NULL)      None, since a NULL constant can make it NULL on other rows too

    To stand for the rows that a filter rejects, the predicate must come from a filter that is fully
    understood. A conjunct that was dropped could reject further rows.
    """
    if isinstance(predicate, BooleanPredicate):
        return combine_predicates(
            not predicate.is_or, [failure_of(part, bindings) for part in predicate.parts]
        )
    if predicate is None or predicate.operator == AMONG:
        return None
    if predicate.operator in NEVER_NULL:
        return predicate.negated
    if any(each.text is None for each in bindings.constants(predicate.operands)):
        return None
    return BooleanPredicate(True, (predicate.negated, Comparison(predicate.subject, "IS NULL")))


def predicate_of(expr: Expr, negated: bool = False) -> Predicate | None:
    """Return what must hold of a row for `expr` to be true or, if `negated`, to be false.

    If the expression is fully understood, the predicate is sufficient as well as necessary.
    """
    if isinstance(expr, FunctionExpr) and expr.name == "NOT":
        return predicate_of(expr.arguments[0], not negated)
    if isinstance(expr, FunctionExpr) and expr.name in ("AND", "OR"):
        parts = [predicate_of(argument, negated) for argument in expr.arguments]
        return combine_predicates((expr.name == "OR") != negated, parts)
    if not is_understood(expr):
        return None
    comparison = (_comparison(expr) if isinstance(expr, FunctionExpr) else None) or Comparison(
        expr, HOLDS
    )
    return (
        comparison.negated
        if negated
        else combine_predicates(False, [comparison, *_by_member(expr)])
    )


def _by_member(expr: Expr) -> Iterator[Comparison]:
    """Yield what a comparison of rows implies for each member.

    `(a, b) IN ((1, 2), (3, 4))` implies `a AMONG (1, 3)` and `b AMONG (2, 4)`.
    """
    rows = expr.arguments if isinstance(expr, FunctionExpr) and expr.name in ("=", "IN") else ()
    members = [row.arguments for row in rows if isinstance(row, FunctionExpr) and row.name == "row"]
    if len(members) == len(rows) and len(set(map(len, members))) == 1:
        for subject, *others in zip(*members, strict=True):
            operands = tuple(each for each in others if isinstance(each, ConstantExpr))
            if columns_in(subject) and len(operands) == len(others):
                yield Comparison(subject, AMONG, operands)


def _comparison(expr: FunctionExpr) -> Comparison | None:
    """Return the call as a comparison with its constants on the right, or None if it is none."""
    operator, arguments = _FUNCTIONS.get(expr.name, expr.name), expr.arguments
    if operator not in _NEGATED or (expr.name in _FUNCTIONS and len(arguments) != 2):
        return None
    if operator in SWAPPED and isinstance(arguments[0], ConstantExpr):
        operator, arguments = SWAPPED[operator], arguments[::-1]
    operands = tuple(each for each in arguments[1:] if isinstance(each, ConstantExpr))
    is_comparison = len(operands) == len(arguments) - 1 and columns_in(arguments[0])
    return Comparison(arguments[0], operator, operands) if is_comparison else None


def expr_of(predicate: Predicate) -> FunctionExpr:
    """Return the predicate as an expression, which can be printed as SQL."""
    if isinstance(predicate, BooleanPredicate):
        return call("OR" if predicate.is_or else "AND", list(map(expr_of, predicate.parts)))
    operator = predicate.operator
    if operator == HOLDS:
        return cast(predicate.subject, "BOOLEAN")
    if operator == AMONG:
        comparisons = [replace(predicate, operator="IN"), Comparison(predicate.subject, "IS NULL")]
        return call("OR", list(map(expr_of, comparisons)))
    if operator.startswith("NOT "):
        return call("NOT", [expr_of(predicate.negated)])
    return call(_FUNCTION_OF.get(operator, operator), [predicate.subject, *predicate.operands])
