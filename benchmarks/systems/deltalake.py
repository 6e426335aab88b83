"""The adapters of deltalake, the Python package of delta-rs."""

import pyarrow as pa
import pyarrow.parquet as pq

from systems.base import Adapter


class Delta(Adapter):
    """A Delta table in the order of its source, which is queried through deltalake's own engine.

    The table is registered with that engine once for each version. The tuned set-up does so as part
    of the build or the upsert, and the basic one in the first query after it. The tuned set-up also
    streams its load, where the basic one reads the whole source into memory.
    """

    name = "deltalake"

    def build(self) -> None:
        from deltalake import write_deltalake

        rows = self.stream_source() if self.is_tuned else pq.read_table(self.table.source)
        write_deltalake(self.folder, rows)
        self.open()

    def open(self) -> None:
        from deltalake import DeltaTable

        self.delta = DeltaTable(self.folder)
        self._engine = self._new_engine() if self.is_tuned else None

    def _new_engine(self):
        from deltalake import QueryBuilder

        return QueryBuilder().register(self.table.name, self.delta)

    def query(self, sql: str) -> pa.Table:
        self._engine = self._engine or self._new_engine()
        return pa.table(self._engine.execute(sql).read_all())

    def upsert(self, rows: pa.Table) -> None:
        same_key = " AND ".join(f"t.{column} = s.{column}" for column in self.table.key)
        merge = self.delta.merge(rows, same_key, "s", "t")
        merge.when_matched_update_all().when_not_matched_insert_all().execute()
        if self.is_tuned:
            self.open()
        else:
            self._engine = None

    def vacuum(self) -> None:
        """Delete the replaced files. Otherwise each merge would add the table's size on disk."""
        self.delta.vacuum(retention_hours=0, enforce_retention_duration=False, dry_run=False)


class DeltaSourceOrder(Delta):
    """`Delta`, under the name that it has in the reports that also show `DeltaZOrder`."""

    name = "deltalake, source order"


class DeltaZOrder(Delta):
    """A Delta table in Z-order on the columns that queries filter on."""

    name = "deltalake, Z-order"
    takes_upserts = False  # The first merge would undo the order.

    def build(self) -> None:
        super().build()
        self.delta.optimize.z_order(self.table.filter_columns, max_spill_size=8 << 30)
        self.vacuum()
        self.open()
