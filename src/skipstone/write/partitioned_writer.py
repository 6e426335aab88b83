"""Writes rows in a layout's order, as a cube for each partition."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from skipstone.engine.cursor import EngineCursor
from skipstone.engine.private_api import Params
from skipstone.model.state.layout import Layout
from skipstone.table.executor import BuildRequest, UnboundQuery
from skipstone.table.format.read_sql import read_files
from skipstone.table.lake import Lake
from skipstone.table.writer.cube_writer import CubeWriter
from skipstone.table.writer.sort_order import by_keys, curve_of, order_of, ties
from skipstone.write.pending_files import PendingFiles


def write_arranged(
    cursor: EngineCursor, layout: Layout, writer: CubeWriter, source: str, rows: int, is_minor: bool
) -> None:
    """Of one partition's rows, from a `source` that may run twice."""
    with order_of(cursor, layout, curve_of(cursor, layout, source), writer.stores_ids) as order:
        writer.write(cursor, source, order=order, rows=rows, is_minor=is_minor)


class PartitionedWriter:
    """First `write`, on the cursor that can read the rows; then, on any, `arranged`."""

    def __init__(self, lake: Lake, drafts: PendingFiles, layout: Layout, stores_ids: bool) -> None:
        self.writers: list[CubeWriter] = []
        self._lake = lake
        self._are_arranged = False
        self._layout = layout
        self._new_writer = partial(drafts.writer, layout, stores_ids)

    def write(
        self,
        cursor: EngineCursor,
        source: str,
        params: Params = None,
        order: Sequence[str] | None = None,
        rows: int | None = None,
    ) -> None:
        """`source` runs once. `order` takes the place of a sorted layout's."""
        layout, executor = self._layout, self._lake.executor
        build = BuildRequest(
            UnboundQuery(source, params), layout, self._new_writer, order, rows=rows
        )
        outcome = executor.write(cursor, build) if executor.is_on else None
        if isinstance(outcome, list):
            self.writers, self._are_arranged = outcome, True
            return
        source, params = (outcome.sql, None) if outcome else (source, params)
        writer = self._new_writer()
        if order is None:
            order = by_keys(layout) + ties(writer.stores_ids) if layout.kind == "sorted" else []
        if layout.is_partitioned:
            self.writers = writer.divide(cursor, source, params, order, self._new_writer)
        else:
            writer.write(cursor, source, params, order)
            self.writers = [writer] if writer.files else []

    def arranged(self, cursor: EngineCursor) -> list[CubeWriter]:
        """A curve needs a sample, and a large partition another sort: so those are read back."""
        return [each if self._is_done(each) else self._again(cursor, each) for each in self.writers]

    def _is_done(self, writer: CubeWriter) -> bool:
        if self._are_arranged or self._layout.kind is None:
            return True
        is_one_run = not self._layout.is_partitioned or len(writer.files) == 1
        return self._layout.kind == "sorted" and is_one_run

    def _again(self, cursor: EngineCursor, draft: CubeWriter) -> CubeWriter:
        writer = self._new_writer(draft.partition)
        source = f"FROM {read_files(self._lake.store, draft.files)}"
        write_arranged(
            cursor, self._layout, writer, source, draft.rows, self._layout.is_partitioned
        )
        draft.discard()
        return writer
