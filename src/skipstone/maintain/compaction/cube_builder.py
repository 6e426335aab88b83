"""Builds cubes and summaries from rows that are already stored, for compaction and indexes.

A copy has the table's rows up to a row id, its watermark. The table's cubes with later rows are the
copy's tail.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from pyroaring import BitMap64

from skipstone.engine.engine import Engine
from skipstone.errors import CorruptionError, DatabaseError, InternalError
from skipstone.maintain.compaction import policy
from skipstone.maintain.compaction.summary_builder import build_file_summaries, check_expr_settings
from skipstone.model.schema.definitions import Table
from skipstone.model.schema.partitions import Partition
from skipstone.model.state.change import Change, MetadataEntry
from skipstone.model.state.cube import Cube, CubeSet
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import Snapshot, TableData
from skipstone.model.state.summary import Summary
from skipstone.plan.pruning.zone_pruning import RowGroupSelection, select_blocks
from skipstone.sql.codegen.projection import Projection, with_expression_keys
from skipstone.table.caches.memtable import BatchSlice
from skipstone.table.executor import BuildRequest, TableScan, UnboundQuery
from skipstone.table.lake import Lake
from skipstone.table.scan.partition_ids import logged_ids
from skipstone.table.scan.scanner import Scanner
from skipstone.table.writer.cube_writer import CubeWriter
from skipstone.write.partitioned_writer import PartitionedWriter, write_in_layout_order
from skipstone.write.transaction import Transaction


class CubeBuilder:
    """Carries out flushes, merges and index builds within a transaction.

    Each method reads the transaction's snapshot, writes files with no lock held, and adds an
    operation to the transaction: a function that gives the change from the state at commit. That
    operation does nothing if another commit has made the new files useless, as by replacing the
    cubes or log entries that they were to replace.

    Rows that are deleted meanwhile need no care. Deletions are recorded by row id, and rows keep
    their ids in the new cubes.
    """

    def __init__(self, lake: Lake, engine: Engine, transaction: Transaction) -> None:
        self._lake = lake
        self._engine = engine
        self._transaction = transaction

    def flush(self, table: Table) -> None:
        """Replace the whole log by cubes. The transaction itself must not have written to the log.

        Each unbroken range of row ids gets one cube, or one for each partition.
        """
        log, layout = self._table_data(table).log, Layout.from_table(table)
        slices, cubes = self._lake.memtables.slices(table, log), list[Cube]()
        for run in log.contiguous_groups():
            ids = range(run[0].first_row, run[-1].end_row)
            rows = [each for each in slices if each.batch.first_row in ids]
            if layout.is_partitioned:
                cubes += self._build_partitions(layout, rows)
            else:
                cubes.append(self._build(layout, BitMap64(ids), (), [], rows))

        def replaced(latest: TableData) -> Sequence[MetadataEntry] | None:
            return (
                log.entries()
                if latest.log and latest.log[0].first_row == log[0].first_row
                else None
            )

        if cubes:
            self._replace("FLUSH", layout, cubes, replaced)

    def extend(self, copy: Layout, tail: Sequence[Cube]) -> None:
        """Add a cube to a copy, with the rows of the `tail` cubes from the copy's watermark on."""
        watermark = self._table_data(copy.table).cubes(copy.id).end_row

        def replaced(latest: TableData) -> Sequence[MetadataEntry] | None:
            return () if latest.cubes(copy.id).end_row == watermark else None

        self._replace("EXTEND INDEX", copy, [self._copy(copy, tail, watermark)], replaced)

    def merge(self, layout: Layout, cubes: Sequence[Cube]) -> None:
        """Replace adjacent cubes of one partition by one cube, without their deleted rows."""

        def replaced(latest: TableData) -> Sequence[MetadataEntry] | None:
            current_ids = {cube.id for cube in latest.cubes(layout.id).cubes}
            are_there = all(cube.id in current_ids for cube in cubes)
            return [*cubes, *latest.summaries_of(cubes)] if are_there else None

        ids = BitMap64().union(*(cube.ids for cube in cubes))
        selections = select_blocks(CubeSet(cubes), None, self._lake.manifest)
        merged = self._build(layout, ids, cubes[0].partition, selections, [])
        self._replace("MERGE CUBES", layout, [_with_write_history(merged, cubes)], replaced)

    def rebuild(self, copy: Layout, operation: str = "REBUILD INDEX") -> None:
        """Replace a copy's cubes by one that is built from the table, which also repairs damage.

        Rows in the log, in cubes after the log's start, or from this transaction are left out.
        """
        committed_end = self._transaction.first_provisional_id(copy.table)
        table_data = self._table_data(copy.table)
        inputs = [
            cube for cube in table_data.cubes_before_log.cubes if cube.end_row <= committed_end
        ]
        old = table_data.cubes(copy.id).cubes
        cubes = [_with_write_history(self._copy(copy, inputs, 0), old)] if inputs else []
        self._replace(operation, copy, cubes, lambda latest: latest.cubes(copy.id).cubes)

    def summarize(self, index: Layout, cubes: Sequence[Cube], operation: str = "SUMMARIZE") -> None:
        """Build this index's summary of each cube, replacing any that the cube has.

        The summary of a cube that is merged away before the commit is dropped.
        """
        assert index.index is not None
        table, location = index.table, index.index.hive and index.index.hive.location
        built = []
        for cube in (cube for cube in cubes if cube.files):
            file_summaries = build_file_summaries(self._lake, self._engine, index, cube)
            id_, size = self._transaction.pending_files.write_summary(
                table.id, file_summaries, location or None
            )
            built.append(Summary(id_, table.id, index.id, cube.id, size))

        def make_change(snapshot: Snapshot) -> Change | None:
            latest = snapshot.definitions.table(table.id)
            if latest is None or latest.generation != table.generation:
                return None
            table_data = snapshot.table_data(latest)
            current_ids = {c.id for c in table_data.own_cubes.cubes}
            old = table_data.summaries.get(index.id, {})
            new = [each for each in built if each.cube_id in current_ids]
            removed = [old[each.cube_id] for each in new if each.cube_id in old]
            is_wanted = new and index.id in snapshot.definitions.by_id
            return Change(operation, new, removed) if is_wanted else None

        self._transaction.apply(make_change)

    def build(self, index: Layout, operation: str) -> None:
        """Fill an index: build a copy that has no cubes yet, or the summaries that are missing."""
        table_data = self._table_data(index.table)
        if index.is_summary:
            self.summarize(
                index, policy.cubes_to_summarize(index, table_data, policy.FULL), operation
            )
        elif index.is_maintained() and not table_data.cubes(index.id).cubes:
            self.rebuild(index, operation)

    def _table_data(self, table: Table) -> TableData:
        return self._transaction.snapshot.table_data(table)

    def _copy(self, copy: Layout, inputs: Sequence[Cube], first_row: int) -> Cube:
        """Write a cube of the copy, with the rows of the table's `inputs` from `first_row` on."""
        cubes = CubeSet(inputs)
        selections = select_blocks(cubes, None, self._lake.manifest, first_row)
        return self._build(copy, BitMap64(range(first_row, cubes.end_row)), (), selections, [])

    def _build(
        self,
        layout: Layout,
        ids: BitMap64,
        partition: Partition,
        selections: Sequence[RowGroupSelection],
        log: Sequence[BatchSlice],
    ) -> Cube:
        """Write the cube that covers these row ids, from the selected files and slices of the log.

        The number of rows is checked afterwards, since the new cube replaces its inputs.
        """
        deleted, pending_files = (
            self._table_data(layout.table).deleted,
            self._transaction.pending_files,
        )
        new_writer, rows = partial(pending_files.writer, layout, True), len(deleted.live(ids))
        check_expr_settings(self._engine, layout)
        is_minor = 2 * rows < self._table_data(layout.table).live_rows
        scan = TableScan(Projection.stored(layout.columns), deleted, selections, log)
        source = UnboundQuery(with_expression_keys(layout, f"FROM {scan.name}"), scans=[scan])
        build = BuildRequest(source, layout, new_writer, None, partition, rows, is_minor)
        try:
            writer = self._write(build) if rows else new_writer(partition)
            check_expr_settings(self._engine, layout)
        except DatabaseError as error:
            self._lake.diagnose(error, selections)
        if writer.rows != rows:
            paths = ", ".join(
                self._lake.store.display_path(each.files()[0].path) for each in selections
            )
            raise CorruptionError(f"The cubes of {paths} do not hold the rows that they should.")
        return self._finish(writer, ids)

    def _write(self, build: BuildRequest) -> CubeWriter:
        """Write the build's files on the warehouse if it takes them, and otherwise here."""
        [scan], executor = build.source.scans, self._lake.executor
        with self._engine.cursor() as cursor:
            writers = executor.write_cubes(cursor, build) if executor.is_enabled else None
            if isinstance(writers, list) and writers:
                return writers[0]
            scanner = Scanner(self._lake, cursor)
            rows = scanner.scan(scan.projection, scan.deleted, scan.selections, scan.log)
            source = with_expression_keys(build.layout, rows)

            def write() -> CubeWriter:
                writer, count = build.new_writer(build.partition or ()), build.rows or 0
                write_in_layout_order(
                    cursor,
                    self._transaction.pending_files,
                    build.layout,
                    writer,
                    source,
                    count,
                    build.is_minor,
                )
                return writer

            return self._engine.sort_sparingly(write)

    def _build_partitions(self, layout: Layout, log: Sequence[BatchSlice]) -> list[Cube]:
        """Write a cube for each partition that has rows in these slices of the log."""
        lake, pending_files = self._lake, self._transaction.pending_files
        deleted = self._table_data(layout.table).deleted
        cubes = PartitionedWriter(lake, pending_files, layout, stores_ids=True)
        with self._engine.cursor() as cursor:
            scanner = Scanner(lake, cursor)
            cubes.write(cursor, scanner.scan(Projection.stored(layout.columns), deleted, [], log))
            writers = {writer.partition: writer for writer in cubes.ordered_writers(cursor)}
            ids = logged_ids(lake, cursor, layout.table, log)
        live = {each: rows for each in ids if (rows := len(deleted.live(ids[each])))}
        if live != {each: writer.rows for each, writer in writers.items()}:
            raise InternalError(f'The log of "{layout.name}" did not divide into its partitions.')
        return [
            self._finish(writers.get(each) or pending_files.writer(layout, True, each), ids[each])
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
        """Add the operation that puts the new `cubes` in the place of what they were built from.

        Args:
            replaced: Is given the table's data as of the commit. It returns the entries to remove,
                or None if another commit has made the new cubes useless.
        """

        def make_change(snapshot: Snapshot) -> Change | None:
            table = snapshot.definitions.table(layout.table.id)
            if table is None or table.generation != layout.table.generation:
                return None
            removed = replaced(snapshot.table_data(table))
            if (
                removed is None
                or layout.id not in snapshot.definitions.by_id
                or not (cubes or removed)
            ):
                return None
            return Change(operation, cubes, removed)

        self._transaction.apply(make_change)


def _with_write_history(cube: Cube, old: Sequence[Cube]) -> Cube:
    """Return the cube with the `rows_written` of the `old` ones, to track write amplification."""
    return replace(cube, rows_written=cube.rows + sum(each.rows_written for each in old))
