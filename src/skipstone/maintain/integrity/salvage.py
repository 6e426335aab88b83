"""Writes a damaged cube of a table anew, from its whole blocks and from the table's copies.

Every layout knows its rows by id, so each row can come from any block that has it and is whole.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from skipstone.engine.cursor import EngineCursor
from skipstone.errors import CorruptionError, InternalError
from skipstone.model.schema.definitions import ROW_ID, Table
from skipstone.model.state.cube import Cube, CubeSet
from skipstone.model.state.deletion_vectors import DeletedRows, id_array
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import Snapshot
from skipstone.plan.pruning.zone_pruning import RowGroupSelection, select_blocks
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.quoting import identifiers
from skipstone.table.lake import Lake
from skipstone.table.scan.scanner import Scanner
from skipstone.table.scan.stored_ids import ids_of_rows, stored_ids
from skipstone.write.partitioned_writer import write_in_layout_order
from skipstone.write.pending_files import PendingFiles


class SalvagedCube(NamedTuple):
    """A cube with all the live rows of a damaged one.

    Attributes:
        is_equal: Whether it has the deleted rows and the dropped columns too, which earlier
            versions need.
    """

    cube: Cube
    is_equal: bool


def salvage(
    lake: Lake,
    cursor: EngineCursor,
    pending: PendingFiles,
    snapshot: Snapshot,
    table: Table,
    damaged: Cube,
) -> SalvagedCube | None:
    """Write the damaged cube's rows anew. Return None if no layout has some live row whole."""
    columns = tuple(each for each in table.columns if each.id in damaged.column_stats)
    layout, table_data = (
        Layout.from_table(replace(table, columns=columns)),
        snapshot.table_data(table),
    )
    wanted = live = table_data.deleted.live(damaged.ids)
    with suppress(CorruptionError):
        wanted = stored_ids(lake, cursor, damaged)
    copies = (
        cube
        for copy in snapshot.definitions.layouts(table)[1:]
        if copy.column_ids >= layout.column_ids
        for cube in table_data.cubes(copy.id).cubes
        if cube.first_row < damaged.end_row and damaged.first_row < cube.end_row
    )
    scanner, projection = Scanner(lake, cursor), Projection.stored(layout.columns)
    sources, lacking = [], wanted
    for cube in (damaged, *copies):
        if lacking and (blocks := list(_whole_blocks(lake, cursor, projection, cube))):
            rows = " UNION ALL ".join(scanner.scan(projection, DeletedRows(), [b]) for b in blocks)
            ids = lacking & ids_of_rows(cursor, rows)
            listed = scanner.keep_alive(cursor.register(pa.table({"id": id_array(ids)})))
            sources.append(f"FROM ({rows}) WHERE {ROW_ID} IN (FROM {listed})")
            lacking = lacking - ids
    if lacking.intersect(live):
        return None
    writer, count = pending.writer(layout, True, damaged.partition), len(wanted - lacking)
    if count:
        source = " UNION ALL ".join(sources)
        source = source if layout.keys else f"FROM ({source}) ORDER BY {ROW_ID} ASC"
        write_in_layout_order(cursor, pending, layout, writer, source, count, False)
    if writer.rows != count:
        raise InternalError(f'The repair of "{table.name}" did not find the rows that it should.')
    kept = ("first_row", "end_row", "only_ids", "built_at", "rows_written")
    cube = replace(writer.finish(), **{name: getattr(damaged, name) for name in kept})
    has_all_columns = not damaged.has_column_other_than(layout.column_ids)
    return SalvagedCube(cube, has_all_columns and count == damaged.rows)


def _whole_blocks(
    lake: Lake, cursor: EngineCursor, projection: Projection, cube: Cube
) -> Iterator[RowGroupSelection]:
    """Yield a selection of each file's blocks that can be read, if it has any."""
    selections: Sequence[RowGroupSelection] = ()
    with suppress(CorruptionError):  # its manifest is damaged
        selections = select_blocks(CubeSet([cube]), None, lake.manifest)
    for whole in selections:
        for number, blocks in whole.by_file().items():
            try:
                lake.store.verify(whole.manifest.files[number])
                yield whole._replace(blocks=blocks)
            except CorruptionError:
                singles = (
                    whole._replace(blocks=each).with_row_ranges() for each in blocks[:, None]
                )
                yield from (each for each in singles if _can_read(lake, cursor, projection, each))


def _can_read(
    lake: Lake, cursor: EngineCursor, projection: Projection, block: RowGroupSelection
) -> bool:
    names = identifiers([ROW_ID, *(column.stored_name for column in projection.columns)])
    try:
        rows = Scanner(lake, cursor).scan(projection, DeletedRows(), [block])
        cursor.run(f"SELECT sum(hash({names})) FROM ({rows})")
    except CorruptionError:
        return False
    return True
