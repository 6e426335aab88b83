"""Gives an old version of a table from a later one, its *checkpoint*, whose files it shares.

Compaction would leave each old version with files of its own, most of whose rows are also in newer
files. VACUUM replaces those by what it takes to undo the later commits:

- an *undo vector* for each commit, with the ids that the commit deleted;
- *undo cubes*, with the rows that compaction has dropped on the way to the checkpoint.

Say that a version had the ids 0 to 9. Then 3 was deleted, 10 was added, and a merge left one cube
without 3. The version is that cube and an undo cube of row 3, with 10 counted as deleted.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pyroaring import BitMap64

from skipstone.model.state.cube import Cube, CubeSet
from skipstone.model.state.deletion_vectors import DeletedRows, DeletionVector
from skipstone.model.state.snapshot import TableData
from skipstone.model.state.wal import Log

UNDO_LAYOUT = "undo"
"""The `layout_id` under which an undo cube is stored."""


def undone(
    checkpoint: TableData,
    cubes: Sequence[Cube],
    vectors: Sequence[DeletionVector],
    version: int,
    next_row: int,
) -> TableData:
    """Return the table's data at a version before the checkpoint. It has no copies or summaries.

    Args:
        cubes, vectors: The undo cubes and undo vectors from after that version.
        next_row: The table's next row id at that version.
    """
    table_id, moved = checkpoint.table_id, BitMap64().union(*(cube.ids for cube in cubes))
    kept = [replace(cube, layout_id=table_id) for cube in cubes]
    for cube in checkpoint.own_cubes.cubes:
        if not moved.intersect(cube.ids):
            kept.append(cube)
        elif own_ids := cube.ids - moved:
            kept.append(replace(cube, only_ids=own_ids))
    # Any of these cubes may hold rows that count as deleted, whenever it was built.
    own = CubeSet(replace(cube, built_at=-1) for cube in kept if cube.first_row < next_row)
    log = Log(entry for entry in checkpoint.log.entries() if entry.first_row < next_row)
    later = BitMap64(range(next_row, max(own.end_row, next_row)))
    deleted = checkpoint.deleted.ids() - BitMap64().union(*(each.ids for each in vectors))
    hidden = (deleted & BitMap64(range(next_row))) | later
    vector = [DeletionVector.from_ids(table_id, hidden, version)] if hidden else []
    return TableData(table_id, log, DeletedRows(vector), {table_id: own}, later_rows=len(later))
