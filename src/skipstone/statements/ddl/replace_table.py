"""Replaces all rows of a table, which starts a new *generation*: row ids begin again at 0.

TRUNCATE, overwrites of a whole table, CREATE OR REPLACE, RESTORE and an ALTER that rewrites all
come here. The table keeps its id, and keeps the indexes that still fit.

The module also creates a table from files that exist already, for CLONE and external tables.
*Metadata entries* are the catalog's records of such files and of their indexes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from skipstone.common.identifiers import fold_case, new_id
from skipstone.errors import ProgrammingError
from skipstone.maintain.compaction.summary_builder import can_build
from skipstone.model.schema.definitions import Index, Relation, Table
from skipstone.model.schema.hive_index_tables import default_name
from skipstone.model.state.change import Change, DataEntry, MetadataEntry
from skipstone.model.state.cube import Cube
from skipstone.model.state.snapshot import Definitions, Snapshot
from skipstone.model.state.summary import Summary
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.common import creation_change
from skipstone.statements.ddl.constraints import index_unique_constraints
from skipstone.statements.ddl.inherited_indexes import inherited_index
from skipstone.statements.ddl.views import check_dependent_views
from skipstone.write.row_writer import RowWriter
from skipstone.write.transaction import changed_meanwhile
from skipstone.write.upsert import add_rows


def check_same_definition(snapshot: Snapshot, table: Table) -> None:
    """Raise a conflict unless the snapshot has exactly this definition of the table."""
    if snapshot.definitions.table(table.id) != table:
        raise changed_meanwhile(table)


def for_new_generation(table: Table) -> Table:
    """Return the table's definition for a new generation.

    No row will be older than any column, so the columns lose the constants that filled older rows.
    """
    columns = tuple(replace(column, fill=None) for column in table.columns)
    return replace(table, columns=columns, generation=new_id())


def start_generation(
    context: TransactionContext,
    operation: str,
    old: Table,
    new: Table,
    rows: RowWriter | None = None,
    entries: Sequence[MetadataEntry] = (),
    inherits: bool = False,
    stays_unique: bool = True,
) -> int:
    """Replace the table `old` by `new`, rebuild its indexes, and return how many `rows` has.

    An index is dropped only if its keys no longer fit, or an index among the `entries` has its
    name.

    Args:
        rows: A writer that holds the new rows.
        entries: The metadata entries of rows whose files exist already, as for RESTORE.
        inherits: Whether to mark the surviving indexes as inherited. CREATE INDEX may define such
            an index again, as a script that recreates the table will.
        stays_unique: Whether the unique indexes remain so, and do not only speed queries up.
    """
    brought = {fold_case(each.name): each.id for each in entries if isinstance(each, Index)}

    def pending_op(snapshot: Snapshot) -> Change:
        check_same_definition(snapshot, old)
        _check_referred_columns(snapshot.definitions, old, new)
        indexes = [
            replace(
                index,
                inherited=index.inherited or inherits,
                is_unique=index.is_unique and stays_unique,
            )
            for each in snapshot.definitions.indexes(old)
            if fold_case(each.name) not in brought and (index := inherited_index(each, old, new))
        ]
        layouts = {new.id, *brought.values(), *(index.id for index in indexes)}
        kept = (entry for entry in entries if _layout_of(entry) in (None, *layouts))
        return Change(operation, [new, *indexes, *kept], snapshot.entries_of(old))

    context.note_discards_rows(old)
    context.transaction.apply(pending_op)
    if new.columns != old.columns:
        check_dependent_views(context, new)
    index_unique_constraints(context, new, operation)
    count = add_rows(operation, rows).input_rows if rows else 0
    build_indexes(context, new, operation)
    return count


def _check_referred_columns(definitions: Definitions, old: Table, new: Table) -> None:
    """Refuse a new definition in which a foreign key's column ids would mean other columns."""
    for table, key in definitions.foreign_keys:
        ids = key.parent_column_ids if key.parent_id == old.id else ()
        if not all(new.same_column(old.columns_by_id[each]) for each in ids):
            raise ProgrammingError(
                f'The foreign key "{key.name}" of table "{table.name}" needs the key of '
                f'"{old.name}" as it is. Drop that constraint first.'
            )


