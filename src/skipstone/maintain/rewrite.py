"""Builds a layout's cubes from rows that are already stored.

The work is done with no lock held. Its step applies only if what it replaces still stands. Rows
that die meanwhile need no care, since deaths are recorded by id.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from skipstone.engine.engine import Engine
from skipstone.errors import CorruptionError, DatabaseError
from skipstone.model.change import Change, Part
from skipstone.model.cube import Cube, CubeSet
from skipstone.model.definitions import ROW_ID, Table
from skipstone.model.layout import Layout
from skipstone.model.snapshot import Contents, Snapshot
from skipstone.plan.pruning import Selection, select
from skipstone.sql.projection import Projection
from skipstone.table.lake import Lake
from skipstone.table.memtable import Segment, replay
from skipstone.table.ordering import order_of
from skipstone.table.scan import Scanner
from skipstone.write.transaction import Transaction


class Rewriter:
    """Each operation reads the transaction's snapshot, and adds a step to it."""

    def __init__(self, lake: Lake, engine: Engine, transaction: Transaction) -> None:
        self._lake = lake
        self._engine = engine
        self._transaction = transaction

    def flush(self, table: Table) -> None:
        """The whole log. The transaction may have written none of it."""
        log, layout = self._contents(table).log, Layout.of_table(table)
        cubes = [
            self._build(layout, range(run[0].first_row, run[-1].end_row), [], replay(run))
            for run in log.runs()
        ]

        def replaced(now: Contents) -> Sequence[Part] | None:
            return log.entries() if now.log and now.log[0].first_row == log[0].first_row else None

        if cubes:
            self._replace("FLUSH", layout, cubes, replaced)

    def extend(self, copy: Layout, tail: Sequence[Cube]) -> None:
        watermark = self._contents(copy.table).cubes(copy.id).end_row

        def replaced(now: Contents) -> Sequence[Part] | None:
            return () if now.cubes(copy.id).end_row == watermark else None

        self._replace("EXTEND INDEX", copy, [self._from_cubes(copy, tail, watermark)], replaced)

    def merge(self, layout: Layout, cubes: Sequence[Cube]) -> None:
        for cube in cubes:  # a new checksum must not hide damage
            with self._lake.reading(cube):
                for file in self._lake.files(cube):
                    self._lake.store.verify(file)

        def replaced(now: Contents) -> Sequence[Part] | None:
            standing = {cube.id for cube in now.cubes(layout.id).cubes}
            return cubes if all(cube.id in standing for cube in cubes) else None

        merged = self._from_cubes(layout, cubes, cubes[0].first_row)
        self._replace("MERGE CUBES", layout, [merged], replaced)

    def rebuild(self, copy: Layout, operation: str = "REBUILD INDEX") -> None:
        """From the table, so that it also mends a damaged copy."""
        settled = self._transaction.settled_rows(copy.table)
        inputs = [cube for cube in self._contents(copy.table).base.cubes if cube.end_row <= settled]
        cubes = [self._from_cubes(copy, inputs, 0)] if inputs else []
        self._replace(operation, copy, cubes, lambda now: now.cubes(copy.id).cubes)

    def _contents(self, table: Table) -> Contents:
        return self._transaction.snapshot.contents(table)

    def _from_cubes(self, layout: Layout, inputs: Sequence[Cube], first_row: int) -> Cube:
        selections = select(CubeSet(inputs), None, self._lake.manifest, first_row)
        return self._build(layout, range(first_row, inputs[-1].end_row), selections, [])

    def _build(
        self, layout: Layout, ids: range, selections: Sequence[Selection], log: Sequence[Segment]
    ) -> Cube:
        dead = self._contents(layout.table).dead
        rows = dead.live_between(ids.start, ids.stop)
        writer = self._transaction.writer(layout, stores_ids=True)
        try:
            with self._engine.link() as link:
                scanner = Scanner(self._lake, link)
                stored = Projection(layout.columns, (ROW_ID,), decoded=False)
                source = scanner.scan(stored, dead, selections, log)
                with order_of(link, layout, source) as order:
                    # Equal keys stay in the order of writing, which also keeps their ids small.
                    ties = [f"{ROW_ID} ASC"] if order else []
                    writer.write(link, source, order=order + ties, rows=rows)
        except DatabaseError as error:
            self._lake.blame(error, selections)
        if writer.rows != rows:
            paths = ", ".join(self._lake.store.locate(each.files()[0].path) for each in selections)
            raise CorruptionError(f"The cubes of {paths} do not hold the rows that they should.")
        built_at = self._transaction.snapshot.version
        return replace(writer.finish(), first_row=ids.start, end_row=ids.stop, built_at=built_at)

    def _replace(
        self,
        operation: str,
        layout: Layout,
        cubes: Sequence[Cube],
        replaced: Callable[[Contents], Sequence[Part] | None],
    ) -> None:
        """`replaced` picks from the table's latest parts, or gives None if it is too late."""

        def step(snapshot: Snapshot) -> Change | None:
            table = snapshot.definitions.table(layout.table.id)
            if table is None or table.generation != layout.table.generation:
                return None
            gone = replaced(snapshot.contents(table))
            if gone is None or layout.id not in snapshot.definitions.by_id or not (cubes or gone):
                return None
            return Change(operation, cubes, gone)

        self._transaction.apply(step)
