"""Finds the ids of the rows that a cube's files hold, whether those are deleted or not."""

from pyroaring import BitMap64

from skipstone.engine.cursor import EngineCursor
from skipstone.model.schema.definitions import ROW_ID
from skipstone.model.state.cube import Cube
from skipstone.model.state.deletion_vectors import id_set
from skipstone.table.format.read_sql import read_files, with_row_ids
from skipstone.table.lake import Lake


def stored_ids(lake: Lake, cursor: EngineCursor, cube: Cube) -> BitMap64:
    """Return the ids of the cube's rows. The files are read only if they lack some of its ids."""
    if cube.rows == len(ids := cube.ids):
        return ids
    if not cube.files:
        return BitMap64()
    with lake.reading(cube.id):
        return ids_of_rows(
            cursor, f"FROM {read_files(lake.store, lake.files(cube), with_row_ids(()))}"
        )


def ids_of_rows(cursor: EngineCursor, rows: str) -> BitMap64:
    """Return the values of ROW_ID in the query `rows`."""
    found = BitMap64()
    for batch in cursor.batches(f"SELECT {ROW_ID} FROM ({rows})"):
        found |= id_set(batch[0].to_numpy())
    return found
