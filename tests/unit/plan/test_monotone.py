"""The bounds of a function's result, from those of its argument."""

import pytest
from planner_inputs import BINDINGS, columns, expression, row, sql_type, type_of_query

from skipstone.plan.pruning.monotone import MonotonicCall, bounds_steps


def steps_of(type_, call):
    """Return the steps for a call, which is SQL with {} for its varying argument."""
    [column] = columns(x=type_)
    expr = expression(call.format("x"), [column])
    constants = BINDINGS.constants([each for each in expr.arguments if each != column])
    result_type = type_of_query(f"SELECT {call.format('x')} FROM (SELECT NULL::{type_} AS x)")
    described = MonotonicCall(
        expr.name, expr.arguments.index(column), constants, sql_type(type_), result_type
    )
    return bounds_steps(described, call.format("low"), call.format("high"))


def derived(type_, call, low, high):
    """Return a query of the call's `low` and `high` in a zone with these bounds."""
    query = f"SELECT '{low}'::{type_} AS low, '{high}'::{type_} AS high"
    for new_low, new_high in steps_of(type_, call):
        query = f"SELECT TRY({new_low}) AS low, TRY({new_high}) AS high FROM ({query})"
    return query


@pytest.mark.parametrize(
    ("type_", "call", "low", "high", "expected"),
    [
        ("INTEGER", "{} + 10", 1, 5, ("11", "15")),
        ("INTEGER", "0 - {}", 1, 5, ("-5", "-1")),
        ("INTEGER", "{} * -2", -1, 5, ("-10", "2")),
        ("INTEGER", "{} // 10", 19, 41, ("1", "4")),
        ("INTEGER", "{} + 10", 1, 2**31 - 1, (None, None)),  # the upper bound overflows
        ("DECIMAL(9,2)", "floor({})", -1.5, 2.5, ("-2", "2")),
        ("VARCHAR", "left({}, 2)", "apple", "cherry", ("ap", "ch")),
        ("VARCHAR", "substring({}, 1, 2)", "apple", "cherry", ("ap", "ch")),
        ("VARCHAR", "'x' || {}", "a", "c", ("xa", "xc")),
        ("DATE", "year({})", "2023-11-05", "2024-02-10", ("2023", "2024")),
        ("DATE", "date_part('years', {})", "2023-11-05", "2024-02-10", ("2023", "2024")),
        ("DATE", "month({})", "2024-02-10", "2024-11-05", ("2", "11")),
        ("DATE", "month({})", "2023-11-05", "2024-02-10", (None, None)),
        ("DATE", "day({})", "2024-01-05", "2024-02-10", (None, None)),
        ("DATE", "strftime({}, '%Y/%m')", "2023-11-05", "2024-02-10", ("2023/11", "2024/02")),
        ("DATE", "CAST({} AS VARCHAR)", "2024-01-01", "10000-01-01", (None, None)),
        ("TIMESTAMP", "hour({})", "2024-01-01 03:30", "2024-01-01 17:00", ("3", "17")),
    ],
)
def test_derived_bounds(type_, call, low, high, expected):
    query = derived(type_, call, low, high)
    assert row(f"SELECT low::VARCHAR, high::VARCHAR FROM ({query})") == expected


@pytest.mark.parametrize(
    ("type_", "call", "low", "between", "high"),
    [
        # All three become 29 February, and keep their times of day.
        ("TIMESTAMP", "{} + INTERVAL 1 MONTH",
         "2024-01-30 12:00:00", "2024-01-31 01:00:00", "2024-01-31 13:00:00"),
        # At 01:00 UTC, Berlin's clocks go back from 03:00 to 02:00.
        ("TIMESTAMPTZ", "CAST({} AS TIMESTAMP)",
         "2024-10-27 00:30:00+00", "2024-10-27 01:05:00+00", "2024-10-27 01:40:00+00"),
        # At 06:00 UTC, New York's do.
        ("TIMESTAMPTZ", "timezone('America/New_York', {})",
         "2024-11-03 05:30:00+00", "2024-11-03 06:05:00+00", "2024-11-03 06:40:00+00"),
    ],
)  # fmt: skip
def test_bounds_are_widened_where_a_function_steps_back(type_, call, low, between, high):
    at_low, inside, at_high = (call.format(f"'{each}'::{type_}") for each in (low, between, high))
    assert row(f"SELECT {inside} < least({at_low}, {at_high})") == (True,)
    query = derived(type_, call, low, high)
    assert row(f"SELECT {inside} BETWEEN low AND high FROM ({query})") == (True,)


def test_float_bounds_are_widened_a_little():
    low, high = row(derived("DOUBLE", "sqrt({})", 4, 9))
    assert 2 - 1e-9 < low < 2 and 3 < high < 3 + 1e-9


@pytest.mark.parametrize(
    ("type_", "call", "values"),
    [
        ("INTEGER", "abs({})", (-2, 0, 3)),
        ("INTEGER", "{} % 10", (5, 10, 16)),
        ("INTEGER", "12 / {}", (-4, 1, 6)),
        ("INTEGER", "CAST({} AS VARCHAR)", (8, 10, 90)),
        ("VARCHAR", "CAST({} AS INTEGER)", ("10", "2", "30")),
        ("VARCHAR", "lower({})", ("B", "a", "c")),
        ("VARCHAR", "{} || 'm'", ("a", "ab", "az")),
        ("VARCHAR", "substring({}, 2, 1)", ("am", "ba", "cz")),
        ("VARCHAR", "left({}, -1)", ("abc", "ac", "bb")),
        ("DATE", "dayofweek({})", ("2024-01-05", "2024-01-07", "2024-01-13")),
        ("DATE", "strftime({}, '%Y-%d')", ("2024-01-15", "2024-02-01", "2024-02-20")),
        ("TIMESTAMP", "CAST({} AS TIME)", ("2024-01-01 12:00", "2024-01-02", "2024-01-02 13:00")),
    ],
)
def test_a_function_that_is_not_monotonic_gives_no_bounds(type_, call, values):
    inputs = [f"'{each}'::{type_}" for each in values]
    a, b, c = map(call.format, inputs)
    is_between = f"{inputs[1]} BETWEEN {inputs[0]} AND {inputs[2]}"
    escapes = f"({b}) NOT BETWEEN least({a}, {c}) AND greatest({a}, {c})"
    assert row(f"SELECT {is_between}, {escapes}") == (True, True)
    assert steps_of(type_, call) is None


@pytest.mark.parametrize("call", ["{} + NULL", "{} / 0", "{} * 'inf'::DOUBLE"])
def test_a_degenerate_constant_gives_no_bounds(call):
    assert steps_of("DOUBLE", call) is None
