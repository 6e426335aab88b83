"""When to extend a copy, and which cubes to merge. One size-tiered rule serves every layout."""

from collections.abc import Sequence

from skipstone.model.cube import Cube, CubeSet
from skipstone.model.layout import Layout

MERGE_AT = 5

_TAIL_ROWS = 8192
_TAIL_CUBES = 4
_BUDGET_FLOOR = 1_000_000
_BUDGET_PER_ROW = 8


def budget(rows_written: int) -> int:
    """The most rows that a writer rewrites in one step. More is left for OPTIMIZE."""
    return max(_BUDGET_FLOOR, _BUDGET_PER_ROW * rows_written)


def cubes_to_copy(layout: Layout, copy: CubeSet, table: CubeSet, max_rows: int) -> Sequence[Cube]:
    """The start of the tail, once the tail is large or scattered enough to slow a lookup."""
    tail = table.tail(copy.end_row).cubes
    is_long = table.end_row - copy.end_row >= min(_TAIL_ROWS, layout.table.file_rows)
    if not is_long and len(tail) < _TAIL_CUBES:
        return ()
    return [cube for cube in tail if cube.end_row - copy.end_row <= max_rows]


def cubes_to_merge(layout: Layout, cubes: CubeSet, max_rows: int) -> Sequence[Cube]:
    """Neighbours of which each older one is no larger than the newer ones together."""
    # With no order to improve, a cube that fills a file is as good as it will get.
    largest = max_rows if layout.keys else layout.table.file_rows - 1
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
