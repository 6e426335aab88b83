"""Keeps blocks decoded in memory for direct lookups, and decides which are worth decoding.

Decoding a block takes as long as several lookups through DuckDB, which reads only a few pages of
it. So each lookup *earns* about the time that DuckDB takes for one, and a block is decoded only
from those earnings. Lookups then never take much more than twice DuckDB's time in all, and a short
program decodes nothing.

If a layout's columns fit in the cache, all its blocks share their earnings, and so are soon
decoded. Otherwise each block must earn its own, and only those in frequent use are.

Costs are estimates, in nanoseconds, so that the same lookups always take the same path.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import pyarrow as pa
import pyarrow.parquet as pq

from skipstone.common.lru import LruCache
from skipstone.common.memory_cache import CacheClient, CacheSection
from skipstone.engine.cursor import EngineCursor
from skipstone.model.schema.definitions import ROW_ID, ROW_ID_FIELD, Column
from skipstone.model.state.cube import Cube, Manifest
from skipstone.sql.codegen.storage_encoding import fill_value
from skipstone.store.checksums import Chunks
from skipstone.table.caches.memtable import MemtableBatch
from skipstone.table.direct.blocks import BlockColumn, DecodedBlock
from skipstone.table.file_context import FileContext
from skipstone.table.file_reads import FileRead, verify_reads

FillValue = Callable[[Column], pa.ChunkedArray]
"""Returns the one stored value that a column has in the rows that are older than it."""

_EARNED_BY_LOOKUP, _EARNED_BY_BLOCK = 3_000_000, 500_000
_MAX_SAVINGS = 400_000_000  # and so the longest that one lookup spends on decoding
_COST_OF_BLOCK, _COST_OF_VALUE, _COST_OF_BYTE = 500_000, 10, 2
_COST_OF_IMPORTS = 300_000_000  # Arrow imports pandas when it first meets NumPy
_MAX_ACCOUNTS = 4096
_SHARE_OF_CACHE = 0.5
_BYTES_OF_VALUE, _EXPANSION = 8, 2  # in memory, a column takes 8 bytes a row, plus twice its file's
_SLOWDOWN_WITHOUT_ROOM = 4  # such a block may be dropped before it has paid off


class FileBlock(NamedTuple):
    """A block of a cube, by its number in the manifest."""

    cube: Cube
    manifest: Manifest
    number: int


@dataclass(slots=True)
class _Savings:
    """What the lookups of one layout or block have earned, and not yet spent."""

    balance: float = 0


class BlockCache:
    """One lake's decoded blocks. They are verified as they are read, and never reach a disk."""

    def __init__(self, caches: CacheClient) -> None:
        self._blocks: CacheSection[DecodedBlock] = caches.section("blocks")
        self._savings: LruCache[Hashable, _Savings] = LruCache(_MAX_ACCOUNTS)
        self._batches: WeakKeyDictionary[MemtableBatch, DecodedBlock] = WeakKeyDictionary()
        self._has_decoded = False

    def decoded(
        self,
        context: FileContext,
        wanted: Sequence[FileBlock],
        columns: Sequence[BlockColumn],
        layout_id: str,
        layout_rows: int,
        fill: FillValue,
    ) -> list[DecodedBlock] | None:
        """Return the blocks with these columns, or None if some have not earned their decoding.

        Call it once for each lookup. `layout_id` is the layout that it searches, which has
        `layout_rows` rows.
        """
        blocks = [self._blocks.get((each.cube.id, each.number)) for each in wanted]
        names = {each.name for each in columns}
        found = [block for block in blocks if block and block.values.keys() >= names]
        earned = _EARNED_BY_LOOKUP + _EARNED_BY_BLOCK * len(wanted)
        shared = self._earn(layout_id, earned)
        if len(found) == len(wanted):
            return found
        found = []
        for each, block in zip(wanted, blocks, strict=True):
            block = block or DecodedBlock(int(each.manifest.block_rows[each.number]))
            if lacking := [column for column in columns if column.name not in block.values]:
                savings = shared
                if not self._has_room(each, columns, layout_rows):
                    own_part = earned / len(wanted) / _SLOWDOWN_WITHOUT_ROOM
                    savings = self._earn((each.cube.id, each.number), own_part)
                if savings.balance < (cost := self._cost(each, lacking)):
                    continue
                savings.balance -= cost
                _decode(context, each, block, lacking, fill)
                self._has_decoded = True
                self.note_growth(each, block)
            found.append(block)
        return found if len(found) == len(wanted) else None

    def decoded_batch(
        self, batch: MemtableBatch, columns: Sequence[BlockColumn], fill: FillValue
    ) -> DecodedBlock:
        """Return a batch of the log as a block with these columns, which lives as long as it."""
        if (block := self._batches.get(batch)) is None:
            block = self._batches[batch] = DecodedBlock(batch.rows.num_rows)
        for each in columns:
            if each.name not in block.values:
                is_stored = each.column.id in batch.column_ids
                block.add(each, batch.rows[str(each.column.id)] if is_stored else fill(each.column))
        return block

    def note_growth(self, source: FileBlock, block: DecodedBlock) -> None:
        """Count the memory that a block takes now."""
        self._blocks.put((source.cube.id, source.number), block)

    def _earn(self, account: Hashable, amount: float) -> _Savings:
        savings = self._savings.get_or_make(account, _Savings)
        savings.balance = min(savings.balance + amount, _MAX_SAVINGS)
        return savings

    def _has_room(self, block: FileBlock, columns: Sequence[BlockColumn], rows: int) -> bool:
        """Whether so many rows of these columns would fit, if they are like the block's."""
        stored = int(block.manifest.block_bytes(_ids(columns)).sum()) / block.cube.rows
        size = rows * ((len(columns) + 1) * _BYTES_OF_VALUE + stored * _EXPANSION)
        return size <= self._blocks.capacity * _SHARE_OF_CACHE

    def _cost(self, block: FileBlock, columns: Sequence[BlockColumn]) -> int:
        stored = int(block.manifest.block_bytes(_ids(columns))[block.number])
        values = int(block.manifest.block_rows[block.number]) * len(columns)
        imports = 0 if self._has_decoded or "pandas" in sys.modules else _COST_OF_IMPORTS
        return _COST_OF_BLOCK + values * _COST_OF_VALUE + stored * _COST_OF_BYTE + imports


