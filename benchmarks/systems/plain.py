"""`lineitem` with three sorted copies, and the least that a query of it could cost."""

from collections.abc import Callable
from pathlib import Path

import duckdb
import pyarrow as pa
from harness.workload import CLASSES, COPIES, Query

import skipstone

Run = Callable[[], pa.Table]


def open_duckdb(database: str = ":memory:") -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(database, config={"autoinstall_known_extensions": False})
    connection.execute("SET parquet_metadata_cache = true; SET enable_progress_bar = false")
    return connection


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


class Skipstone:
    name = "Skipstone"

    def __init__(self, source: Path, folder: Path) -> None:
        self.db = skipstone.connect(folder)
        self.db.load("lineitem", source)
        for index, column in COPIES.items():
            self.db.sql(f"CREATE INDEX {index} ON lineitem ({column})")
        self.bytes = size_of(folder)

    def prepare(self, query: Query) -> Run:
        sql = query.sql("lineitem")
        return lambda: self.db.sql(sql).to_arrow_table()


class HandPicked:
    """DuckDB on just the right files of Skipstone's own layouts. Picking them is not timed."""

    name = "DuckDB, hand-picked file"

    def __init__(self, lake: Skipstone) -> None:
        self.duck = open_duckdb()
        self.bytes = lake.bytes
        self.files = {column: [] for column, _ in CLASSES.values()}
        for layout, _, _, path, _, _ in lake.db.sql("SHOW FILES FROM lineitem"):
            column = COPIES.get(layout, "l_orderkey")
            ends = f"SELECT min({column}), max({column}) FROM read_parquet(?)"
            self.files[column].append((path, *self.duck.execute(ends, [path]).fetchall()[0]))

    def prepare(self, query: Query) -> Run:
        files = self.files[query.column]
        paths = [path for path, low, high in files if low <= query.high and query.low <= high]
        sql = query.sql(f"read_parquet({paths or [files[0][0]]})")
        if query.column != "l_orderkey":
            sql = sql.replace("SELECT *", "SELECT * EXCLUDE (_row_id)")
        return lambda: self.duck.sql(sql).to_arrow_table()
