"""Helpers that the handlers share for creating, dropping and naming tables and views.

A *relation* is a table or a view; in a schema, the two share one set of names. A relation's
*metadata entries* are the catalog's records of its definition, its indexes and its data. A `Change`
adds and removes such entries.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence

from skipstone.catalog.versions import publications
from skipstone.common.identifiers import fold_case
from skipstone.errors import ConflictError, ProgrammingError
from skipstone.model.schema.definitions import DefinerView, Relation, Table
from skipstone.model.schema.iceberg_publication import Publication
from skipstone.model.state.change import Change, MetadataEntry
from skipstone.model.state.name_resolution import check_not_index_table
from skipstone.model.state.snapshot import Snapshot
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.table.lake import Lake

_log = logging.getLogger("skipstone")


def kind_of(relation: Relation) -> str:
    """Return "table", "view" or "materialized view"."""
    if isinstance(relation, Table):
        return "table"
    was_materialized = isinstance(relation, DefinerView) and relation.was_materialized
    return "materialized view" if relation.materialization or was_materialized else "view"


def check_name_available(
    snapshot: Snapshot,
    schema: str,
    name: str,
    kind: str,
    or_replace: bool = False,
    if_not_exists: bool = False,
) -> Relation | None:
    """Return the relation that has the name now, if any.

    It is an error if there is one, unless `if_not_exists` is set, or `or_replace` is set and the
    relation is of the same `kind` and does not belong to an index. A missing schema is an error.
    """
    if fold_case(schema) not in snapshot.definitions.schemas:
        raise ProgrammingError(f'Schema "{schema}" does not exist.')
    existing = snapshot.definitions.relations.get((fold_case(schema), fold_case(name)))
    if not if_not_exists:
        check_not_index_table(existing)
    if existing and not if_not_exists and not (or_replace and kind_of(existing) == kind):
        raise ProgrammingError(f'A {kind_of(existing)} named "{existing.name}" already exists.')
    return existing


def creation_change(
    snapshot: Snapshot,
    operation: str,
    new: Relation,
    entries: Sequence[MetadataEntry] = (),
    old: Relation | None = None,
) -> Change:
    """Return the change that creates `new` with its metadata entries, in the place of any `old`."""
    if old is not None:
        return Change(operation, [new, *entries], entries_to_remove(snapshot, old))
    check_name_available(snapshot, new.schema, new.name, kind_of(new))
    return Change(operation, [new, *entries])


def note_removal(context: TransactionContext, relation: Relation) -> None:
    """Prepare to drop a relation: for a table, guard against others' writes, and allow UNDROP."""
    check_not_index_table(relation)
    if isinstance(relation, Table):
        context.note_discards_rows(relation)
        if published := last_publication(context.lake, relation):
            name = published.table_name
            _log.warning('"%s" is published, so its files stay until UNPUBLISH TABLE.', name)
        context.dropped_tables.append((relation, context.snapshot.entries_of(relation)[1:]))


def last_publication(lake: Lake, table: Table) -> Publication | None:
    """Return the table's latest Iceberg publication, if it is published."""
    with lake.catalog.database.connect() as connection:
        published = publications.read(connection, table.id).get(table.id)
    return published[-1] if published else None


def entries_to_remove(snapshot: Snapshot, relation: Relation) -> list[MetadataEntry]:
    """Return the relation's metadata entries in this snapshot, its definition first.

    Raises a conflict if the relation is no longer there under its name.
    """
    current = snapshot.definitions.relations.get(
        (fold_case(relation.schema), fold_case(relation.name))
    )
    if current is None or current.id != relation.id:
        raise ConflictError(f'Another transaction has dropped or renamed "{relation.name}".')
    return snapshot.entries_of(current)
