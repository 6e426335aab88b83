"""Chooses or writes the data files of a table that is published as an Iceberg snapshot.

The table's own files are used where possible. But whoever gets a file can read all its bytes. So a
file is written anew if it has a deleted row, a dropped column or a hidden one. It is also written
anew if a column must be converted or filled with a default, or if Iceberg's readers would fail on
the file. The rows in the log get new files.
"""

from __future__ import annotations

import hashlib
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from skipstone.engine.cursor import EngineCursor
from skipstone.errors import Error
from skipstone.interop.publishing.columns import IcebergColumn
from skipstone.model.schema.definitions import Table
from skipstone.model.schema.partitions import Partition
from skipstone.model.state.cube import DataFile
from skipstone.model.state.snapshot import TableData
from skipstone.model.values.zone_maps import ColumnStatsArray, ZoneMap
from skipstone.plan.pruning.zone_pruning import RowGroupSelection, select_blocks
from skipstone.sql.codegen.partition_expressions import by_partition, partition_of
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.quoting import identifier, literal
from skipstone.table.format.field_ids import field_ids_of
from skipstone.table.format.footers import read_blocks
from skipstone.table.lake import Lake
from skipstone.table.scan.scanner import Scanner

Rewritten = Mapping[str, tuple[str, int, int]]
"""The path, rows and bytes of each file that was written anew, by a digest of its origin."""

_32_BITS = ("integer", "date")


class ExportedFile(NamedTuple):
    """A data file of a snapshot. `zone_map` bounds its stored columns, where that is known."""

    path: str
    rows: int
    bytes: int
    partition: Partition
    zone_map: ZoneMap | None


