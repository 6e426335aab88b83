"""The adapter of Lance."""

from datetime import date

import pyarrow as pa
from harness.workload import Query

from systems.base import Adapter, PreparedQuery


class Lance(Adapter):
    """A Lance dataset with a B-tree on each column that queries filter on. It has one set-up.

    It is not queried in SQL: Lance finds the rows, and Arrow adds them up. So `prepare` takes only
    the query classes a to e, which are of `lineitem`.
    """

    name = "Lance"

    def build(self) -> None:
        import lance

        dataset = lance.write_dataset(self.stream_source(), self.folder)
        for column in self.table.filter_columns:
            dataset.create_scalar_index(column, "BTREE")
        self.open()

    def open(self) -> None:
        import lance

        self.dataset = lance.dataset(self.folder)

    def prepare(self, query: Query) -> PreparedQuery:
        if query.select == "*":
            return lambda: self.dataset.to_table(filter=query.condition)
        keys = query.groups.split(", ") if query.groups else []
        summed = "l_extendedprice" if isinstance(query.low, date) else "l_quantity"
        totals = [([], "count_all")] * ("count" in query.select) + [(summed, "sum")]
        return lambda: (
            self.dataset.to_table([*keys, summed], query.condition).group_by(keys).aggregate(totals)
        )

    def upsert(self, rows: pa.Table) -> None:
        merge = self.dataset.merge_insert(list(self.table.key))
        merge.when_matched_update_all().when_not_matched_insert_all().execute(rows)
