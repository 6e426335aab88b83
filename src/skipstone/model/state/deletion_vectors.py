"""The ids of a table's deleted rows. They are recorded once, and serve every layout.

Within a generation an id never comes back and is never forgotten. So a cube holds exactly the
live ones of its ids, and perhaps some dead ones, whatever was merged when.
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

_HANDFUL = 64
_FEW_IDS = 4096
_ENDINGS = 1 << 16
_IDS_AT_ONCE = 1 << 22


def id_set(ids: Ids) -> BitMap64:
    return BitMap64(array.array("Q", np.sort(ids).tobytes()))


def id_array(ids: BitMap64) -> Ids:
    return np.frombuffer(ids.to_array(), np.int64)


@dataclass(frozen=True, eq=False)
class DeletionVector:
    """`count` ids, of which the last died at version `died_at`, as a Roaring bitmap in `body`."""

    id: str
    table_id: str
    deleted_at: int
    count: int
    body: bytes
    checksum: int

    @staticmethod
    def of(table_id: str, ids: BitMap64, deleted_at: int) -> DeletionVector:
        compact = BitMap64(ids, optimize=True)
        body = compact.serialize()
        return DeletionVector(new_id(), table_id, deleted_at, len(compact), body, zlib.crc32(body))

    @cached_property
    def ids(self) -> BitMap64:
        if zlib.crc32(self.body) != self.checksum:
            raise CorruptionError("The catalog's record of deleted rows is damaged.")
        return BitMap64.deserialize(self.body)

    def holds(self, ids: Ids) -> Mask:
        if self.count <= _FEW_IDS:
            # Their endings rule out most rows, from a table that fits in the processor's cache.
            is_held: Mask = self._endings.take(ids & (_ENDINGS - 1))
            deleted, candidates = id_array(self.ids), ids[is_held]
            is_held[is_held.nonzero()] = (
                deleted.take(deleted.searchsorted(candidates), mode="clip") == candidates
            )
            return is_held
        before_first, bits = self._bits
        places = ids - before_first
        found = bits.take(places >> 3, mode="clip") >> (places.astype(np.uint8) & 7)
        return (found & 1).view(bool)

    @cached_property
    def _endings(self) -> Mask:
        endings = np.zeros(_ENDINGS, bool)
        endings[id_array(self.ids) % _ENDINGS] = True
        return endings

    @cached_property
    def _bits(self) -> tuple[int, NDArray[np.uint8]]:
        """A bit for each id from the lowest to the highest, with an empty byte at either end."""
        before_first = self.ids.min() - 8
        bits = np.zeros((self.ids.max() - before_first) // 8 + 2, np.uint8)
        for start in range(0, self.count, _IDS_AT_ONCE):
            places = id_array(self.ids[start : start + _IDS_AT_ONCE]) - before_first
            np.bitwise_or.at(bits, places >> 3, (1 << places % 8).astype(np.uint8))
        return before_first, bits


class DeletedRows:
    """All of a table's deaths at one version, as a few records that share no id, largest first."""

    def __init__(self, records: Iterable[DeletionVector] = ()) -> None:
        self.records = tuple(sorted(records, key=lambda record: -record.count))
        self.count = sum(record.count for record in self.records)

    def ids(self, after_version: int = -1) -> BitMap64:
        """All that died after the version, and perhaps older ones."""
        newer = (record.ids for record in self.records if record.deleted_at > after_version)
        return BitMap64().union(*newer)

    def live_between(self, first_row: int, end_row: int) -> int:
        deleted = sum(record.ids.range_cardinality(first_row, end_row) for record in self.records)
        return end_row - first_row - deleted

    def since(self, cube: Cube) -> list[DeletionVector]:
        """The records whose ids can be in the cube."""
        return [record for record in self.records if record.deleted_at > cube.built_at]

    def count_in(self, cube: Cube) -> int:
        if not self.since(cube):
            return 0
        return cube.rows - self.live_in(cube)

    def live_in(self, cube: Cube) -> int:
        if (ids := cube.only_ids) is None:
            return self.live_between(cube.first_row, cube.end_row)
        return len(ids) - sum(record.ids.intersection_cardinality(ids) for record in self.records)

    def among(self, ids: Ids, first_row: int, end_row: int) -> Mask:
        """Which of these ids, which all lie in that interval, are dead."""
        if len(ids) <= _HANDFUL:
            live = id_array(self.live(id_set(ids)))
            return np.asarray((ids[:, None] != live).all(axis=1))
        is_deleted = np.zeros(len(ids), bool)
        for record in self.records:
            if record.ids.range_cardinality(first_row, end_row):
                is_deleted |= record.holds(ids)
        return is_deleted

    def live(self, ids: BitMap64) -> BitMap64:
        for record in self.records:
            ids = ids - record.ids
        return ids

    def absorbed_by(self, count: int) -> list[DeletionVector]:
        """The records that a new one takes in. Sizes then double, so there are never many."""
        absorbed = []
        for record in reversed(self.records):
            if record.count >= 2 * count:
                break
            absorbed.append(record)
            count += record.count
        return absorbed
