"""Makes an earlier version of a table into live rows again, for CLONE, RESTORE and UNDROP.

The new table shares the files that exist. Two things are written, and only if VACUUM has freed
them: the rows that compaction has dropped since that version, and the indexes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pyroaring import BitMap64

from skipstone.errors import ConflictError
from skipstone.model.schema.definitions import Table
from skipstone.model.state.change import MetadataEntry
from skipstone.model.state.cube import Cube, CubeSet
from skipstone.model.state.deletion_vectors import DeletedRows, DeletionVector
from skipstone.model.state.layout import Layout
from skipstone.model.state.summary import Summary
from skipstone.plan.analysis.time_travel import TableVersion
from skipstone.plan.pruning.zone_pruning import select_blocks
from skipstone.sql.codegen.projection import Projection
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.replace_table import build_indexes
from skipstone.table.scan.scanner import Scanner
from skipstone.write.upsert import add_rows


@dataclass(frozen=True)
class Revival:
    """What a new table needs to have the rows of an earlier version.

    Attributes:
        table: The definition at that version, with a `last_column_id` that covers all the files.
        entries: The metadata entries of its indexes and of its data.
        undo_cubes: The cubes whose rows must be added, less the `deleted` ones.
        lacks_indexes: Whether VACUUM may have freed some of its copies or summaries.
    """

    table: Table
    entries: Sequence[MetadataEntry]
    undo_cubes: Sequence[Cube] = ()
    deleted: DeletedRows | None = None
    lacks_indexes: bool = False

    @staticmethod
    def of_past(context: TransactionContext, then: TableVersion) -> Revival:
        catalog, table, version = context.lake.catalog, then.table, then.snapshot.version
        if (past := catalog.history.past_table(table.id, version)) is None:
            raise ConflictError(f'VACUUM has removed version {version} of "{table.name}".')
        snapshot, checkpoint = past
        if checkpoint is None:
            # The summaries of a dropped index go at once, whatever their version.
            entries = [
                entry
                for entry in snapshot.entries_of(table)[1:]
                if not isinstance(entry, Summary) or catalog.has_folder(entry.id)
            ]
            return Revival(table, entries, lacks_indexes=version < catalog.history.purged_version())
        old, kept = snapshot.table_data(table), checkpoint.table_data(table)
        shared = {cube.id for cube in kept.own_cubes.cubes}
        undo_cubes = [cube for cube in old.own_cubes.cubes if cube.id not in shared]
        later = BitMap64(range(old.next_row - old.later_rows, kept.next_row))
        gone = later.union(old.deleted.ids(), *(cube.ids for cube in undo_cubes))
        vectors = [DeletionVector.from_ids(table.id, gone, checkpoint.version)] if gone else []
        indexes, newer = snapshot.definitions.indexes(table), checkpoint.definitions.table(table.id)
        return Revival(
            replace(table, last_column_id=(newer or table).last_column_id),
            [*indexes, *kept.own_cubes.cubes, *kept.log.entries(), *vectors],
            undo_cubes,
            old.deleted,
            lacks_indexes=True,
        )

    def complete(self, context: TransactionContext, new: Table, operation: str) -> None:
        """Give the table, which has been created from the entries, whatever it still lacks."""
        if self.lacks_indexes:
            build_indexes(context, new, operation)
        if self.undo_cubes and self.deleted is not None:
            rows, columns = context.row_writer(new, None), Layout.from_table(new).columns
            selections = select_blocks(CubeSet(self.undo_cubes), None, context.lake.manifest)
            with context.engine.cursor() as cursor:
                scanner = Scanner(context.lake, cursor)
                source = scanner.scan(Projection(columns, decoded=False), self.deleted, selections)
                rows.write(cursor, source, rows=sum(map(self.deleted.live_in, self.undo_cubes)))
            add_rows(operation, rows)
