"""The adapter of chdb, which is ClickHouse as a library."""

import pyarrow as pa

from systems.base import Adapter


class Chdb(Adapter):
    """A MergeTree that is ordered by the table's `key`.

    A keyed table is a ReplacingMergeTree. It is read with FINAL, without which queries would also
    return the old versions of rows.

    The tuned set-up has an index granularity of 1,024, is merged into one part, and does not
    compress results. It has a projection for each copy and one for the totals, unless the table is
    keyed: a query with FINAL uses no projection.
    """

    name = "chdb"

    def build(self) -> None:
        self.open()
        table = self.table
        engine = "ReplacingMergeTree" if table.is_keyed else "MergeTree"
        create = f"CREATE TABLE {table.name} ENGINE = {engine} ORDER BY ({table.key_sql})"
        rows = f"SELECT * FROM file({str(table.source)!r})"
        not_null = "schema_inference_make_columns_nullable = 0"
        if not self.is_tuned:
            self.session.query(f"{create} AS {rows} SETTINGS {not_null}")
            return
        self.session.query(f"SET {not_null}")
        settings = "index_granularity = 1024, old_parts_lifetime = 0"
        self.session.query(f"{create} SETTINGS {settings} EMPTY AS {rows}")
        for number, projection in enumerate(self._projections()):
            self.session.query(f"ALTER TABLE {table.name} ADD PROJECTION p{number} ({projection})")
        self.session.query(f"INSERT INTO {table.name} {rows}")
        self.session.query(f"OPTIMIZE TABLE {table.name} FINAL")
        self.session.close()
        self.open()

    def _projections(self) -> list[str]:
        if self.table.is_keyed:
            return []
        ordered = [f"SELECT * ORDER BY {column}" for column in self.table.copies.values()]
        return [*ordered, f"SELECT {self.table.totals.select} GROUP BY {self.table.totals.groups}"]

    def open(self) -> None:
        from chdb.session import Session

        self.session = Session(str(self.folder))
        self.session.query("CREATE DATABASE IF NOT EXISTS tpch")
        self.session.query("USE tpch")
        self.session.query(f"SET final = {int(self.table.is_keyed)}")
        if self.is_tuned:
            self.session.query("SET output_format_arrow_compression_method = 'none'")

    def query(self, sql: str) -> pa.Table:
        if not self.is_tuned:
            return self.session.query(sql, "ArrowTable")
        # An uncompressed "ArrowTable" would point into memory that chdb has freed.
        return pa.ipc.open_file(self.session.query(sql, "Arrow").bytes()).read_all()

    def upsert(self, rows: pa.Table) -> None:
        # chdb finds the variable `rows` by its name.
        self.session.query(f"INSERT INTO {self.table.name} SELECT * FROM Python(rows)")

    def disk_bytes(self) -> int:
        """Return the size of the active parts, without those that are merged and await deletion."""
        parts = self.query("SELECT sum(bytes_on_disk) FROM system.parts WHERE active")
        return parts[0][0].as_py()