def swap_tables(context: TransactionContext, one: Table, other: Table) -> None:
    """Exchange the rows and columns of two tables, with their keys, constraints and order.

    Each name keeps its id, and so its history and grants, and its properties and indexes.
    """
    if one.id == other.id:
        raise ProgrammingError("A table cannot be swapped with itself.")
    snapshot, last_column_id = context.snapshot, max(one.last_column_id, other.last_column_id)
    for table, source in (one, other), (other, one):
        table.check_changeable()
        context.note_read(table)
        new = replace(
            table, columns=source.columns, generation=new_id(), last_column_id=last_column_id,
            cluster_by=source.cluster_by, primary_key=source.primary_key,
            partition_by=source.partition_by, constraints=source.constraints,
        )  # fmt: skip
        rows = (
            e for e in snapshot.table_data(source).entries() if _layout_of(e) in (None, source.id)
        )
        start_generation(context, "SWAP", table, new, entries=list(_entries_for(new, rows, ())))


def build_indexes(context: TransactionContext, table: Table, operation: str) -> None:
    """Build the table's copies that have no cubes, and its missing summaries."""
    for index in context.snapshot.definitions.index_layouts(table):
        if can_build(context.engine, index):
            context.cube_builder.build(index, operation)


def create_from_entries(
    context: TransactionContext,
    operation: str,
    new: Table,
    entries: Iterable[MetadataEntry],
    old: Relation | None,
) -> Table:
    """Create a table whose files exist already. The `entries` may still be another table's.

    If it replaces an `old` table it takes that table's id, and so its history and its grants.
    """
    if not isinstance(old, Table):
        own = list(_entries_for(new, entries, ()))
        context.transaction.apply(lambda snapshot: creation_change(snapshot, operation, new, own))
        return new
    properties = {**new.properties, **old.history_properties}
    if "retention" not in old.properties and new.retention < old.retention:
        del properties["retention"]
    last_column_id = max(old.last_column_id, new.last_column_id)
    new = replace(new, id=old.id, properties=properties, last_column_id=last_column_id)
    own = list(_entries_for(new, entries, context.snapshot.definitions.indexes(old)))
    context.source_snapshots.forget(old.id)
    start_generation(context, operation, old, new, entries=own, inherits=True, stays_unique=False)
    return new


def _entries_for(
    table: Table, entries: Iterable[MetadataEntry], replaced: Iterable[Index]
) -> Iterator[MetadataEntry]:
    """Yield another table's entries as this table's. Indexes must come first, and get new ids.

    An index table keeps the name that it had under the `replaced` index of the same name.
    """
    table_names = {fold_case(each.name): each.hive.table_name for each in replaced if each.hive}
    index_ids: dict[str, str] = {}
    for entry in entries:
        if isinstance(entry, Index):
            index_ids[entry.id] = new_id()
            name = table_names.get(fold_case(entry.name)) or default_name(table, entry.name)
            hive = entry.hive and replace(entry.hive, table_name=name)
            entry = replace(entry, id=index_ids[entry.id], hive=hive)
        elif isinstance(entry, Cube):
            entry = replace(
                entry,
                layout_id=table.id
                if entry.layout_id == entry.table_id
                else index_ids[entry.layout_id],
            )
        elif isinstance(entry, Summary):
            entry = replace(entry, index_id=index_ids[entry.index_id])
        assert isinstance(entry, Index | DataEntry)
        yield replace(entry, table_id=table.id)


def _layout_of(entry: MetadataEntry) -> str | None:
    if isinstance(entry, Summary):
        return entry.index_id
    return entry.layout_id if isinstance(entry, Cube) else None
