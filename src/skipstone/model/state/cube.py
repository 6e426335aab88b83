"""Cubes, the immutable sorted runs that hold a table's rows, and their manifests.

A `Cube` is a small record, which a snapshot holds in memory. Its `Manifest` lists its files and
blocks, and is loaded only when needed.

Each row of a table has an id, and ids rise in the order of commit. A cube covers a range of those
ids. A `CubeSet` is the cubes of one layout. The module also describes the files of external tables,
which other programs write.
"""

from __future__ import annotations

import builtins
from bisect import bisect_right
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pyroaring import BitMap64

from skipstone.common.lru import LruCache
from skipstone.model.schema.partitions import Partition
from skipstone.model.values.zone_maps import (
    UNKNOWN_STATS,
    ColumnStats,
    ColumnStatsArray,
    FieldId,
    ZoneMap,
)

BLOCKS_PER_GROUP = 256
_MAX_CACHED_SIZES = 16


@dataclass(frozen=True, eq=False)
class Cube:
    """An immutable sorted run: Parquet files with one range of row ids, in one layout's order.

    A cube covers the ids from `first_row` up to but not including `end_row`. It holds each of those
    rows that was live at version `built_at`, and has no files if none was. In a partitioned layout
    it holds the rows of just one partition.

    Attributes:
        stores_ids: Whether the files have a column of row ids. If not, a row's id is `first_row`
            plus its position in the cube.
        rows: How many rows the files hold, including those that have since been deleted. `bytes`,
            `files` and `blocks` are totals too.
        column_stats: The statistics of the whole cube. Every column in its files has an item.
        rows_written: The cube's rows, plus those of all the cubes that were merged to make it,
            directly or not. It measures write amplification.
        only_ids: The ids that belong to this cube, if other partitions have rows in its range.
        manifest: The serialized manifest, only for the commit that stores it in the catalog.
    """

    id: str
    table_id: str
    layout_id: str
    first_row: int
    end_row: int
    built_at: int
    stores_ids: bool
    rows: int
    bytes: int
    files: int
    blocks: int
    column_stats: Mapping[FieldId, ColumnStats]
    rows_written: int
    partition: Partition = ()
    only_ids: BitMap64 | None = None
    manifest: builtins.bytes | None = None

    @property
    def ids(self) -> BitMap64:
        """The row ids that the cube covers, whether live or deleted."""
        return self.only_ids or BitMap64(range(self.first_row, self.end_row))

    def covering(self, ids: BitMap64) -> Cube:
        """Return the same cube, declared to cover exactly these ids."""
        first_row, end_row = ids.min(), ids.max() + 1
        only_ids = BitMap64(ids, optimize=True) if len(ids) < end_row - first_row else None
        return replace(self, first_row=first_row, end_row=end_row, only_ids=only_ids)

    def has_column_other_than(self, column_ids: Container[int]) -> bool:
        """Whether the files have a column that is not among these, such as a dropped one."""
        return any(isinstance(id_, int) and id_ not in column_ids for id_ in self.column_stats)

    def ids_below(self, row: int) -> int:
        """Count the ids that the cube covers and that are less than `row`."""
        if self.only_ids:
            return self.only_ids.range_cardinality(0, row)
        return max(0, min(row, self.end_row) - self.first_row)


class CubeSet:
    """The cubes of one layout at one version, or some of them, in order of row id.

    The table's own cubes, together with its log, cover every id below `end_row`. A copy's cubes do
    so alone, and `end_row` is the copy's *watermark*: rows from that id on must be read from the
    table. `rows`, `bytes`, `files` and `blocks` are totals.
    """

    def __init__(self, cubes: Iterable[Cube] = ()) -> None:
        self.cubes = tuple(sorted(cubes, key=lambda cube: cube.first_row))
        self.end_row = max((cube.end_row for cube in self.cubes), default=0)
        self.rows = sum(cube.rows for cube in self.cubes)
        self.bytes = sum(cube.bytes for cube in self.cubes)
        self.files = sum(cube.files for cube in self.cubes)
        self.blocks = sum(cube.blocks for cube in self.cubes)
        self._tails: dict[int, CubeSet] = {}

    @cached_property
    def zone_map(self) -> ZoneMap:
        """The statistics of the cubes, with one zone for each cube."""
        return ZoneMap.with_derived_stats(len(self.cubes), self._stats_of)

    @cached_property
    def field_ids(self) -> frozenset[str]:
        """The ids of the nested fields for which some cube has statistics."""
        return frozenset(id_ for c in self.cubes for id_ in c.column_stats if isinstance(id_, str))

    @cached_property
    def partitions(self) -> Mapping[Partition, CubeSet]:
        """The cubes of each partition. Within a partition, their ranges of ids do not overlap."""
        groups: dict[Partition, list[Cube]] = {}
        for cube in self.cubes:
            groups.setdefault(cube.partition, []).append(cube)
        return {partition: CubeSet(cubes) for partition, cubes in groups.items()}

    def tail(self, watermark: int) -> CubeSet:
        """Return the cubes that cover an id at or above the watermark."""
        left_out = bisect_right(self._ends, watermark)  # many watermarks share a cached result
        if left_out not in self._tails:
            self._tails[left_out] = CubeSet(c for c in self.cubes if c.end_row > watermark)
        return self._tails[left_out]

    @cached_property
    def _ends(self) -> list[int]:
        return sorted(cube.end_row for cube in self.cubes)

    def _stats_of(self, column_id: FieldId) -> ColumnStatsArray:
        return ColumnStatsArray.from_stats(
            [cube.column_stats.get(column_id, UNKNOWN_STATS) for cube in self.cubes]
        )


