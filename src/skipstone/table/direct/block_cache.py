"""Keeps blocks decoded in memory for direct lookups, and decides which are worth decoding.

Decoding a block takes as long as dozens of lookups that read only a few pages of it. So a *token
bucket* limits it: each lookup that misses the cache adds some time to a bucket, and decoding a
block takes its cost out. Another thread decodes. The lookup does it itself if the block is small,
or if the bucket is full, which shows that the thread cannot keep up.

If a layout's columns fit in the cache, all its blocks share one bucket, and the thread goes on from
the missed block to the next ones. Otherwise each block has its own, which fills only if the block
is in frequent use.

Costs are estimates, in nanoseconds.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple
from weakref import WeakKeyDictionary

import pyarrow as pa
import pyarrow.parquet as pq

from skipstone.common.arrays import as_numpy, one_array
from skipstone.common.lru import LruCache
from skipstone.common.memory_cache import CacheClient, CacheSection
from skipstone.engine.cursor import EngineCursor
from skipstone.errors import Error
from skipstone.model.schema.definitions import ROW_ID, ROW_ID_FIELD, Column
from skipstone.model.state.cube import Cube, Manifest
from skipstone.sql.codegen.storage_encoding import fill_value
from skipstone.store.checksums import Chunks
from skipstone.store.store import Store
from skipstone.table.caches.memtable import MemtableBatch
from skipstone.table.direct.blocks import BlockColumn, ColumnSet, DecodedBlock, FillValue
from skipstone.table.direct.paged_block import PageBudget, PagedBlock, TooCostlyError
from skipstone.table.direct.pages import PagedFile

_REFILL = 8_000_000
_REFILL_WITHOUT_ROOM = 400_000  # such a block may be dropped before it has paid off
_BUCKET_SIZE = 640_000_000
_COST_OF_BLOCK, _COST_OF_VALUE, _COST_OF_BYTE = 500_000, 10, 2
_SMALL_COST = 2_000_000
_MAX_BUCKETS = 4096
_SHARE_OF_CACHE = 0.5
_BYTES_OF_VALUE, _EXPANSION = 8, 2.0  # 8 bytes a row, plus at least twice its size in the file


class FileBlock(NamedTuple):
    """A block of a cube, by its number in the manifest."""

    cube: Cube
    manifest: Manifest
    number: int


@dataclass(slots=True)
class _Bucket:
    """The time that may still be spent on decoding one layout, or one block."""

    tokens: int = 0


class BlockCache:
    """One lake's decoded blocks. They are verified as they are read, and never reach a disk."""

    def __init__(self, store: Store, caches: CacheClient) -> None:
        self._store, self._caches = store, caches
        self._blocks: CacheSection[DecodedBlock] = caches.section("blocks")
        self._files: CacheSection[PagedFile] = caches.section("page indexes")
        self._buckets: LruCache[Hashable, _Bucket] = LruCache(_MAX_BUCKETS)
        self._batches: WeakKeyDictionary[MemtableBatch, DecodedBlock] = WeakKeyDictionary()
        self._jobs: dict[str, Iterator[DecodedBlock | None]] = {}  # each step decodes one block
        self._decoder: threading.Thread | None = None

    def cached(self, cube: Cube, number: int, columns: ColumnSet) -> DecodedBlock | None:
        """Return a block, if it has these columns."""
        block = self._blocks.get((cube.id, number))
        return block if block and block.values.keys() >= columns.names else None

    def note_miss(
        self, source: FileBlock, columns: ColumnSet, layout_id: str, rows: int, fill: FillValue
    ) -> DecodedBlock | None:
        """Count a lookup in a block that is not `cached`. Return the block if that decodes it now.

        Args:
            layout_id: The layout that the lookup searches, which has `rows` rows.
        """
        cube, _, number = source
        cost = _cost(source, self._lacking(source, columns)[1])
        is_small_tail = cube.layout_id != layout_id and cost <= _REFILL
        room = self._blocks.capacity * _SHARE_OF_CACHE / _row_bytes(source, columns.all)  # in rows
        if source.manifest.block_rows.item(number) > room and not is_small_tail:
            return None
        if has_room := is_small_tail or rows <= room:
            bucket = self._refill(layout_id, _REFILL)
        else:
            bucket = self._refill((cube.id, number), _REFILL_WITHOUT_ROOM)
        if bucket.tokens < cost:
            return None
        added = (each for each in columns.all if each.column.id not in cube.column_stats)
        decode = partial(self._decode, columns, {e.name: fill(e.column) for e in added}, bucket)
        is_busy = self._decoder is not None and self._decoder.is_alive()
        if is_small_tail or cost <= _SMALL_COST or (is_busy and bucket.tokens >= _BUCKET_SIZE):
            return decode(source)
        others = chain(range(number + 1, cube.blocks), range(number)) if has_room else ()
        self._jobs[layout_id] = (decode(source._replace(number=n)) for n in chain([number], others))
        if not is_busy:
            self._decoder = threading.Thread(target=self._run_jobs)
            with suppress(RuntimeError):  # the program is ending
                self._decoder.start()
        return None

    def paged(
        self, source: FileBlock, columns: ColumnSet, fill: FillValue, budget: PageBudget
    ) -> PagedBlock:
        """Return a block whose pages of these columns can be read, or raise TooCostlyError."""
        cube, manifest, number = source
        key = cube.id, manifest.block_file.item(number)
        if (file := self._files.get(key)) is None:
            file, size = PagedFile(self._store, manifest.files[key[1]]), 0
        else:
            size = file.nbytes
        block = PagedBlock(cube, file, manifest.block_in_file.item(number), fill, budget)
        is_readable = block.load(columns.all)
        if file.nbytes > size:
            self._files.put(key, file)
        if not is_readable:
            raise TooCostlyError
        return block

    def decoded_batch(
        self, batch: MemtableBatch, columns: ColumnSet, fill: FillValue
    ) -> DecodedBlock:
        """Return a batch of the log as a block with these columns, which lives as long as it."""
        if (block := self._batches.get(batch)) is None:
            block = self._batches[batch] = DecodedBlock(batch.rows.num_rows)
        for each in () if block.values.keys() >= columns.names else columns.all:
            if each.name not in block.values:
                is_stored = each.column.id in batch.column_ids
                block.add(each, batch.rows[str(each.column.id)] if is_stored else fill(each.column))
        return block

    def note_growth(self, cube: Cube, number: int, block: DecodedBlock) -> None:
        """Count the memory that a block takes now."""
        self._blocks.put((cube.id, number), block)

    def _refill(self, key: Hashable, amount: int) -> _Bucket:
        bucket = self._buckets.get_or_make(key, _Bucket)
        bucket.tokens = min(bucket.tokens + amount, _BUCKET_SIZE)
        return bucket

    def _lacking(
        self, source: FileBlock, columns: ColumnSet
    ) -> tuple[DecodedBlock, list[BlockColumn]]:
        """Return the block as far as it is decoded, and which of the columns it lacks."""
        block = self._blocks.peek((source.cube.id, source.number))
        block = block or DecodedBlock(source.manifest.block_rows.item(source.number))
        return block, [each for each in columns.all if each.name not in block.values]

    def _run_jobs(self) -> None:
        """Decode blocks of the layouts in turn, while their buckets last and the lake is open."""
        with suppress(KeyError, StopIteration):  # no job is left
            while self._caches.is_open and threading.main_thread().is_alive():
                job = self._jobs.pop(layout_id := next(iter(self._jobs.copy())))
                with suppress(Error, pa.ArrowException, OSError):  # a lookup will find the fault
                    if next(job, None):
                        self._jobs.setdefault(layout_id, job)

    def _decode(
        self,
        needed: ColumnSet,
        fills: Mapping[str, pa.ChunkedArray],
        bucket: _Bucket,
        source: FileBlock,
    ) -> DecodedBlock | None:
        """Verify and decode the columns that a block lacks, or return None if that costs too much.

        Args:
            fills: By name, the values of the columns that are newer than the block's file.
        """
        (cube, manifest, number), (block, columns) = source, self._lacking(source, needed)
        if not columns:
            return block
        if bucket.tokens < (cost := _cost(source, columns)):
            return None
        bucket.tokens -= cost
        file = manifest.files[manifest.block_file.item(number)]
        group = manifest.block_in_file.item(number)
        names = {e.column.id: e.column.stored_name for e in columns if e.name not in fills}
        if needs_ids := cube.stores_ids and block.stored_ids is None:
            names[ROW_ID_FIELD] = ROW_ID
        self._store.verify_ahead(file, (Chunks(frozenset(names), (group,)),))
        with self._store.open(file) as opened:
            reader = pq.ParquetFile(opened, pre_buffer=False)
            rows = reader.read_row_group(group, list(names.values()), use_threads=False)
        if needs_ids:
            block.stored_ids = as_numpy(one_array(rows[ROW_ID]))
            block.nbytes += block.stored_ids.nbytes
        for each in columns:
            is_filled = each.name in fills
            block.add(each, fills[each.name] if is_filled else rows[each.column.stored_name])
        self.note_growth(cube, number, block)
        return block


