"""Finds the expressions in a scan's filter on which the advisor might propose an index."""

from __future__ import annotations

from collections.abc import Iterator

from skipstone.maintain.advisor.candidates import SqlNames
from skipstone.model.schema.definitions import ExpressionKey
from skipstone.model.values.sort_keys import sort_key_codec
from skipstone.model.values.types import SqlType
from skipstone.plan.expr.constants import Bindings
from skipstone.plan.expr.expressions import FunctionExpr, columns_in, reads_clock, subexpressions
from skipstone.plan.expr.predicates import HOLDS, Comparison, Predicate, conjuncts
from skipstone.plan.matviews.canonical_form import readable
from skipstone.plan.pruning.prunable_fields import FieldResolver
from skipstone.sql.codegen.projection import expression_key_column


def expression_keys_in(
    predicate: Predicate | None, fields: FieldResolver, values: Bindings, names: SqlNames
) -> Iterator[ExpressionKey]:
    """Yield a key for each expression that the predicate compares with constants.

    Left out are those whose bounds follow from a column's, as an index on that column serves them,
    and those that may depend on the time zone, as their index would serve only one.

    Args:
        fields: Those of the table with no index on an expression.
    """
    for test in conjuncts(predicate):
        if not isinstance(test, Comparison) or test.operator.endswith(HOLDS):
            continue
        expr, inputs = test.subject, dict.fromkeys(columns_in(test.subject))
        if not isinstance(expr, FunctionExpr) or reads_clock(expr) or fields.fields_for(expr):
            continue
        type_, sql = fields.type_of(expr), fields.sql(expr)
        is_portable = all(_is_portable(fields.type_of(part)) for part in subexpressions(expr))
        if inputs and type_ and sort_key_codec(type_) and is_portable:
            text = readable(expr, values, lambda column: names.quoted(column.name))
            column = expression_key_column(text, type_, sql, None)
            yield ExpressionKey(column, sql, tuple((each.id, each.type.text) for each in inputs))


def _is_portable(type_: SqlType | None) -> bool:
    """Whether values of the type mean the same in every connection."""
    return bool(type_ and not (type_.collation or type_.id == "variant" or "ZONE" in type_.text))
