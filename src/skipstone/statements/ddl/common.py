"""What creating, dropping and naming tables and views have in common."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from skipstone.catalog.versions import publications
from skipstone.common.identifiers import fold_case
from skipstone.errors import ConflictError, ProgrammingError
from skipstone.model.schema.definitions import DefinerView, Relation, Table
from skipstone.model.schema.iceberg_publication import Publication
from skipstone.model.state.change import Change, MetadataEntry
from skipstone.model.state.name_resolution import check_own
from skipstone.model.state.snapshot import Snapshot
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.table.lake import Lake

_log = logging.getLogger("skipstone")


def kind_of(relation: Relation) -> str:
    if isinstance(relation, Table):
        return "table"
    was_materialized = isinstance(relation, DefinerView) and relation.was_materialized
    return "materialized view" if relation.materialization or was_materialized else "view"


def occupant(
    snapshot: Snapshot,
    schema: str,
    name: str,
    kind: str,
    or_replace: bool = False,
    if_not_exists: bool = False,
) -> Relation | None:
    """What has the name now. Raises unless it may be replaced, or left as it is."""
    if fold_case(schema) not in snapshot.definitions.schemas:
        raise ProgrammingError(f'Schema "{schema}" does not exist.')
    existing = snapshot.definitions.relations.get((fold_case(schema), fold_case(name)))
    if not if_not_exists:
        check_own(existing)
    if existing and not if_not_exists and not (or_replace and kind_of(existing) == kind):
        raise ProgrammingError(f'A {kind_of(existing)} named "{existing.name}" already exists.')
    return existing


def creation(
    snapshot: Snapshot,
    operation: str,
    new: Relation,
    parts: Sequence[MetadataEntry] = (),
    old: Relation | None = None,
) -> Change:
    if old is not None:
        return Change(operation, [new, *parts], parts_to_remove(snapshot, old))
    occupant(snapshot, new.schema, new.name, kind_of(new))
    return Change(operation, [new, *parts])


def note_removal(context: TransactionContext, relation: Relation) -> None:
    check_own(relation)
    if isinstance(relation, Table):
        context.discards_rows_of(relation)
        if published := last_publication(context.lake, relation):
            name = published.table_name
            _log.warning('"%s" is published, so its files stay until UNPUBLISH TABLE.', name)
        context.dropped.append((relation, context.snapshot.parts_of(relation)[1:]))


def last_publication(lake: Lake, table: Table) -> Publication | None:
    with lake.catalog.database.connect() as connection:
        published = publications.read(connection, table.id).get(table.id)
    return published[-1] if published else None


def parts_to_remove(snapshot: Snapshot, relation: Relation) -> list[MetadataEntry]:
    now = snapshot.definitions.relations.get((fold_case(relation.schema), fold_case(relation.name)))
    if now is None or now.id != relation.id:
        raise ConflictError(f'Another transaction has dropped or renamed "{relation.name}".')
    return snapshot.parts_of(now)
