"""The base class of the adapters, through which every system is built, queried and written."""

from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset
from harness.tables import Table
from harness.workload import Query

PreparedQuery = Callable[[], pa.Table]


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


class Adapter:
    """One table in one system, stored in a folder of its own.

    The constructor builds the table if the folder is missing, and otherwise opens it. So one
    process can build a table and another can query it.

    Args:
        is_tuned: Whether to use the set-up of the comparison, which is tuned for the query classes
            a to e, instead of the system's basic set-up. Each adapter says how the two differ.
    """

    name: str
    takes_upserts = True

    def __init__(self, table: Table, folder: Path, is_tuned: bool = False) -> None:
        self.table, self.folder, self.is_tuned = table, folder, is_tuned
        if folder.exists():
            self.open()
        else:
            folder.mkdir()
            self.build()

    def build(self) -> None:
        """Load the table into the empty folder, index it, and leave it open."""
        raise NotImplementedError

    def open(self) -> None:
        """Connect to what is in the folder."""
        raise NotImplementedError

    def query(self, sql: str) -> pa.Table:
        raise NotImplementedError

    def upsert(self, rows: pa.Table) -> None:
        raise NotImplementedError

    def prepare(self, query: Query) -> PreparedQuery:
        """Return a function that runs the query. Only the call of that function is timed."""
        sql = query.sql(self.table.name)
        return lambda: self.query(sql)

    def vacuum(self) -> None:
        """Delete the files that a write made obsolete. The comparison does not time this."""

    def disk_bytes(self) -> int:
        return size_of(self.folder)

    def stream_source(self) -> pa.RecordBatchReader:
        """Return the source's rows as a stream, so that a load need not hold them all in memory."""
        return pyarrow.dataset.dataset(self.table.source).scanner(batch_readahead=2).to_reader()
