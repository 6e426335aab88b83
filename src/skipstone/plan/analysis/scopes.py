"""The columns that a FROM clause offers, each traced back to the table that it comes from.

A filter on such a column may skip the table's rows, provided that the column reached the filter
unchanged and that removing rows early changes no other row. Where it does not, a column has no
origin.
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
    is_whole,
    keeps_null,
    leaves,
    substituted,
    with_fields,
)
from skipstone.plan.expr.parameterize import Node
from skipstone.plan.expr.predicates import Comparison, Predicate, may_accept_null, project, tests_in

_NUMBERED = re.compile(r"[_:][0-9]+$")
_UNKNOWN_TYPE = SqlType("", "")
_LARGEST_TERM = 64


class OutputColumn(NamedTuple):
    """A column, under its folded name if that is known. A UNION gives it several origins."""

    name: str | None
    origins: tuple[ColumnLineage, ...] = ()


Outputs = list[OutputColumn] | None
"""A query's columns in order, or None if they are not known."""


@dataclass(frozen=True)
class FromItem:
    """One table, subquery or function of a FROM clause.

    It has one row for each row of `sole` that passes that reference's predicates. `foreign` stands
    for its columns that have no other origin. `excerpt` makes that, for each mention of it.
    """

    alias: str = ""
    outputs: Outputs = None
    sole: TableRef | None = None
    foreign: ColumnLineage | None = None
    excerpt: Excerpt | None = None
    block: QueryBlock | None = None

    def origins(self, column: str) -> tuple[ColumnLineage, ...]:
        found = [each.origins for each in self.outputs or () if each.name == fold_case(column)]
        if any(found) or self.foreign is None:
            return found[0] if len(found) == 1 else ()
        return (self.foreign._replace(expr=Column(0, column, column, _UNKNOWN_TYPE)),)

    def has(self, column: str) -> bool:
        return any(output.name == fold_case(column) for output in self.outputs or ())