def fill_of(cursor: EngineCursor, column: Column) -> pa.ChunkedArray:
    """A `FillValue`, once it has a cursor."""
    return cursor.arrow(f"SELECT {fill_value(column)}")[0]


def _cost(block: FileBlock, columns: Sequence[BlockColumn]) -> int:
    """Estimate the nanoseconds that decoding these columns of a block takes."""
    stored = int(block.manifest.block_bytes(_ids(columns))[block.number])
    values = int(block.manifest.block_rows[block.number]) * len(columns)
    return _COST_OF_BLOCK + values * _COST_OF_VALUE + stored * _COST_OF_BYTE


def _row_bytes(block: FileBlock, columns: Sequence[BlockColumn]) -> float:
    """Estimate the memory that a row of these columns takes, with its id."""
    cube, manifest, number = block
    rows, expansion = manifest.block_rows.item(number), _EXPANSION
    if manifest.block_plain_bytes is not None:
        plain = manifest.block_plain_bytes.item(number) / rows
        expansion = max(expansion, plain * cube.rows / cube.bytes)
    stored: float = manifest.block_bytes(_ids(columns)).item(number) / rows
    return (len(columns) + 1) * _BYTES_OF_VALUE + stored * expansion


def _ids(columns: Sequence[BlockColumn]) -> tuple[int, ...]:
    return tuple(each.column.id for each in columns)
