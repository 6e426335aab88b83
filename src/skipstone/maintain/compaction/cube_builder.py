"""Builds a layout's cubes from rows that are already stored.

The work is done with no lock held. Its step applies only if what it replaces still stands. Rows
that die meanwhile need no care, since deaths are recorded by id.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from pyroaring import BitMap64

from skipstone.engine.engine import Engine
from skipstone.errors import CorruptionError, DatabaseError, InternalError
from skipstone.maintain.compaction import policy
from skipstone.maintain.compaction.summary_builder import check_expr_settings, pieces_of
from skipstone.model.schema.definitions import Table
from skipstone.model.schema.partitions import Partition
from skipstone.model.state.change import Change, MetadataEntry
from skipstone.model.state.cube import Cube, CubeSet
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import Snapshot, TableData
from skipstone.model.state.summary import Summary
from skipstone.plan.pruning.zone_pruning import RowGroupSelection, select
from skipstone.sql.codegen.projection import Projection, with_computed
from skipstone.table.caches.memtable import Slice
from skipstone.table.executor import BuildRequest, TableScan, UnboundQuery
from skipstone.table.lake import Lake
from skipstone.table.scan.checksums import verify
from skipstone.table.scan.partition_ids import logged_ids
from skipstone.table.scan.scanner import Scanner
from skipstone.table.writer.cube_writer import CubeWriter
from skipstone.write.partitioned_writer import PartitionedWriter, write_arranged
from skipstone.write.transaction import Transaction


class CubeBuilder:
    """Each operation reads the transaction's snapshot, and adds a step to it."""

    def __init__(self, lake: Lake, engine: Engine, transaction: Transaction) -> None:
        self._lake = lake
        self._engine = engine
        self._transaction = transaction

    def flush(self, table: Table) -> None:
        """The whole log. The transaction may have written none of it."""
        log, layout = self._table_data(table).log, Layout.of_table(table)
        slices, cubes = self._lake.memtables.slices(table, log), list[Cube]()
        for run in log.runs():
            ids = range(run[0].first_row, run[-1].end_row)
            rows = [each for each in slices if each.segment.first_row in ids]
            if layout.is_partitioned:
                cubes += self._build_partitions(layout, rows)
            else:
                cubes.append(self._build(layout, BitMap64(ids), (), [], rows))

        def replaced(now: TableData) -> Sequence[MetadataEntry] | None:
            return log.entries() if now.log and now.log[0].first_row == log[0].first_row else None

        if cubes:
            self._replace("FLUSH", layout, cubes, replaced)

    def extend(self, copy: Layout, tail: Sequence[Cube]) -> None:
        watermark = self._table_data(copy.table).cubes(copy.id).end_row

        def replaced(now: TableData) -> Sequence[MetadataEntry] | None:
            return () if now.cubes(copy.id).end_row == watermark else None

        self._replace("EXTEND INDEX", copy, [self._copy(copy, tail, watermark)], replaced)

    def merge(self, layout: Layout, cubes: Sequence[Cube]) -> None:
        def replaced(now: TableData) -> Sequence[MetadataEntry] | None:
            standing = {cube.id for cube in now.cubes(layout.id).cubes}
            are_there = all(cube.id in standing for cube in cubes)
            return [*cubes, *now.summaries_of(cubes)] if are_there else None

        ids = BitMap64().union(*(cube.ids for cube in cubes))
        selections = select(CubeSet(cubes), None, self._lake.manifest)
        merged = self._build(layout, ids, cubes[0].partition, selections, [])
        self._replace("MERGE CUBES", layout, [_succeeding(merged, cubes)], replaced)

    def rebuild(self, copy: Layout, operation: str = "REBUILD INDEX") -> None:
        """From the table, so that it also mends a damaged copy."""
        settled, table_data = (
            self._transaction.settled_rows(copy.table),
            self._table_data(copy.table),
        )
        inputs = [cube for cube in table_data.base.cubes if cube.end_row <= settled]
        old = table_data.cubes(copy.id).cubes
        cubes = [_succeeding(self._copy(copy, inputs, 0), old)] if inputs else []
        self._replace(operation, copy, cubes, lambda now: now.cubes(copy.id).cubes)

    def summarize(self, index: Layout, cubes: Sequence[Cube], operation: str = "SUMMARIZE") -> None:
        """In the place of any summaries that they have. One that is merged meanwhile gets none."""
        assert index.index is not None
        table, location = index.table, index.index.hive and index.index.hive.location
        made = []
        for cube in (cube for cube in cubes if cube.files):
            pieces = pieces_of(self._lake, self._engine, index, cube)
            id_, size = self._transaction.drafts.write_summary(table.id, pieces, location or None)
            made.append(Summary(id_, table.id, index.id, cube.id, size))

        def step(snapshot: Snapshot) -> Change | None:
            now = snapshot.definitions.table(table.id)
            if now is None or now.generation != table.generation:
                return None
            table_data = snapshot.table_data(now)
            standing, old = (
                {c.id for c in table_data.own.cubes},
                table_data.summaries.get(index.id, {}),
            )
            new = [each for each in made if each.cube_id in standing]
            gone = [old[each.cube_id] for each in new if each.cube_id in old]
            is_wanted = new and index.id in snapshot.definitions.by_id
            return Change(operation, new, gone) if is_wanted else None

        self._transaction.apply(step)

    def build(self, index: Layout, operation: str) -> None:
        """A copy that has no cubes yet, or the summaries that are lacking."""
        table_data = self._table_data(index.table)
        if index.is_summary:
            self.summarize(
                index, policy.cubes_to_summarize(index, table_data, policy.FULL), operation
            )
        elif index.is_kept_up() and not table_data.cubes(index.id).cubes:
            self.rebuild(index, operation)

    def _table_data(self, table: Table) -> TableData:
        return self._transaction.snapshot.table_data(table)

    def _copy(self, copy: Layout, inputs: Sequence[Cube], first_row: int) -> Cube:
        cubes = CubeSet(inputs)
        selections = select(cubes, None, self._lake.manifest, first_row)
        return self._build(copy, BitMap64(range(first_row, cubes.end_row)), (), selections, [])

    def _build(
        self,
        layout: Layout,
        ids: BitMap64,
        partition: Partition,
        selections: Sequence[RowGroupSelection],
        log: Sequence[Slice],
    ) -> Cube:
        deleted, drafts = self._table_data(layout.table).deleted, self._transaction.drafts
        new_writer, rows = partial(drafts.writer, layout, True), len(deleted.live(ids))
        check_expr_settings(self._engine, layout)
        verify(
            self._lake, self._engine, (each for each in selections if deleted.live_in(each.cube))
        )
        is_minor = 2 * rows < self._table_data(layout.table).live_rows
        scan = TableScan(Projection.stored(layout.columns), deleted, selections, log)
        source = UnboundQuery(with_computed(layout, f"FROM {scan.name}"), scans=[scan])
        build = BuildRequest(source, layout, new_writer, None, partition, rows, is_minor)
        try:
            writer = self._write(build) if rows else new_writer(partition)
            check_expr_settings(self._engine, layout)
        except DatabaseError as error:
            self._lake.blame(error, selections)
        if writer.rows != rows:
            paths = ", ".join(self._lake.store.show(each.files()[0].path) for each in selections)
            raise CorruptionError(f"The cubes of {paths} do not hold the rows that they should.")
        return self._finish(writer, ids)

    def _write(self, build: BuildRequest) -> CubeWriter:
        [scan], executor = build.source.scans, self._lake.executor
        with self._engine.cursor() as cursor:
            writers = executor.write(cursor, build) if executor.is_on else None
            if isinstance(writers, list) and writers:
                return writers[0]
            writer, scanner = build.new_writer(build.partition or ()), Scanner(self._lake, cursor)
            rows = scanner.scan(scan.projection, scan.deleted, scan.selections, scan.log)
            source = with_computed(build.layout, rows)
            write_arranged(cursor, build.layout, writer, source, build.rows or 0, build.is_minor)
        return writer

    def _build_partitions(self, layout: Layout, log: Sequence[Slice]) -> list[Cube]:
        lake, drafts = self._lake, self._transaction.drafts
        deleted = self._table_data(layout.table).deleted
        cubes = PartitionedWriter(lake, drafts, layout, stores_ids=True)
        with self._engine.cursor() as cursor:
            scanner = Scanner(lake, cursor)
            cubes.write(cursor, scanner.scan(Projection.stored(layout.columns), deleted, [], log))
            writers = {writer.partition: writer for writer in cubes.arranged(cursor)}
            ids = logged_ids(lake, cursor, layout.table, log)
        live = {each: rows for each in ids if (rows := len(deleted.live(ids[each])))}
        if live != {each: writer.rows for each, writer in writers.items()}:
            raise InternalError(f'The log of "{layout.name}" did not divide into its partitions.')
        return [
            self._finish(writers.get(each) or drafts.writer(layout, True, each), ids[each])
            for each in ids
        ]

    def _finish(self, writer: CubeWriter, ids: BitMap64) -> Cube:
        return replace(writer.finish().covering(ids), built_at=self._transaction.snapshot.version)

    def _replace(
        self,
        operation: str,
        layout: Layout,
        cubes: Sequence[Cube],
        replaced: Callable[[TableData], Sequence[MetadataEntry] | None],
    ) -> None:
        """`replaced` picks from the table's latest parts, or gives None if it is too late."""

        def step(snapshot: Snapshot) -> Change | None:
            table = snapshot.definitions.table(layout.table.id)
            if table is None or table.generation != layout.table.generation:
                return None
            gone = replaced(snapshot.table_data(table))
            if gone is None or layout.id not in snapshot.definitions.by_id or not (cubes or gone):
                return None
            return Change(operation, cubes, gone)

        self._transaction.apply(step)


def _succeeding(cube: Cube, old: Sequence[Cube]) -> Cube:
    return replace(cube, rows_written=cube.rows + sum(each.rows_written for each in old))
