"""Scopes: the columns that a FROM clause offers, each traced back to the table that it comes from.

    SELECT * FROM (SELECT a + 1 AS x FROM t) WHERE x = 5

The *origin* of x is `a + 1` in t, so t gets the predicate `a + 1 = 5`. That is sound only if
removing rows early changes no other row. Where it might, as below a LIMIT or a window function, a
column has no origin.

Outer joins need more care. In `t LEFT JOIN u ... WHERE u.b IS NULL`, skipping a row of u could
leave a row of t unmatched, which would then be padded with NULLs and wrongly pass. So a *padded*
origin, one that an outer join may fill with NULLs, gets only the comparisons that reject NULL.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from skipstone.common.identifiers import Name, fold_case
from skipstone.model.schema.definitions import Column
from skipstone.model.values.types import SqlType
from skipstone.plan.analysis.query_blocks import QueryBlock
from skipstone.plan.analysis.table_refs import ColumnLineage, Excerpt, OpaqueSource, TableRef
from skipstone.plan.expr.duckdb_ast import OWN_ROW_ID, ROWID
from skipstone.plan.expr.expressions import (
    Expr,
    columns_in,
    is_understood,
    propagates_null,
    substituted,
    with_fields,
)
from skipstone.plan.expr.parameterize import Node
from skipstone.plan.expr.predicates import (
    Comparison,
    Predicate,
    comparisons_in,
    may_accept_null,
    project,
)

_NUMBERED = re.compile(r"[_:][0-9]+$")
_UNKNOWN_TYPE = SqlType("", "")
_MAX_COLUMNS_IN_EXPR = 64


class OutputColumn(NamedTuple):
    """One column of a query or table: its case-folded name if that is known, and its origins.

    A column of a UNION has an origin in each branch.
    """

    name: str | None
    origins: tuple[ColumnLineage, ...] = ()


Outputs = list[OutputColumn] | None
"""A query's columns in order, or None if they are not known."""


@dataclass(frozen=True)
class FromItem:
    """One table, subquery or function of a FROM clause.

    Attributes:
        sole_table: A table reference, if the item has exactly one row for each of its rows that
            passes the reference's predicates. A limit can then be pushed down.
        opaque: The item itself as a source, which is the origin of its columns that have no other.
            It cannot be pruned, but can supply join keys.
        excerpt: Gives the item's SQL. Each mention of the item makes its own `opaque` from it.
        query_block: The item as a query block, if it is one.
    """

    alias: str = ""
    outputs: Outputs = None
    sole_table: TableRef | None = None
    opaque: ColumnLineage | None = None
    excerpt: Excerpt | None = None
    query_block: QueryBlock | None = None

    def origins(self, column: str) -> tuple[ColumnLineage, ...]:
        """Return the origins of the item's column of that name. An ambiguous name has none."""
        found = [each.origins for each in self.outputs or () if each.name == fold_case(column)]
        if any(found) or self.opaque is None:
            return found[0] if len(found) == 1 else ()
        return (self.opaque._replace(expr=Column(0, column, column, _UNKNOWN_TYPE)),)

    def has(self, column: str) -> bool:
        return any(output.name == fold_case(column) for output in self.outputs or ())


