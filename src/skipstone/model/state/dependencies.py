"""No change may take from a materialized view a table, a view or a column that it reads."""

from __future__ import annotations

from collections.abc import Iterator

from skipstone.errors import ProgrammingError
from skipstone.model.schema.definitions import Table, View
from skipstone.model.state.change import Change
from skipstone.model.state.snapshot import Definitions, Snapshot


def check_needs(definitions: Definitions) -> None:
    for view, lacking in _unmet(definitions):
        if view.index:
            raise ProgrammingError(f'Index "{view.index.name}" needs {lacking}. Drop it first.')
        raise ProgrammingError(
            f'Materialized view "{view.name}" needs {lacking}. Drop the view first; a DROP does '
            "that with CASCADE."
        )


def cascaded(snapshot: Snapshot, change: Change, cascades: bool) -> Change:
    """If it `cascades`, it drops the views that it would break.

    Those of the advisor give way to any change, and an index goes with its table.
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
        gone = (part for view in broken.values() for part in after.parts_of(view))
        change = Change(change.operation, change.add, [*change.remove, *gone])
    return change


def _unmet(definitions: Definitions) -> Iterator[tuple[View, str]]:
    for view in definitions.materialized:
        for need in view.needs:
            found = definitions.relations.get((need.schema, need.name))
            if found is None:
                yield view, f'"{need.name}"'
            elif isinstance(found, Table):
                lacking = (name for name in need.columns if name not in found.columns_by_name)
                yield from ((view, f'column "{name}" of "{found.name}"') for name in lacking)
