"""What a direct lookup asks for, and the search of one block for it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skipstone.model.state.deletion_vectors import DeletionVector, Ids
from skipstone.model.state.layout import Layout
from skipstone.plan.pruning.key_ranges import KeyRange, KeyRanges
from skipstone.table.direct.blocks import BlockColumn, ColumnSet, DecodedBlock
from skipstone.table.direct.key_columns import FEW_ROWS, RowPositions, as_array, as_list
from skipstone.table.direct.paged_block import PagedBlock

_MAX_ROWS = 131_072
_NARROW_BYTES = 24


@dataclass(slots=True)
class Search:
    """What a lookup asks for.

    Attributes:
        keys: The columns that are searched.
        key_ranges: What is wanted of each of those, which is never NULL.
        filters: What is wanted of other columns.
        columns: All the columns that are needed, those above included.
        first: If given, only so many rows matter: those with the lowest values in the last of
            `keys`. Each of the other keys must then have one wanted value.
        from_top: Whether those are instead the rows with the highest values.
        max_rows: With more rows than this, the search gives up.
        is_sorted: Whether the keys are the layout's first sort columns. If not, the search gives
            up unless their statistics leave few blocks, and it finds few rows.
        limit: If given, any so many rows will do, as one does for a whole primary key.
    """

    layout: Layout
    keys: Sequence[BlockColumn]
    key_ranges: Sequence[KeyRanges]
    filters: Sequence[tuple[BlockColumn, KeyRanges]]
    columns: ColumnSet
    first: int | None = None
    from_top: bool = False
    max_rows: int = _MAX_ROWS
    is_sorted: bool = True
    limit: int | None = None


class Match(NamedTuple):
    """The rows that were found in one block. `first_id` is the id of a block's first row.

    It does not apply to a block that has `stored_ids`.
    """

    block: DecodedBlock
    positions: RowPositions
    first_id: int

    def ids(self) -> Ids:
        positions, stored = as_array(self.positions), self.block.stored_ids
        return positions + self.first_id if stored is None else stored[positions]

    def id_list(self) -> list[int]:
        """Like `ids`, and quicker for a few rows."""
        stored, positions = self.block.stored_ids, as_list(self.positions)
        return [self.first_id + at if stored is None else stored.item(at) for at in positions]


def count_rows(matches: Sequence[Match]) -> int:
    return sum([len(each.positions) for each in matches])


def search_block(
    block: DecodedBlock,
    first_id: int,
    search: Search,
    ranges: Sequence[KeyRange],
    deleted: Sequence[DeletionVector],
    least_id: int,
) -> Match | None:
    """Return the block's rows that pass all tests, or None. Those below `least_id` are left out."""

    def passing(positions: RowPositions) -> RowPositions:
        for column, wanted in search.filters:
            positions = block.keys(column).passing(positions, wanted)
        if deleted or least_id:
            positions = _live(Match(block, positions, first_id), deleted, least_id)
        return positions

    positions = block.scan(search.keys, search.key_ranges) if search.first is None else None
    if positions is None:
        positions = block.search(search.keys, ranges, search.key_ranges[1:])
    if not len(positions):
        return None
    if search.first is None:
        positions = passing(positions)
    else:
        count = search.first + FEW_ROWS // 4
        while True:
            tried = positions[-count:] if search.from_top else positions[:count]
            if len(found := passing(tried)) >= search.first or count >= len(positions):
                break
            count *= 8
        positions = found
    if isinstance(positions, np.ndarray) and len(positions) > 1:
        (positions := positions.copy()).sort()  # which has fewer layers than np.sort
    positions = positions[: search.limit]
    return Match(block, positions, first_id) if len(positions) else None


def _live(match: Match, deleted: Sequence[DeletionVector], least_id: int) -> RowPositions:
    """Return the positions of the match's rows that are not deleted, from `least_id` on."""
    positions = match.positions
    if len(positions) > FEW_ROWS:
        ids = match.ids()
        is_gone = ids < least_id
        for vector in deleted:
            is_gone |= vector.contains(ids)
        return as_array(positions)[~is_gone] if is_gone.any() else positions
    kept = [
        at
        for at, id_ in zip(as_list(positions), match.id_list(), strict=True)
        if id_ >= least_id and not any(id_ in vector.ids for vector in deleted)
    ]
    return positions if len(kept) == len(positions) else np.array(kept, np.int64)


def search_pages(
    paged: PagedBlock,
    first_id: int,
    search: Search,
    ranges: Sequence[KeyRange],
    deleted: Sequence[DeletionVector],
) -> Iterator[Match]:
    """Decode and search the columns that are tested, and then decode the others of the matches."""
    tested = [*search.keys, *(column for column, _ in search.filters)]
    if paged.row_bytes(search.columns.all) <= _NARROW_BYTES:  # that costs less than a second read
        tested = list(search.columns.all)
    for span in paged.spans:
        paged.decode(block := DecodedBlock(len(span), is_kept=False), span.start, tested)
        if match := search_block(block, first_id + span.start, search, ranges, deleted, 0):
            positions = match.positions
            rows = range(positions[0], positions[-1] + 1)
            paged.decode(part := block.part(rows), span.start + rows.start, search.columns.all)
            is_run = len(rows) == len(positions)
            positions = range(len(rows)) if is_run else as_array(positions) - rows.start
            yield Match(part, positions, match.first_id + rows.start)
