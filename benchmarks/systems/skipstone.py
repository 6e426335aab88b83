"""The adapters of Skipstone itself."""

import pyarrow as pa
from harness.workload import Query

import skipstone
from systems.base import Adapter, PreparedQuery


class Skipstone(Adapter):
    """A local lake with default settings, whose table has a sorted copy for each of its `copies`.

    The tuned set-up adds a materialized view of the table's totals, and reconnects after the build.
    """

    name = "Skipstone"

    def build(self) -> None:
        self.open()
        table = self.table
        self.create_table()
        for index, column in table.copies.items():
            self.db.sql(f"CREATE INDEX {index} ON {table.name} ({column})")
        if self.is_tuned:
            self.db.sql(f"CREATE MATERIALIZED VIEW totals AS {table.totals.sql(table.name)}")
            self.db.close()
            self.open()

    def create_table(self) -> None:
        table = self.table
        if table.is_keyed or self.is_tuned:
            key = f"(PRIMARY KEY ({table.key_sql}))" if table.is_keyed else ""
            self.db.sql(f"CREATE TABLE {table.name} {key} AS FROM {str(table.source)!r}")
        else:
            self.db.load(table.name, table.source)

    def open(self) -> None:
        self.db = skipstone.connect(self.folder)

    def query(self, sql: str) -> pa.Table:
        return self.db.sql(sql).to_arrow_table()

    def upsert(self, rows: pa.Table) -> None:
        self.db.write(self.table.name, rows, mode="upsert")


class SkipstoneExternal(Skipstone):
    """A lake that indexes the Delta table at the table's `source`, and does not load it."""

    name = "Skipstone, external"

    def create_table(self) -> None:
        self.db.sql(f"CREATE EXTERNAL TABLE {self.table.name} FROM {str(self.table.source)!r}")


class SkipstoneConnection:
    """Queries of `lineitem` through a connection that the caller opened, such as to a server."""

    def __init__(self, name: str, db: skipstone.Connection) -> None:
        self.name, self.db = name, db

    def prepare(self, query: Query) -> PreparedQuery:
        sql = query.sql("lineitem")
        return lambda: self.db.sql(sql).to_arrow_table()
