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
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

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
from skipstone.plan.expr.expressions import Expr, FunctionExpr, cast
from skipstone.plan.matviews.canonical_form import Canonicalizer
from skipstone.plan.matviews.storage_plan import PartialAggregate, ViewStoragePlan

ROLLUP = "ROLLUP"
"""The name of a call that combines a partial aggregate over several stored rows."""


class MismatchError(Exception):
    """The view cannot answer the query. The message says why, and calls the view "it"."""


class Rollups:
    """Rewrites the aggregates of one query block to read one view's backing table.

    Args:
        rewrite_row: Rewrites an expression of one row to read the backing table.
        text: Returns an expression's SQL, for a message.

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
        text: Callable[[Expr], str],
    ) -> None:
        self.need_extremes = False
        self.are_all_stored = True
        self._storage_plan = storage_plan
        self._canonical = canonical
        self._rewrite_row = rewrite_row
        self._text = text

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
        if name == AVG:
            return self._mean(expr)
        partial = self._partial(expr, expr)
        if name == COUNT:
            return FunctionExpr(
                "COUNTED", ("CAST(coalesce(", ", 0) AS BIGINT)"), (_rolled(partial),)
            )
        return cast(_rolled(partial), partial.type.text) if name == SUM else _rolled(partial)

    def _count_of_key(self, key: Expr) -> Expr:
        self.are_all_stored = False
        syntax = "CAST(coalesce(sum(", ") FILTER (", " IS NOT NULL), 0) AS BIGINT)"
        return FunctionExpr("COUNTED", syntax, (self._partial(COUNT_STAR, COUNT_STAR).column, key))

    def _mean(self, expr: FunctionExpr) -> Expr:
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
        return FunctionExpr("MEAN", syntax, (_rolled(total), _rolled(count)))

    def _partial(self, expr: FunctionExpr, wanted: FunctionExpr) -> PartialAggregate:
        """Return the stored aggregate `expr`, which the query's aggregate `wanted` needs."""
        if (partial := self._storage_plan.partials_by_expr.get(self._canonical(expr))) is None:
            raise MismatchError(f"it does not keep {self._text(wanted)}")
        self.need_extremes |= not partial.can_subtract
        return partial


def _rolled(partial: PartialAggregate) -> FunctionExpr:
    function = partial.expr.name.lower() if partial.expr.name in (MIN, MAX) else "sum"
    return FunctionExpr(ROLLUP, (f"{function}(", ")"), (partial.column,))


def unrolled(expr: Expr) -> Expr:
    """Return the expression with each rollup replaced by its column, for groups of one row."""
    if not isinstance(expr, FunctionExpr):
        return expr
    if expr.name == ROLLUP:
        return expr.arguments[0]
    return FunctionExpr(expr.name, expr.syntax, tuple(map(unrolled, expr.arguments)))
