"""An aggregate of a query's rows, from those that a view has stored for each of its groups."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from skipstone.model.values.sort_keys import decimal_size
from skipstone.plan.analysis.query_blocks import (
    AVG,
    COUNT,
    DISTINCT,
    MAX,
    MIN,
    ROWS,
    SUM,
    aggregate,
)
from skipstone.plan.expr.expressions import Expr, FunctionExpr, cast
from skipstone.plan.matviews.canonical_form import Canonicalizer
from skipstone.plan.matviews.storage_plan import PartialAggregate, ViewStoragePlan

ROLLUP = "ROLLUP"
"""The name of a call that is its argument where each group has only one row."""


class MismatchError(Exception):
    """Its text is a clause about the view, which is "it"."""


class Rollups:
    """`of_row` gives a term of the store's columns. They `are_plain` if all are of partials."""

    def __init__(
        self,
        storage_plan: ViewStoragePlan,
        spell: Canonicalizer,
        of_row: Callable[[Expr], Expr],
        text: Callable[[Expr], str],
    ) -> None:
        self.need_extremes = False
        self.are_plain = True
        self._storage_plan = storage_plan
        self._spell = spell
        self._of_row = of_row
        self._text = text

    def of(self, expr: FunctionExpr) -> Expr:
        """With the type that it has over the tables."""
        name, is_grouped = expr.name, bool(self._storage_plan.totals)
        is_stored = self._spell(expr) in self._storage_plan.totals
        # These do not depend on how often a value comes.
        if not is_grouped or name.endswith(DISTINCT) or (name in (MIN, MAX) and not is_stored):
            self.are_plain = False
            try:
                return FunctionExpr(name, expr.form, tuple(map(self._of_row, expr.arguments)))
            except MismatchError:
                if not is_grouped:
                    raise
        if name == COUNT and not is_stored:
            with suppress(MismatchError):
                return self._count_of_key(self._of_row(expr.arguments[0]))
        if name == AVG:
            return self._mean(expr)
        partial = self._partial(expr, expr)
        if name == COUNT:
            return FunctionExpr(
                "COUNTED", ("CAST(coalesce(", ", 0) AS BIGINT)"), (_rolled(partial),)
            )
        return cast(_rolled(partial), partial.type.text) if name == SUM else _rolled(partial)

    def _count_of_key(self, key: Expr) -> Expr:
        self.are_plain = False
        form = "CAST(coalesce(sum(", ") FILTER (", " IS NOT NULL), 0) AS BIGINT)"
        return FunctionExpr("COUNTED", form, (self._partial(ROWS, ROWS).column, key))

    def _mean(self, expr: FunctionExpr) -> Expr:
        """DuckDB divides the exact sum, with no decimal point, and so rounds only once."""
        total, count = (self._partial(aggregate(n, expr.arguments[0]), expr) for n in (SUM, COUNT))
        scale = decimal_size(total.type.text)[1] if total.type.id == "decimal" else 0
        digits = ("replace(CAST(", " AS VARCHAR), '.', '')") if scale else ("", "")
        form = (
            f"(CAST({digits[0]}",
            f"{digits[1]} AS DOUBLE) / (CAST(",
            f" AS DOUBLE) * 1e{scale}))",
        )
        return FunctionExpr("MEAN", form, (_rolled(total), _rolled(count)))

    def _partial(self, expr: FunctionExpr, wanted: FunctionExpr) -> PartialAggregate:
        if (partial := self._storage_plan.totals.get(self._spell(expr))) is None:
            raise MismatchError(f"it does not keep {self._text(wanted)}")
        self.need_extremes |= not partial.can_subtract
        return partial


def _rolled(partial: PartialAggregate) -> FunctionExpr:
    function = partial.expr.name.lower() if partial.expr.name in (MIN, MAX) else "sum"
    return FunctionExpr(ROLLUP, (f"{function}(", ")"), (partial.column,))


def unrolled(expr: Expr) -> Expr:
    if not isinstance(expr, FunctionExpr):
        return expr
    if expr.name == ROLLUP:
        return expr.arguments[0]
    return FunctionExpr(expr.name, expr.form, tuple(map(unrolled, expr.arguments)))
