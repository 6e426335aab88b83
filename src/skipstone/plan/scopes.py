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

from skipstone.model.definitions import Column, Table
from skipstone.model.names import Name, fold
from skipstone.model.snapshot import Snapshot
from skipstone.plan.literals import Node
from skipstone.plan.predicates import Predicate, Test, may_accept_null, project, tests_in

_NUMBERED = re.compile(r"[_:][0-9]+$")


@dataclass(eq=False)
class Reference:
    """One mention of a table. If `keeps_order`, its rows must come as the table has them.

    `id_names` name more columns, of the rows' ids. `past` is read instead of the query's own
    snapshot.
    """

    table: Table
    columns: tuple[Column, ...]
    id_names: tuple[str, ...] = ()
    past: Snapshot | None = None
    keeps_order: bool = False
    predicates: list[Predicate[Column]] = field(default_factory=list)


class Origin(NamedTuple):
    """`padded` says that an outer join may have put NULL in the place of the table's row."""

    reference: Reference
    column: Column
    padded: bool = False


class Output(NamedTuple):
    """A column, under its folded name if that is known. A UNION gives it several origins."""

    name: str | None
    origins: tuple[Origin, ...] = ()


Outputs = list[Output] | None
"""A query's columns in order, or None if they are not known."""


@dataclass(frozen=True)
class Item:
    """One table, subquery or function of a FROM clause."""

    alias: str
    outputs: Outputs


@dataclass(frozen=True)
class Scope:
    """`merged` holds the names that USING made one column of, with its origins."""

    items: tuple[Item, ...] = ()
    merged: dict[str, tuple[Origin, ...]] = field(default_factory=dict)
    is_natural: bool = False

    def origins(self, name: Name) -> tuple[Origin, ...]:
        """Nothing for a name that is not surely one column of this scope."""
        *qualifiers, column = name
        if not qualifiers and column in self.merged:
            return self.merged[column]
        if len(qualifiers) > 1 or (self.is_natural and not qualifiers):
            return ()
        found = [
            output
            for item in self.items
            if not qualifiers or item.alias == qualifiers[0]
            for output in item.outputs or ()
            if output.name == column
        ]
        return found[0].origins if len(found) == 1 else ()

    def may_have(self, column: str) -> bool:
        return any(
            item.outputs is None or any(output.name == column for output in item.outputs)
            for item in self.items
        )

    def star(self, node: Node) -> Outputs:
        """What a star in the select list stands for."""
        alias = fold(node.get("relation_name", ""))
        items = [item for item in self.items if not alias or item.alias == alias]
        unknown = any(item.outputs is None for item in items) or (alias and len(items) != 1)
        joined = not alias and (self.merged or self.is_natural)
        if unknown or joined or node.keys() & {"expr", "columns", "replace_list", "rename_list"}:
            return None
        if "qualified_exclude_list" in node:
            return None
        excluded = set(map(fold, node.get("exclude_list", ())))
        return [each for item in items for each in item.outputs or () if each.name not in excluded]

    def mapped(self, padded: bool = False, blocked: bool = False) -> Scope:
        """This scope as a join passes it on: with NULLs for missing rows, or with no origins."""

        def origins(old: tuple[Origin, ...]) -> tuple[Origin, ...]:
            return () if blocked else tuple(o._replace(padded=o.padded or padded) for o in old)

        items = tuple(
            Item(item.alias, item.outputs and [Output(n, origins(o)) for n, o in item.outputs])
            for item in self.items
        )
        merged = {name: origins(old) for name, old in self.merged.items()}
        return replace(self, items=items, merged=merged)

    def filter(self, predicate: Predicate[Name]) -> None:
        """Record, on each table, what the predicate demands of its rows."""
        found = {test.subject: self.origins(test.subject) for test in tests_in(predicate)}
        for reference in {origin.reference for origins in found.values() for origin in origins}:

            def column(test: Test[Name], reference: Reference = reference) -> Column | None:
                for origin in found[test.subject]:
                    # A skipped row would come back as NULLs, and those must fail the test too.
                    if origin.reference is reference and not (
                        origin.padded and may_accept_null(test)
                    ):
                        return origin.column
                return None

            if own := project(predicate, column):
                reference.predicates.append(own)


def outputs_of(reference: Reference) -> list[Output]:
    columns = reference.table.columns
    return [Output(fold(column.name), (Origin(reference, column),)) for column in columns]


def side_by_side(left: Scope, right: Scope) -> Scope:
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
    named = [Output(fold(a), each.origins) for a, each in zip(aliases, outputs, strict=False)]
    return _distinct(named + outputs[len(named) :])


def _distinct(outputs: list[Output]) -> list[Output]:
    """DuckDB numbers repeated names, which may in turn displace a name that ends in a number."""
    names = [output.name for output in outputs if output.name is not None]
    if len(set(names)) == len(names):
        return outputs
    seen: set[str | None] = set()
    distinct = []
    for output in outputs:
        is_sure = output.name not in seen and not _NUMBERED.search(output.name or "")
        distinct.append(output if is_sure else Output(None))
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
        same = all(output.origins for output in column)
        same = same and len({origin.column.type for origin in origins}) == 1
        outputs.append(Output(column[0].name, origins if same else ()))
    return outputs


def without_origins(outputs: Outputs) -> Outputs:
    return outputs and [Output(output.name) for output in outputs]
