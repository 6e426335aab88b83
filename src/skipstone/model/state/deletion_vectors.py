"""Deletion vectors: the ids of a table's deleted rows, as Roaring bitmaps.

Files never change, so a delete only records row ids, and scans leave those rows out. The ids are
recorded once for the table, and apply to all of its layouts.

Until all of the table's rows are replaced, which starts a new *generation*, a deleted id is never
reused and never forgotten. So however cubes have been merged, a cube holds every live row among its
ids, and perhaps some deleted ones.
"""

from __future__ import annotations

import array
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from pyroaring import BitMap64

from skipstone.common.identifiers import new_id
from skipstone.errors import CorruptionError
from skipstone.model.state.cube import Cube
from skipstone.model.values.zone_maps import Mask

Ids = NDArray[np.int64]

# Up to this many ids are looked up in the Roaring bitmaps directly.
_HANDFUL = 64
# A vector of up to this many ids is searched, and a larger one is expanded to a dense bitmap.
_FEW_IDS = 4096
_LOW_BIT_VALUES = 1 << 16
_IDS_AT_ONCE = 1 << 22


def id_set(ids: Ids) -> BitMap64:
    return BitMap64(array.array("Q", np.sort(ids).tobytes()))


def id_array(ids: BitMap64) -> Ids:
    return np.frombuffer(ids.to_array(), np.int64)


@dataclass(frozen=True, eq=False)
class DeletionVector:
    """One immutable set of a table's deleted row ids, as the catalog stores it.

    Attributes:
        deleted_at: The version at which the most recent of these rows was deleted.
        count: The number of ids.
        body: The ids, as a serialized Roaring bitmap.
        checksum: The CRC-32 of `body`, which is verified when the ids are first read.
    """

    id: str
    table_id: str
    deleted_at: int
    count: int
    body: bytes
    checksum: int

    @staticmethod
    def from_ids(table_id: str, ids: BitMap64, deleted_at: int) -> DeletionVector:
        compact = BitMap64(ids, optimize=True)
        body = compact.serialize()
        vector = DeletionVector(
            new_id(), table_id, deleted_at, len(compact), body, zlib.crc32(body)
        )
        vars(vector)["ids"] = compact  # so that it need not be read back
        return vector

    @cached_property
    def ids(self) -> BitMap64:
        if zlib.crc32(self.body) != self.checksum:
            raise CorruptionError("The catalog's record of deleted rows is damaged.")
        return BitMap64.deserialize(self.body)

    def contains(self, ids: Ids) -> Mask:
        """Return a mask of the given ids that are in this vector."""
        if self.count <= _FEW_IDS:
            # An id's low bits rule out most rows, with a table that fits in the processor's cache.
            is_deleted: Mask = self._low_bits.take(ids & (_LOW_BIT_VALUES - 1))
            deleted, candidates = id_array(self.ids), ids[is_deleted]
            is_deleted[is_deleted.nonzero()] = (
                deleted.take(deleted.searchsorted(candidates), mode="clip") == candidates
            )
            return is_deleted
        before_first, bits = self._bits
        offsets = ids - before_first
        found = bits.take(offsets >> 3, mode="clip") >> (offsets.astype(np.uint8) & 7)
        return (found & 1).view(bool)

    @cached_property
    def _low_bits(self) -> Mask:
        """For each value of an id's low 16 bits, whether some deleted id has it."""
        low_bits = np.zeros(_LOW_BIT_VALUES, bool)
        low_bits[id_array(self.ids) % _LOW_BIT_VALUES] = True
        return low_bits

    @cached_property
    def _bits(self) -> tuple[int, NDArray[np.uint8]]:
        """The ids as a dense bitmap, with the id that its first bit stands for.

        It spans the lowest id to the highest, and has an empty byte at either end. An id outside
        that range is clipped to one of those bytes, and so is not found.
        """
        before_first = self.ids.min() - 8
        bits = np.zeros((self.ids.max() - before_first) // 8 + 2, np.uint8)
        for start in range(0, self.count, _IDS_AT_ONCE):
            offsets = id_array(self.ids[start : start + _IDS_AT_ONCE]) - before_first
            np.bitwise_or.at(bits, offsets >> 3, (1 << offsets % 8).astype(np.uint8))
        return before_first, bits


class DeletedRows:
    """All of a table's deleted row ids at one version.

    They are held in a few deletion vectors, largest first. No id is in two vectors, so counts can
    simply be added up.
    """

    def __init__(self, vectors: Iterable[DeletionVector] = ()) -> None:
        self.vectors = tuple(sorted(vectors, key=lambda vector: -vector.count))
        self.count = sum(vector.count for vector in self.vectors)

    def ids(self, after_version: int = -1) -> BitMap64:
        """Return all ids that were deleted after the version, and perhaps some older ones."""
        newer = (vector.ids for vector in self.vectors if vector.deleted_at > after_version)
        return BitMap64().union(*newer)

    def live_between(self, first_row: int, end_row: int) -> int:
        """Count the live ids from `first_row` up to but not including `end_row`."""
        deleted = sum(vector.ids.range_cardinality(first_row, end_row) for vector in self.vectors)
        return end_row - first_row - deleted

    def newer_than(self, cube: Cube) -> list[DeletionVector]:
        """Return the vectors that are newer than the cube, whose rows its files may still hold."""
        return [vector for vector in self.vectors if vector.deleted_at > cube.built_at]

    def count_in(self, cube: Cube) -> int:
        """Count the deleted rows that are still in the cube's files, without reading them.

        A cube holds all of its live rows, so any others are deleted ones. If it covers 1,000 ids of
        which 100 are deleted, and has 950 rows, then 50 of those rows are deleted.
        """
        if not self.newer_than(cube):
            return 0
        return cube.rows - self.live_in(cube)

    def live_in(self, cube: Cube) -> int:
        """Count the live rows of the cube."""
        if (ids := cube.only_ids) is None:
            return self.live_between(cube.first_row, cube.end_row)
        return len(ids) - sum(vector.ids.intersection_cardinality(ids) for vector in self.vectors)

    def deleted_mask(self, ids: Ids, first_row: int, end_row: int) -> Mask:
        """Return a mask of the deleted ones among `ids`, which all lie in the given range."""
        if len(ids) <= _HANDFUL:
            live = id_array(self.live(id_set(ids)))
            return np.asarray((ids[:, None] != live).all(axis=1))
        is_deleted = np.zeros(len(ids), bool)
        for vector in self.vectors:
            if vector.ids.range_cardinality(first_row, end_row):
                is_deleted |= vector.contains(ids)
        return is_deleted

    def live(self, ids: BitMap64) -> BitMap64:
        """Return those of `ids` that are not deleted."""
        for vector in self.vectors:
            ids = ids - vector.ids
        return ids

    def absorbed_by(self, count: int) -> list[DeletionVector]:
        """Return the vectors that a new one of `count` ids should be merged with.

        Starting with the smallest, the new vector absorbs each one that has less than twice as many
        ids as it has so far. Sizes therefore at least double from one vector to the next, and there
        are never many. Among vectors of 100, 10 and 3 ids, a new one of 4 absorbs the 3 and then
        the 10.
        """
        absorbed = []
        for vector in reversed(self.vectors):
            if vector.count >= 2 * count:
                break
            absorbed.append(vector)
            count += vector.count
        return absorbed
