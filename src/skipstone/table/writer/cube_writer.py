"""Writes the files and the manifest of one cube, in a folder of its own.

The *manifest* lists the cube's files and the statistics of their blocks. A small one goes into the
catalog, and not into the folder. This module also chooses the sizes of blocks and files.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import PurePath
from typing import NamedTuple

from skipstone.common.identifiers import new_id
from skipstone.engine.cursor import EngineCursor
from skipstone.model.schema.definitions import ROW_ID, ROW_ID_FIELD
from skipstone.model.schema.partitions import Partition
from skipstone.model.state.cube import Cube, DataFile
from skipstone.model.state.layout import Layout
from skipstone.model.values.zone_maps import UNKNOWN_STATS
from skipstone.sql.codegen.partition_expressions import partition_code, partition_of
from skipstone.sql.codegen.storage_encoding import is_native
from skipstone.sql.lexer.parameters import Params
from skipstone.sql.quoting import identifier, identifiers, literal
from skipstone.store.backend.base import data_folder
from skipstone.store.crypto.encryption import EncryptionKey
from skipstone.store.store import Store
from skipstone.table.format.column_stats import merge_column_stats
from skipstone.table.format.field_ids import field_ids_of
from skipstone.table.format.footers import read_blocks
from skipstone.table.format.manifest import RowGroupStats, field_ids, manifest_path, write_manifest
from skipstone.table.format.read_sql import read_files

PARTITION = "_partition"  # the temporary column by which COPY divides rows into partitions

_VECTOR = 2048  # DuckDB rounds a row group up to a multiple of this
_MAX_BLOCK_ROWS = 122_880
_MIN_BLOCK_ROWS = 2 * _VECTOR
# A block's size in memory. Each thread has several blocks on their way to the file at once.
_MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES, _BLOCKS_IN_MEMORY = 4 << 20, 64 << 20, 10
_BLOCKS_PER_FILE = 4
_WANTED_BLOCKS = 48
_MINOR_BLOCK_ROWS = 16_384
_MINOR_BLOCKS = 8
_INLINE_MANIFEST_BYTES = 64 << 10
_CHECKSUM_THREADS = 4
PARQUET_OPTIONS = (
    "FORMAT parquet, parquet_version V2, write_page_index true, data_page_size_limit 16384, "
    "return_stats"
)


class WrittenFiles(NamedTuple):
    """Durable files that a worker has written for a cube, with the statistics of their blocks."""

    files: list[DataFile]
    blocks: list[RowGroupStats]


class Sizes(NamedTuple):
    """The rows of a block and the blocks of a file, for one cube."""

    block_rows: int
    blocks_per_file: int


def sizes_for(file_rows: int, rows: int | None, is_sorted: bool, is_minor: bool) -> Sizes:
    """Return the sizes for a cube of `rows` rows, if known, in files of at most `file_rows`.

    A small sorted cube gets small blocks and files, so that it still has many to skip: a million
    rows get blocks of 20,480. A *minor* cube lies among larger ones of its layout. Lookups spend
    little of their time on it, so it gets fewer blocks.
    """
    # Without a sort before it, DuckDB may overfill a row group by up to a vector.
    overfill = 0 if is_sorted else _VECTOR
    wanted = _MAX_BLOCK_ROWS
    if rows is not None and is_sorted and is_minor:
        wanted = max(_MINOR_BLOCK_ROWS, min(wanted, rows // _MINOR_BLOCKS))
    elif rows is not None and is_sorted:
        wanted = max(_MIN_BLOCK_ROWS, min(wanted, rows // _WANTED_BLOCKS))
        if wanted < _MAX_BLOCK_ROWS:
            file_rows = min(file_rows, _BLOCKS_PER_FILE * (wanted + overfill))
    blocks = max(1, round(file_rows / (wanted + overfill)))
    block_rows = min(wanted, file_rows // blocks - overfill) // _VECTOR * _VECTOR
    return Sizes(block_rows, blocks) if block_rows > 0 else Sizes(_VECTOR, 1)


class CubeWriter:
    """Writes one cube. Fill it with `write` or `adopt`, and then call `finish`.

    The caller must call `discard`, unless the cube is committed or may have been.

    Args:
        stores_ids: Whether the files have a column of row ids. If not, ids follow from positions.
    """

    def __init__(
        self,
        store: Store,
        layout: Layout,
        stores_ids: bool,
        partition: Partition = (),
        id_: str | None = None,
    ) -> None:
        self._store = store
        self._layout = layout
        self.stores_ids = stores_ids
        self.partition = partition
        self.id = id_ or new_id()
        self._folder = data_folder(self.id)
        ids = {
            column.stored_name: field_ids_of(column.id, column.type)
            if is_native(column.type)
            else str(column.id)
            for column in layout.written_columns
        }
        ids |= {ROW_ID: str(ROW_ID_FIELD)} if stores_ids else {}
        fields = ", ".join(f"{identifier(name)}: {id_}" for name, id_ in ids.items())
        self._options = f"{PARQUET_OPTIONS}, field_ids {{{fields}}}"
        self._names = identifiers(ids)
        self.files: list[DataFile] = []
        self._adopted: list[RowGroupStats] = []

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)

    def write(
        self,
        cursor: EngineCursor,
        source: str,
        params: Params = None,
        order: Sequence[str] = (),
        rows: int | None = None,
        is_minor: bool = False,
    ) -> None:
        """Write the rows of `source`, a query of the layout's stored columns.

        Args:
            order: ORDER BY terms. With none, the rows keep the order in which they come.
            rows: The number of rows, if known. It and `is_minor` are for `sizes_for`.
        """
        options = self._prepare(cursor, rows, bool(order), is_minor)
        if order:
            # Project after sorting, so that the order can use columns that the files leave out.
            source = f"SELECT {self._names} FROM (FROM ({source}) ORDER BY {', '.join(order)})"
        options += ", preserve_order true"
        self._take(cursor, self._copy(cursor, source, params, self._folder, options))

    def write_partitions(
        self,
        cursor: EngineCursor,
        source: str,
        params: Params,
        order: Sequence[str],
        writer_for: Callable[[Partition], CubeWriter],
    ) -> list[CubeWriter]:
        """Write the rows by partition, and return a writer for each. This writer is discarded.

        DuckDB sorts some 500,000 rows at a time, so the files of one partition may overlap.
        """
        table, store = self._layout.table, self._store
        options = self._prepare(cursor, None, is_sorted=False, is_minor=True)
        options += f", partition_by ({PARTITION})"
        options += f", order_by ({', '.join(order)})" if order else ""
        source = f"SELECT {self._names}, {partition_code(table)} AS {PARTITION} FROM ({source})"
        groups: dict[PurePath, list[DataFile]] = {}
        for file in self._copy(cursor, source, params, self._folder, options):
            if file.rows:
                groups.setdefault(PurePath(file.path).parent, []).append(file)
        writers = []
        if groups:
            firsts = read_files(store, [files[0] for files in groups.values()])
            found = f"SELECT file_index, {partition_of(table)} FROM {firsts}"
            values = cursor.run(f"{found} WHERE file_row_number = 0 ORDER BY 1 ASC")
            writers = [writer_for(tuple(partition)) for _, partition in values]
        for writer, files in zip(writers, groups.values(), strict=True):
            store.rename(str(PurePath(files[0].path).parent), writer._folder)
            paths = (f"{writer._folder}/{PurePath(file.path).name}" for file in files)
            writer._take(cursor, [replace(f, path=p) for f, p in zip(files, paths, strict=True)])
        self.discard()
        return writers

    def query(self) -> str:
        """Return a query of the stored columns of the rows so far, of which there must be some."""
        return f"FROM {read_files(self._store, self.files)}"

    def for_more_rows(self) -> CubeWriter:
        """Return a writer whose files this one can `append`. The caller discards it otherwise."""
        return CubeWriter(self._store, self._layout, self.stores_ids, self.partition)

    def append(self, other: CubeWriter) -> None:
        """Move another writer's files into this cube, after those that it has."""
        self._store.create_folder(self._folder)
        for file in other.files:
            path = f"{self._folder}/{len(self.files)}.parquet"
            self._store.rename(file.path, path)
            self._add(replace(file, path=path))
        other.discard()

    def hand_over(self, cube_id: str, key: EncryptionKey | None) -> WrittenFiles:
        """Move the files into another cube's folder, for that cube's writer to `adopt`.

        `key` is the encryption key for that folder, or None if the lake is not encrypted.
        """
        store, folder = self._store, data_folder(cube_id)
        store.create_folder(folder)
        store.set_folder_key(folder, key)
        for at, file in enumerate(self.files):
            self.files[at] = replace(file, path=f"{folder}/{self.id[:12]}-{at}.parquet")
            store.rename(file.path, self.files[at].path)
        self.discard()
        try:
            return self._make_durable(folder)
        finally:
            store.release(folder)

    def adopt(self, written: WrittenFiles) -> None:
        """Append files that a worker has handed over. A writer either adopts or writes."""
        self._adopted += (replace(b, file=b.file + len(self.files)) for b in written.blocks)
        for file in written.files:
            self._add(file)

    def finish(self) -> Cube:
        """Make the files durable and return the cube. The caller must shift its row ids from 0."""
        store, blocks = self._store, self._adopted
        if self.files and not blocks:
            blocks = self._make_durable(self._folder).blocks
        cube = Cube(
            self.id, self._layout.table.id, self._layout.id, first_row=0, end_row=self.rows,
            built_at=0, stores_ids=self.stores_ids, rows=self.rows,
            bytes=sum(file.bytes for file in self.files), files=len(self.files), blocks=0,
            column_stats={}, rows_written=self.rows, partition=self.partition,
        )  # fmt: skip
        if not self.files:
            self.discard()
            return cube
        manifest = write_manifest(self.files, blocks)
        if not (is_inline := len(manifest) <= _INLINE_MANIFEST_BYTES):
            store.write(manifest_path(self.id), manifest)
            store.make_durable(self._folder, cube.table_id)
        column_stats = {
            id_: merge_column_stats(block.column_stats.get(id_, UNKNOWN_STATS) for block in blocks)
            for id_ in field_ids(blocks)
        }
        inline = manifest if is_inline else None
        return replace(cube, blocks=len(blocks), column_stats=column_stats, manifest=inline)

    def discard(self) -> None:
        self._store.discard(self._folder)

    def _make_durable(self, folder: str) -> WrittenFiles:
        store, blocks = self._store, list[RowGroupStats]()
        with ThreadPoolExecutor(_CHECKSUM_THREADS) as pool:
            finishing = []
            for number, file in enumerate(self.files):
                stats, chunks = read_blocks(store.open(file), number, self._layout.written_columns)
                blocks += stats
                finishing.append(pool.submit(store.add_checksums, file, chunks))
            self.files = [each.result() for each in finishing]
        store.make_durable(folder, self._layout.table.id)
        return WrittenFiles(self.files, blocks)

    def _prepare(
        self, cursor: EngineCursor, rows: int | None, is_sorted: bool, is_minor: bool
    ) -> str:
        """Create the folder, and return the options for COPY."""
        sizes = sizes_for(self._layout.table.file_rows, rows, is_sorted, is_minor)
        share = cursor.memory_per_thread() // _BLOCKS_IN_MEMORY
        block_bytes = max(_MIN_BLOCK_BYTES, min(share, _MAX_BLOCK_BYTES))
        self._store.create_folder(self._folder)
        return (
            f"{self._options}, row_group_size {sizes.block_rows}, "
            f"row_group_size_bytes {block_bytes}, "
            f"row_groups_per_file {sizes.blocks_per_file}, filename_pattern '{{i}}'"
        )

    def _take(self, cursor: EngineCursor, written: Iterable[DataFile]) -> None:
        """Add the files that COPY wrote, in order. Drop empty ones, and split oversized ones."""
        limit = self._layout.table.file_rows
        for file in sorted(written, key=lambda file: int(PurePath(file.path).stem)):
            if 0 < file.rows <= limit:
                self._add(file)
                continue
            self._split(cursor, file, limit)
            self._store.discard(file.path)

    def _split(self, cursor: EngineCursor, file: DataFile, limit: int) -> None:
        """Cut a file into files of `limit` rows. DuckDB cannot write any smaller than a vector."""
        for start in range(0, file.rows, limit):
            rows = f"file_row_number >= {start} AND file_row_number < {start + limit}"
            source = f"SELECT * FROM {read_files(self._store, [file])} WHERE {rows}"
            path = f"{file.path.removesuffix('.parquet')}-{start // limit}.parquet"
            options = f"{self._options}, preserve_order true, use_tmp_file false"
            self._add(*self._copy(cursor, source, None, path, options))

    def _copy(
        self, cursor: EngineCursor, source: str, params: Params, to: str, options: str
    ) -> list[DataFile]:
        statement = f"COPY ({source}) TO {literal(self._store.locate(to))} ({options})"
        return [
            DataFile(path[path.rindex(self._folder) :], rows, size, offset=0)
            for path, rows, size, *_ in cursor.run(statement, params)
        ]

    def _add(self, file: DataFile) -> None:
        offset = self.files[-1].offset + self.files[-1].rows if self.files else 0
        self.files.append(replace(file, offset=offset))