@dataclass(frozen=True)
class Scope:
    """`merged` holds the names that USING made one column of, with its origins."""

    items: tuple[FromItem, ...] = ()
    merged: dict[str, tuple[ColumnLineage, ...]] = field(default_factory=dict)
    is_natural: bool = False

    def origins(self, name: Name) -> tuple[ColumnLineage, ...]:
        """Nothing for a name that is not surely one column of this scope, or a field of one."""
        aliases, first = [item.alias for item in self.items], fold_case(name[0])
        if len(name) > 1 and first in aliases:
            item, column, fields = self.items[aliases.index(first)], name[1], name[2:]
            is_sure = aliases.count(first) == 1 and (item.outputs is None or item.has(column))
            found = item.origins(column) if is_sure else ()
        elif any(fold_case(part) in aliases for part in name[1:-1]):  # after a schema
            return ()
        else:
            found, fields = self._unqualified(name[0], may_guess=len(name) == 1), name[1:]
        return tuple(each._replace(expr=with_fields(each.expr, fields)) for each in found)

    def _unqualified(self, column: str, may_guess: bool) -> tuple[ColumnLineage, ...]:
        """A foreign item is asked for its columns by their full names, so a wrong guess fails."""
        if fold_case(column) in self.merged or self.is_natural:
            return self.merged.get(fold_case(column), ())
        items = [item for item in self.items if item.has(column)]
        items = items or [item for item in self.items if item.outputs is None and may_guess]
        return items[0].origins(column) if len(items) == 1 else ()

    def trace(self, expr: Expr) -> tuple[ColumnLineage, ...]:
        """The term for each source that gives all its columns."""
        if isinstance(expr, tuple):
            return self.origins(expr)
        found = {name: self.origins(name) for name in leaves(expr)}
        traced = []
        for source in dict.fromkeys(o.source for origins in found.values() for o in origins):
            own = {n: o for n, origins in found.items() for o in origins if o.source is source}
            new = substituted(expr, {name: origin.expr for name, origin in own.items()}.get)
            padded = any(origin.padded for origin in own.values())
            if not is_whole(new) or len(leaves(new)) > _LARGEST_TERM:
                return ()
            traced.append(ColumnLineage(source, new, padded))
        # A skipped row would come back as NULLs, of which the term must then make NULL.
        return () if any(o.padded for o in traced) and not keeps_null(expr) else tuple(traced)

    def may_have(self, column: str) -> bool:
        return any(
            item.outputs is None
            or any(name in (None, fold_case(column)) for name, _ in item.outputs)
            for item in self.items
        )

    def lacks(self, name: Name) -> bool:
        """Whether the name surely belongs to an outer query."""
        own = {ROWID, OWN_ROW_ID, *(item.alias for item in self.items)}
        return own.isdisjoint(map(fold_case, name[:-1] or name)) and not self.may_have(name[0])

    def star(self, node: Node) -> Outputs:
        """What a star in the select list stands for."""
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

    def mapped(self, padded: bool = False, blocked: bool = False) -> Scope:
        """This scope as a join passes it on: with NULLs for missing rows, or with no origins."""

        def origins(old: tuple[ColumnLineage, ...]) -> tuple[ColumnLineage, ...]:
            return () if blocked else tuple(o._replace(padded=o.padded or padded) for o in old)

        items = tuple(
            FromItem(
                item.alias,
                item.outputs and [OutputColumn(name, origins(old)) for name, old in item.outputs],
                foreign=next(iter(origins((item.foreign,) if item.foreign else ())), None),
            )
            for item in self.items
        )
        merged = {name: origins(old) for name, old in self.merged.items()}
        return replace(self, items=items, merged=merged)

    @property
    def sole(self) -> TableRef | None:
        return self.items[0].sole if len(self.items) == 1 else None

    def filter(self, predicate: Predicate) -> tuple[list[TableRef | OpaqueSource], bool]:
        """Record, on each source, what the predicate demands of its rows.

        It gives those sources, and whether the sole one now has all of the predicate.
        """
        tests = list(tests_in(predicate))
        found = {id(test): self.trace(test.subject) for test in tests if leaves(test.subject)}
        origins = [origin for each in found.values() for origin in each]
        sources = dict.fromkeys([*filter(None, [self.sole]), *(each.source for each in origins)])
        filtered = []
        for source in sources:

            def subject(test: Comparison, source: TableRef | OpaqueSource = source) -> Expr:
                # A skipped row would come back as NULLs, and those must fail the test too.
                if id(test) not in found:  # it is constant
                    is_padded = any(o.padded for o in origins if o.source is source)
                    return None if is_padded else test.subject
                for origin in found[id(test)]:
                    if origin.source is source and not (origin.padded and may_accept_null(test)):
                        return origin.expr
                return None

            if own := project(predicate, subject):
                source.predicates.append(own)
                filtered.append(source)
        return filtered, list(sources) == [self.sole] and all(found.values())


def outputs_of(reference: TableRef) -> list[OutputColumn]:
    columns = reference.table.columns
    return [
        OutputColumn(fold_case(column.name), (ColumnLineage(reference, column),))
        for column in columns
    ]


def in_parallel(left: Scope, right: Scope) -> Scope:
    clashes = {
        name: ()
        for one, other in ((left, right), (right, left))
        for name in one.merged
        if other.may_have(name)
    }
    merged = left.merged | right.merged | clashes
    return Scope(left.items + right.items, merged, left.is_natural or right.is_natural)


def renamed(outputs: Outputs, aliases: Sequence[str]) -> Outputs:
    """A subquery's columns as its parent sees them."""
    if outputs is None:
        return None
    outputs = _distinct(outputs)
    named = [
        OutputColumn(fold_case(a), each.origins) for a, each in zip(aliases, outputs, strict=False)
    ]
    return _distinct(named + outputs[len(named) :])


def _distinct(outputs: list[OutputColumn]) -> list[OutputColumn]:
    """DuckDB numbers repeated names, which may in turn displace a name that ends in a number."""
    names = [output.name for output in outputs if output.name is not None]
    if len(set(names)) == len(names):
        return outputs
    seen: set[str | None] = set()
    distinct = []
    for output in outputs:
        is_sure = output.name not in seen and not _NUMBERED.search(output.name or "")
        distinct.append(output if is_sure else OutputColumn(None))
        seen.add(output.name)
    return distinct


def united(branches: Sequence[Outputs]) -> Outputs:
    """The columns of a UNION. One keeps its origins only if no branch's values need a cast."""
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
