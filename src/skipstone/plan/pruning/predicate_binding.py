"""Binds a predicate to the constants of one execution, which gives a pruning condition.

A predicate is what a filter demands of one table's columns, with holes for its constants. A pruning
condition is the same demand in a form that min/max statistics and summaries can test. It holds on
every row on which the predicate is true, and maybe on more. None is the condition that rules
nothing out.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from skipstone.model.schema.definitions import Column, Index
from skipstone.model.state.cube import CubeSet
from skipstone.model.values.sort_keys import sort_key_codec
from skipstone.plan.expr.constants import Bindings
from skipstone.plan.expr.expressions import (
    CASE,
    COALESCE,
    Expr,
    FunctionExpr,
    call,
    cast,
    columns_in,
    reads_clock,
    replaced,
    subexpressions,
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
    TEXT_OPERATORS,
    PrunableField,
    bind_comparison,
    bind_substrings,
    bind_unordered,
)
from skipstone.plan.pruning.prunable_fields import Evaluator, FieldResolver
from skipstone.plan.pruning.pruning_predicates import (
    MATCHES_NOTHING,
    PruningCondition,
    all_of,
    any_of,
)

_MAX_BRANCHES = 64


class PredicateBinder:
    """Turns predicates on one table into pruning conditions, for one execution of a query.

    A comparison may give several conditions, all of which hold. `lower(s) LIKE 'ab%'` gives a range
    for an index on `lower(s)`, and a substring for a summary of `s`.

    Args:
        cubes: The table's own cubes.
        indexes: The table's indexes, whose stored expressions can be pruned by.
    """

    def __init__(
        self, cubes: CubeSet, indexes: Sequence[Index], bindings: Bindings, evaluator: Evaluator
    ) -> None:
        computed = [each for index in indexes for each in index.expression_keys]
        self.fields = FieldResolver(cubes, computed, bindings, evaluator)
        self._indexes = indexes
        self._bindings = bindings
        self._evaluator = evaluator
        self._branches_left = _MAX_BRANCHES

    def bind(self, predicate: Predicate | None) -> PruningCondition | None:
        """Return a condition that holds on every row on which the predicate is true."""
        if isinstance(predicate, BooleanPredicate):
            parts = [self.bind(part) for part in predicate.parts]
            return any_of(parts) if predicate.is_or else all_of(parts)
        if predicate is None:
            return None
        subject = predicate.subject
        if isinstance(subject, Column):
            return self._bind_field(PrunableField(subject.id, subject.type), predicate)
        if not columns_in(subject):
            return self._bind_constant(predicate)
        known = [self._bind_field(field, predicate) for field in self.fields.fields_for(subject)]
        return all_of([*known, self._bind_lowercased(predicate), self._bind_branches(predicate)])

    def bind_failure(self, predicate: Predicate | None) -> PruningCondition | None:
        """Return a condition that holds on every row on which the predicate is false or NULL.

        So in a block that cannot match that condition, every row passes the predicate.
        """
        return self.bind(failure_of(predicate, self._bindings))

    def _bind_field(self, field: PrunableField, comparison: Comparison) -> PruningCondition | None:
        binary_text = self._evaluator.expr_settings.binary_text
        found = bind_comparison(field, comparison, self._bindings, binary_text)
        if found is None and binary_text and sort_key_codec(field.type) is None:
            keys = (key for index in self._indexes if index.is_summary for key in index.keys)
            if any(key.column_id == field.id for key in keys):
                return bind_unordered(field, comparison, self._bindings)
        return found

    def _bind_constant(self, comparison: Comparison) -> PruningCondition | None:
        """Bind a comparison that reads no column, such as `1 = 0`: it passes all rows or none."""
        expr = expr_of(comparison)
        if reads_clock(expr):
            return None
        sql = self.fields.sql(expr)
        return (
            None
            if self._evaluator.may_hold(sql, self._bindings.params_of(sql))
            else MATCHES_NOTHING
        )

    def _bind_lowercased(self, comparison: Comparison) -> PruningCondition | None:
        """Bind a text comparison of `lower(x)`: x has the same substrings, in some letter case."""
        subject = comparison.subject
        if not (
            isinstance(subject, FunctionExpr) and subject.name == "lower" and subject.arguments
        ):
            return None
        if (
            comparison.operator not in TEXT_OPERATORS
            or not self._evaluator.expr_settings.binary_text
        ):
            return None
        fields = (
            each
            for each in self.fields.fields_for(subject.arguments[0])
            if sort_key_codec(each.type)
        )
        return all_of(bind_substrings(field.id, comparison, self._bindings) for field in fields)

    def _bind_branches(self, comparison: Comparison) -> PruningCondition | None:
        """Bind a comparison of a CASE or a COALESCE, as an OR over its branches.

        A branch applies where its condition is true, and each earlier one is false or NULL:

            CASE WHEN a < 0 THEN b ELSE c END = 7
            (a < 0 AND b = 7) OR ((a >= 0 OR a IS NULL) AND c = 7)
        """
        calls = (
            part for part in subexpressions(comparison.subject) if isinstance(part, FunctionExpr)
        )
        choice = next((each for each in calls if each.name in (CASE, COALESCE)), None)
        if choice is None or self._branches_left <= 0 or reads_clock(choice):
            return None
        type_ = self.fields.type_of(choice)
        if type_ is None or type_.collation or sort_key_codec(type_) is None:
            return None
        branches: list[PruningCondition | None] = []
        earlier: list[PruningCondition | None] = []
        for when, value in _branches(choice):
            self._branches_left -= 1
            subject = replaced(comparison.subject, choice, cast(value, type_.text))
            on_value = self.bind(replace(comparison, subject=subject))
            branches.append(all_of([*earlier, self.bind(predicate_of(when)), on_value]))
            earlier.append(self.bind_failure(predicate_of(when)))
        return any_of(branches)


def _branches(choice: FunctionExpr) -> Iterator[tuple[Expr, Expr]]:
    """Yield the condition and the value of each branch. The last one's condition is None."""
    *arguments, last = choice.arguments
    if choice.name == CASE:
        yield from zip(arguments[::2], arguments[1::2], strict=True)
    else:
        yield from ((call("IS NOT NULL", [each]), each) for each in arguments)
    yield None, last
