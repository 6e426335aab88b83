"""Keeps the rows of small tables in DuckDB's memory, once a connection has read them a few times.

Opening a Parquet file takes DuckDB as long as the whole of a simple query of such a table. The rows
are those of one version of the table, in their stored form, so any write makes them useless.
"""

from __future__ import annotations

from dataclasses import dataclass
from weakref import ReferenceType, ref

from skipstone.engine.cursor import EngineCursor, RegisteredData
from skipstone.model.schema.definitions import Column, Table
from skipstone.model.state.snapshot import TableData
from skipstone.plan.pruning.zone_pruning import select_blocks
from skipstone.sql.codegen.projection import Projection
from skipstone.table.lake import Lake
from skipstone.table.scan.scanner import Scanner

_MAX_ROWS, _MAX_BLOCKS, _MAX_BYTES = 4096, 4, 1 << 20
_READS_BEFORE_KEEPING = 3
_BYTES_OF_VALUE, _BYTES_OF_COLUMN = 16, 16 << 10


@dataclass(eq=False)
class _Entry:
    """The cache's entry for some columns of a table. The rows are kept while it lives."""

    table_data: ReferenceType[TableData]
    columns: tuple[Column, ...]
    reads: int = 0
    nbytes: int = 0
    is_too_large: bool = False  # also at later versions, since finding out takes long


def kept_rows(
    lake: Lake,
    cursor: EngineCursor,
    table: Table,
    table_data: TableData,
    columns: tuple[Column, ...],
) -> RegisteredData | None:
    """Count a read of these columns. Return all the live rows, if they are kept by now."""
    cubes, log = table_data.own_cubes, table_data.log
    if cubes.rows + log.rows > _MAX_ROWS or cubes.blocks > _MAX_BLOCKS:
        return None
    cache, key = lake.shared.small_tables, (id(lake), table.id, *(each.id for each in columns))
    entry = cache.get(key)
    if entry and entry.is_too_large:
        return None
    if entry is None or entry.table_data() is not table_data or entry.columns != columns:
        cache.put(key, entry := _Entry(ref(table_data), columns))
    entry.reads += 1
    if entry.reads != _READS_BEFORE_KEEPING:
        return lake.small_tables.get(entry)
    scanner = Scanner(lake, cursor)
    files, slices = select_blocks(cubes, None, lake.manifest), lake.memtables.slices(table, log)
    if sum(each.plain_bytes() for each in files) + log.bytes > _MAX_BYTES:
        return None
    rows = scanner.scan(Projection(columns, decoded=False), table_data.deleted, files, slices)
    # A file's size says little of that of its rows, since it has each repeated text only once.
    [lengths] = cursor.run(f"SELECT sum(strlen(CAST(COLUMNS(*) AS VARCHAR))) FROM ({rows})")
    size = sum(filter(None, lengths)) + table_data.live_rows * len(columns) * _BYTES_OF_VALUE
    if size > _MAX_BYTES:
        entry.is_too_large = True
        return None
    lake.small_tables[entry] = kept = cursor.register_query(rows)
    entry.nbytes = size + len(columns) * _BYTES_OF_COLUMN
    cache.put(key, entry)
    return kept
