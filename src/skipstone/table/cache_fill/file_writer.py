"""Writes the files of the scan cache for one layout, and removes those that they supersede."""

from __future__ import annotations

import os
import shutil
from collections.abc import Container, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import replace

import pyarrow as pa
from pyroaring import BitMap64

from skipstone.common.identifiers import new_id
from skipstone.engine.cursor import EngineCursor
from skipstone.model.schema.definitions import Column
from skipstone.model.state.deletion_vectors import DeletedRows, id_array
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import TableData
from skipstone.plan.pruning.zone_pruning import RowGroupSelection, select_blocks
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.quoting import identifier, literal
from skipstone.store.backend.cache_quota import PARTIAL
from skipstone.table.lake import SharedLake
from skipstone.table.scan.scanner import FileScanner
from skipstone.table.scan_cache.cache import holder
from skipstone.table.scan_cache.cache_file import (
    HELPER,
    ID,
    IS_LIVE,
    POSITION,
    TABLE,
    CacheFile,
    Contents,
    Source,
    column_keys,
)

_NEW = "new_cache_file"
_ROW, _FILE_NAME, _IN_FILE = (f"{HELPER} {name}" for name in ("id", "file", "row"))
_UNCACHED_TYPES = ("variant", "geometry")  # DuckDB's format and Parquet shred these differently
_BYTES_OF_VALUE = 2  # a well-compressed column still takes time to write
_EXTRA_COLUMNS = 0.25  # columns that no scan has wanted yet may add this share to a fill
_EXTRA_ROWS = 4  # the whole layout is filled if it has at most this many times the wanted rows
_MAX_SHARE = 0.8  # of the cache's capacity, for one layout