def fill_of(cursor: EngineCursor, column: Column) -> pa.ChunkedArray:
    """A `FillValue`, once it has a cursor."""
    return cursor.arrow(f"SELECT {fill_value(column)}")[0]


def _ids(columns: Sequence[BlockColumn]) -> tuple[int, ...]:
    return tuple(each.column.id for each in columns)


def _decode(
    context: FileContext,
    source: FileBlock,
    block: DecodedBlock,
    columns: Sequence[BlockColumn],
    fill: FillValue,
) -> None:
    """Verify these columns in the block's file, and add them to the block, with any row ids."""
    cube, manifest, number = source
    file, group = manifest.files[manifest.block_file[number]], int(manifest.block_in_file[number])
    names = {e.column.id: e.column.stored_name for e in columns if e.column.id in cube.column_stats}
    if needs_ids := cube.stores_ids and block.stored_ids is None:
        names[ROW_ID_FIELD] = ROW_ID
    verify_reads(context, [FileRead(cube.id, file, (Chunks(frozenset(names), (group,)),))])
    with context.reading(cube.id), context.store.open(file) as opened:
        reader = pq.ParquetFile(opened, pre_buffer=False)
        rows = reader.read_row_group(group, list(names.values()), use_threads=False)
    if needs_ids:
        block.stored_ids = rows[ROW_ID].to_numpy()
        block.nbytes += block.stored_ids.nbytes
    for each in columns:
        is_stored = each.column.id in names
        block.add(each, rows[each.column.stored_name] if is_stored else fill(each.column))
