"""Rollups: computes a query's aggregate from the partial aggregates that a view has stored.

A materialized view that groups stores, for each group, aggregates that can be combined over several
groups: the *partial aggregates*. They are in its hidden *backing table*. Below, x is an expression
that the view aggregates, and k is one of its group keys:

    the query wants             from the view's groups
    count(*), count(x)          the sum of the stored counts, or 0 if there is no group
    sum(x)                      the sum of the stored sums
    min(x), max(x)              the min or max of the stored ones
    avg(x)                      the sum of the sums, divided by the sum of the counts
    count(k)                    the sum of the stored count(*), where k is not NULL
    min(k), count(DISTINCT k)   the same aggregate, of the stored k
    sum(x) FILTER (k = 1)       the sum of the stored sums, where k = 1. So with CASE, and others
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from skipstone.model.values.sort_keys import decimal_size
from skipstone.plan.analysis.query_blocks import (
    AVG,
    COUNT,
    COUNT_STAR,
    DISTINCT,
    MAX,
    MIN,
    SUM,
    aggregate,
)
from skipstone.plan.expr.constants import Bindings, ConstantExpr
from skipstone.plan.expr.expressions import CASE, Expr, FunctionExpr, call, cast
from skipstone.plan.matviews.canonical_form import Canonicalizer, readable
from skipstone.plan.matviews.storage_plan import PartialAggregate, ViewStoragePlan

ROLLUP = "ROLLUP"
"""The name of a call that combines a partial aggregate over several stored rows."""

_ValueOf = Callable[[Expr], Expr]
"""Returns what a group adds to a rollup, given the column of the partial aggregate."""


class MismatchError(Exception):
    """The view cannot answer the query. The message says why, and calls the view "it"."""


class ConditionalAggregate(NamedTuple):
    """An aggregate of `CASE WHEN condition THEN x ELSE otherwise END`. `plain` is that of x."""

    plain: FunctionExpr
    condition: Expr
    otherwise: ConstantExpr


def as_conditional(expr: FunctionExpr, bindings: Bindings) -> ConditionalAggregate | None:
    """Return the parts of an aggregate that leaves out the rows which fail a condition."""
    case = expr.arguments[0] if expr.arguments and not expr.name.endswith(DISTINCT) else None
    if not (isinstance(case, FunctionExpr) and case.name == CASE and len(case.arguments) == 3):
        return None
    condition, value, otherwise = case.arguments
    neutral = ("NULL", "0") if expr.name == SUM else ("NULL",)
    if not (isinstance(otherwise, ConstantExpr) and readable(otherwise, bindings) in neutral):
        return None
    return ConditionalAggregate(aggregate(expr.name, value), condition, otherwise)


class Rollups:
    """Rewrites the aggregates of one query block to read one view's backing table.

    Args:
        rewrite_row: Rewrites an expression of one row to read the backing table.

    Attributes:
        need_extremes: Whether any aggregate so far reads a partial one that cannot be subtracted
            from: a min, a max or a sum of floats.
        are_all_stored: Whether all aggregates so far are made of partial aggregates alone.
    """

    def __init__(
        self,
        storage_plan: ViewStoragePlan,
        canonical: Canonicalizer,
        rewrite_row: Callable[[Expr], Expr],
        bindings: Bindings,
    ) -> None:
        self.need_extremes = False
        self.are_all_stored = True
        self._storage_plan = storage_plan
        self._canonical = canonical
        self._rewrite_row = rewrite_row
        self._bindings = bindings

    def roll_up(self, expr: FunctionExpr) -> Expr:
        """Return the aggregate over the backing table, with the type that it has over the tables.

        Raises:
            MismatchError: If the view does not store what the aggregate needs.
        """
        name, is_grouped = expr.name, bool(self._storage_plan.partials_by_expr)
        is_stored = self._canonical(expr) in self._storage_plan.partials_by_expr
        # DISTINCT, min and max ignore how often a value occurs, so group keys can stand for rows.
        if not is_grouped or name.endswith(DISTINCT) or (name in (MIN, MAX) and not is_stored):
            self.are_all_stored = False
            try:
                return FunctionExpr(
                    name, expr.syntax, tuple(map(self._rewrite_row, expr.arguments))
                )
            except MismatchError:
                if not is_grouped:
                    raise
        if name == COUNT and not is_stored:
            with suppress(MismatchError):
                return self._count_of_key(self._rewrite_row(expr.arguments[0]))
        try:
            return self._combine(expr, lambda column: column)
        except MismatchError:
            if conditional := as_conditional(expr, self._bindings):
                with suppress(MismatchError):
                    return self._combine_some(conditional)
            raise

    def _combine(self, expr: FunctionExpr, value_of: _ValueOf) -> Expr:
        if expr.name == AVG:
            return self._mean(expr, value_of)
        partial = self._partial(expr, expr)
        rolled = _rolled(partial, value_of)
        if expr.name == COUNT:
            return FunctionExpr("COUNTED", ("CAST(coalesce(", ", 0) AS BIGINT)"), (rolled,))
        return cast(rolled, partial.type.text) if expr.name == SUM else rolled

    def _combine_some(self, conditional: ConditionalAggregate) -> Expr:
        """Combine the groups that meet a condition on the group keys."""
        plain, condition, otherwise = conditional
        test = self._rewrite_row(condition)
        self.are_all_stored = False
        return self._combine(plain, lambda column: call(CASE, [test, column, otherwise]))

    def _count_of_key(self, key: Expr) -> Expr:
        self.are_all_stored = False
        syntax = "CAST(coalesce(sum(", ") FILTER (", " IS NOT NULL), 0) AS BIGINT)"
        return FunctionExpr("COUNTED", syntax, (self._partial(COUNT_STAR, COUNT_STAR).column, key))

    def _mean(self, expr: FunctionExpr, value_of: _ValueOf) -> Expr:
        """Return avg as DuckDB computes it, dividing the unscaled sum so as to round only once.

        For a DECIMAL(9,2) with the sum 12.34 and the count 4, that is 1234 / (4 * 1e2).
        """
        total, count = (self._partial(aggregate(n, expr.arguments[0]), expr) for n in (SUM, COUNT))
        scale = decimal_size(total.type.text)[1] if total.type.id == "decimal" else 0
        digits = ("replace(CAST(", " AS VARCHAR), '.', '')") if scale else ("", "")
        syntax = (
            f"(CAST({digits[0]}",
            f"{digits[1]} AS DOUBLE) / (CAST(",
            f" AS DOUBLE) * 1e{scale}))",
        )
        return FunctionExpr("MEAN", syntax, (_rolled(total, value_of), _rolled(count, value_of)))

    def _partial(self, expr: FunctionExpr, wanted: FunctionExpr) -> PartialAggregate:
        """Return the stored aggregate `expr`, which the query's aggregate `wanted` needs."""
        if (partial := self._storage_plan.partials_by_expr.get(self._canonical(expr))) is None:
            raise MismatchError(f"it does not keep {readable(wanted, self._bindings)}")
        self.need_extremes |= not partial.can_subtract
        return partial


def _rolled(partial: PartialAggregate, value_of: _ValueOf) -> FunctionExpr:
    function = partial.expr.name.lower() if partial.expr.name in (MIN, MAX) else "sum"
    return FunctionExpr(ROLLUP, (f"{function}(", ")"), (value_of(partial.column),))


def unrolled(expr: Expr) -> Expr:
    """Return the expression with each rollup replaced by its column, for groups of one row."""
    if not isinstance(expr, FunctionExpr):
        return expr
    if expr.name == ROLLUP:
        return expr.arguments[0]
    return FunctionExpr(expr.name, expr.syntax, tuple(map(unrolled, expr.arguments)))
