"""A statement's new rows: an entry of the log if they are few, and else cubes."""

from __future__ import annotations

import zlib
from dataclasses import replace

import pyarrow as pa

from skipstone.engine.cursor import EngineCursor
from skipstone.engine.engine import Engine
from skipstone.engine.private_api import Params
from skipstone.errors import DataError, IntegrityError
from skipstone.model.schema.definitions import ROW_ID, Table
from skipstone.model.state.cube import Cube
from skipstone.model.state.layout import Layout
from skipstone.model.state.wal import WalEntry
from skipstone.sql.codegen.projection import Projection
from skipstone.table.caches.memtable import MemtableBatch, entry_names
from skipstone.table.format.ipc import ipc_bytes
from skipstone.table.format.read_sql import read_files
from skipstone.table.lake import Lake
from skipstone.table.scan.scanner import Scanner
from skipstone.table.upsert.merge_policy import MergePolicy, with_omitted_column
from skipstone.table.upsert.merge_sql import with_oldest
from skipstone.table.writer.cube_writer import CubeWriter
from skipstone.table.writer.sort_order import by_keys, ties
from skipstone.write.coercion import NOT_NULL_FAILED
from skipstone.write.partitioned_writer import PartitionedWriter
from skipstone.write.row_changes import PendingRows
from skipstone.write.transaction import Transaction

ENTRY_ROWS = 2048
ENTRY_BYTES = 256 << 10
"""A larger entry is a file."""

KEYED_SCALE = 16
"""A keyed table logs this many times more, since each of its cubes overlaps all the others."""


def few_rows(table: Table) -> int:
    """The most that an entry has."""
    return min(ENTRY_ROWS * (KEYED_SCALE if table.key else 1), table.file_rows - 1)


def _few_bytes(table: Table) -> int:
    return ENTRY_BYTES * (2 * KEYED_SCALE if table.key else 1)


class RowWriter:
    """First `write`, on the cursor that can read the rows, or `hold`; then `finish`.

    Rows with a `rule` have yet to meet the table's keys, and end in `staged` instead.
    """

    def __init__(
        self,
        lake: Lake,
        engine: Engine,
        transaction: Transaction,
        table: Table,
        may_log: bool = True,
        rule: MergePolicy | None = None,
    ) -> None:
        transaction.check_writable()
        table.check_changeable()
        self.lake, self.engine, self.transaction, self.table = lake, engine, transaction, table
        self.rule = rule
        self._raw = with_omitted_column(table) if rule and rule.optional_ids else table
        self.may_log = may_log
        self._held: pa.Table | None = None
        self._cubes: PartitionedWriter | None = None

    @property
    def intake(self) -> Table:
        """The table as raw rows must fit it. Some constraints wait for the finished ones."""
        table = self._raw
        if not (self.rule and self.rule.takes_nulls):
            return table
        columns = (replace(each, not_null=each in table.key_columns) for each in table.columns)
        return replace(table, columns=tuple(columns))

    def finished(self) -> RowWriter:
        """For what the rule makes of these."""
        return RowWriter(self.lake, self.engine, self.transaction, self.table, self.may_log)

    def hold(self, rows: pa.Table) -> None:
        """`rows` has the stored columns."""
        names = entry_names(self._raw.stored_columns)
        self._held = rows if rows.schema.names == names else rows.rename_columns(names)

    def write(
        self,
        cursor: EngineCursor,
        source: str,
        params: Params = None,
        rows: int | None = None,
        in_order: bool = False,
    ) -> None:
        """`source` is a query of the stored columns, with `rows` rows if known.

        Only then may it run twice. Rows that are `in_order` of the key need no sort.
        """
        if self.rule and self.rule.kept_ids and self.table.hidden_column:
            source = with_oldest(self.table, self.rule.kept_ids, source)
        try:
            is_few = self.may_log and rows is not None and rows <= few_rows(self.table)
            if is_few and (held := cursor.arrow_if_small(source, params)) is not None:
                self.hold(held)
            else:
                self._write_files(cursor, source, params, rows, in_order)
        except DataError as error:
            _, failed, column = str(error).partition(NOT_NULL_FAILED)
            if failed:
                raise IntegrityError(failed + column) from None
            raise

    def staged(self) -> MemtableBatch | Cube | None:
        """A cube spans partitions. It is sorted by key, and then in the order of writing."""
        self._read_back()
        if self._held is not None:
            return MemtableBatch(0, self._held.combine_chunks()) if self._held.num_rows else None
        return self._writers[0].finish() if self._writers else None

    def query(self, scanner: Scanner) -> str | None:
        """Of the stored columns of the rows so far, if there are any."""
        if self._held is not None:
            stored = Projection(self.table.stored_columns, decoded=False)
            return scanner.whole(stored, [MemtableBatch(0, self._held)])
        files = [file for writer in self._writers for file in writer.files]
        return f"FROM {read_files(self.lake.store, files)}" if files else None

    def finish(self) -> PendingRows:
        self._read_back()
        if self._held is not None and self._held.num_rows:
            if entry := self._entry(self._held):
                return PendingRows([entry])
            self._write_back()
        cubes: list[Cube] = []
        if self._cubes:
            with self.engine.cursor() as cursor:
                writers = self._cubes.arranged(cursor)
            for writer in writers:
                first = cubes[-1].end_row if cubes else 0
                cubes.append(replace(writer.finish(), first_row=first, end_row=first + writer.rows))
        return PendingRows(cubes)

    @property
    def _writers(self) -> list[CubeWriter]:
        return self._cubes.writers if self._cubes else []

    def _entry(self, rows: pa.Table) -> WalEntry | None:
        table = self.table
        limit = _few_bytes(table)
        # The first size is quicker to find, but counts all of what the rows are a slice of.
        if rows.num_rows > few_rows(table) or (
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
            entry, body=None, folder_id=self.transaction.drafts.write_entry(table.id, body)
        )

    def _write_files(
        self, cursor: EngineCursor, source: str, params: Params, rows: int | None, in_order: bool
    ) -> None:
        layout, order = Layout.of_table(self.table), None
        if self.rule:
            layout = Layout.of_table(replace(self._raw, partition_by=()))
            if not self.rule.refuses:  # numbering the rows takes one thread
                source = f"SELECT *, row_number() OVER () AS {ROW_ID} FROM ({source})"
                order = [*by_keys(layout), *ties(stores_ids=True)]
        elif in_order and not layout.is_partitioned:
            order = []
        self._cubes = PartitionedWriter(
            self.lake, self.transaction.drafts, layout, stores_ids=False
        )
        self._cubes.write(cursor, source, params, order, rows)

    def _read_back(self) -> None:
        """Rows that turn out to be few."""
        writers = self._writers if self.may_log else []
        files = [file for writer in writers for file in writer.files]
        is_few = sum(file.rows for file in files) <= few_rows(self.table)
        if files and is_few and sum(file.bytes for file in files) <= _few_bytes(self.table):
            with self.engine.cursor() as cursor:
                held = cursor.arrow_if_small(f"FROM {read_files(self.lake.store, files)}")
            if held is None:
                return
            self.hold(held)
            for writer in writers:
                writer.discard()
            self._cubes = None

    def _write_back(self) -> None:
        with self.engine.cursor() as cursor:
            scanner = Scanner(self.lake, cursor)
            self._write_files(cursor, self.query(scanner) or "", None, None, False)
