"""What compaction finds due, for tables that are described by plain numbers.

A list of sizes gives the rows of a table's cubes, oldest first. A pick is shown as the positions
of its cubes in that list.
"""

from dataclasses import replace
from itertools import accumulate

import pytest
from pyroaring import BitMap64

from skipstone.maintain.compaction import policy
from skipstone.maintain.compaction.policy import STRATEGIES, CompactionBudget
from skipstone.model.schema.definitions import Column, Index, PrimaryKey, SortColumn, Table
from skipstone.model.state.cube import Cube, CubeSet
from skipstone.model.state.deletion_vectors import DeletedRows, DeletionVector
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import TableData
from skipstone.model.state.wal import Log, WalEntry
from skipstone.model.values.types import SqlType
from skipstone.model.values.zone_maps import ColumnStats

MIB = 1 << 20
UNSORTED = Table("t", "main", "t", (Column(1, "k", "k", SqlType("bigint", "BIGINT")),), "g", 1)
SORTED = replace(UNSORTED, cluster_by=(SortColumn(1),))
KEYED = replace(UNSORTED, primary_key=PrimaryKey((1,)))
COPY = Index("i", "t", "i", "sorted", (SortColumn(1),))
SUMMARY = replace(COPY, kind="bloom", is_summary=True)
MINOR, EAGER, FULL = (STRATEGIES[name] for name in ("minor", "eager", "full"))


def with_file_rows(table, rows):
    return replace(table, properties={"file_rows": rows})


def cubes(sizes, layout_id="t", key_ranges=None):
    starts = accumulate(sizes, initial=0)
    for at, (rows, start) in enumerate(zip(sizes, starts, strict=False)):
        stats = {1: ColumnStats(*(key_ranges[at] if key_ranges else (0, 99)), False, True)}
        yield Cube(str(at), "t", layout_id, start, start + rows, 1, True, rows, 0, 1, 1, stats, 0)


def table_data(sizes, deleted=0, copy_sizes=(), key_ranges=None):
    """The first `deleted` row ids were deleted after the cubes had been built."""
    vectors = [DeletionVector.from_ids("t", BitMap64(range(deleted)), 2)] if deleted else []
    layouts = {"t": CubeSet(cubes(sizes, "t", key_ranges)), "i": CubeSet(cubes(copy_sizes, "i"))}
    return TableData("t", deleted=DeletedRows(vectors), layouts=layouts)


def positions(picked_cubes):
    return [int(cube.id) for cube in picked_cubes]


def merges(table, data, budget=MINOR):
    picks = policy.cubes_to_merge(Layout.from_table(table), data, budget)
    return sorted(positions(pick.cubes) for pick in picks)


@pytest.mark.parametrize(
    ("table", "entries", "rows_each", "bytes_each", "is_due"),
    [
        (SORTED, 255, 1, 1, False),
        (SORTED, 256, 1, 1, True),
        (SORTED, 1, 8191, 1, False),
        (SORTED, 2, 4096, 1, True),
        (SORTED, 1, 1, 2 * MIB - 1, False),
        (SORTED, 2, 1, MIB, True),
        (KEYED, 256, 1, 1, True),
        (KEYED, 1, 65_535, 16 * MIB - 1, False),
        (KEYED, 1, 65_536, 1, True),
        (KEYED, 1, 1, 16 * MIB, True),
        (with_file_rows(KEYED, 100), 1, 99, 1, False),
        (with_file_rows(KEYED, 100), 1, 100, 1, True),
    ],
)
def test_when_a_flush_is_due(table, entries, rows_each, bytes_each, is_due):
    starts = range(0, entries * rows_each, rows_each)
    log = Log(WalEntry("t", start, start + rows_each, bytes_each, 0) for start in starts)
    assert (policy.log_fill(table, TableData("t", log)) >= 1) is is_due


@pytest.mark.parametrize(("log_row", "is_due"), [(0, True), (11, False)])
def test_a_flush_is_due_if_a_cube_follows_the_log(log_row, is_due):
    own = CubeSet(list(cubes([1, 10]))[is_due:])
    data = TableData("t", Log([WalEntry("t", log_row, log_row + 1, 1, 0)]), layouts={"t": own})
    assert (policy.log_fill(SORTED, data) >= 1) is is_due


@pytest.mark.parametrize(
    ("table", "sizes", "budget", "expected"),
    [
        (SORTED, [1000] * 4, MINOR, []),
        (SORTED, [1000] * 5, MINOR, [[0, 1, 2, 3, 4]]),
        (KEYED, [1000] * 2, MINOR, []),
        (KEYED, [1000] * 3, MINOR, [[0, 1, 2]]),
        # An older cube joins if it is about as large as the newer ones together, or smaller.
        (KEYED, [2100, 1000, 1000], MINOR, [[0, 1, 2]]),
        (KEYED, [2101, 1000, 1000], MINOR, []),
        (KEYED, [9000, 1000, 1000, 1000], MINOR, [[1, 2, 3]]),
        (KEYED, [9000] * 3 + [1000] * 3, MINOR, [[0, 1, 2], [3, 4, 5]]),
        (KEYED, [1000, 1000, 1000, 1], MINOR, [[0, 1, 2]]),
        (KEYED, [64, 8, 1], MINOR, [[0, 1, 2]]),
        (KEYED, [65, 8, 1], MINOR, []),
        # A full file gains from a merge only if the table has a sort order.
        (with_file_rows(UNSORTED, 1000), [1000] * 5, MINOR, []),
        (with_file_rows(UNSORTED, 1000), [999] * 5, MINOR, [[0, 1, 2, 3, 4]]),
        (with_file_rows(SORTED, 1000), [1000] * 5, MINOR, [[0, 1, 2, 3, 4]]),
        (with_file_rows(UNSORTED, 1000), [1000] * 2, FULL, [[0, 1]]),
        # The budget is for all merges together, and the newest cubes come first.
        (KEYED, [1000] * 3, CompactionBudget(2999), []),
        (KEYED, [1000] * 4, CompactionBudget(3000), [[1, 2, 3]]),
        (KEYED, [9000] * 3 + [1000] * 3, CompactionBudget(29_999), [[3, 4, 5]]),
        (SORTED, [1_000_000, 1], EAGER, [[0, 1]]),
        (SORTED, [1_000_001, 1], EAGER, []),
        (SORTED, [5_000_000, 5_000_000], EAGER, [[0, 1]]),
        (SORTED, [5_000_000, 1], FULL, [[0, 1]]),
        (SORTED, [1000], FULL, []),
    ],
)
def test_which_cubes_are_merged(table, sizes, budget, expected):
    assert merges(table, table_data(sizes), budget) == expected


