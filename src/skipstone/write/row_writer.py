"""Stores a statement's new rows: as one log entry if they are few, and else as cubes."""

from __future__ import annotations

import zlib
from dataclasses import replace

import pyarrow as pa

from skipstone.engine.cursor import EngineCursor
from skipstone.engine.engine import Engine
from skipstone.model.schema.definitions import ROW_ID, Table
from skipstone.model.state.cube import Cube
from skipstone.model.state.layout import Layout
from skipstone.model.state.wal import WalEntry
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.codegen.row_expressions import with_generated_columns
from skipstone.sql.lexer.parameters import Params
from skipstone.table.caches.memtable import MemtableBatch, entry_names
from skipstone.table.format.ipc import ipc_bytes
from skipstone.table.format.read_sql import read_files
from skipstone.table.lake import Lake
from skipstone.table.scan.scanner import Scanner
from skipstone.table.upsert.merge_policy import MergePolicy, with_omitted_column
from skipstone.table.upsert.merge_sql import with_defaults_as_oldest
from skipstone.table.writer.cube_writer import CubeWriter
from skipstone.table.writer.sort_order import key_order, tie_breakers
from skipstone.write.partitioned_writer import PartitionedWriter
from skipstone.write.row_changes import PendingRows
from skipstone.write.transaction import Transaction

ENTRY_ROWS = 2048
ENTRY_BYTES = 256 << 10
"""The most bytes of a log entry that is kept inside the catalog.

Without a primary key, an entry has at most ENTRY_ROWS rows and ENTRY_BYTES bytes. With a primary
key it may be larger, and an entry of over ENTRY_BYTES is stored as a file.
"""

KEYED_SCALE = 16
"""With a primary key, a log entry may have 16 times the rows, and 32 times the bytes.

Such a table logs more, since its cubes all overlap in their keys, and a lookup may read each one.
"""


def max_entry_rows(table: Table) -> int:
    """Return the most rows that one log entry of the table may have."""
    return min(ENTRY_ROWS * (KEYED_SCALE if table.primary_key else 1), table.file_rows - 1)


def _max_entry_bytes(table: Table) -> int:
    return ENTRY_BYTES * (2 * KEYED_SCALE if table.primary_key else 1)