class DataFileExporter:
    """Collects the data files of one snapshot, and writes new ones to `folder`.

    It notes each new file in `rewritten`, by a digest of what it was made from, so that a later
    snapshot can use it again.
    """

    def __init__(
        self,
        lake: Lake,
        cursor: EngineCursor,
        table: Table,
        table_data: TableData,
        columns: Sequence[IcebergColumn],
        folder: str,
    ) -> None:
        self.rewritten: dict[str, tuple[str, int, int]] = {}
        self._lake, self._cursor, self._table, self._table_data = lake, cursor, table, table_data
        self._columns, self._folder = columns, folder
        self._stored = Projection(table.columns, decoded=False)

    def export(self, earlier: Rewritten, known: Container[str]) -> list[ExportedFile]:
        """Return the files that together hold the table's rows.

        Args:
            earlier: What the last snapshot rewrote.
            known: The paths that the last snapshot had.
        """
        files = []
        for whole in select_blocks(self._table_data.own_cubes, None, self._lake.manifest):
            for number, blocks in whole.by_file().items():
                selection, file = whole._replace(blocks=blocks), whole.manifest.files[number]
                if found := self._of_a_file(selection, file, earlier, known):
                    path, rows, size = found
                    zone_map = whole.manifest.blocks.take(blocks)
                    if rows < file.rows:  # a bound may be the value of a deleted row
                        zone_map = self._zone_map_of(DataFile(path, rows, size, offset=0))
                    files.append(ExportedFile(*found, whole.cube.partition, zone_map))
        return [*files, *self._of_the_log()]

    def _zone_map_of(self, rewritten: DataFile) -> ZoneMap:
        columns = [replace(each.column, type=each.type) for each in self._columns]
        blocks, _ = read_blocks(self._lake.store.open(rewritten), 0, columns)
        return ZoneMap(
            len(blocks),
            lambda id_: ColumnStatsArray.from_stats([each.column_stats[id_] for each in blocks]),
        )

    def _of_a_file(
        self,
        selection: RowGroupSelection,
        file: DataFile,
        earlier: Rewritten,
        known: Container[str],
    ) -> tuple[str, int, int] | None:
        """Return the path, rows and bytes to publish for a file, or None for no rows."""
        lake, cube, deleted, deleted_count = self._lake, selection.cube, self._table_data.deleted, 0
        with lake.reading(cube.id):
            if lake.store.display_path(file.path) not in known:
                lake.store.verify(file, content=False)
            if deleted.count_in(cube):
                deleted_count = len(
                    lake.delete_positions.row_filter(
                        cube, selection.file_selections()[0], deleted, None
                    ).deleted
                )
        if deleted_count == file.rows:
            return None
        fills = [c.fill for c in self._table.columns if c.fill and c.id not in cube.column_stats]
        made_from = file.path, self._table.generation, deleted_count, fills, self._copy("", "")
        digest = hashlib.sha256(ascii(made_from).encode()).hexdigest()
        has_more = deleted_count or cube.has_column_other_than(self._table.columns_by_id)
        is_as_stored = not (has_more or fills or any(each.value for each in self._columns))
        if is_as_stored and digest not in earlier:
            if not (is_known := lake.store.display_path(file.path) in known):
                with lake.reading(cube.id):  # other engines will not verify it
                    lake.store.verify(file)
            if is_known or _is_readable(lake.store.open(file), selection, self._columns):
                return file.path, file.rows, file.bytes
        if digest in earlier:
            self.rewritten[digest] = earlier[digest]
        else:
            scanner = Scanner(lake, self._cursor)
            self.rewritten[digest] = self._write(
                digest, scanner.scan(self._stored, deleted, [selection])
            )
        return self.rewritten[digest]

    def _of_the_log(self) -> Iterator[ExportedFile]:
        """Write the rows that are still in the log, as a file for each partition."""
        table, cursor, scanner = self._table, self._cursor, Scanner(self._lake, self._cursor)
        log = self._lake.memtables.slices(table, self._table_data.log)
        rows = scanner.scan(self._stored, self._table_data.deleted, [], log)
        partitions = cursor.run(by_partition(table, rows)) if table.partition_by else [([],)]
        for at, (partition,) in enumerate(partitions if log else ()):
            listed = ", ".join("NULL" if each is None else literal(each) for each in partition)
            same = f"to_json({partition_of(table)}) = to_json([{listed}])" if partition else "true"
            path, count, size = self._write(f"log-{at}", f"FROM ({rows}) WHERE {same}")
            yield from [ExportedFile(path, count, size, tuple(partition), None)] if count else ()

    def _write(self, name: str, rows: str) -> tuple[str, int, int]:
        path = f"{self._folder}/{name}.parquet"
        [(_, count, size, *_)] = self._cursor.run(self._copy(rows, self._lake.store.locate(path)))
        return path, count, size

    def _copy(self, rows: str, path: str) -> str:
        """Return the COPY that writes rows in Parquet's first version, which all can read."""
        items, ids = [], []
        for column, type_, value in self._columns:
            name = identifier(column.stored_name)
            items.append(f"{value or name} AS {name}")
            ids.append(f"{name}: {field_ids_of(column.id, type_)}")
        options = (
            f"FORMAT parquet, return_stats, use_tmp_file false, field_ids {{{', '.join(ids)}}}"
        )
        return f"COPY (SELECT {', '.join(items)} FROM ({rows})) TO {literal(path)} ({options})"


def _is_readable(
    opened: pa.NativeFile, selection: RowGroupSelection, columns: Sequence[IcebergColumn]
) -> bool:
    """Whether PyIceberg and Arrow can read a file as it is.

    PyIceberg may refuse its schema, and Arrow refuses deltas of over 32 bits in a column of 32
    bits.
    """
    from pyiceberg.io.pyarrow import pyarrow_to_schema

    def may_overflow(each: IcebergColumn) -> bool:
        if each.column.id not in selection.cube.column_stats:
            return False
        if each.type.id not in _32_BITS:
            return any(part.id in _32_BITS for part in each.type.walk())
        low, high, *_ = selection.cube.column_stats[each.column.id]
        return not (isinstance(low, int) and isinstance(high, int) and high - low < 2**31)

    try:
        with opened:
            file = pq.ParquetFile(opened, pre_buffer=False)
            pyarrow_to_schema(file.schema_arrow)
            if names := [each.column.stored_name for each in columns if may_overflow(each)]:
                for _ in file.iter_batches(columns=names):
                    pass
    except Error:
        raise
    except Exception:  # pyiceberg raises errors of many classes
        return False
    return True
