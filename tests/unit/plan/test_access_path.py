"""The choice between a table and its copies."""

import pytest
from planner_inputs import Cubes, columns, condition

from skipstone.model.schema.definitions import Index, SortColumn, Table
from skipstone.model.state.cube import CubeSet
from skipstone.model.state.snapshot import Definitions, Snapshot, TableData
from skipstone.plan.access_path import AccessPath, UseIndexes, choose_access_path
from skipstone.plan.analysis.analyzed_query import ScanRequest

A, B, C = 1, 2, 3
ORDERED = [(10 * n, 10 * n + 9) for n in range(10)]
SCATTERED = [(0, 99)] * 10
ROWS, SIZE = 1000, 100_000  # of a block, and of one column in it


def choose(
    sql, reads=(A, B), mode=UseIndexes.BY_COST, keeps_order=False, copied=1, table_cubes=1
) -> AccessPath:
    """Plan a scan of a table that is ordered by a. Its copy has a and b, and is sorted by b.

    Each cube has ten blocks. The copy covers the first `copied` of the table's cubes.
    """
    all_columns = columns(a="INTEGER", b="INTEGER", c="INTEGER")
    table = Table("t", "main", "t", all_columns, "generation", C)
    index = Index("by_b", "t", "by_b", "sorted", (SortColumn(B),), (A,))
    cubes = Cubes()

    def layout(id_, count, values):
        return CubeSet(
            cubes.make(values, layout=id_, first_row=n * 10 * ROWS, rows=ROWS, size=SIZE)
            for n in range(count)
        )

    layouts = {
        "t": layout("t", table_cubes, {A: ORDERED, B: SCATTERED, C: SCATTERED}),
        "by_b": layout("by_b", copied, {A: SCATTERED, B: ORDERED}),
    }
    snapshot = Snapshot(1, Definitions([table, index]), {"t": TableData("t", layouts=layouts)})
    needed = tuple(column for column in all_columns if column.id in reads)
    request = ScanRequest(table, needed, None, keeps_order)
    return choose_access_path(
        request, sql and condition(sql, all_columns), snapshot, cubes.load, mode
    )


def blocks_read(path: AccessPath):
    return [(each.cube.layout_id, each.blocks.tolist()) for each in path.chosen.selections]


ALL = list(range(10))


@pytest.mark.parametrize(
    ("sql", "options", "layout", "blocks"),
    [
        ("a = 35", {}, "t", [3]),
        ("b = 35", {}, "by_b", [3]),
        ("a < 50 AND b < 20", {}, "by_b", [0, 1]),
        ("a < 20 AND b < 50", {}, "t", [0, 1]),
        ("a = 35 AND b = 35", {}, "t", [3]),  # a tie
        ("a = 35 OR b = 35", {}, "t", ALL),
        ("b < 80", {}, "by_b", ALL[:8]),
        ("b < 90", {}, "t", ALL),  # the copy would save just under a tenth
        (None, {}, "t", ALL),
        ("b = 35", {"reads": (B, C)}, "t", ALL),
        ("b = 35", {"keeps_order": True}, "t", ALL),
        ("b = 35", {"copied": 0}, "t", ALL),
        ("b = 35", {"mode": UseIndexes.NEVER}, "t", ALL),
        ("a = 35", {"mode": UseIndexes.ALWAYS}, "by_b", ALL),
        (None, {"mode": UseIndexes.ALWAYS}, "by_b", ALL),
        ("b = 35", {"mode": UseIndexes.ALWAYS, "reads": (B, C)}, "t", ALL),
        ("b = 35", {"mode": UseIndexes.ALWAYS, "keeps_order": True}, "t", ALL),
    ],
)
def test_the_layout_and_the_blocks_that_are_read(sql, options, layout, blocks):
    assert blocks_read(choose(sql, **options)) == [(layout, blocks)]


@pytest.mark.parametrize(
    ("sql", "reads", "blocks"), [("b = 35", (B,), 1), ("b < 30", (A, B), 3), (None, (A, B, C), 10)]
)
def test_the_cost_is_of_the_bytes_the_rows_and_the_file(sql, reads, blocks):
    assert choose(sql, reads).cost == blocks * (len(reads) * SIZE + ROWS / 4) + 32 * 1024


def test_the_rows_that_a_copy_lacks_come_from_the_table():
    path = choose("b = 35", table_cubes=2)
    assert blocks_read(path) == [("by_b", [3]), ("t", ALL)]
    tail = path.chosen.selections[1]
    assert tail.first_row == tail.cube.first_row == 10 * ROWS
    assert path.chosen.rows_total == 20 * ROWS


def test_a_copy_that_is_far_behind_is_not_read():
    # It would save 9 of 100 blocks.
    assert blocks_read(choose("b = 35", table_cubes=10)) == [("t", ALL)] * 10
