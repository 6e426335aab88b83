"""Protects what materialized views read, and the keys that foreign keys refer to.

No commit may leave a materialized view without a table, view or column that it depends on, or a
foreign key without its parent. Such a change is refused, unless it may drop those views as well.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from skipstone.errors import ProgrammingError
from skipstone.model.schema.constraints import Constraint
from skipstone.model.schema.definitions import Table, View
from skipstone.model.schema.schema_objects import SchemaObject
from skipstone.model.state.change import Change
from skipstone.model.state.snapshot import Definitions, Snapshot


def check_dependencies(definitions: Definitions) -> None:
    """Raise ProgrammingError if a materialized view or a foreign key lacks a dependency."""
    for table, key in definitions.foreign_keys:
        if not has_parent_key(definitions, table, key):
            raise ProgrammingError(
                f'The foreign key "{key.name}" of table "{table.name}" needs the table and the key '
                "that it refers to. Drop that constraint first."
            )
    for view, missing in _unmet(definitions):
        if view.index:
            raise ProgrammingError(f'Index "{view.index.name}" needs {missing}. Drop it first.')
        raise ProgrammingError(
            f'Materialized view "{view.name}" needs {missing}. Drop the view first; a DROP does '
            "that with CASCADE."
        )


def has_parent_key(definitions: Definitions, table: Table, key: Constraint) -> bool:
    """Whether the columns that a foreign key refers to exist and, if it is enforced, are unique."""
    parent, ids = (
        definitions.table(key.parent_id) if key.parent_id else table,
        key.parent_column_ids,
    )
    if parent is None or not parent.columns_by_id.keys() >= set(ids):
        return False
    return not key.is_enforced or set(ids) in map(set, definitions.unique_keys(parent))


def without_broken_foreign_keys(definitions: Definitions, table: Table) -> Table:
    """Return a table of an earlier version, without the foreign keys whose parents are gone."""
    kept = (
        each
        for each in table.constraints
        if not each.parent_id or has_parent_key(definitions, table, each)
    )
    return replace(table, constraints=tuple(kept))


def tables_using(definitions: Definitions, used: SchemaObject) -> list[Table]:
    """Return the tables that have a column of this type, or a default from this sequence."""
    return [
        table
        for table in definitions.tables
        if any(used.id in c.type_ids or used.id in (c.default or "") for c in table.columns)
    ]


def with_cascading_drops(snapshot: Snapshot, change: Change, cascades: bool) -> Change:
    """Return the change, extended to drop materialized views that it would break.

    With `cascades`, as for DROP ... CASCADE, every broken view is dropped. Without it, only two
    kinds are: the views that the advisor created to speed up queries, and one that is Hive's
    aggregate index, if the indexed table is gone. Dropping one view can break another, so this
    repeats until no more are dropped. A sequence that a table owns goes with that table, or
    with the last default that draws from it, but never while one does.
    """
    if owned := [each for each in snapshot.definitions.objects.values() if each.table_id]:
        left = snapshot.after(change, snapshot.version).definitions
        unused = [
            e
            for e in owned
            if e.id in left.by_id
            and not tables_using(left, e)
            and (e.table_id not in left.by_id or tables_using(snapshot.definitions, e))
        ]
        change = replace(change, remove=[*change.remove, *unused]) if unused else change
    while snapshot.definitions.materialized:
        after = snapshot.after(change, snapshot.version)
        broken = {
            view.id: view
            for view, _ in _unmet(after.definitions)
            if cascades
            or view.is_advised
            or (view.index and view.index.table_id not in after.definitions.by_id)
        }
        if not broken:
            break
        dropped = (entry for view in broken.values() for entry in after.entries_of(view))
        change = Change(change.operation, change.add, [*change.remove, *dropped])
    return change


def _unmet(definitions: Definitions) -> Iterator[tuple[View, str]]:
    """Yield each missing dependency: the view, and a description for an error message."""
    for view in definitions.materialized:
        for dependency in view.dependencies:
            found = definitions.relations.get((dependency.schema, dependency.name))
            if found is None:
                yield view, f'"{dependency.name}"'
            elif isinstance(found, Table):
                missing = (name for name in dependency.columns if name not in found.columns_by_name)
                yield from ((view, f'column "{name}" of "{found.name}"') for name in missing)
