"""Finds which row ids belong to each partition of a table."""

from __future__ import annotations

from collections.abc import Sequence

from pyroaring import BitMap64

from skipstone.engine.cursor import EngineCursor
from skipstone.model.schema.definitions import ROW_ID, Table
from skipstone.model.schema.partitions import Partition
from skipstone.model.state.deletion_vectors import DeletedRows, id_set
from skipstone.model.state.snapshot import TableData
from skipstone.sql.codegen.partition_expressions import by_partition
from skipstone.sql.codegen.projection import Projection
from skipstone.table.caches.memtable import BatchSlice
from skipstone.table.lake import Lake
from skipstone.table.scan.scanner import Scanner


def logged_ids(
    lake: Lake, cursor: EngineCursor, table: Table, log: Sequence[BatchSlice]
) -> dict[Partition, BitMap64]:
    """Return the ids of these log rows by partition, deleted ones included."""
    columns = {table.columns_by_id[field.column_id]: None for field in table.partition_by}
    scanner = Scanner(lake, cursor)
    rows = scanner.scan(Projection.stored(columns), DeletedRows(), [], log)
    groups = cursor.arrow(by_partition(table, rows, f"list({ROW_ID})"))
    return {
        tuple(partition.as_py()): id_set(ids.values.to_numpy())
        for partition, ids in zip(*groups.columns, strict=True)
    }


def live_ids(
    lake: Lake, cursor: EngineCursor, table: Table, table_data: TableData
) -> dict[Partition, BitMap64]:
    """Return the ids of the table's live rows by partition, without the empty partitions."""
    found = logged_ids(lake, cursor, table, lake.memtables.slices(table, table_data.log))
    for partition, cubes in table_data.own_cubes.partitions.items():
        found[partition] = BitMap64().union(
            found.get(partition, BitMap64()), *(c.ids for c in cubes.cubes)
        )
    live = {partition: table_data.deleted.live(ids) for partition, ids in found.items()}
    return {partition: ids for partition, ids in live.items() if ids}