@pytest.mark.parametrize(
    ("table", "rows", "deleted", "budget", "is_due"),
    [
        (SORTED, 8000, 1999, MINOR, False),
        (SORTED, 8000, 2000, MINOR, True),
        (SORTED, 2000, 999, MINOR, False),
        (SORTED, 2000, 1000, MINOR, True),
        (KEYED, 8000, 3999, MINOR, False),
        (KEYED, 8000, 4000, MINOR, True),
        (KEYED, 10, 10, MINOR, True),
        (SORTED, 8000, 2000, CompactionBudget(5999), False),
        (SORTED, 8000, 2000, CompactionBudget(6000), True),
        (SORTED, 1_000_000, 1, EAGER, True),
        (SORTED, 1_000_001, 1, EAGER, False),
        (SORTED, 1_000_001, 1, FULL, True),
    ],
)
def test_when_a_cube_is_rewritten_for_its_deleted_rows(table, rows, deleted, budget, is_due):
    assert merges(table, table_data([rows], deleted), budget) == ([[0]] if is_due else [])


@pytest.mark.parametrize(
    ("sizes", "copy_sizes", "budget", "expected"),
    [
        ([8191], [], MINOR, None),
        ([8192], [], MINOR, [0]),
        ([9000, 1, 1, 1], [9000], MINOR, None),
        ([9000, 1, 1, 1, 1], [9000], MINOR, [1, 2, 3, 4]),
        ([9000, 1], [9000], EAGER, [1]),
        ([9000], [9000], EAGER, None),
        ([5000] * 3, [], CompactionBudget(14_999), [0, 1]),
        ([9000], [], CompactionBudget(8999), None),
    ],
)
def test_which_cubes_a_copy_is_extended_by(sizes, copy_sizes, budget, expected):
    data = table_data(sizes, copy_sizes=copy_sizes)
    pick = policy.cubes_to_copy(Layout.from_index(SORTED, COPY), data, budget)
    assert (pick and positions(pick.cubes)) == expected


@pytest.mark.parametrize(("max_rows", "expected"), [(750, [2, 1, 0]), (749, [2, 1]), (249, [])])
def test_summaries_get_four_times_the_budget_newest_first(max_rows, expected):
    index, budget = Layout.from_index(SORTED, SUMMARY), CompactionBudget(max_rows)
    assert positions(policy.cubes_to_summarize(index, table_data([1000] * 3), budget)) == expected


@pytest.mark.parametrize(
    ("added", "removed", "max_rows"),
    [(1, 0, 1_000_000), (125_000, 0, 1_000_000), (200_000, 50_000, 2_000_000)],
)
def test_a_writers_budget(added, removed, max_rows):
    assert policy.writer_budget(table_data([10]), added, removed).max_rows == max_rows


@pytest.mark.parametrize(("cube_count", "expected"), [(15, [1, 2, 3, 4]), (16, [2, 4]), (32, [3])])
def test_among_many_cubes_not_every_delete_counts_deleted_rows(cube_count, expected):
    budgets = {n: policy.writer_budget(table_data([10] * cube_count, n), 0, 1) for n in range(1, 5)}
    assert [n for n, budget in budgets.items() if budget.counts_deleted] == expected


@pytest.mark.parametrize(
    ("table", "key_ranges", "stalls"),
    [
        (SORTED, [(0, 99)] * 11, False),
        (SORTED, [(0, 99)] * 12, True),
        (SORTED, [(0, 5)] * 6 + [(5, 9)] * 6, True),
        (SORTED, [(0, 4)] * 11 + [(5, 9)] * 11, False),
        (UNSORTED, [(0, 99)] * 12, False),
    ],
)
def test_writers_stall_when_one_value_can_be_in_twelve_cubes(table, key_ranges, stalls):
    data = table_data([1000] * len(key_ranges), key_ranges=key_ranges)
    assert bool(policy.cubes_to_end_stall(Layout.from_table(table), data)) is stalls


@pytest.mark.parametrize(("tail_cubes", "stalls"), [(11, False), (12, True)])
def test_writers_stall_when_a_copy_lacks_twelve_cubes(tail_cubes, stalls):
    data = table_data([10] * (tail_cubes + 1), copy_sizes=[10])
    assert policy.is_far_behind(Layout.from_index(SORTED, COPY), data) is stalls


def test_other_thresholds_take_effect_on_cubes_that_were_judged_before(monkeypatch):
    data = table_data([3000, 1000, 1000])
    assert merges(KEYED, data) == []
    monkeypatch.setattr(policy, "THRESHOLDS", policy.CompactionThresholds(size_ratio=1.5))
    assert merges(KEYED, data) == [[0, 1, 2]]
