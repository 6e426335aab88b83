"""Cubes, and the manifests that list their files."""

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

BLOCKS_PER_RUN = 256
_CACHED_WEIGHTS = 16


@dataclass(frozen=True, eq=False)
class Cube:
    """The rows with ids in first_row..end_row (exclusive), in one layout's order.

    It lacks those that were dead at version `built_at`, and has no files if all were. Unless it
    `stores_ids`, a row's id is first_row plus its position in the cube. `extents` has an item for
    each column that it holds. `manifest` is for the commit that stores it in the catalog.

    Where other partitions have rows in the same interval, `only_ids` says which are this cube's.
    `rows_written` counts its rows and those of all the cubes that were merged to make it.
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
        """Those that it stands for, dead or alive."""
        return self.only_ids or BitMap64(range(self.first_row, self.end_row))

    def covering(self, ids: BitMap64) -> Cube:
        first_row, end_row = ids.min(), ids.max() + 1
        only_ids = BitMap64(ids, optimize=True) if len(ids) < end_row - first_row else None
        return replace(self, first_row=first_row, end_row=end_row, only_ids=only_ids)

    def holds_other_than(self, column_ids: Container[int]) -> bool:
        """Whether its files have a column that is not among these, such as a dropped one."""
        return any(isinstance(id_, int) and id_ not in column_ids for id_ in self.column_stats)

    def ids_below(self, row: int) -> int:
        if self.only_ids:
            return self.only_ids.range_cardinality(0, row)
        return max(0, min(row, self.end_row) - self.first_row)


class CubeSet:
    """A layout's cubes at one version, in id order. With the log they cover all below `end_row`."""

    def __init__(self, cubes: Iterable[Cube] = ()) -> None:
        self.cubes = tuple(sorted(cubes, key=lambda cube: cube.first_row))
        self.end_row = max((cube.end_row for cube in self.cubes), default=0)
        self.rows = sum(cube.rows for cube in self.cubes)
        self.bytes = sum(cube.bytes for cube in self.cubes)
        self.files = sum(cube.files for cube in self.cubes)
        self.blocks = sum(cube.blocks for cube in self.cubes)
        self._tails: dict[int, CubeSet] = {}

    @cached_property
    def zones(self) -> ZoneMap:
        return ZoneMap.lasting(len(self.cubes), self._bounds)

    @cached_property
    def field_ids(self) -> frozenset[str]:
        """Those of the parts of nested columns."""
        return frozenset(id_ for c in self.cubes for id_ in c.column_stats if isinstance(id_, str))

    @cached_property
    def partitions(self) -> Mapping[Partition, CubeSet]:
        """Within one, no two cubes' intervals of ids overlap."""
        groups: dict[Partition, list[Cube]] = {}
        for cube in self.cubes:
            groups.setdefault(cube.partition, []).append(cube)
        return {partition: CubeSet(cubes) for partition, cubes in groups.items()}

    def tail(self, watermark: int) -> CubeSet:
        """The cubes that hold an id at or above the watermark."""
        left_out = bisect_right(self._ends, watermark)  # a key that many watermarks share
        if left_out not in self._tails:
            self._tails[left_out] = CubeSet(c for c in self.cubes if c.end_row > watermark)
        return self._tails[left_out]

    @cached_property
    def _ends(self) -> list[int]:
        return sorted(cube.end_row for cube in self.cubes)

    def _bounds(self, column_id: FieldId) -> ColumnStatsArray:
        return ColumnStatsArray.of(
            [cube.column_stats.get(column_id, UNKNOWN_STATS) for cube in self.cubes]
        )


class ConstantColumn(NamedTuple):
    """A stored column that a file lacks, with its type, and the text of its value in that file."""

    name: str
    type: str
    text: str | None


class ExternalFileMapping(NamedTuple):
    """How to read a file of another writer. `items` makes stored columns of c0, c1 and so on."""

    modified: int
    width: int
    items: str
    constants: Sequence[ConstantColumn]
    changed: int = 0

    @property
    def form(self) -> object:
        """Files of one form can share a scan."""
        return self.width, self.items, [each.name for each in self.constants]


@dataclass(frozen=True)
class DataFile:
    """`offset` counts the rows of the cube before this file.

    Unless the file is `foreign`, its `path` is relative to the lake, and `checksum` of its bytes.
    """

    path: str
    rows: int
    bytes: int
    offset: int
    checksum: int = 0
    foreign: ExternalFileMapping | None = None


@dataclass(eq=False)
class Manifest:
    """A cube's files, and the bounds and sizes of their blocks (Parquet row groups) in order."""

    files: Sequence[DataFile]
    blocks: ZoneMap
    block_file: NDArray[np.int64]
    block_rows: NDArray[np.int64]
    column_bytes: Callable[[int], NDArray[np.int64]]

    def __post_init__(self) -> None:
        self._weights: LruCache[tuple[int, ...], NDArray[np.int64]] = LruCache(_CACHED_WEIGHTS)

    @cached_property
    def runs(self) -> ZoneMap:
        """A coarse level above the blocks, so that a lookup need not test them all."""
        return self.blocks.grouped(BLOCKS_PER_RUN)

    @cached_property
    def block_ends(self) -> NDArray[np.int64]:
        """For each block, the rows of the cube up to its end."""
        return np.cumsum(self.block_rows) + self.files[0].offset

    def block_bytes(self, column_ids: tuple[int, ...]) -> NDArray[np.int64]:
        """For each block, the stored size of these columns."""
        weights = self._weights.get(column_ids)
        if weights is None:
            weights = sum(map(self.column_bytes, column_ids), np.zeros_like(self.block_rows))
            self._weights.put(column_ids, weights)
        return weights
