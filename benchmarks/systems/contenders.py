"""`lineitem` in each system of the comparison, tuned for the five classes of query.

Each builds its folder if that is missing, and otherwise opens it. With `keyed` it takes upserts.
"""

from datetime import date
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset
from harness.workload import CLASSES, COPIES, KEY, TOTALS, Query

from systems.plain import Run, open_duckdb, size_of

_COLUMNS = [column for column, _ in CLASSES.values()]
_KEY = ", ".join(KEY)


class Contender:
    name: str
    takes_upserts = True

    def __init__(self, source: Path, folder: Path, keyed: bool = False) -> None:
        self.source, self.folder, self.keyed = source, folder, keyed
        if not folder.exists():
            folder.mkdir()
            self.build()
        self.open()

    @property
    def bytes(self) -> int:
        return size_of(self.folder)

    def prepare(self, query: Query) -> Run:
        sql = query.sql("lineitem")
        return lambda: self.query(sql)

    def tidy(self) -> None:
        """After an upsert, and not timed."""

    def batches(self) -> pa.RecordBatchReader:
        return pyarrow.dataset.dataset(self.source).scanner(batch_readahead=2).to_reader()


class Ours(Contender):
    name = "Skipstone"

    def build(self) -> None:
        import skipstone

        with skipstone.connect(self.folder) as db:
            key = f"(PRIMARY KEY ({_KEY}))" if self.keyed else ""
            db.sql(f"CREATE TABLE lineitem {key} AS FROM {str(self.source)!r}")
            for index, column in COPIES.items():
                db.sql(f"CREATE INDEX {index} ON lineitem ({column})")
            db.sql(f"CREATE MATERIALIZED VIEW totals AS {TOTALS.sql('lineitem')}")

    def open(self) -> None:
        import skipstone

        self.db = skipstone.connect(self.folder)

    def query(self, sql: str) -> pa.Table:
        return self.db.sql(sql).to_arrow_table()

    def upsert(self, rows: pa.Table) -> None:
        self.db.write("lineitem", rows, mode="upsert")


class DuckTable(Contender):
    name = "DuckDB's own table"
    indexed: tuple[str, ...] = ()

    def build(self) -> None:
        with open_duckdb(str(self.folder / "tpch.duckdb")) as duck:
            duck.execute("CREATE TABLE lineitem AS FROM read_parquet(?)", [str(self.source)])
            if self.keyed:
                duck.execute(f"ALTER TABLE lineitem ADD PRIMARY KEY ({_KEY})")
            for column in self.indexed:
                duck.execute(f"CREATE INDEX by_{column} ON lineitem ({column}); CHECKPOINT")

    def open(self) -> None:
        self.duck = open_duckdb(str(self.folder / "tpch.duckdb"))

    def query(self, sql: str) -> pa.Table:
        return self.duck.sql(sql).to_arrow_table()

    def upsert(self, rows: pa.Table) -> None:
        self.duck.register("batch", rows)
        self.duck.execute("INSERT OR REPLACE INTO lineitem FROM batch")


class DuckArt(DuckTable):
    name = "DuckDB with ART indexes"
    indexed = tuple(_COLUMNS)


class DuckParquet(DuckTable):
    name = "DuckDB over Parquet"
    takes_upserts = False

    @property
    def bytes(self) -> int:
        return self.source.stat().st_size

    def build(self) -> None:
        """It reads the generated file."""

    def open(self) -> None:
        self.duck = open_duckdb()

    def prepare(self, query: Query) -> Run:
        sql = query.sql(f"read_parquet({str(self.source)!r})")
        return lambda: self.query(sql)


