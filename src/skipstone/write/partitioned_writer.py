"""Writes rows in a layout's order, as one cube for each partition."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from skipstone.engine.cursor import EngineCursor
from skipstone.model.state.layout import Layout
from skipstone.sql.lexer.parameters import Params
from skipstone.table.executor import BuildRequest, UnboundQuery
from skipstone.table.format.read_sql import read_files
from skipstone.table.lake import Lake
from skipstone.table.writer.cube_writer import CubeWriter
from skipstone.table.writer.sort_order import fit_curve, key_order, layout_order, tie_breakers
from skipstone.write.pending_files import PendingFiles


def write_in_layout_order(
    cursor: EngineCursor, layout: Layout, writer: CubeWriter, source: str, rows: int, is_minor: bool
) -> None:
    """Write one partition's rows in the layout's order. The query `source` may run twice."""
    with layout_order(
        cursor, layout, fit_curve(cursor, layout, source), writer.stores_ids
    ) as order:
        writer.write(cursor, source, order=order, rows=rows, is_minor=is_minor)


class PartitionedWriter:
    """Writes the rows of a query that may run only once, as a cube for each partition.

    First call `write`, on the cursor that can read the rows. Then call `ordered_writers`, on any
    cursor.
    """

    def __init__(
        self, lake: Lake, pending_files: PendingFiles, layout: Layout, stores_ids: bool
    ) -> None:
        self.writers: list[CubeWriter] = []
        self._lake = lake
        self._are_ordered = False
        self._layout = layout
        self._new_writer = partial(pending_files.writer, layout, stores_ids)

    def write(
        self,
        cursor: EngineCursor,
        source: str,
        params: Params = None,
        order: Sequence[str] | None = None,
        rows: int | None = None,
    ) -> None:
        """Run `source` once and write its rows, on a warehouse if that takes the work.

        `order` has ORDER BY terms to use in place of a sorted layout's own.
        """
        layout, executor = self._layout, self._lake.executor
        build = BuildRequest(
            UnboundQuery(source, params), layout, self._new_writer, order, rows=rows
        )
        result = executor.write_cubes(cursor, build) if executor.is_enabled else None
        if isinstance(result, list):
            self.writers, self._are_ordered = result, True
            return
        source, params = (result.sql, None) if result else (source, params)
        writer = self._new_writer()
        if order is None:
            order = (
                key_order(layout) + tie_breakers(writer.stores_ids)
                if layout.kind == "sorted"
                else []
            )
        if layout.is_partitioned:
            self.writers = writer.write_partitions(cursor, source, params, order, self._new_writer)
        else:
            writer.write(cursor, source, params, order)
            self.writers = [writer] if writer.files else []

    def ordered_writers(self, cursor: EngineCursor) -> list[CubeWriter]:
        """Return a writer for each partition, whose files are in the layout's order.

        Rows are read back and written again in two cases: if the order is a space-filling curve,
        which needs a sample of them, and if a partition has several files, which may overlap.
        """
        return [
            each if self._is_ordered(each) else self._rewrite(cursor, each) for each in self.writers
        ]

    def _is_ordered(self, writer: CubeWriter) -> bool:
        if self._are_ordered or self._layout.kind is None:
            return True
        is_one_run = not self._layout.is_partitioned or len(writer.files) == 1
        return self._layout.kind == "sorted" and is_one_run

    def _rewrite(self, cursor: EngineCursor, unordered: CubeWriter) -> CubeWriter:
        writer = self._new_writer(unordered.partition)
        source = f"FROM {read_files(self._lake.store, unordered.files)}"
        write_in_layout_order(
            cursor, self._layout, writer, source, unordered.rows, self._layout.is_partitioned
        )
        unordered.discard()
        return writer