class CacheFileWriter:
    """Brings the cache files of one layout up to one version.

    The caller holds the lock of the cache's folder, and lends a DuckDB that does nothing else.

    Args:
        pending: The ids of cubes that are to be cached although they are not committed.
    """

    def __init__(
        self,
        lake: SharedLake,
        cursor: EngineCursor,
        layout: Layout,
        table_data: TableData,
        pending: Set[str] = frozenset(),
    ) -> None:
        self._pending = pending
        self._lake, self._cache, self._cursor = lake, lake.scan_cache, cursor
        self._layout, self._deleted = layout, table_data.deleted
        cubes = select_blocks(table_data.cubes(layout.id), None, lake.manifest)
        self._live = {
            Source.of(cube.cube, cube.manifest.files[number]): cube._replace(blocks=blocks)
            for cube in cubes
            for number, blocks in cube.by_file().items()
        }
        self._columns = [
            column
            for column in layout.columns
            if not any(part.id in _UNCACHED_TYPES for part in column.type.walk())
        ]

    def fill_all(self) -> None:
        """Cache all of the layout, or as much as fits, in one file."""
        files, keys = self._cache.files(self._layout.id), column_keys(self._columns)
        if any(
            keys <= each.contents.columns
            and list(each.contents.sources) == list(self._live)
            and each.deleted_since(self._deleted) is not None
            for each in files
        ):
            self.apply_deletes()
        else:
            self._write(list(self._live), self._columns)

    def fill(self, paths: Container[str], column_ids: Container[int]) -> bool:
        """Cache these columns of these data files. Return whether the cache has gained by it.

        The new file absorbs those of the layout that are no larger, so that they stay few.
        """
        files = self._usable_files()
        wanted = {each for each in self._live if each.path in paths}
        uncached = {each for each in self._live if not holder(files, each)}
        if not wanted:
            return False
        if _rows(uncached) <= _EXTRA_ROWS * _rows(wanted):
            wanted |= uncached
        for file in reversed(files):
            held = self._live.keys() & file.contents.positions.keys()
            if _rows(held) <= 2 * _rows(wanted):
                wanted |= held
        cached = frozenset[str]().union(*(each.contents.columns for each in files))
        used = [c for c in self._columns if c.id in column_ids or column_keys([c]) <= cached]
        keys = column_keys(each for each in self._columns if each.id in column_ids)
        with_columns = [each for each in files if keys <= each.contents.columns]
        lacking = {e for e in wanted if e.path in paths and not holder(with_columns, e)}
        if not (keys and lacking):
            return False
        sources = [each for each in self._live if each in wanted]
        return lacking <= {*self._write(sources, self._with_cheap_columns(used, sources))}

    def apply_deletes(self) -> None:
        """Replace each file in which rows have since been deleted, which is quicker than a fill."""
        for file in self._usable_files():
            old, ids = file.contents, file.deleted_since(self._deleted)
            if ids:
                self._cache.quota.make_room(file.bytes)
                with self._partial_file() as path:
                    shutil.copyfile(file.path, path)
                    os.truncate(path, file.database_bytes)
                    with self._attached(path):
                        self._mark(ids)
                    if file.use():  # or the copy may be of damaged bytes
                        self._publish(path, replace(old, deleted=old.deleted | ids, has_marks=True))

    def _usable_files(self) -> list[CacheFile]:
        files = self._cache.files(self._layout.id)
        return [each for each in files if each.deleted_since(self._deleted) is not None]

    def _with_cheap_columns(self, used: list[Column], sources: Sequence[Source]) -> list[Column]:
        """Add the smallest other columns, so that a new query seldom needs a new fill."""
        costs = {
            column: _rows(sources) * _BYTES_OF_VALUE
            + sum(self._live[each].bytes((column.id,)) for each in sources)
            for column in self._columns
        }
        spare, chosen = _EXTRA_COLUMNS * sum(map(costs.__getitem__, used)), set(used)
        for column in sorted(costs.keys() - chosen, key=lambda each: (costs[each], each.id)):
            if (spare := spare - costs[column]) >= 0:
                chosen.add(column)
        return [each for each in self._columns if each in chosen]

    def _write(self, sources: Sequence[Source], columns: Sequence[Column]) -> Sequence[Source]:
        """Write a cache file of as many of the sources as fit, and return those."""
        if not (sources and columns):
            return []
        quota = self._cache.quota
        room = min(quota.capacity * _MAX_SHARE, shutil.disk_usage(self._cache.folder).free / 2)
        projection = Projection(tuple(columns), (_ROW,), False, (_FILE_NAME, _IN_FILE))
        written: list[Source] = []
        ids, position, size, growth = BitMap64(), 0, 0, 1.0
        with self._partial_file() as path:
            with self._attached(path):
                stored = 0
                for source in sources:
                    selection = self._live[source]
                    next_bytes = selection.bytes(tuple(projection.column_ids))
                    if size + next_bytes * growth > room:
                        break
                    self._insert(projection, selection, position)
                    written.append(source)
                    ids |= selection.cube.ids
                    position, stored = position + source.rows, stored + next_bytes
                    quota.make_room(max(os.path.getsize(path) - size, 0), is_written=True)
                    size = os.path.getsize(path)
                    growth = max(1.0, size / max(stored, 1 << 20))
                if not written:
                    return []
            if os.path.getsize(path) > quota.capacity:
                return []
            quota.make_room(max(os.path.getsize(path) - size, 0), is_written=True)
            ids.run_optimize()
            deleted = self._deleted.ids() & ids
            self._publish(path, Contents(written, column_keys(columns), ids, deleted))
        return written

    def _insert(self, projection: Projection, selection: RowGroupSelection, position: int) -> None:
        """Add the live rows of one data file, whose first row is at this position."""
        scanner, table = FileScanner(self._lake, self._cursor), f"{_NEW}.{TABLE}"
        in_file = identifier(_IN_FILE)
        select = (
            f"SELECT * EXCLUDE ({identifier(_FILE_NAME)}, {in_file}), "
            f"{in_file} + {position} AS {POSITION}, true AS {IS_LIVE}"
        )
        if not position:
            rows = scanner.scan(projection, DeletedRows(), [selection])
            self._cursor.run(f"CREATE TABLE {table} AS {select} FROM ({rows}) LIMIT 0")
        rows = scanner.scan(projection, self._deleted, [selection])
        self._cursor.run(f"INSERT INTO {table} {select} FROM ({rows})")

    def _mark(self, ids: BitMap64) -> None:
        deleted = self._cursor.register(pa.table({"id": id_array(ids)}))
        self._cursor.run(
            f"UPDATE {_NEW}.{TABLE} SET {IS_LIVE} = false WHERE {ID} IN (FROM {deleted.name})"
        )

    @contextmanager
    def _partial_file(self) -> Iterator[str]:
        """Yield a path in a new folder, which also takes DuckDB's own temporary files."""
        os.mkdir(folder := f"{self._cache.folder}/{new_id()}{PARTIAL}")
        try:
            yield f"{folder}/{new_id()}"
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def _attached(self, path: str) -> Iterator[None]:
        """Open the file for writing. After an error, the DuckDB is of no further use."""
        options = "TYPE duckdb, STORAGE_VERSION 'latest', RECOVERY_MODE 'no_wal_writes'"
        self._cursor.run(f"ATTACH {literal(path)} AS {_NEW} ({options})")
        yield
        self._cursor.run(f"CHECKPOINT {_NEW}")
        self._cursor.run(f"DETACH {_NEW}")

    def _publish(self, path: str, contents: Contents) -> None:
        """Give a file its final name, and remove each other one that now adds nothing."""
        others = self._cache.files(self._layout.id)
        contents.append_to(path)
        with suppress(FileExistsError):
            os.mkdir(folder := f"{self._cache.folder}/{self._layout.id}")
        os.rename(path, final := f"{folder}/{os.path.basename(path)}")
        unwanted = [
            each.path
            for each in others
            if (self._live.keys() & each.contents.positions.keys()) <= contents.positions.keys()
        ]
        # A VACUUM that has run meanwhile could not erase this file.
        cube_ids = {each.cube_id for each in contents.sources} - self._pending
        if not all(map(self._lake.catalog.has_folder, cube_ids)):
            unwanted.append(final)
        self._cache.remove(unwanted)


def _rows(sources: Iterable[Source]) -> int:
    return sum(each.rows for each in sources)
