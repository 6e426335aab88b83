"""Makes checkpoints, after which a table's history costs only the rows that have changed.

Of the files that compaction has replaced, only the rows that it dropped are kept, in an undo cube.
model/state/undo.py says how old versions are then read.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from pyroaring import BitMap64

from skipstone.catalog.db.connection import UnknownOutcomeError
from skipstone.catalog.db.row_checksums import damaged_catalog
from skipstone.catalog.versions import checkpoints
from skipstone.catalog.versions.checkpoints import CheckpointBudget
from skipstone.catalog.versions.past_tables import read_past
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.engine import Engine
from skipstone.errors import DatabaseError, Error, InternalError
from skipstone.model.schema.definitions import Table
from skipstone.model.state.cube import Cube, CubeSet
from skipstone.model.state.deletion_vectors import DeletedRows, DeletionVector
from skipstone.model.state.layout import Layout
from skipstone.model.state.undo import UNDO_LAYOUT
from skipstone.model.state.wal import Log, WalEntry
from skipstone.model.values.sort_keys import INT64_MAX
from skipstone.plan.pruning.zone_pruning import select_blocks
from skipstone.sql.codegen.projection import Projection
from skipstone.table.caches.memtable import Memtables
from skipstone.table.lake import Lake
from skipstone.table.scan.scanner import Scanner
from skipstone.table.scan.stored_ids import stored_ids
from skipstone.write.partitioned_writer import write_in_layout_order
from skipstone.write.pending_files import PendingFiles

Part = Cube | WalEntry


def make_checkpoint(
    lake: Lake, engine: Engine, table_id: str, last: int, budget: CheckpointBudget
) -> bool:
    """Make the table's next checkpoint up to the version `last`. Return False if none is due."""
    catalog, before = lake.catalog, lake.catalog.snapshot()
    with catalog.database.reading() as connection:
        if (plan := checkpoints.next_checkpoint(connection, table_id, last, budget)) is None:
            return False
        start, end = (read_past(connection, table_id, v).snapshot for v in (plan.start, plan.end))
        retired = checkpoints.retired_entries(connection, plan)
        vectors = checkpoints.undo_vectors(connection, plan)
    table = end.definitions.table(table_id)
    assert table is not None
    newly_deleted = end.state_of(table).deleted - start.state_of(table).deleted
    if sum(vector.count for vector in vectors) != newly_deleted:
        raise damaged_catalog(f'it lacks a record of the deleted rows of "{table.name}"')
    pending, kept = PendingFiles(lake.store), set[str]()
    try:
        cube = _undo_cube(lake, engine, pending, table, retired, end.table_data(table).own_cubes)
        before.check_ancestor_of(catalog.snapshot())
        kept = {cube.id} if cube else set()
        store = partial(checkpoints.store, catalog.database)
        catalog.database.write(lambda c: store(c, plan, cube, vectors, pending.for_commit().get))
    except Error as error:
        kept = kept if isinstance(error, UnknownOutcomeError) else set()
        raise
    finally:
        pending.discard(but=kept)
    return True


def _undo_cube(
    lake: Lake,
    engine: Engine,
    pending: PendingFiles,
    table: Table,
    retired: Sequence[Part],
    remaining: CubeSet,
) -> Cube | None:
    """Write the rows that the retired parts have and the remaining cubes lack, if there are any."""
    originals, covered = _originals(retired)
    successors = [cube for cube in remaining.cubes if cube.ids.intersect(covered)]
    if BitMap64().union(*(cube.ids for cube in successors)) != covered:
        raise damaged_catalog(f'it lacks a record of the earlier files of "{table.name}"')
    rows = sum(map(_rows_of, originals)) - sum(cube.rows for cube in successors)
    if not rows:
        return None
    layout = Layout.from_table(table)
    with engine.cursor() as cursor:
        had, has = (_stored_ids(lake, cursor, parts) for parts in (originals, successors))
        ids = had - has
        others = DeletedRows([DeletionVector.from_ids(table.id, covered - ids, INT64_MAX)])
        cubes = CubeSet(
            each for each in originals if isinstance(each, Cube) and each.ids.intersect(ids)
        )
        entries = (each for each in originals if isinstance(each, WalEntry))
        log = Memtables(lake.read_wal_entry).slices(
            table, Log(e for e in entries if _ids_of(e).intersect(ids))
        )
        selections = select_blocks(cubes, None, lake.manifest)
        scanner, writer = Scanner(lake, cursor), pending.writer(layout, stores_ids=True)
        try:
            source = scanner.scan(Projection.stored(layout.columns), others, selections, log)
            write_in_layout_order(cursor, pending, layout, writer, source, rows, True)
        except DatabaseError as error:
            lake.diagnose(error, selections)
    if not writer.rows == len(ids) == rows:
        raise InternalError(f'The history of "{table.name}" does not have the rows that it should.')
    return replace(writer.finish().covering(ids), layout_id=UNDO_LAYOUT)


def _originals(retired: Sequence[Part]) -> tuple[list[Part], BitMap64]:
    """Return the parts that were not made from other retired ones, and the ids that they cover."""
    originals, covered = [], BitMap64()
    for part in retired:
        if not (ids := _ids_of(part)).intersect(covered):
            originals.append(part)
            covered |= ids
    return originals, covered


def _stored_ids(lake: Lake, cursor: EngineCursor, parts: Sequence[Part]) -> BitMap64:
    """Return the ids of the rows that the parts hold, whether deleted or not."""
    found = BitMap64()
    for part in parts:
        found |= stored_ids(lake, cursor, part) if isinstance(part, Cube) else _ids_of(part)
    return found


def _ids_of(part: Part) -> BitMap64:
    return part.ids if isinstance(part, Cube) else BitMap64(range(part.first_row, part.end_row))


def _rows_of(part: Part) -> int:
    return part.rows if isinstance(part, Cube) else part.end_row - part.first_row