class Chdb(Contender):
    """Keyed, it is read with FINAL, which uses no projection; so it then has none."""

    name = "chdb"

    def build(self) -> None:
        self.open()
        engine = "ReplacingMergeTree" if self.keyed else "MergeTree"
        rows = f"SELECT * FROM file({str(self.source)!r})"
        self.session.query("SET schema_inference_make_columns_nullable = 0")
        self.session.query(f"""
            CREATE TABLE lineitem ENGINE = {engine} ORDER BY ({_KEY})
            SETTINGS index_granularity = 1024, old_parts_lifetime = 0 EMPTY AS {rows}""")
        orders = [f"SELECT * ORDER BY {column}" for column in _COLUMNS[1:]]
        totals = f"SELECT {TOTALS.select} GROUP BY {TOTALS.groups}"
        for number, projection in enumerate([] if self.keyed else [*orders, totals]):
            self.session.query(f"ALTER TABLE lineitem ADD PROJECTION p{number} ({projection})")
        self.session.query(f"INSERT INTO lineitem {rows}")
        self.session.query("OPTIMIZE TABLE lineitem FINAL")
        self.session.close()

    @property
    def bytes(self) -> int:
        """Without the parts that it has merged, and has yet to delete."""
        parts = self.query("SELECT sum(bytes_on_disk) FROM system.parts WHERE active")
        return parts[0][0].as_py()

    def open(self) -> None:
        from chdb.session import Session

        self.session = Session(str(self.folder))
        self.session.query("CREATE DATABASE IF NOT EXISTS tpch")
        self.session.query("USE tpch")
        self.session.query(f"SET final = {int(self.keyed)}")
        self.session.query("SET output_format_arrow_compression_method = 'none'")

    def query(self, sql: str) -> pa.Table:
        # Its own "ArrowTable" points into memory that is freed, unless that is compressed.
        return pa.ipc.open_file(self.session.query(sql, "Arrow").bytes()).read_all()

    def upsert(self, rows: pa.Table) -> None:
        self.session.query("INSERT INTO lineitem SELECT * FROM Python(rows)")


class Delta(Contender):
    """Queried through deltalake's own engine, with the table registered once for each version."""

    name = "deltalake, source order"

    def build(self) -> None:
        from deltalake import write_deltalake

        write_deltalake(self.folder, self.batches())

    def open(self) -> None:
        from deltalake import DeltaTable, QueryBuilder

        self.table = DeltaTable(self.folder)
        self.engine = QueryBuilder().register("lineitem", self.table)

    def query(self, sql: str) -> pa.Table:
        return pa.table(self.engine.execute(sql).read_all())

    def upsert(self, rows: pa.Table) -> None:
        merge = self.table.merge(rows, " AND ".join(f"t.{c} = s.{c}" for c in KEY), "s", "t")
        merge.when_matched_update_all().when_not_matched_insert_all().execute()
        self.open()

    def tidy(self) -> None:
        """Or each merge would take the table's disk once more."""
        self.table.vacuum(retention_hours=0, enforce_retention_duration=False, dry_run=False)


class DeltaZOrder(Delta):
    name = "deltalake, Z-order"
    takes_upserts = False  # the first merge would undo the order

    def build(self) -> None:
        super().build()
        self.open()
        self.table.optimize.z_order(_COLUMNS, max_spill_size=8 << 30)
        self.tidy()


class Lance(Contender):
    """It finds the rows, and Arrow adds them up."""

    name = "Lance"

    def build(self) -> None:
        import lance

        dataset = lance.write_dataset(self.batches(), self.folder)
        for column in _COLUMNS:
            dataset.create_scalar_index(column, "BTREE")

    def open(self) -> None:
        import lance

        self.dataset = lance.dataset(self.folder)

    def prepare(self, query: Query) -> Run:
        if query.select == "*":
            return lambda: self.dataset.to_table(filter=query.condition)
        keys = query.groups.split(", ") if query.groups else []
        summed = "l_extendedprice" if isinstance(query.low, date) else "l_quantity"
        totals = [([], "count_all")] * ("count" in query.select) + [(summed, "sum")]
        return lambda: (
            self.dataset.to_table([*keys, summed], query.condition).group_by(keys).aggregate(totals)
        )

    def upsert(self, rows: pa.Table) -> None:
        merge = self.dataset.merge_insert(list(KEY))
        merge.when_matched_update_all().when_not_matched_insert_all().execute(rows)


CONTENDERS = Ours, DuckArt, Chdb, DuckTable, Lance, Delta, DeltaZOrder, DuckParquet