class RowWriter:
    """Stores the new rows of one statement, which are not yet part of the table.

    Give it the rows with `write` or `set_rows`. Without a `policy`, then call `finish`. With one,
    rows that share a primary key must first be *resolved*: merged or refused. So call
    `unresolved_rows` in place of `finish`, and give the outcome to the writer from
    `for_resolved_rows`.

    Args:
        may_log: Whether a few rows may become a log entry. If not, `write` always makes cubes.
        policy: What becomes of rows that share a primary key. None if the table has no primary key,
            or if the keys need no resolving.
    """

    def __init__(
        self,
        lake: Lake,
        engine: Engine,
        transaction: Transaction,
        table: Table,
        may_log: bool = True,
        policy: MergePolicy | None = None,
    ) -> None:
        transaction.check_writable()
        table.check_changeable()
        self.lake, self.engine, self.transaction, self.table = lake, engine, transaction, table
        self.policy = policy
        self._raw_table = with_omitted_column(table) if policy and policy.optional_ids else table
        self.may_log = may_log
        self._in_memory: pa.Table | None = None
        self._cubes: PartitionedWriter | None = None

    @property
    def input_table(self) -> Table:
        """The table as incoming rows must fit it.

        Where the policy allows NULL in the input, NOT NULL holds only for the primary key here. The
        other columns are checked once the keys are resolved.
        """
        table = self._raw_table
        if not (self.policy and self.policy.allows_input_nulls):
            return table
        columns = (
            replace(each, not_null=each in table.primary_key_columns) for each in table.columns
        )
        return replace(table, columns=tuple(columns))

    def for_resolved_rows(self) -> RowWriter:
        """Return a new writer, for the rows that result from resolving these rows' keys."""
        return RowWriter(self.lake, self.engine, self.transaction, self.table, self.may_log)

    def set_rows(self, rows: pa.Table) -> None:
        """Take the rows from Arrow. They have the stored columns, in order."""
        names = entry_names(self._raw_table.stored_columns)
        self._in_memory = rows if rows.schema.names == names else rows.rename_columns(names)

    def write(
        self,
        cursor: EngineCursor,
        source: str,
        params: Params = None,
        rows: int | None = None,
        in_order: bool = False,
    ) -> None:
        """Take the rows from a query of the stored columns, and compute the generated ones anew.

        Args:
            rows: The number of rows, if known. Only then may `source` run twice.
            in_order: The rows already come in the order of the primary key, and need no sort.
        """
        if self.policy and self.policy.kept_ids and self.table.hidden_column:
            source = with_defaults_as_oldest(self.table, self.policy.kept_ids, source)
        source = with_generated_columns(self.table, source)
        is_few = self.may_log and rows is not None and rows <= max_entry_rows(self.table)
        if is_few and (in_memory := cursor.arrow_if_small(source, params)) is not None:
            self.set_rows(in_memory)
        else:
            self._write_files(cursor, source, params, rows, in_order)

    def unresolved_rows(self) -> MemtableBatch | Cube | None:
        """Return the rows for key resolution, or None if there are none.

        A cube here spans all partitions. It is sorted by primary key, and then by order of writing.
        """
        self._read_back()
        if self._in_memory is not None:
            return (
                MemtableBatch(0, self._in_memory.combine_chunks())
                if self._in_memory.num_rows
                else None
            )
        return self._writers[0].finish() if self._writers else None

    def query(self, scanner: Scanner) -> str | None:
        """Return a query of the stored columns of the rows so far, or None if there are none."""
        if self._in_memory is not None:
            stored = Projection(self.table.stored_columns, decoded=False)
            return scanner.pending_rows(stored, [MemtableBatch(0, self._in_memory)])
        files = [file for writer in self._writers for file in writer.files]
        return f"FROM {read_files(self.lake.store, files)}" if files else None

    def finish(self) -> PendingRows:
        """Return the rows as a log entry or as durable cubes, with ids from 0."""
        self._read_back()
        if self._in_memory is not None and self._in_memory.num_rows:
            if entry := self._entry(self._in_memory):
                return PendingRows([entry])
            self._write_back()
        cubes: list[Cube] = []
        if self._cubes:
            with self.engine.cursor() as cursor:
                writers = self._cubes.ordered_writers(cursor)
            for writer in writers:
                first = cubes[-1].end_row if cubes else 0
                cubes.append(replace(writer.finish(), first_row=first, end_row=first + writer.rows))
        return PendingRows(cubes)

    @property
    def _writers(self) -> list[CubeWriter]:
        return self._cubes.writers if self._cubes else []

    def _entry(self, rows: pa.Table) -> WalEntry | None:
        """Return the rows as a log entry, or None if they are too large for one."""
        table = self.table
        limit = _max_entry_bytes(table)
        # The buffers' size is quicker to find than nbytes, but overstates that of a slice.
        if rows.num_rows > max_entry_rows(table) or (
            rows.get_total_buffer_size() > limit and rows.nbytes > limit
        ):
            return None
        if table.partition_by and rows.num_rows > 1:
            # Then a partition's ids are a few runs, which take little room in its cube's record.
            rows = rows.sort_by([(str(each.column_id), "ascending") for each in table.partition_by])
        body = ipc_bytes(rows)
        if len(body) > limit:
            return None
        entry = WalEntry(table.id, 0, rows.num_rows, len(body), zlib.crc32(body), body)
        if len(body) <= ENTRY_BYTES:
            return entry
        return replace(
            entry, body=None, folder_id=self.transaction.pending_files.write_entry(table.id, body)
        )

    def _write_files(
        self, cursor: EngineCursor, source: str, params: Params, rows: int | None, in_order: bool
    ) -> None:
        layout, order = Layout.from_table(self.table), None
        if self.policy:
            layout = Layout.from_table(replace(self._raw_table, partition_by=()))
            if not self.policy.refuses_duplicates:  # numbering the rows takes one thread
                source = f"SELECT *, row_number() OVER () AS {ROW_ID} FROM ({source})"
                order = [*key_order(layout), *tie_breakers(stores_ids=True)]
        elif in_order and not layout.is_partitioned:
            order = []
        can_repeat = not self.transaction.side_effects

        def write() -> PartitionedWriter:
            pending_files = self.transaction.pending_files
            cubes = PartitionedWriter(self.lake, pending_files, layout, stores_ids=False)
            cubes.write(cursor, source, params, order, rows, can_repeat)
            return cubes

        # A failed query would abort the cursor's transaction, and so could not run again.
        is_sparing = layout.kind and can_repeat and not cursor.in_transaction
        self._cubes = self.engine.sort_sparingly(write) if is_sparing else write()

    def _read_back(self) -> None:
        """Move the rows from files into memory, if they turn out to be few enough for the log."""
        writers = self._writers if self.may_log else []
        files = [file for writer in writers for file in writer.files]
        is_few = sum(file.rows for file in files) <= max_entry_rows(self.table)
        if files and is_few and sum(file.bytes for file in files) <= _max_entry_bytes(self.table):
            with self.engine.cursor() as cursor:
                in_memory = cursor.arrow_if_small(f"FROM {read_files(self.lake.store, files)}")
            if in_memory is None:
                return
            self.set_rows(in_memory)
            for writer in writers:
                writer.discard()
            self._cubes = None

    def _write_back(self) -> None:
        """Move the rows from memory into files, since they are too large for the log."""
        with self.engine.cursor() as cursor:
            scanner = Scanner(self.lake, cursor)
            self._write_files(cursor, self.query(scanner) or "", None, None, False)