@dataclass(frozen=True)
class Scope:
    """The items of a FROM clause, against which the names in a query are resolved.

    Attributes:
        merged: The columns that USING has merged into one, by name, with their origins.
        is_natural: Whether unknown columns may have been merged, as by NATURAL JOIN. Other
            unqualified names are then not traced.
    """

    items: tuple[FromItem, ...] = ()
    merged: dict[str, tuple[ColumnLineage, ...]] = field(default_factory=dict)
    is_natural: bool = False

    def origins(self, name: Name) -> tuple[ColumnLineage, ...]:
        """Return the origins of a name, if it is certainly one column here or a field of one."""
        aliases, first = [item.alias for item in self.items], fold_case(name[0])
        if len(name) > 1 and first in aliases:
            item, column, fields = self.items[aliases.index(first)], name[1], name[2:]
            is_certain = aliases.count(first) == 1 and (item.outputs is None or item.has(column))
            found = item.origins(column) if is_certain else ()
        elif any(fold_case(part) in aliases for part in name[1:-1]):  # after a schema
            return ()
        else:
            found, fields = self._unqualified(name[0], may_guess=len(name) == 1), name[1:]
        return tuple(each._replace(expr=with_fields(each.expr, fields)) for each in found)

    def _unqualified(self, column: str, may_guess: bool) -> tuple[ColumnLineage, ...]:
        """Return the origins of a column that is named without its table.

        Args:
            may_guess: Whether to assume that a name which no item is known to have belongs to the
                one item whose columns are unknown. The probe query that reads the item's join keys
                qualifies the name, so a wrong guess only makes that query fail.
        """
        if fold_case(column) in self.merged or self.is_natural:
            return self.merged.get(fold_case(column), ())
        items = [item for item in self.items if item.has(column)]
        items = items or [item for item in self.items if item.outputs is None and may_guess]
        return items[0].origins(column) if len(items) == 1 else ()

    def trace(self, expr: Expr) -> tuple[ColumnLineage, ...]:
        """Return the expression in terms of each source that supplies all its columns."""
        if isinstance(expr, tuple):
            return self.origins(expr)
        found = {name: self.origins(name) for name in columns_in(expr)}
        traced = []
        for source in dict.fromkeys(o.source for origins in found.values() for o in origins):
            own = {n: o for n, origins in found.items() for o in origins if o.source is source}
            new = substituted(expr, {name: origin.expr for name, origin in own.items()}.get)
            padded = any(origin.padded for origin in own.values())
            if not is_understood(new) or len(columns_in(new)) > _MAX_COLUMNS_IN_EXPR:
                return ()
            traced.append(ColumnLineage(source, new, padded))
        # A skipped row may come back as NULL padding, for which the expression must be NULL too.
        return () if any(o.padded for o in traced) and not propagates_null(expr) else tuple(traced)

    def may_have(self, column: str) -> bool:
        """Whether some item has, or may have, a column of that name."""
        return any(
            item.outputs is None
            or any(name in (None, fold_case(column)) for name, _ in item.outputs)
            for item in self.items
        )

    def lacks(self, name: Name) -> bool:
        """Whether the name certainly belongs to an outer query."""
        own = {ROWID, OWN_ROW_ID, *(item.alias for item in self.items)}
        return own.isdisjoint(map(fold_case, name[:-1] or name)) and not self.may_have(name[0])

    def star(self, node: Node) -> Outputs:
        """Return the columns that a star in the select list stands for, or None if unknown."""
        alias = fold_case(node.get("relation_name", ""))
        items = [item for item in self.items if not alias or item.alias == alias]
        unknown = any(item.outputs is None for item in items) or (alias and len(items) != 1)
        joined = not alias and (self.merged or self.is_natural)
        if unknown or joined or node.keys() & {"expr", "columns", "replace_list", "rename_list"}:
            return None
        if "qualified_exclude_list" in node:
            return None
        excluded = set(map(fold_case, node.get("exclude_list", ())))
        return [each for item in items for each in item.outputs or () if each.name not in excluded]

    def above_join(self, padded: bool = False, blocked: bool = False) -> Scope:
        """Return this scope as it is seen from above a join.

        Args:
            padded: The join may fill the columns with NULLs, for rows that have no match.
            blocked: No filter may be pushed down to these items, so their origins are dropped.
        """

        def origins(old: tuple[ColumnLineage, ...]) -> tuple[ColumnLineage, ...]:
            return () if blocked else tuple(o._replace(padded=o.padded or padded) for o in old)

        items = tuple(
            FromItem(
                item.alias,
                item.outputs and [OutputColumn(name, origins(old)) for name, old in item.outputs],
                opaque=next(iter(origins((item.opaque,) if item.opaque else ())), None),
            )
            for item in self.items
        )
        merged = {name: origins(old) for name, old in self.merged.items()}
        return replace(self, items=items, merged=merged)

    @property
    def sole_table(self) -> TableRef | None:
        """The `sole_table` of the scope's item, if there is only one item."""
        return self.items[0].sole_table if len(self.items) == 1 else None

    def filter(self, predicate: Predicate) -> tuple[list[TableRef | OpaqueSource], bool]:
        """Add to each source's predicates what this predicate demands of its rows.

        Return the sources that got something, and whether `sole_table` got the whole predicate.
        """
        comparisons = list(comparisons_in(predicate))
        found = {
            id(comparison): self.trace(comparison.subject)
            for comparison in comparisons
            if columns_in(comparison.subject)
        }
        origins = [origin for each in found.values() for origin in each]
        sources = dict.fromkeys(
            [*filter(None, [self.sole_table]), *(each.source for each in origins)]
        )
        filtered = []
        for source in sources:

            def subject(comparison: Comparison, source: TableRef | OpaqueSource = source) -> Expr:
                # A skipped row may come back as NULL padding, which must fail the comparison too.
                if id(comparison) not in found:  # it is constant
                    is_padded = any(o.padded for o in origins if o.source is source)
                    return None if is_padded else comparison.subject
                for origin in found[id(comparison)]:
                    if origin.source is source and not (
                        origin.padded and may_accept_null(comparison)
                    ):
                        return origin.expr
                return None

            if own := project(predicate, subject):
                source.predicates.append(own)
                filtered.append(source)
        return filtered, list(sources) == [self.sole_table] and all(found.values())


