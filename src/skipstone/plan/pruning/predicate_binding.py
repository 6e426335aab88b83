"""Turns a predicate and the values of one run into a condition on keys."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from skipstone.model.schema.definitions import Column, Index
from skipstone.model.state.cube import CubeSet
from skipstone.model.values.sort_keys import key_space
from skipstone.plan.expr.constants import Bindings
from skipstone.plan.expr.expressions import (
    CASE,
    COALESCE,
    Expr,
    FunctionExpr,
    call,
    cast,
    leaves,
    parts_of,
    reads_clock,
    replaced,
)
from skipstone.plan.expr.predicates import (
    BooleanPredicate,
    Comparison,
    Predicate,
    expr_of,
    failure_of,
    predicate_of,
)
from skipstone.plan.pruning.comparisons import (
    TEXT_TESTS,
    PrunableField,
    compare,
    compare_unordered,
    mentions,
)
from skipstone.plan.pruning.prunable_fields import Evaluator, Fields
from skipstone.plan.pruning.pruning_predicates import NOTHING, PruningCondition, all_of, any_of

_MAX_BRANCHES = 64


class Binder:
    """For one table, whose own cubes and indexes these are."""

    def __init__(
        self, cubes: CubeSet, indexes: Sequence[Index], values: Bindings, evaluator: Evaluator
    ) -> None:
        computed = [each for index in indexes for each in index.computed]
        self.fields = Fields(cubes, computed, values, evaluator)
        self._indexes = indexes
        self._values = values
        self._evaluator = evaluator
        self._branches_left = _MAX_BRANCHES

    def bind(self, predicate: Predicate | None) -> PruningCondition | None:
        """It holds for every row on which the predicate is true."""
        if isinstance(predicate, BooleanPredicate):
            parts = [self.bind(part) for part in predicate.parts]
            return any_of(parts) if predicate.is_or else all_of(parts)
        if predicate is None:
            return None
        subject = predicate.subject
        if isinstance(subject, Column):
            return self._compare(PrunableField(subject.id, subject.type), predicate)
        if not leaves(subject):
            return self._constant(predicate)
        known = [self._compare(field, predicate) for field in self.fields.of(subject)]
        return all_of([*known, self._in_any_case(predicate), self._by_branch(predicate)])

    def bind_failure(self, predicate: Predicate | None) -> PruningCondition | None:
        """It holds for every row on which the predicate is false, or NULL."""
        return self.bind(failure_of(predicate, self._values))

    def _compare(self, field: PrunableField, test: Comparison) -> PruningCondition | None:
        binary_text = self._evaluator.expr_settings.binary_text
        found = compare(field, test, self._values, binary_text)
        if found is None and binary_text and key_space(field.type) is None:
            keys = (key for index in self._indexes if index.is_summary for key in index.keys)
            if any(key.column_id == field.id for key in keys):
                return compare_unordered(field, test, self._values)
        return found

    def _constant(self, test: Comparison) -> PruningCondition | None:
        expr = expr_of(test)
        if reads_clock(expr):
            return None
        sql = self.fields.sql(expr)
        return None if self._evaluator.may_hold(sql, self._values.params_of(sql)) else NOTHING

    def _in_any_case(self, test: Comparison) -> PruningCondition | None:
        """What lower(x) mentions, x mentions in some letter case."""
        subject = test.subject
        if not (
            isinstance(subject, FunctionExpr) and subject.name == "lower" and subject.arguments
        ):
            return None
        if test.operator not in TEXT_TESTS or not self._evaluator.expr_settings.binary_text:
            return None
        fields = (each for each in self.fields.of(subject.arguments[0]) if key_space(each.type))
        return all_of(mentions(field.id, test, self._values) for field in fields)

    def _by_branch(self, test: Comparison) -> PruningCondition | None:
        """A test of a CASE holds where a branch is taken, and the test holds of its value."""
        calls = (part for part in parts_of(test.subject) if isinstance(part, FunctionExpr))
        choice = next((each for each in calls if each.name in (CASE, COALESCE)), None)
        if choice is None or self._branches_left <= 0 or reads_clock(choice):
            return None
        type_ = self.fields.type_of(choice)
        if type_ is None or type_.collation or key_space(type_) is None:
            return None
        branches: list[PruningCondition | None] = []
        earlier: list[PruningCondition | None] = []
        for when, value in _branches(choice):
            self._branches_left -= 1
            subject = replaced(test.subject, choice, cast(value, type_.text))
            own = self.bind(replace(test, subject=subject))
            branches.append(all_of([*earlier, self.bind(predicate_of(when)), own]))
            earlier.append(self.bind_failure(predicate_of(when)))
        return any_of(branches)


def _branches(choice: FunctionExpr) -> Iterator[tuple[Expr, Expr]]:
    """Each one's condition, which is None for the last, and its value."""
    *arguments, last = choice.arguments
    if choice.name == CASE:
        yield from zip(arguments[::2], arguments[1::2], strict=True)
    else:
        yield from ((call("IS NOT NULL", [each]), each) for each in arguments)
    yield None, last
