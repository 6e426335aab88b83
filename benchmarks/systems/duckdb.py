"""The adapters of DuckDB: over its own storage, and over Parquet files."""

import duckdb
import pyarrow as pa
from harness.workload import Query

from systems.base import Adapter, PreparedQuery
from systems.skipstone import Skipstone


def open_duckdb(database: str = ":memory:") -> duckdb.DuckDBPyConnection:
    """Connect to DuckDB with the settings that every benchmark gives it."""
    connection = duckdb.connect(database, config={"autoinstall_known_extensions": False})
    connection.execute("SET parquet_metadata_cache = true; SET enable_progress_bar = false")
    return connection


class DuckDbTable(Adapter):
    """A table in a DuckDB database file, with no index but that of its primary key, if it has one.

    The tuned set-up reconnects after the build. The basic one checkpoints instead.
    """

    name = "DuckDB's own table"
    has_art_indexes = False

    def build(self) -> None:
        self.open()
        table, execute = self.table, self.duck.execute
        execute(f"CREATE TABLE {table.name} AS FROM read_parquet(?)", [str(table.source)])
        if table.is_keyed:
            execute(f"ALTER TABLE {table.name} ADD PRIMARY KEY ({table.key_sql})")
        if self.has_art_indexes:
            for column in table.filter_columns:
                execute(f"CREATE INDEX by_{column} ON {table.name} ({column}); CHECKPOINT")
        if self.is_tuned:
            self.duck.close()
            self.open()
        else:
            execute("CHECKPOINT")

    def open(self) -> None:
        self.duck = open_duckdb(str(self.folder / "tpch.duckdb"))

    def query(self, sql: str) -> pa.Table:
        return self.duck.sql(sql).to_arrow_table()

    def upsert(self, rows: pa.Table) -> None:
        self.duck.register("batch", rows)
        self.duck.execute(f"INSERT OR REPLACE INTO {self.table.name} FROM batch")


class DuckDbArt(DuckDbTable):
    """A DuckDB table with an ART index on each column that queries filter on."""

    name = "DuckDB with ART indexes"
    has_art_indexes = True


class DuckDbParquet(DuckDbTable):
    """DuckDB over the source's Parquet file, so there is nothing to build."""

    name = "DuckDB over Parquet"
    takes_upserts = False

    def build(self) -> None:
        self.open()

    def open(self) -> None:
        self.duck = open_duckdb()

    def prepare(self, query: Query) -> PreparedQuery:
        sql = query.sql(f"read_parquet({str(self.table.source)!r})")
        return lambda: self.query(sql)

    def disk_bytes(self) -> int:
        return self.table.source.stat().st_size


class HandPickedFiles:
    """DuckDB over just those files of a Skipstone table that a query needs.

    Picking the files is not timed, so this is the least time that Skipstone's query could take.
    """

    name = "DuckDB, hand-picked file"

    def __init__(self, lake: Skipstone) -> None:
        self.duck, table = open_duckdb(), lake.table
        self._table_order = table.key[0]
        # For each column: the path, minimum and maximum of each file that is sorted on it.
        self._files = {column: [] for column in table.filter_columns}
        for layout, _, _, path, _, _ in lake.db.sql(f"SHOW FILES FROM {table.name}"):
            column = table.copies.get(layout, self._table_order)
            min_max = f"SELECT min({column}), max({column}) FROM read_parquet(?)"
            self._files[column].append((path, *self.duck.execute(min_max, [path]).fetchall()[0]))

    def prepare(self, query: Query) -> PreparedQuery:
        files = self._files[query.column]
        paths = [path for path, low, high in files if low <= query.high and query.low <= high]
        sql = query.sql(f"read_parquet({paths or [files[0][0]]})")
        if query.column != self._table_order:  # The files of a copy also store row ids.
            sql = sql.replace("SELECT *", "SELECT * EXCLUDE (_row_id)")
        return lambda: self.duck.sql(sql).to_arrow_table()
