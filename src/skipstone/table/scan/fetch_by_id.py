"""The SQL that reads just the rows with some ids."""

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
from skipstone.plan.pruning.zone_pruning import RowGroupSelection, select
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.quoting import identifier
from skipstone.table.caches.memtable import Memtables, Slice, concatenated
from skipstone.table.caches.row_cache import FileColumns
from skipstone.table.lake import Lake
from skipstone.table.scan.scanner import Scanner

_ROWS_A_BLOCK = 4  # with more, few blocks are spared


def pick(
    lake: Lake,
    cursor: EngineCursor,
    scanner: Scanner,
    projection: Projection,
    table_data: TableData,
    ids: BitMap64,
) -> str:
    """They must all be live, and the `projection` must have the ids."""
    cubes = CubeSet(cube for cube in table_data.own.cubes if cube.ids.intersect(ids))
    selections = [_narrowed(lake, each, ids) for each in select(cubes, None, lake.manifest)]
    scattered = [each for each in selections if len(each.blocks) and not each.stretches]
    if parts := _from_memory(lake, cursor, scanner, projection, scattered, ids):
        selections = [each for each in selections if each.stretches]
    if log := _of_log(lake, table_data, ids):
        parts.append(scanner.scan(projection, DeletedRows(), [], log))
    if selections or not parts:
        rows = scanner.scan(projection, DeletedRows(), selections)
        wanted = scanner.hold(cursor.register(pa.table({"id": id_array(ids)})))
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
    """None of them, unless the row index has room for all."""
    index, rows, parts = lake.row_index, sum(each.cube.rows for each in selections), []
    for selection in selections:
        cube = selection.cube
        columns = [each for each in projection.columns if each.id in cube.column_stats]
        pieces = [FileColumns(cube, file, columns) for file in selection.files()]
        with lake.reading(cube.id):
            if not index.has_room(cursor, pieces[0], rows):
                return []
            wanted = id_array(ids & cube.ids)
            found = concatenated([index.find(cursor, each, wanted) for each in pieces])
        parts.append(scanner.in_memory(projection, found))
    return parts


def _of_log(lake: Lake, table_data: TableData, ids: BitMap64) -> list[Slice]:
    log = table_data.log
    if not (log and ids.range_cardinality(log[0].first_row, log.end_row)):
        return []
    # A replay of its own, since this log may be an old one.
    segments = Memtables(lake.read_entry).segments(log)
    found = ((each, ids & BitMap64(range(each.first_row, each.end_row))) for each in segments)
    return [Slice(segment, id_array(own)) for segment, own in found if own]


def _narrowed(lake: Lake, selection: RowGroupSelection, ids: BitMap64) -> RowGroupSelection:
    """The sieve finds where rows are by their ids, so it is given the wanted ones as dead."""
    cube, manifest = selection.cube, selection.manifest
    if len(ids := ids & cube.ids) > _ROWS_A_BLOCK * cube.blocks:
        return selection
    wanted, stretches = DeletedRows([DeletionVector.of(cube.table_id, ids, INT64_MAX)]), {}
    with lake.reading(cube.id):
        for number, span in zip(selection.file_numbers(), selection.spans(), strict=True):
            if places := sorted(lake.sieve.sift(cube, span, wanted, None).deleted.tolist()):
                stretches[number] = [range(at, at + 1) for at in places]
    blocks = np.isin(manifest.block_file, list(stretches)).nonzero()[0]
    return selection._replace(blocks=blocks, stretches=stretches)
