"""Writes rows in a layout's order, as one cube for each partition."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial

from skipstone.engine.cursor import EngineCursor
from skipstone.engine.error_translation import OutOfMemoryError
from skipstone.model.state.layout import Layout
from skipstone.sql.lexer.parameters import Params
from skipstone.table.executor import BuildRequest, UnboundQuery
from skipstone.table.lake import Lake
from skipstone.table.writer.cube_writer import CubeWriter
from skipstone.table.writer.range_sort import write_sorted
from skipstone.table.writer.sort_order import fit_curve, key_order, layout_order, tie_breakers
from skipstone.write.pending_files import PendingFiles

_UNBOUNDED = frozenset({"varchar", "blob", "list", "array", "map", "variant", "geometry"})
_WIDE_SORT_BYTES = 2 << 30  # what a thread needs to sort rows of some 10 KB


def write_in_layout_order(
    cursor: EngineCursor,
    pending_files: PendingFiles,
    layout: Layout,
    writer: CubeWriter,
    source: str,
    rows: int,
    is_minor: bool,
) -> None:
    """Write one partition's rows in the layout's order. The query `source` may run again."""
    with layout_order(
        cursor, layout, fit_curve(cursor, layout, source), writer.stores_ids
    ) as order:
        new_writer = partial(pending_files.writer, layout, writer.stores_ids)
        write_sorted(cursor, writer, source, order, rows, is_minor, new_writer)


class PartitionedWriter:
    """Writes the rows of a query as a cube for each partition.

    First call `write`, on the cursor that can read the rows. Then call `ordered_writers`, on any
    cursor.
    """

    def __init__(
        self, lake: Lake, pending_files: PendingFiles, layout: Layout, stores_ids: bool
    ) -> None:
        self.writers: list[CubeWriter] = []
        self._lake, self._pending_files = lake, pending_files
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
        can_repeat: bool = True,
    ) -> None:
        """Write the rows of `source`, on a warehouse if that takes the work.

        Args:
            order: ORDER BY terms to use in place of a sorted layout's own.
            can_repeat: Whether `source` may run a second time, should its sort run out of memory.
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
            return
        can_repeat = can_repeat and not cursor.in_transaction
        is_done = False
        if not order or can_repeat or not self._may_be_too_wide(cursor):
            with suppress(OutOfMemoryError) if order and can_repeat else nullcontext():
                writer.write(cursor, source, params, order)
                is_done = True
        if not is_done:
            writer.discard()
            writer = self._sorted_from_files(cursor, source, params, order)
        self.writers = [writer] if writer.files else []

    def _may_be_too_wide(self, cursor: EngineCursor) -> bool:
        """Whether rows of some kilobytes, which these columns allow, would fail DuckDB's sort."""
        types = (column.type for column in self._layout.columns)
        is_unbounded = any(part.id in _UNBOUNDED for type_ in types for part in type_.walk())
        return is_unbounded and cursor.memory_per_thread() < _WIDE_SORT_BYTES

    def _sorted_from_files(
        self, cursor: EngineCursor, source: str, params: Params, order: Sequence[str]
    ) -> CubeWriter:
        """Write the rows as they come, and then sort those files, which can be read in ranges."""
        has_ids = tie_breakers(stores_ids=True)[0] in order
        new_writer = partial(self._pending_files.writer, self._layout, has_ids)
        unsorted, writer = new_writer(), self._new_writer()
        unsorted.write(cursor, source, params)
        if unsorted.files:
            write_sorted(cursor, writer, unsorted.query(), order, unsorted.rows, False, new_writer)
        unsorted.discard()
        return writer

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
        layout, source = self._layout, unordered.query()
        write_in_layout_order(
            cursor,
            self._pending_files,
            layout,
            writer,
            source,
            unordered.rows,
            layout.is_partitioned,
        )
        unordered.discard()
        return writer