class ConstantColumn(NamedTuple):
    """A column that has one value throughout an external file, and is not read from it.

    An example is a partition column whose value is in the file's path.

    Attributes:
        name: The column's stored name.
        type: Its type, in SQL.
        text: Its value in that file as text, or None for NULL.
    """

    name: str
    type: str
    text: str | None


class ExternalFileMapping(NamedTuple):
    """How to read a Parquet file that another program wrote as if it were the lake's own.

    Attributes:
        modified: The file's modification time when it was listed, in nanoseconds.
        width: The number of columns in the file. They are read as c0, c1 and so on.
        items: The SQL of a select list that turns those into the table's stored columns.
        changed: The change time of the file's inode, or 0 if that is unknown.
        splits_int96: Whether `items` expects each INT96 as a struct of a date and a time.
    """

    modified: int
    width: int
    items: str
    constants: Sequence[ConstantColumn]
    changed: int = 0
    splits_int96: bool = False

    @property
    def scan_signature(self) -> object:
        """A value that is equal for files which can share one scan."""
        return self.width, self.items, self.splits_int96, [each.name for each in self.constants]


@dataclass(frozen=True)
class DataFile:
    """One Parquet file of a cube.

    Attributes:
        path: The path relative to the lake, unless the file is external.
        offset: The number of the cube's rows that are in earlier files.
        checksum: The CRC-32 of the file's bytes from `tail_start` on, or None while the file is
            being written. For an external file, it instead covers what the source says about the
            file: its constant columns and its deleted rows.
        external: How to read the file, if another program wrote it.
        tail_start: Where the column chunks end. The tail has the checksums of what comes before.
    """

    path: str
    rows: int
    bytes: int
    offset: int
    checksum: int | None = None
    external: ExternalFileMapping | None = None
    tail_start: int = 0


@dataclass(eq=False)
class Manifest:
    """A cube's files, with the statistics and sizes of their blocks (Parquet row groups).

    Blocks are numbered through the whole cube, file after file. Each array has one item per block.

    Attributes:
        blocks: The statistics, with one zone for each block.
        block_file: The position in `files` of each block's file.
        block_rows: The number of rows in each block.
        column_bytes: Given a column's id, returns the stored size of that column in each block.
        block_plain_bytes: The size of each block before compression, if that is known.
        nbytes: About how much memory it takes.
    """

    files: Sequence[DataFile]
    blocks: ZoneMap
    block_file: NDArray[np.int64]
    block_rows: NDArray[np.int64]
    column_bytes: Callable[[int], NDArray[np.int64]]
    block_plain_bytes: NDArray[np.int64] | None = None
    nbytes: int = 0

    def __post_init__(self) -> None:
        self._sizes: LruCache[tuple[int, ...], NDArray[np.int64]] = LruCache(_MAX_CACHED_SIZES)

    @cached_property
    def block_groups(self) -> ZoneMap:
        """A coarser zone map, with one zone for each group of `BLOCKS_PER_GROUP` blocks.

        It is tested first, so that a lookup in a large cube need not test every block.
        """
        return self.blocks.grouped(BLOCKS_PER_GROUP)

    @cached_property
    def block_ends(self) -> NDArray[np.int64]:
        """For each block, the number of the cube's rows up to the end of that block."""
        return np.cumsum(self.block_rows) + self.files[0].offset

    @cached_property
    def block_starts(self) -> list[int]:
        """For each block, the number of the cube's rows before it."""
        return (self.block_ends - self.block_rows).tolist()  # type: ignore[no-any-return]

    @cached_property
    def block_in_file(self) -> NDArray[np.int64]:
        """For each block, its number within its file."""
        return np.arange(len(self.block_file)) - self.block_file.searchsorted(self.block_file)

    def block_bytes(self, column_ids: tuple[int, ...]) -> NDArray[np.int64]:
        """Return the total stored size of these columns in each block."""
        sizes = self._sizes.get(column_ids)
        if sizes is None:
            sizes = sum(map(self.column_bytes, column_ids), np.zeros_like(self.block_rows))
            self._sizes.put(column_ids, sizes)
        return sizes
