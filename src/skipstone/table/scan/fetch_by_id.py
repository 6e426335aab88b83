"""Writes the SQL that reads just the rows with given ids."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from pyroaring import BitMap64

from skipstone.engine.cursor import EngineCursor
from skipstone.model.state.cube import CubeSet
from skipstone.model.state.deletion_vectors import DeletedRows, DeletionVector, id_array
from skipstone.model.state.snapshot import TableData
from skipstone.model.values.sort_keys import INT64_MAX
from skipstone.plan.pruning.zone_pruning import RowGroupSelection, select_blocks
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.quoting import identifier
from skipstone.table.caches.memtable import BatchSlice, Memtables, concatenated
from skipstone.table.caches.row_cache import FileColumns
from skipstone.table.lake import Lake
from skipstone.table.scan.scanner import Scanner

_MAX_ROWS_PER_BLOCK = 4  # with more wanted rows for each block, few blocks could be skipped


def rows_by_id(
    lake: Lake,
    cursor: EngineCursor,
    scanner: Scanner,
    projection: Projection,
    table_data: TableData,
    ids: BitMap64,
) -> str:
    """Return a query of the rows with these ids, which must all be live.

    The projection must include the row id. A few rows of a cube are read by position. Many come
    from the row cache if that has room, and else from a scan.
    """
    cubes = CubeSet(cube for cube in table_data.own_cubes.cubes if cube.ids.intersect(ids))
    selections = [_narrowed(lake, each, ids) for each in select_blocks(cubes, None, lake.manifest)]
    scattered = [each for each in selections if len(each.blocks) and not each.row_ranges]
    if parts := _from_memory(lake, cursor, scanner, projection, scattered, ids):
        selections = [each for each in selections if each.row_ranges]
    if log := _from_log(lake, table_data, ids):
        parts.append(scanner.scan(projection, DeletedRows(), [], log))
    if selections or not parts:
        rows = scanner.scan(projection, DeletedRows(), selections)
        wanted = scanner.keep_alive(cursor.register(pa.table({"id": id_array(ids)})))
        parts.append(f"FROM ({rows}) WHERE {identifier(projection.id_names[0])} IN (FROM {wanted})")
    return " UNION ALL ".join(parts)


def _from_memory(
    lake: Lake,
    cursor: EngineCursor,
    scanner: Scanner,
    projection: Projection,
    selections: Sequence[RowGroupSelection],
    ids: BitMap64,
) -> list[str]:
    """Return queries of the rows from the row cache, or none unless it has room for them all."""
    cache, rows, parts = lake.row_cache, sum(each.cube.rows for each in selections), []
    for selection in selections:
        cube = selection.cube
        columns = [each for each in projection.columns if each.id in cube.column_stats]
        files = [FileColumns(cube, file, columns) for file in selection.files()]
        with lake.reading(cube.id):
            if not cache.has_room(cursor, files[0], rows):
                return []
            wanted = id_array(ids & cube.ids)
            found = concatenated([cache.find(cursor, each, wanted) for each in files])
        parts.append(scanner.in_memory(projection, found))
    return parts


def _from_log(lake: Lake, table_data: TableData, ids: BitMap64) -> list[BatchSlice]:
    log = table_data.log
    if not (log and ids.range_cardinality(log[0].first_row, log.end_row)):
        return []
    # This log may be an old version's, so its replay must not displace the lake's latest one.
    batches = Memtables(lake.read_wal_entry).batches(log)
    found = ((each, ids & BitMap64(range(each.first_row, each.end_row))) for each in batches)
    return [BatchSlice(batch, id_array(own)) for batch, own in found if own]


def _narrowed(lake: Lake, selection: RowGroupSelection, ids: BitMap64) -> RowGroupSelection:
    """Narrow the selection to the positions of these ids, unless they are too many.

    The delete filter already translates ids into positions, so it is given the ids as if deleted.
    """
    cube, manifest = selection.cube, selection.manifest
    if len(ids := ids & cube.ids) > _MAX_ROWS_PER_BLOCK * cube.blocks:
        return selection
    wanted, row_ranges = DeletedRows([DeletionVector.from_ids(cube.table_id, ids, INT64_MAX)]), {}
    with lake.reading(cube.id):
        for number, span in zip(selection.file_numbers(), selection.file_selections(), strict=True):
            if positions := sorted(
                lake.delete_positions.row_filter(cube, span, wanted, None).deleted.tolist()
            ):
                row_ranges[number] = [range(at, at + 1) for at in positions]
    blocks = np.isin(manifest.block_file, list(row_ranges)).nonzero()[0]
    return selection._replace(blocks=blocks, row_ranges=row_ranges)
