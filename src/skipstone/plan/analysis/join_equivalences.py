"""What an equi-join implies for each of its sides.

    FROM t JOIN u ON t.k = u.k WHERE u.k < 5 AND u.name = 'x'

Here `k < 5` is carried over to t, as a transitive predicate. And t needs only the values of k that
the rows of u with that name have, which is recorded as a `JoinFilter`: t's column is its *target*,
and u's supplies its *keys*. Each such fact is true whatever rows the tables have, so they can be
applied one after another.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from skipstone.model.schema.definitions import Column
from skipstone.model.values.sort_keys import TypeFamily, sort_key_codec
from skipstone.model.values.types import SqlType
from skipstone.plan.analysis.table_refs import ColumnLineage, JoinFilter, TableRef
from skipstone.plan.expr.expressions import Expr, columns_in, substituted
from skipstone.plan.expr.parameterize import Node
from skipstone.plan.expr.predicates import Comparison, conjuncts, project

_ROUNDS = 4  # each round carries a predicate across at least one more join


def conjunct_nodes(condition: Node) -> Iterator[Node]:
    """Yield the parts of a condition in the syntax tree that are joined by AND."""
    if condition["type"] == "CONJUNCTION_AND":
        for child in condition["children"]:
            yield from conjunct_nodes(child)
    else:
        yield condition


def join_filters_between(
    targets: Sequence[ColumnLineage], keys: Sequence[ColumnLineage], operator: str = "="
) -> Iterator[JoinFilter]:
    """Yield a filter for each target that is in a table of the lake, but not in the keys' source.

    There is none if the keys have several origins, as those of a UNION do, since no one source then
    has them all.
    """
    for target in targets if len(keys) == 1 else ():
        if isinstance(target.source, TableRef) and target.source is not keys[0].source:
            yield JoinFilter(target, keys[0], operator)


def compare_alike(one: SqlType, other: SqlType) -> bool:
    """Whether DuckDB compares values of the two types exactly, so that equal ones cast equal."""
    first, second = sort_key_codec(one), sort_key_codec(other)
    if first is None or second is None:
        return False
    if one == other:
        return True
    is_narrow = not (first.is_wide or second.is_wide)
    return is_narrow and first.family is second.family is TypeFamily.NUMBER


def add_transitive_predicates(joins: Sequence[JoinFilter], binary_text: bool) -> None:
    """Copy the predicates on each equi-join's key column to its target column.

    Args:
        binary_text: Whether text compares by its bytes, as it does with no default collation.
    """
    carried: set[object] = set()
    # Equal values of these types can differ, as 0.0 and -0.0 do, and functions can tell.
    inexact = ("float", "double") if binary_text else ("float", "double", "varchar", "enum")
    for join in list(joins) * _ROUNDS:
        (target, ours, _), (source, theirs, _) = join.target, join.keys
        if not (isinstance(ours, Column) and isinstance(theirs, Column) and join.operator == "="):
            continue
        if not compare_alike(ours.type, theirs.type) or ours.type.id in inexact:
            continue

        def subject(comparison: Comparison, ours: Column = ours, theirs: Column = theirs) -> Expr:
            if ours.type != theirs.type:  # a string would be cast to each one's own type
                is_bare_column = comparison.subject == theirs and sort_key_codec(
                    ours.type
                ) == sort_key_codec(theirs.type)
                return ours if is_bare_column else None
            return (
                substituted(comparison.subject, {theirs: ours}.get)
                if columns_in(comparison.subject)
                else None
            )

        for part in [each for predicate in source.predicates for each in conjuncts(predicate)]:
            if (new := project(part, subject)) and (target, new) not in carried:
                carried |= {(target, new), (source, part)}
                target.predicates.append(new)
