"""A block that is not decoded, of which a lookup decodes only the rows that it needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from skipstone.common.arrays import as_numpy
from skipstone.model.schema.definitions import ROW_ID
from skipstone.model.state.cube import Cube
from skipstone.plan.pruning.key_ranges import KeyRange, KeyRanges
from skipstone.table.direct.blocks import BlockColumn, ColumnSet, DecodedBlock, FillValue
from skipstone.table.direct.pages import PagedFile


class TooCostlyError(Exception):
    """DuckDB would answer the query sooner, or in less memory, than a direct lookup."""


@dataclass(slots=True)
class PageBudget:
    """What one lookup may still read from pages: rows to search, and bytes that no cache counts."""

    rows: float
    bytes: int = 8 << 20


class PagedBlock:
    """One lookup's handle on the block `number` of a file. Call `load`, and then `narrow`.

    Attributes:
        spans: The runs of rows that may have a match.
    """

    def __init__(
        self, cube: Cube, file: PagedFile, number: int, fill: FillValue, budget: PageBudget
    ) -> None:
        self._cube, self._file, self._number, self._fill = cube, file, number, fill
        self._budget = budget
        self.spans: Sequence[range] = ()

    def load(self, columns: Sequence[BlockColumn]) -> bool:
        """Find the pages of these columns. Return False if they cannot be read by pages."""
        return self._file.load(self._number, self._names(columns, self._cube.stores_ids))

    def row_bytes(self, columns: Sequence[BlockColumn]) -> int:
        """Estimate the memory that these columns take for one row."""
        return self._file.row_bytes(self._number, self._names(columns, with_ids=False))

    def narrow(
        self, keys: Sequence[BlockColumn], first: Sequence[KeyRange], later: Sequence[KeyRanges]
    ) -> None:
        """Find the `spans` in which `DecodedBlock.search` could find a match."""
        spans = self._file.spans(self._number, keys[0].column, first)
        for key, wanted in zip(keys[1:], later, strict=True):
            others = self._file.spans(self._number, key.column, wanted.ranges)
            shared = (
                range(max(a.start, b.start), min(a.stop, b.stop)) for a in spans for b in others
            )
            spans = list(filter(None, shared))
        self.spans = spans
        self._budget.rows -= sum(map(len, spans))
        if self._budget.rows < 0:
            raise TooCostlyError

    def decode(self, part: DecodedBlock, start: int, columns: Sequence[BlockColumn]) -> None:
        """Add these columns and any row ids to `part`, the block's rows from `start` on."""
        lacking = ColumnSet.of(each for each in columns if each.name not in part.values).all
        needs_ids = self._cube.stores_ids and part.stored_ids is None
        names, rows = self._names(lacking, needs_ids), range(start, start + part.rows)
        self._budget.bytes -= self._file.row_bytes(self._number, names) * len(rows)
        if self._budget.bytes < 0:
            raise TooCostlyError
        arrays = self._file.read(self._number, names, rows) if names else []
        found: dict[str, pa.Array] = dict(zip(names, arrays, strict=True))
        if needs_ids:
            part.stored_ids = as_numpy(found[ROW_ID])
        for each in lacking:
            is_stored = each.column.id in self._cube.column_stats
            part.add(each, found[each.column.stored_name] if is_stored else self._fill(each.column))

    def _names(self, columns: Sequence[BlockColumn], with_ids: bool) -> list[str]:
        stored = self._cube.column_stats
        names = [each.column.stored_name for each in columns if each.column.id in stored]
        return [*names, ROW_ID] if with_ids else names
