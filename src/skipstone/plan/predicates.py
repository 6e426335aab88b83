"""Predicates: what a filter demands of a table's columns, before its constants are known.

`read_predicate` finds them in a syntax tree, once for each shape of query. Whatever it does not
understand becomes None, which every row satisfies.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from skipstone.model.names import Name, fold
from skipstone.plan.literals import Node
from skipstone.plan.operands import Operand, call_arguments

Subject = TypeVar("Subject")
Other = TypeVar("Other")

_COMPARISONS = {
    "COMPARE_EQUAL": "=",
    "COMPARE_NOTEQUAL": "<>",
    "COMPARE_LESSTHAN": "<",
    "COMPARE_LESSTHANOREQUALTO": "<=",
    "COMPARE_GREATERTHAN": ">",
    "COMPARE_GREATERTHANOREQUALTO": ">=",
    "COMPARE_DISTINCT_FROM": "IS DISTINCT FROM",
    "COMPARE_NOT_DISTINCT_FROM": "IS NOT DISTINCT FROM",
}
_OPERATORS = {
    "COMPARE_IN": "IN",
    "COMPARE_NOT_IN": "NOT IN",
    "OPERATOR_IS_NULL": "IS NULL",
    "OPERATOR_IS_NOT_NULL": "IS NOT NULL",
}
_FUNCTIONS = {
    "~~": "LIKE",
    "!~~": "NOT LIKE",
    **dict.fromkeys(("^@", "starts_with", "prefix"), "STARTS WITH"),
}
_SWAPPED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_OPPOSITES = {
    "=": "<>",
    "<": ">=",
    ">": "<=",
    "IS DISTINCT FROM": "IS NOT DISTINCT FROM",
    "IS NULL": "IS NOT NULL",
    **{each: f"NOT {each}" for each in ("IN", "BETWEEN", "LIKE", "STARTS WITH")},
}
_NEGATED = _OPPOSITES | {negated: plain for plain, negated in _OPPOSITES.items()}
_TRUE_OF_NULL = ("IS NULL", "IS DISTINCT FROM", "IS NOT DISTINCT FROM")
_TRUE = Operand(("true",), plain="true")


@dataclass(frozen=True)
class Test(Generic[Subject]):
    """`subject operator operands`, where the subject is a column's name, or the column."""

    subject: Subject
    operator: str
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class Group(Generic[Subject]):
    """All of the parts hold or, if `is_or`, at least one."""

    is_or: bool
    parts: tuple[Test[Subject] | Group[Subject], ...]


Predicate = Test[Subject] | Group[Subject]


def group(is_or: bool, parts: Sequence[Predicate[Subject] | None]) -> Predicate[Subject] | None:
    known = tuple(part for part in parts if part is not None)
    if not known or (is_or and len(known) < len(parts)):
        return None
    return known[0] if len(known) == 1 else Group(is_or, known)


def tests_in(predicate: Predicate[Subject] | None) -> Iterator[Test[Subject]]:
    if isinstance(predicate, Group):
        for part in predicate.parts:
            yield from tests_in(part)
    elif predicate is not None:
        yield predicate


def project(
    predicate: Predicate[Subject], subject: Callable[[Test[Subject]], Other | None]
) -> Predicate[Other] | None:
    """What the predicate implies for the tests to which `subject` gives a new subject."""
    if isinstance(predicate, Group):
        return group(predicate.is_or, [project(part, subject) for part in predicate.parts])
    new = subject(predicate)
    return None if new is None else Test(new, predicate.operator, predicate.operands)


def may_accept_null(test: Test[Subject]) -> bool:
    return test.operator in _TRUE_OF_NULL


def read_predicate(
    node: Node, operand: Callable[[Node], Operand | None], negated: bool = False
) -> Predicate[Name] | None:
    """What must hold of a row for the expression to be true or, if `negated`, false."""

    def test(column: Node, operator: str, others: Sequence[Node]) -> Test[Name] | None:
        if column["class"] != "COLUMN_REF":
            return None
        operands = tuple(found for other in others if (found := operand(other)))
        if len(operands) < len(others):
            return None
        name = tuple(map(fold, column["column_names"]))
        return Test(name, _NEGATED[operator] if negated else operator, operands)

    kind = node["type"]
    if kind == "OPERATOR_NOT":
        return read_predicate(node["children"][0], operand, not negated)
    if node["class"] == "CONJUNCTION":
        parts = [read_predicate(child, operand, negated) for child in node["children"]]
        return group((kind == "CONJUNCTION_OR") != negated, parts)
    if node["class"] == "COMPARISON" and kind in _COMPARISONS:
        left, operator, right = node["left"], _COMPARISONS[kind], node["right"]
        return test(left, operator, [right]) or test(
            right, _SWAPPED.get(operator, operator), [left]
        )
    if node["class"] == "OPERATOR" and kind in _OPERATORS:
        return test(node["children"][0], _OPERATORS[kind], node["children"][1:])
    if kind == "COMPARE_BETWEEN":
        return test(node["input"], "BETWEEN", [node["lower"], node["upper"]])
    if kind == "COLUMN_REF":
        return Test(tuple(map(fold, node["column_names"])), "<>" if negated else "=", (_TRUE,))
    if kind == "FUNCTION" and (name := fold(node["function_name"])) in _FUNCTIONS:
        arguments = call_arguments(node) or []
        return test(arguments[0], _FUNCTIONS[name], arguments[1:]) if len(arguments) == 2 else None
    return None
