"""TPC-H orders under its key, in each system. Each takes an upsert, and answers, in Arrow."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import skipstone
from systems.plain import open_duckdb


class SkipstoneOrders:
    name = "Skipstone"

    def __init__(self, source: Path, folder: Path) -> None:
        self.db = skipstone.connect(folder)
        self.db.sql(f"""
            CREATE TABLE orders (PRIMARY KEY (o_orderkey)) AS FROM {str(source)!r};
            CREATE INDEX by_customer ON orders (o_custkey);
            CREATE INDEX by_date ON orders (o_orderdate);
        """)

    def upsert(self, rows: pa.Table) -> None:
        self.db.write("orders", rows, mode="upsert")

    def query(self, sql: str) -> pa.Table:
        return self.db.sql(sql).to_arrow_table()


class DeltaOrders:
    """Queried through deltalake's own engine, with the table registered once for each version."""

    name = "deltalake"

    def __init__(self, source: Path, folder: Path) -> None:
        from deltalake import DeltaTable, write_deltalake

        write_deltalake(folder, pq.read_table(source))
        self.table, self.engine = DeltaTable(folder), None

    def upsert(self, rows: pa.Table) -> None:
        merge = self.table.merge(rows, "t.o_orderkey = s.o_orderkey", "s", "t")
        merge.when_matched_update_all().when_not_matched_insert_all().execute()
        self.engine = None

    def query(self, sql: str) -> pa.Table:
        from deltalake import QueryBuilder

        self.engine = self.engine or QueryBuilder().register("orders", self.table)
        return pa.table(self.engine.execute(sql).read_all())


class DuckOrders:
    name = "DuckDB's own table"

    def __init__(self, source: Path, folder: Path) -> None:
        folder.mkdir()
        self.duck = open_duckdb(str(folder / "orders.duckdb"))
        self.duck.execute("CREATE TABLE orders AS FROM read_parquet(?)", [str(source)])
        self.duck.execute("ALTER TABLE orders ADD PRIMARY KEY (o_orderkey); CHECKPOINT")

    def upsert(self, rows: pa.Table) -> None:
        self.duck.register("batch", rows)
        self.duck.execute("INSERT OR REPLACE INTO orders FROM batch")

    def query(self, sql: str) -> pa.Table:
        return self.duck.sql(sql).to_arrow_table()


class ChdbOrders:
    """A ReplacingMergeTree, read with FINAL, without which it would give old versions too."""

    name = "chdb"

    def __init__(self, source: Path, folder: Path) -> None:
        from chdb.session import Session

        self.session = Session(str(folder))
        self.session.query(f"""
            CREATE DATABASE shop;
            CREATE TABLE shop.orders ENGINE = ReplacingMergeTree ORDER BY o_orderkey
            AS SELECT * FROM file({str(source)!r})
            SETTINGS schema_inference_make_columns_nullable = 0
        """)
        self.session.query("USE shop")
        self.session.query("SET final = 1")

    def upsert(self, rows: pa.Table) -> None:
        self.session.query("INSERT INTO orders SELECT * FROM Python(rows)")

    def query(self, sql: str) -> pa.Table:
        return self.session.query(sql, "ArrowTable")