def outputs_of(reference: TableRef) -> list[OutputColumn]:
    """Return the columns of a table, each with itself as its origin."""
    columns = reference.table.columns
    return [
        OutputColumn(fold_case(column.name), (ColumnLineage(reference, column),))
        for column in columns
    ]


def side_by_side(left: Scope, right: Scope) -> Scope:
    """Return the scope that has the items of both. A merged name that both may have is untraced."""
    clashes = {
        name: ()
        for one, other in ((left, right), (right, left))
        for name in one.merged
        if other.may_have(name)
    }
    merged = left.merged | right.merged | clashes
    return Scope(left.items + right.items, merged, left.is_natural or right.is_natural)


def renamed(outputs: Outputs, aliases: Sequence[str]) -> Outputs:
    """Return a subquery's columns as its parent sees them, under these column aliases."""
    if outputs is None:
        return None
    outputs = _distinct(outputs)
    named = [
        OutputColumn(fold_case(a), each.origins) for a, each in zip(aliases, outputs, strict=False)
    ]
    return _distinct(named + outputs[len(named) :])


def _distinct(outputs: list[OutputColumn]) -> list[OutputColumn]:
    """Forget the names that DuckDB may change because some name is repeated.

    It renames a second `a` to `a_1`, which may in turn displace a column that was called `a_1`.
    """
    names = [output.name for output in outputs if output.name is not None]
    if len(set(names)) == len(names):
        return outputs
    seen: set[str | None] = set()
    distinct = []
    for output in outputs:
        is_certain = output.name not in seen and not _NUMBERED.search(output.name or "")
        distinct.append(output if is_certain else OutputColumn(None))
        seen.add(output.name)
    return distinct


def union_outputs(branches: Sequence[Outputs]) -> Outputs:
    """Return a UNION's columns. One keeps its origins only if all are table columns of one type."""
    known = [branch for branch in branches if branch is not None]
    if len(known) < len(branches) or len({len(branch) for branch in known}) > 1:
        return None
    outputs = []
    for column in zip(*known, strict=True):
        origins = tuple(origin for output in column for origin in output.origins)
        types = {o.expr.type if isinstance(o.expr, Column) else _UNKNOWN_TYPE for o in origins}
        same = all(output.origins for output in column) and len(types - {_UNKNOWN_TYPE}) == 1
        same = same and _UNKNOWN_TYPE not in types
        outputs.append(OutputColumn(column[0].name, origins if same else ()))
    return outputs


def without_origins(outputs: Outputs) -> Outputs:
    return outputs and [OutputColumn(output.name) for output in outputs]
