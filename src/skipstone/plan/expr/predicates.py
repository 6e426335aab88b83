"""Predicates: what a filter demands of a table's columns, before its constants are known.

`predicate_of` finds them in a term, once for each shape of query. Whatever it does not understand
becomes None, which every row satisfies.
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
    is_whole,
    keeps_null,
    leaves,
)

HOLDS = "HOLDS"
"""The operator of a test that is just its subject."""

AMONG = "AMONG"
"""As IN, but a NULL equals a NULL. It only ever adds to a test that says as much."""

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
_NEGATED = _OPPOSITES | {negated: plain for plain, negated in _OPPOSITES.items()}
_FUNCTION_OF = {operator: name for name, operator in _FUNCTIONS.items()}
_SYMMETRIC = ("=", "<>", "IS DISTINCT FROM", "IS NOT DISTINCT FROM")
SWAPPED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="} | {each: each for each in _SYMMETRIC}
NEVER_NULL = ("IS NULL", "IS NOT NULL", "IS DISTINCT FROM", "IS NOT DISTINCT FROM")


@dataclass(frozen=True)
class Comparison:
    """`subject operator operands`. The subject is a whole term."""

    subject: Expr
    operator: str
    operands: tuple[ConstantExpr, ...] = ()

    @property
    def negated(self) -> Comparison:
        return replace(self, operator=_NEGATED[self.operator])


@dataclass(frozen=True)
class BooleanPredicate:
    """All of the parts hold or, if `is_or`, at least one."""

    is_or: bool
    parts: tuple[Comparison | BooleanPredicate, ...]


Predicate = Comparison | BooleanPredicate


def group(is_or: bool, parts: Sequence[Predicate | None]) -> Predicate | None:
    known = tuple(part for part in parts if part is not None)
    if not known or (is_or and len(known) < len(parts)):
        return None
    return known[0] if len(known) == 1 else BooleanPredicate(is_or, known)


def tests_in(predicate: Predicate | None) -> Iterator[Comparison]:
    if isinstance(predicate, BooleanPredicate):
        for part in predicate.parts:
            yield from tests_in(part)
    elif predicate is not None:
        yield predicate


def conjuncts(predicate: Predicate | None) -> Iterator[Predicate]:
    if isinstance(predicate, BooleanPredicate) and not predicate.is_or:
        for part in predicate.parts:
            yield from conjuncts(part)
    elif predicate is not None:
        yield predicate


def project(predicate: Predicate, subject: Callable[[Comparison], Expr]) -> Predicate | None:
    """What the predicate implies for the tests to which `subject` gives a new subject."""
    if isinstance(predicate, BooleanPredicate):
        return group(predicate.is_or, [project(part, subject) for part in predicate.parts])
    new = subject(predicate)
    return replace(predicate, subject=new) if is_whole(new) else None


def may_accept_null(test: Comparison) -> bool:
    """Whether it may hold where all its columns are NULL."""
    accepts = test.operator in (*NEVER_NULL, AMONG) and test.operator != "IS NOT NULL"
    return accepts or not keeps_null(test.subject)


def failure_of(predicate: Predicate | None, values: Bindings) -> Predicate | None:
    """What holds where it is false, or NULL."""
    if isinstance(predicate, BooleanPredicate):
        return group(not predicate.is_or, [failure_of(part, values) for part in predicate.parts])
    if predicate is None or predicate.operator == AMONG:
        return None
    if predicate.operator in NEVER_NULL:
        return predicate.negated
    if any(each.text is None for each in values.constants(predicate.operands)):
        return None
    return BooleanPredicate(True, (predicate.negated, Comparison(predicate.subject, "IS NULL")))


def predicate_of(expr: Expr, negated: bool = False) -> Predicate | None:
    """What must hold of a row for the term to be true or, if `negated`, false.

    For a whole term, that is also enough.
    """
    if isinstance(expr, FunctionExpr) and expr.name == "NOT":
        return predicate_of(expr.arguments[0], not negated)
    if isinstance(expr, FunctionExpr) and expr.name in ("AND", "OR"):
        parts = [predicate_of(argument, negated) for argument in expr.arguments]
        return group((expr.name == "OR") != negated, parts)
    if not is_whole(expr):
        return None
    test = (_comparison(expr) if isinstance(expr, FunctionExpr) else None) or Comparison(
        expr, HOLDS
    )
    return test.negated if negated else group(False, [test, *_by_member(expr)])


def _by_member(expr: Expr) -> Iterator[Comparison]:
    """`(a, b) IN ((1, 2), (3, 4))` implies that a is among 1 and 3, and b among 2 and 4."""
    rows = expr.arguments if isinstance(expr, FunctionExpr) and expr.name in ("=", "IN") else ()
    members = [row.arguments for row in rows if isinstance(row, FunctionExpr) and row.name == "row"]
    if len(members) == len(rows) and len(set(map(len, members))) == 1:
        for subject, *others in zip(*members, strict=True):
            operands = tuple(each for each in others if isinstance(each, ConstantExpr))
            if leaves(subject) and len(operands) == len(others):
                yield Comparison(subject, AMONG, operands)


def _comparison(expr: FunctionExpr) -> Comparison | None:
    operator, arguments = _FUNCTIONS.get(expr.name, expr.name), expr.arguments
    if operator not in _NEGATED or (expr.name in _FUNCTIONS and len(arguments) != 2):
        return None
    if operator in SWAPPED and isinstance(arguments[0], ConstantExpr):
        operator, arguments = SWAPPED[operator], arguments[::-1]
    operands = tuple(each for each in arguments[1:] if isinstance(each, ConstantExpr))
    is_test = len(operands) == len(arguments) - 1 and leaves(arguments[0])
    return Comparison(arguments[0], operator, operands) if is_test else None


def expr_of(predicate: Predicate) -> FunctionExpr:
    if isinstance(predicate, BooleanPredicate):
        return call("OR" if predicate.is_or else "AND", list(map(expr_of, predicate.parts)))
    operator = predicate.operator
    if operator == HOLDS:
        return cast(predicate.subject, "BOOLEAN")
    if operator == AMONG:
        tests = [replace(predicate, operator="IN"), Comparison(predicate.subject, "IS NULL")]
        return call("OR", list(map(expr_of, tests)))
    if operator.startswith("NOT "):
        return call("NOT", [expr_of(predicate.negated)])
    return call(_FUNCTION_OF.get(operator, operator), [predicate.subject, *predicate.operands])
