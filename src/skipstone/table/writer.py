"""Writes the files and the manifest of one cube, in a folder of its own."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import PurePath
from typing import NamedTuple

from skipstone.engine.link import Link
from skipstone.engine.native import Params
from skipstone.model.cube import Cube, DataFile
from skipstone.model.definitions import ROW_ID
from skipstone.model.layout import Layout
from skipstone.model.names import new_id
from skipstone.sql.quoting import identifier, literal
from skipstone.store.local import LocalStore
from skipstone.table.extents import merge_extents
from skipstone.table.footers import read_blocks
from skipstone.table.lake import cube_folder, manifest_path
from skipstone.table.manifest_format import Block, write_manifest
from skipstone.table.scan import read_files

ROW_ID_FIELD = 2_147_483_540  # the id that Iceberg reserves for it

_VECTOR = 2048  # DuckDB rounds a row group up to a multiple of this
_MAX_BLOCK_ROWS = 122_880
_MIN_BLOCK_ROWS = 2 * _VECTOR
_BLOCKS_PER_FILE = 4
_WANTED_BLOCKS = 48
_INLINE_MANIFEST_BYTES = 64 << 10
_CHECKSUM_THREADS = 4
_PARQUET = (
    "FORMAT parquet, parquet_version V2, write_page_index true, data_page_size_limit 16384, "
    "preserve_order true, return_stats"
)


class Sizes(NamedTuple):
    block_rows: int
    blocks_per_file: int


def sizes_for(file_rows: int, ordered_rows: int | None, is_sorted: bool) -> Sizes:
    """A small ordered cube gets small blocks, so that it still has many to skip."""
    # Without a sort before it, DuckDB may overfill a row group by up to a vector.
    overfill = 0 if is_sorted else _VECTOR
    wanted = _MAX_BLOCK_ROWS
    if ordered_rows is not None:
        wanted = max(_MIN_BLOCK_ROWS, min(wanted, ordered_rows // _WANTED_BLOCKS))
        if wanted < _MAX_BLOCK_ROWS:
            file_rows = min(file_rows, _BLOCKS_PER_FILE * (wanted + overfill))
    blocks = max(1, round(file_rows / (wanted + overfill)))
    block_rows = min(wanted, file_rows // blocks - overfill) // _VECTOR * _VECTOR
    return Sizes(block_rows, blocks) if block_rows > 0 else Sizes(_VECTOR, 1)


class CubeWriter:
    """Its user calls `discard` unless the cube is committed, or may have been."""

    def __init__(self, store: LocalStore, layout: Layout, stores_ids: bool) -> None:
        self._store = store
        self._layout = layout
        self._stores_ids = stores_ids
        self.id = new_id()
        self._folder = cube_folder(self.id)
        ids = {column.stored_name: column.id for column in layout.columns}
        ids |= {ROW_ID: ROW_ID_FIELD} if stores_ids else {}
        fields = ", ".join(f"{identifier(name)}: {id_}" for name, id_ in ids.items())
        self._options = f"{_PARQUET}, field_ids {{{fields}}}"
        self.files: list[DataFile] = []

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)

    def write(
        self,
        link: Link,
        source: str,
        params: Params = None,
        order: Sequence[str] = (),
        rows: int | None = None,
    ) -> None:
        """`source` is a query of the layout's stored columns, and `rows` their number, if known."""
        limit = self._layout.table.file_rows
        sizes = sizes_for(limit, rows if order else None, is_sorted=bool(order))
        if order:
            source = f"SELECT * FROM ({source}) ORDER BY {', '.join(order)}"
        self._store.create_folder(self._folder)
        options = (
            f"{self._options}, row_group_size {sizes.block_rows}, "
            f"row_groups_per_file {sizes.blocks_per_file}, filename_pattern '{{i}}'"
        )
        written = self._copy(link, source, params, self._folder, options)
        for file in sorted(written, key=lambda file: int(PurePath(file.path).stem)):
            if 0 < file.rows <= limit:
                self._add(file)
                continue
            self._split(link, file, limit)
            self._store.discard(file.path)

    def finish(self) -> Cube:
        """A durable cube of the ids from 0, which its user has yet to move to their place."""
        store, columns = self._store, self._layout.columns
        cube = Cube(
            self.id, self._layout.table.id, self._layout.id, first_row=0, end_row=self.rows,
            built_at=0, stores_ids=self._stores_ids, rows=self.rows,
            bytes=sum(file.bytes for file in self.files), files=len(self.files), blocks=0,
            extents={},
        )  # fmt: skip
        if not self.files:
            self.discard()
            return cube
        blocks: list[Block] = []
        with ThreadPoolExecutor(_CHECKSUM_THREADS) as pool:
            checksums = pool.map(store.checksum, [file.path for file in self.files])
            for number, file in enumerate(self.files):
                blocks += read_blocks(store.locate(file.path), number, columns)
            store.make_durable(self._folder)
            files = [replace(f, checksum=c) for f, c in zip(self.files, checksums, strict=True)]
        manifest = write_manifest(files, blocks)
        if not (is_inline := len(manifest) <= _INLINE_MANIFEST_BYTES):
            store.write(manifest_path(self.id), manifest)
            store.make_durable(self._folder)
        extents = {c.id: merge_extents(block.extents[c.id] for block in blocks) for c in columns}
        inline = manifest if is_inline else None
        return replace(cube, blocks=len(blocks), extents=extents, manifest=inline)

    def discard(self) -> None:
        self._store.discard(self._folder)

    def _split(self, link: Link, file: DataFile, limit: int) -> None:
        """DuckDB cannot write files smaller than a vector, so those are cut out afterwards."""
        for start in range(0, file.rows, limit):
            rows = f"file_row_number >= {start} AND file_row_number < {start + limit}"
            source = f"SELECT * FROM {read_files(self._store, [file])} WHERE {rows}"
            path = f"{file.path.removesuffix('.parquet')}-{start // limit}.parquet"
            self._add(*self._copy(link, source, None, path, f"{self._options}, use_tmp_file false"))

    def _copy(
        self, link: Link, source: str, params: Params, to: str, options: str
    ) -> list[DataFile]:
        statement = f"COPY ({source}) TO {literal(self._store.locate(to))} ({options})"
        return [
            DataFile(f"{self._folder}/{PurePath(path).name}", rows, size, offset=0)
            for path, rows, size, *_ in link.run(statement, params)
        ]

    def _add(self, file: DataFile) -> None:
        offset = self.files[-1].offset + self.files[-1].rows if self.files else 0
        self.files.append(replace(file, offset=offset))
