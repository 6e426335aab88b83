"""Protects what materialized views read.

No commit may leave a materialized view without a table, view or column that it depends on. Such a
change is either refused, or extended to drop the view as well.
"""

from __future__ import annotations

from collections.abc import Iterator

from skipstone.errors import ProgrammingError
from skipstone.model.schema.definitions import Table, View
from skipstone.model.state.change import Change
from skipstone.model.state.snapshot import Definitions, Snapshot


def check_dependencies(definitions: Definitions) -> None:
    """Raise ProgrammingError if a materialized view lacks one of its dependencies."""
    for view, missing in _unmet(definitions):
        if view.index:
            raise ProgrammingError(f'Index "{view.index.name}" needs {missing}. Drop it first.')
        raise ProgrammingError(
            f'Materialized view "{view.name}" needs {missing}. Drop the view first; a DROP does '
            "that with CASCADE."
        )


def with_cascading_drops(snapshot: Snapshot, change: Change, cascades: bool) -> Change:
    """Return the change, extended to drop materialized views that it would break.

    With `cascades`, as for DROP ... CASCADE, every broken view is dropped. Without it, only two
    kinds are: the views that the advisor created to speed up queries, and one that is Hive's
    aggregate index, if the indexed table is gone. Dropping one view can break another, so this
    repeats until no more are dropped.
    """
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
