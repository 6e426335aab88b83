"""Plans and runs the direct lookup of a join: a few rows of one table, then their partners.

The *first* table is searched by its own comparisons, and the *second* by the join keys of the rows
that this finds. The pairs become one block, from which the result is made as for a single table.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from skipstone.common.arrays import int64_array
from skipstone.engine.engine import Engine
from skipstone.model.schema.definitions import Column
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import Definitions, Snapshot
from skipstone.plan.analysis.analyzed_query import ScanRequest
from skipstone.plan.analysis.direct_shapes import JOINED, DirectShape, mirrored
from skipstone.plan.expr.constants import Bindings
from skipstone.plan.expr.predicates import Comparison
from skipstone.plan.pruning.key_ranges import KeyRanges, point_range
from skipstone.read.direct.lookup import DirectLookup, Found, rank, subject_of
from skipstone.read.direct.results import ResultPlan
from skipstone.table.direct.blocks import BlockColumn, ColumnSet, DecodedBlock
from skipstone.table.direct.rows import joined, parts_of
from skipstone.table.direct.search import Match, count_rows
from skipstone.table.lake import Lake

_MAX_FIRST_ROWS, _MAX_PAIRS, _MAX_BYTES = 256, 4096, 8 << 20


class _Side(NamedTuple):
    """One table of the join, as the first or as the second.

    Attributes:
        columns: What the result needs of it, as the table has them.
        paired: The same columns, as the block of pairs has them.
    """

    is_right: bool
    lookup: DirectLookup
    key: BlockColumn
    columns: Sequence[BlockColumn]
    paired: Sequence[BlockColumn]

    def keys(self, matches: Sequence[Match]) -> list[Any]:
        return [key for block, at, _ in matches for key in block.keys(self.key).keys_or_none(at)]

    def add_to(self, pairs: DecodedBlock, matches: Sequence[Match], numbers: list[int]) -> bool:
        """Give the pairs this side's columns, or return False if they may take too much memory.

        Args:
            numbers: For each pair, the number of its row among the matches.
        """
        arrays, rows = joined(parts_of(matches, self.columns)), int64_array(numbers)
        size = sum(each.get_total_buffer_size() for each in arrays)
        if size * max(Counter(numbers).values()) > _MAX_BYTES:
            return False
        is_in_order = numbers == list(range(count_rows(matches)))
        for column, values in zip(self.paired, arrays, strict=True):
            pairs.add(column, values if is_in_order else values.take(rows))
        return True


class DirectJoin:
    """The plan of a direct lookup in two tables. It is used as a `DirectLookup` is.

    Attributes:
        route: The way to search the first table, if both tables have one.
    """

    def __init__(
        self,
        engine: Engine,
        shape: DirectShape,
        requests: Sequence[ScanRequest],
        definitions: Definitions,
    ) -> None:
        self.result = ResultPlan(shape, engine.expr_settings)

        def side(is_right: bool, is_first: bool) -> _Side:
            def own(column: Column) -> Column:
                return mirrored(column) if is_right else column

            used = ColumnSet.of(self.result.columns).all
            paired = [each for each in used if (each.column.id < 0) == is_right]
            key, columns = own(shape.join_keys[is_right]), [own(each.column) for each in paired]
            tests = [
                replace(each, subject=own(subject_of(each)))
                for each in shape.comparisons
                if (subject_of(each).id < 0) == is_right
            ]
            tests += [] if is_first else [Comparison(key, JOINED)]
            wanted = DirectShape(tuple(tests), (key, *columns))
            lookup = DirectLookup(engine, wanted, requests[is_right], definitions)
            lookup.max_rows = _MAX_FIRST_ROWS if is_first else _MAX_PAIRS
            return _Side(
                is_right, lookup, BlockColumn.of(key), list(map(BlockColumn.of, columns)), paired
            )

        orders = [(side(each, True), side(not each, False)) for each in (False, True)]
        self._first, self._second = max(orders, key=_rank)
        self.route = self._second.lookup.route and self._first.lookup.route

    def find(self, lake: Lake, snapshot: Snapshot, values: Bindings) -> Found | None:
        """Return the pairs that pass the query's filter, or None to leave the query to DuckDB."""
        first, second, window = self._first, self._second, self.result.window(values)
        if not (self.route and window and (few := first.lookup.find(lake, snapshot, values))):
            return None
        numbers: dict[Any, list[int]] = {}
        for number, key in enumerate(first.keys(few.matches)):
            numbers.setdefault(key, []).append(number)
        numbers.pop(None, None)
        keys = KeyRanges(list(map(point_range, sorted(numbers))))
        if not (partners := second.lookup.find(lake, snapshot, values, keys)):
            return None
        partner_numbers = [numbers[key] for key in second.keys(partners.matches)]
        if (count := sum(map(len, partner_numbers))) > _MAX_PAIRS:
            return None
        pairs = DecodedBlock(count, is_kept=False)
        of_first = [number for each in partner_numbers for number in each]
        of_second = [at for at, each in enumerate(partner_numbers) for _ in each]
        if count and not (
            first.add_to(pairs, few.matches, of_first)
            and second.add_to(pairs, partners.matches, of_second)
        ):
            return None
        paths = [*few.access_paths, *partners.access_paths][:: -1 if first.is_right else 1]
        return Found([Match(pairs, range(count), 0)] if count else [], window, paths)

    def layout_searched(self, lake: Lake, snapshot: Snapshot, values: Bindings) -> Layout | None:
        """Return the layout that `find` would search first, or None if it would give up at once."""
        return self._first.lookup.layout_searched(lake, snapshot, values) if self.route else None


def _rank(sides: tuple[_Side, _Side]) -> tuple[int, ...]:
    """Return a rank that is highest if the first table is likely to give the fewest rows."""
    first, second = (each.lookup.route for each in sides)
    return (second.is_sorted, *rank(first)) if first and second else ()
