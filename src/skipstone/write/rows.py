"""A statement's new rows: an entry of the log if they are few, and else a cube."""

from __future__ import annotations

import zlib

import pyarrow as pa

from skipstone.engine.engine import Engine
from skipstone.engine.link import Link
from skipstone.engine.native import Params
from skipstone.errors import DataError, IntegrityError
from skipstone.model.definitions import Table
from skipstone.model.layout import Layout
from skipstone.model.log import Entry
from skipstone.sql.encoding import from_arrow
from skipstone.sql.projection import Projection
from skipstone.sql.quoting import identifier
from skipstone.store.local import LocalStore
from skipstone.table.memtable import entry_body
from skipstone.table.ordering import by_keys, order_of
from skipstone.table.scan import read_files
from skipstone.table.writer import CubeWriter
from skipstone.write.conform import NOT_NULL_FAILED
from skipstone.write.steps import Batch
from skipstone.write.transaction import Transaction

ENTRY_ROWS = 2048
ENTRY_BYTES = 256 << 10


def entry_of(table: Table, rows: pa.Table) -> Entry | None:
    """Of rows in their stored form, or None if they are too many or too large for the log."""
    if not _are_few(table, rows.num_rows) or rows.get_total_buffer_size() > 4 * ENTRY_BYTES:
        return None
    body = entry_body(table.columns, rows)
    entry = Entry(table.id, 0, rows.num_rows, body, zlib.crc32(body))
    return entry if len(body) <= ENTRY_BYTES else None


def _are_few(table: Table, rows: int) -> bool:
    return rows <= min(ENTRY_ROWS, table.file_rows - 1)


class NewRows:
    """First `write`, on the cursor that can read the rows; then, with that given back, `finish`."""

    def __init__(
        self,
        store: LocalStore,
        engine: Engine,
        transaction: Transaction,
        table: Table,
        may_log: bool = True,
    ) -> None:
        transaction.check_writable()
        self.table = table
        self._store = store
        self._engine = engine
        self._transaction = transaction
        self._may_log = may_log
        self._layout = Layout.of_table(table)
        self._entry: Entry | None = None
        self._writer: CubeWriter | None = None

    def write(
        self, link: Link, source: str, params: Params = None, rows: int | None = None
    ) -> None:
        """`source` is a query of the stored columns, with `rows` rows if known. It runs once."""
        try:
            if not (self._may_log and rows is not None and _are_few(self.table, rows)):
                self._write_files(link, source, params)
            elif (few := link.arrow(source, params)).num_rows:
                self._entry = entry_of(self.table, few)
                if self._entry is None:
                    self._write_back(link, few)
        except DataError as error:
            _, failed, column = str(error).partition(NOT_NULL_FAILED)
            if failed:
                raise IntegrityError(failed + column) from None
            raise

    def finish(self) -> Batch | None:
        """None if there was no row."""
        writer = self._writer
        if writer is None or not writer.files:
            return self._entry
        source = f"FROM {read_files(self._store, writer.files)}"
        is_small = _are_few(self.table, writer.rows) and writer.files[0].bytes <= ENTRY_BYTES
        with self._engine.link() as link:
            if self._may_log and is_small and (entry := entry_of(self.table, link.arrow(source))):
                writer.discard()
                return entry
            if self._layout.kind in (None, "sorted"):
                return writer.finish()
            # A curve needs a sample, and the rows could be read only once: so they are read back.
            arranged = self._transaction.writer(self._layout, stores_ids=False)
            with order_of(link, self._layout, source) as order:
                arranged.write(link, source, order=order, rows=writer.rows)
        writer.discard()
        return arranged.finish()

    def _write_files(self, link: Link, source: str, params: Params = None) -> None:
        order = by_keys(self._layout) if self._layout.kind == "sorted" else []
        self._writer = self._transaction.writer(self._layout, stores_ids=False)
        self._writer.write(link, source, params, order)

    def _write_back(self, link: Link, rows: pa.Table) -> None:
        columns, loan = self.table.columns, link.lend(rows)
        values = {c.id: from_arrow(identifier(c.stored_name), c.type) for c in columns}
        items = Projection(columns, decoded=False).items(values, row_id="")
        self._may_log = False
        self._write_files(link, f"SELECT {items} FROM {loan.name}")
