"""Looks for damage in a lake, and changes nothing.

It compares files with their checksums, min/max statistics with the data, and indexes with their
tables.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from pyroaring import BitMap64

from skipstone.engine.engine import Engine
from skipstone.engine.results import Row
from skipstone.errors import ConflictError, CorruptionError, DatabaseError, DataError, InternalError
from skipstone.maintain.compaction.summary_builder import (
    can_build,
    has_false_negative,
    keys_by_file,
)
from skipstone.model.schema.definitions import ROW_ID, Column, Table
from skipstone.model.state.cube import Cube, CubeSet, DataFile
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import Snapshot, TableData
from skipstone.model.state.summary import Summary
from skipstone.model.values.sort_keys import sort_key_codec
from skipstone.model.values.zone_maps import ColumnStats, ZoneMap
from skipstone.plan.pruning.zone_pruning import select_blocks
from skipstone.sql.codegen.key_expressions import key_values
from skipstone.sql.codegen.partition_expressions import by_partition
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.codegen.storage_encoding import for_arrow_stats
from skipstone.sql.quoting import identifiers
from skipstone.table.caches.memtable import Memtables
from skipstone.table.caches.summary_files import summary_path
from skipstone.table.format.column_stats import stats_of
from skipstone.table.format.read_sql import read_files
from skipstone.table.lake import Lake
from skipstone.table.scan.scanner import Scanner


class Problem(NamedTuple):
    """One problem that a check has found.

    Attributes:
        layout: The layout or the summary index that it is in, if it is in the latest version.
        cube: The cube that it is in, if it is one of that cube's files or its manifest.
    """

    text: str
    layout: Layout | None = None
    cube: Cube | None = None


def find_problems(lake: Lake, engine: Engine) -> Iterator[Problem]:
    """Yield each problem in the lake.

    The latest version is checked in full. Of earlier versions, only the files are verified.
    """
    lake.shared.forget_what_was_read()
    if found := lake.catalog.integrity_problems():
        yield from map(Problem, found)
        return
    snapshot, history = lake.catalog.snapshot(), lake.catalog.history
    checker = _Checker(lake, engine, snapshot)
    for table in snapshot.definitions.tables:
        yield from checker.table(table)
    for backing_table in filter(
        None, (view.backing_table for view in snapshot.definitions.materialized)
    ):
        yield from checker.table(
            backing_table, "View", " (REFRESH MATERIALIZED VIEW ... FULL mends it)"
        )
    for entry in history.former_entries_with_files():
        if isinstance(entry, Cube):
            yield from (
                Problem(f"An earlier version: {each}", cube=entry)
                for each in checker.files(entry, ())
            )
        else:
            found = _problems_from(partial(lake.read_wal_entry, entry))
            yield from (Problem(f"An earlier version: {each}") for each in found)


class _Checker:
    """Checks the tables of one snapshot. Its `_check` methods raise at the first problem."""

    def __init__(self, lake: Lake, engine: Engine, snapshot: Snapshot) -> None:
        self._lake = lake
        self._engine = engine
        self._snapshot = snapshot
        self._seen: dict[str, list[str]] = {}

    def table(self, table: Table, kind: str = "Table", remedy: str = "") -> Iterator[Problem]:
        """Yield the problems of a table, its copies and its summaries.

        An index is compared with the table only if the table itself is intact.

        Args:
            kind: What the messages call the table: "View" if it stores a materialized view's rows.
            remedy: Advice that the messages give after the table's name.
        """
        table_data, own_is_intact = self._snapshot.table_data(table), True
        layouts = self._snapshot.definitions.layouts(table)
        if table.external:  # its source may have changed, which is not damage
            files = (file for cube in table_data.own_cubes.cubes for file in self._lake.files(cube))
            own_is_intact = all(map(self._lake.store.is_unchanged, files))
        for layout in layouts if own_is_intact else layouts[1:]:
            cubes = table_data.cubes(layout.id).cubes
            found: list[tuple[str, Cube | None]] = [
                (text, cube) for cube in cubes for text in self.files(cube, layout.written_columns)
            ]
            if not found and own_is_intact:
                texts = _problems_from(partial(self._check_rows, layout, table_data))
                texts = texts or _problems_from(partial(self._check_partitions, layout, cubes))
                found = [(text, None) for text in texts]
            own_is_intact &= layout.is_copy or not found
            title = f'{kind} "{table.schema}.{table.name}"{remedy}'
            if layout.is_copy:
                title += f', index "{layout.name}" (ALTER INDEX ... REBUILD mends it)'
            yield from (Problem(f"{title}: {text}", layout, cube) for text, cube in found)
        for index in self._snapshot.definitions.summaries(table):
            title = f'Table "{table.schema}.{table.name}", index "{index.name}"'
            for cube in table_data.own_cubes.cubes:
                if summary := table_data.summaries.get(index.id, {}).get(cube.id):
                    check = partial(self._check_summary, index, cube, summary, own_is_intact)
                    for problem in _problems_from(check):
                        yield Problem(
                            f"{title} (ALTER INDEX ... REBUILD mends it): {problem}", index
                        )

    def _check_summary(self, index: Layout, cube: Cube, summary: Summary, compares: bool) -> None:
        """Read a summary in full. If `compares`, check that it admits a sample of its own rows."""
        with self._lake.reading(summary.id):
            file_summaries = self._lake.summary_reader.read_all(summary)
            if compares and can_build(self._engine, index):
                files = zip(
                    keys_by_file(self._lake, self._engine, index, cube),
                    file_summaries,
                    strict=False,
                )
                if any(
                    has_false_negative(index, keys, file_summary) for keys, file_summary in files
                ):
                    path = self._lake.store.display_path(summary_path(summary.id))
                    raise CorruptionError(f'"{path}" denies values that the table has.')
            for _ in file_summaries:
                pass

    def files(self, cube: Cube, columns: tuple[Column, ...]) -> list[str]:
        """Return the problems of a cube's files, and of their statistics for these columns.

        A cube that clones or versions share is read only once. Its problems are repeated for each
        table, but not for an earlier version, which passes no columns.
        """
        if cube.id in self._seen:
            return self._seen[cube.id] if columns else []
        files: list[DataFile] = []
        found = self._seen[cube.id] = _problems_from(lambda: files.extend(self._lake.files(cube)))
        for number, file in enumerate(files):
            found += _problems_from(partial(self._check_file, cube, number, file, columns))
        return found

    def _check_file(
        self, cube: Cube, number: int, file: DataFile, columns: tuple[Column, ...]
    ) -> None:
        """Verify a file's checksum, and that the recorded statistics cover each block's values."""
        with self._lake.reading(cube.id):
            self._lake.store.verify(file, bypass_cache=True)
        manifest, path = self._lake.manifest(cube), self._lake.store.display_path(file.path)
        blocks = (manifest.block_file == number).nonzero()[0].tolist()
        bounded = [c for c in columns if c.id in cube.column_stats and sort_key_codec(c.type)]
        items = ", ".join(map(for_arrow_stats, bounded))
        cube_zones = CubeSet([cube]).zone_map
        for block in blocks if bounded else ():
            end = int(manifest.block_ends[block]) - file.offset
            where = f"file_row_number BETWEEN {end - manifest.block_rows[block]} AND {end - 1}"
            with self._engine.cursor() as cursor:
                source = read_files(self._lake.store, [file])
                rows = cursor.arrow(f"SELECT {items} FROM {source} WHERE {where}")
            for column, values in zip(bounded, rows.columns, strict=True):
                found = stats_of(values, column.type)
                levels = (manifest.blocks, block), (cube_zones, 0)
                if not all(_covers(zones, at, column.id, found) for zones, at in levels):
                    raise CorruptionError(
                        f'"{path}" has values of "{column.name}" outside their recorded bounds.'
                    )

    def _check_rows(self, layout: Layout, table_data: TableData) -> None:
        """Check that the layout has each live row once, and that a copy agrees with the table."""
        cubes = table_data.cubes(layout.id)
        log = () if layout.is_copy else table_data.log.entries()
        sets = [cube.ids for cube in cubes.cubes]
        sets += (BitMap64(range(entry.first_row, entry.end_row)) for entry in log)
        end_row = sum(map(len, sets))
        if BitMap64().union(*sets) != BitMap64(range(end_row)):
            raise CorruptionError("Its cubes overlap, or leave a gap.")
        found = self._digest(layout, cubes, table_data, end_row)
        live = table_data.deleted.live_between(0, end_row)
        if found[:2] != (live, live):
            raise CorruptionError(
                f"It has {found[0]:,} rows with {found[1]:,} ids, and should have {live:,}."
            )
        if found[2] != live:
            raise CorruptionError(f"It has {live:,} rows with {found[2]:,} primary keys.")
        if layout.is_copy and found != self._digest(
            layout, table_data.own_cubes, table_data, end_row
        ):
            raise CorruptionError("Its rows differ from the table's.")

    def _check_partitions(self, layout: Layout, cubes: Sequence[Cube]) -> None:
        """Check that each cube has rows of only the partition that the catalog gives for it."""
        for cube in (cube for cube in cubes if cube.files and layout.is_partitioned):
            files = self._lake.files(cube)
            with self._engine.cursor() as cursor, self._lake.reading(cube.id):
                source = read_files(self._lake.store, files)
                found = cursor.run(by_partition(layout.table, f"FROM {source}"))
            if found != [(list(cube.partition),)]:
                path = self._lake.store.display_path(files[0].path)
                raise CorruptionError(f'The cube of "{path}" has rows of another partition.')

    def _digest(self, layout: Layout, cubes: CubeSet, table_data: TableData, end_row: int) -> Row:
        """Return four figures for the live rows below `end_row`.

        They are the numbers of rows, of distinct row ids and of distinct primary keys, and a hash
        of all values that does not depend on their order.
        """
        selections = select_blocks(cubes, None, self._lake.manifest)
        # A new cache, so that the log's entries are really read.
        log = Memtables(self._lake.read_wal_entry).slices(layout.table, table_data.log)
        keys = (
            ", ".join(key_values(() if layout.is_copy else layout.table.primary_key_columns))
            or ROW_ID
        )
        names = identifiers([ROW_ID, *(column.stored_name for column in layout.columns)])
        with self._engine.cursor() as cursor:
            scanner = Scanner(self._lake, cursor)
            stored = Projection.stored(layout.columns)
            rows = scanner.scan(
                stored, table_data.deleted, selections, () if layout.is_copy else log
            )
            sums = f"count(*), count(DISTINCT {ROW_ID}), count(DISTINCT ({keys}))"
            sums += f", sum(hash({names}))"
            try:
                return cursor.run(f"SELECT {sums} FROM ({rows}) WHERE {ROW_ID} < {end_row}")[0]
            except DatabaseError as error:
                self._lake.diagnose(error, selections)


def _problems_from(check: Callable[[], object]) -> list[str]:
    """Run a check, and return the message of the damage that it raises, if any."""
    try:
        check()
    except ConflictError:
        pass  # VACUUM has removed the file meanwhile.
    except (CorruptionError, DataError, InternalError) as error:
        return [str(error)]
    return []


def _covers(zones: ZoneMap, at: int, column_id: int, found: ColumnStats) -> bool:
    """Whether the statistics of zone `at` allow all the values that were `found` in it."""
    bounds = zones.stats(column_id)
    if bounds is None:
        return True
    if found.has_nulls > bounds.has_nulls[at] or found.has_values > bounds.has_values[at]:
        return False
    if found.low is None or bounds.low is None or bounds.high is None:
        return True
    return bool(bounds.low[at] <= found.low and found.high <= bounds.high[at])
