"""Appends rows to a table, as one new cube of its own layout."""

from __future__ import annotations

from dataclasses import replace

from skipstone.engine.engine import Engine
from skipstone.engine.link import Link
from skipstone.engine.native import Params
from skipstone.errors import ConflictError, DataError, IntegrityError
from skipstone.model.definitions import Table
from skipstone.model.layout import Layout
from skipstone.model.snapshot import Change, Snapshot
from skipstone.table.lake import Lake
from skipstone.table.ordering import by_keys, order_of
from skipstone.table.scan import read_files
from skipstone.table.writer import CubeWriter
from skipstone.write.conform import NOT_NULL_FAILED
from skipstone.write.drafts import Decide, Drafts


def check_unchanged(snapshot: Snapshot, table: Table) -> None:
    if snapshot.definitions.by_id.get(table.id) != table:
        raise ConflictError(f'Table "{table.name}" was dropped or replaced during this statement.')


class Append:
    """First `write`, on the cursor that can read the rows; then, with that given back, `commit`."""

    def __init__(self, lake: Lake, engine: Engine, drafts: Drafts, table: Table) -> None:
        self.table = table
        self._lake = lake
        self._engine = engine
        self._drafts = drafts
        self._layout = Layout.of_table(table)
        self._writer = drafts.writer(self._layout, stores_ids=False)

    def write(self, link: Link, source: str, params: Params = None) -> None:
        """`source` is a query of the stored columns. It runs once."""
        order = by_keys(self._layout) if self._layout.kind == "sorted" else []
        try:
            self._writer.write(link, source, params, order)
        except DataError as error:
            _, failed, column = str(error).partition(NOT_NULL_FAILED)
            if failed:
                raise IntegrityError(f"Constraint Error: {failed}{column}") from None
            raise

    def commit(self, operation: str, create: Decide | None = None) -> int | None:
        """The number of rows added, or None if `create` finds that there is nothing to do.

        `create` gives the change that makes the table, which goes into the same commit.
        """
        draft = self._drafts.finish(self._arranged())
        if draft is None and create is None:
            return 0
        rows = draft.cube.rows if draft else 0

        def decide(snapshot: Snapshot) -> Change | None:
            if create is None:
                check_unchanged(snapshot, self.table)
            change = create(snapshot) if create else Change(table_id=self.table.id)
            if change is None or draft is None:
                return change
            table_id = change.table_id or self.table.id
            first = snapshot.cubes(table_id).end_row
            cube = draft.placed(table_id, first, first + rows, snapshot.version + 1)
            return replace(change, operation=operation, rows_added=rows, add_cubes=[cube])

        return rows if self._drafts.commit(decide) else None

    def _arranged(self) -> CubeWriter:
        """A curve needs a sample, and the rows could be read only once: so they are read back."""
        first_pass = self._writer
        if self._layout.kind in (None, "sorted") or not first_pass.files:
            return first_pass
        writer = self._drafts.writer(self._layout, stores_ids=False)
        source = f"FROM {read_files(self._lake.store, first_pass.files)}"
        with self._engine.link() as link, order_of(link, self._layout, source) as order:
            writer.write(link, source, order=order, rows=first_pass.rows)
        first_pass.discard()
        return writer
