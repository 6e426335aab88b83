"""Which cubes and blocks a filter leaves to read."""

import pytest
from planner_inputs import Cubes, columns, condition

from skipstone.model.state.cube import CubeSet
from skipstone.plan.pruning.zone_pruning import RowGroupSelection, select_blocks

# The values of the columns x and s in five blocks.
X = [(0, 9), (10, 19, None), (5, 25), (7,), (None,)]
S = [(b"a", b"az"), (b"b", b"bz"), (b"c", b"d"), (b"ab",), (b"a", b"z")]


def selected(sql, cubes, *layout, **options) -> list[RowGroupSelection]:
    table = columns(x="INTEGER", s="VARCHAR", unknown="INTEGER")
    return select_blocks(CubeSet(layout), condition(sql, table), cubes.load, **options)


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("x = 9", [0, 2]),
        ("x = 10", [1, 2]),
        ("x = 26", []),
        ("x = 7.5", []),
        ("x < 5", [0]),
        ("x <= 5", [0, 2]),
        ("x > 19", [2]),
        ("19 <= x", [1, 2]),
        ("x BETWEEN 8 AND 10", [0, 1, 2]),
        ("x NOT BETWEEN 0 AND 19", [2]),
        ("x IN (-1, 3, 30)", [0]),
        ("x IN (NULL, 20)", [2]),
        ("x <> 7", [0, 1, 2]),
        ("x NOT IN (7, NULL)", []),
        ("x IS NULL", [1, 4]),
        ("x IS NOT NULL", [0, 1, 2, 3]),
        ("x IS DISTINCT FROM 7", [0, 1, 2, 4]),
        ("x IS NOT DISTINCT FROM NULL", [1, 4]),
        ("NOT (x >= 5)", [0]),
        ("x < 5 OR x > 19", [0, 2]),
        ("s LIKE 'b%'", [1, 4]),
        ("s NOT LIKE 'a%'", [1, 2, 4]),
        ("s LIKE '%b'", [0, 1, 2, 3, 4]),
        ("s < 'ab'", [0, 4]),
        ("x = 7 AND s = 'ab'", [0, 3]),
        ("x = 20 OR s = 'b'", [1, 2, 4]),
        ("x = 20 AND random() < 0.5", [2]),
        ("x = 20 OR random() < 0.5", [0, 1, 2, 3, 4]),
        ("unknown = 1", [0, 1, 2, 3, 4]),  # a column with no statistics
    ],
)
def test_the_blocks_whose_bounds_allow_a_match(sql, expected):
    cubes = Cubes()
    selections = selected(sql, cubes, cubes.make({1: X, 2: S}))
    assert [block for each in selections for block in each.blocks] == expected


def test_only_the_manifests_of_matching_cubes_are_loaded():
    cubes = Cubes()
    low = cubes.make({1: [(0, 9), (10, 19)]})
    high = cubes.make({1: [(20, 29), (30, 39)]}, first_row=200)
    [selection] = selected("x = 35", cubes, low, high)
    assert selection.cube is high and selection.blocks.tolist() == [1]
    assert cubes.loaded == [high]


def test_a_cube_with_no_matching_block_is_left_out():
    cubes = Cubes()
    assert selected("x = 15", cubes, cubes.make({1: [(0, 9), (20, 29)]})) == []


def test_the_files_rows_and_bytes_of_a_selection():
    cubes = Cubes()
    cube = cubes.make({1: [(n,) for n in range(9)]}, per_file=3, rows=100, size=1000)
    [selection] = selected("x IN (1, 6, 8)", cubes, cube)
    assert selection.file_numbers() == [0, 2]
    assert selection.positions(2, selection.blocks[1:]) == [range(100), range(200, 300)]
    assert selection.rows() == 300
    assert selection.bytes((1, 2)) == 6000


@pytest.mark.parametrize(("first", "last"), [(0, 0), (255, 256), (700, 1500), (2590, 2599)])
def test_a_cube_of_many_blocks_is_pruned_as_exactly(first, last):
    cubes = Cubes()
    cube = cubes.make({1: [(n,) for n in range(2600)]})  # ten groups of 256, and a part of one
    [selection] = selected(f"x BETWEEN {first} AND {last}", cubes, cube)
    assert selection.blocks.tolist() == list(range(first, last + 1))
    assert selection.scale == 1


def test_a_sample_stands_for_all_the_matching_blocks():
    cubes = Cubes()
    cube = cubes.make({1: [(n,) for n in range(2600)]})
    [sample] = selected("x < 2560", cubes, cube, sampled=True)
    assert len(sample.blocks) < 2560 == len(sample.blocks) * sample.scale
