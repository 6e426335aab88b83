"""When to flush, to extend a copy, and to merge. One size-tiered rule serves every layout."""

from collections.abc import Sequence
from functools import lru_cache

from skipstone.model.cube import Cube, CubeSet
from skipstone.model.deaths import DeadSet
from skipstone.model.definitions import Table
from skipstone.model.layout import Layout
from skipstone.model.snapshot import Contents

MERGE_AT = 5

# Every new process replays the log, and every query that it may match reads all of it.
_LOG_ENTRIES = 256
_LOG_ROWS = 8192
_LOG_BYTES = 2 << 20
_TAIL_ROWS = 8192
_TAIL_CUBES = 4
_DEAD_SHARE = 0.25
_DEAD_ROWS = 1000
_BUDGET_FLOOR = 1_000_000
_BUDGET_PER_ROW = 8


def budget(rows_written: int) -> int:
    """The most rows that a writer rewrites in one step. More is left for OPTIMIZE."""
    return max(_BUDGET_FLOOR, _BUDGET_PER_ROW * rows_written)


def is_flush_due(table: Table, contents: Contents) -> bool:
    """Also when the log lies before a cube, which cannot be copied or merged until it is gone."""
    log = contents.log
    is_long = len(log) >= _LOG_ENTRIES or log.rows >= min(_LOG_ROWS, table.file_rows)
    return is_long or log.bytes >= _LOG_BYTES or contents.base is not contents.own


def cubes_to_copy(copy: Layout, contents: Contents, max_rows: int) -> Sequence[Cube]:
    """The start of the tail, once the tail is large or scattered enough to slow a lookup."""
    watermark = contents.cubes(copy.id).end_row
    tail = contents.base.tail(watermark).cubes
    is_long = contents.base.end_row - watermark >= min(_TAIL_ROWS, copy.table.file_rows)
    if not is_long and len(tail) < _TAIL_CUBES:
        return ()
    return [cube for cube in tail if cube.end_row - watermark <= max_rows]


def cubes_to_merge(layout: Layout, contents: Contents, max_rows: int) -> Sequence[Cube]:
    # With no order to improve, a cube that fills a file is as good as it will get.
    largest = max_rows if layout.keys else layout.table.file_rows - 1
    cubes = contents.settled(layout.id)
    return _tier(cubes, largest, max_rows) or _deadest(cubes, contents.dead, max_rows)


@lru_cache(maxsize=64)  # every small write asks
def _tier(cubes: CubeSet, largest: int, max_rows: int) -> Sequence[Cube]:
    """Neighbours of which each older one is no larger than the newer ones together."""
    for end in range(len(cubes.cubes), MERGE_AT - 1, -1):
        start, rows = end, 0
        while start > 0:
            older = cubes.cubes[start - 1].rows
            if older > largest or rows + older > max_rows or (rows and older > max(rows, 64)):
                break
            start, rows = start - 1, rows + older
        if end - start >= MERGE_AT:
            return cubes.cubes[start:end]
    return ()


def _deadest(cubes: CubeSet, dead: DeadSet, max_rows: int) -> Sequence[Cube]:
    """The cube with the most dead rows, of those that are worth rewriting for them alone."""
    counts = ((dead.count_in(cube), cube) for cube in cubes.cubes if dead.count >= _DEAD_ROWS)
    worth = [
        (count, cube)
        for count, cube in counts
        if count >= max(_DEAD_ROWS, cube.rows * _DEAD_SHARE) and cube.rows - count <= max_rows
    ]
    return [max(worth, key=lambda each: each[0])[1]] if worth else ()
