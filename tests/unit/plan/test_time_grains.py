"""Which time buckets lie within which, where they start, and which calls make them."""

import pytest
from planner_inputs import BINDINGS, columns, expression, row, sql_type

from skipstone.plan.matviews.time_grains import Grain, as_bucket_call

HOUR = 3600 * 10**9
GRAINS = {
    "1 hour": Grain(width=HOUR),
    "5 hours": Grain(width=5 * HOUR),
    "6 hours": Grain(width=6 * HOUR),
    "1 day": Grain(width=24 * HOUR),
    "2 days": Grain(width=48 * HOUR),
    "7 days": Grain(width=168 * HOUR),
    "1 month": Grain(months=1),
    "2 months": Grain(months=2),
    "3 months": Grain(months=3),
    "7 months": Grain(months=7),
    "1 year": Grain(months=12),
}


@pytest.mark.parametrize(
    ("inner", "outer", "expected"),
    [
        ("1 hour", "5 hours", True),
        ("6 hours", "1 day", True),
        ("6 hours", "1 month", True),
        ("1 day", "1 day", True),
        ("1 day", "7 days", True),
        ("1 day", "1 year", True),
        ("1 month", "7 months", True),
        ("3 months", "1 year", True),
        ("5 hours", "1 day", False),
        ("5 hours", "1 month", False),
        ("1 day", "6 hours", False),
        ("2 days", "7 days", False),
        ("2 days", "1 month", False),
        ("7 days", "1 month", False),
        ("1 month", "7 days", False),
        ("2 months", "3 months", False),
        ("1 year", "3 months", False),
    ],
)
def test_lies_within(inner, outer, expected):
    # It does if the start of each time's inner bucket is in the same outer bucket as the time.
    start = f"time_bucket(INTERVAL '{inner}', t)"
    same = f"time_bucket(INTERVAL '{outer}', {start}) = time_bucket(INTERVAL '{outer}', t)"
    times = "range(TIMESTAMP '2023-12-01', TIMESTAMP '2024-06-01', INTERVAL 7 HOUR) AS times(t)"
    assert row(f"SELECT bool_and({same}) FROM {times}") == (expected,)
    assert GRAINS[inner].lies_within(GRAINS[outer]) == expected


@pytest.mark.parametrize(
    "time",
    [
        "2024-01-01",  # a Monday
        "2024-02-01",
        "2024-04-01",
        "2024-07-01",
        "2024-10-01",
        "2024-04-02",
        "2024-04-01 06:00:00",
        "2024-04-01 00:00:00.000001",
        "1969-12-29",  # a Monday before the epoch
        "1969-10-01",
    ],
)
def test_buckets_start_where_duckdb_starts_them(time):
    value = f"TIMESTAMP '{time}'"
    starts = ", ".join(f"time_bucket(INTERVAL '{each}', {value}) = {value}" for each in GRAINS)
    microseconds, *expected = row(f"SELECT epoch_us({value}), {starts}")
    found = [grain.starts_at(microseconds, sql_type("TIMESTAMP")) for grain in GRAINS.values()]
    assert found == expected


def test_the_sort_key_of_a_date_counts_days():
    month, date = GRAINS["1 month"], sql_type("DATE")
    assert [day for day in range(60) if month.starts_at(day, date)] == [0, 31, 59]


def test_the_open_end_of_a_range_cuts_no_bucket():
    assert GRAINS["1 month"].starts_at(None, sql_type("DATE"))


def bucket_call(sql):
    return as_bucket_call(expression(sql, columns(t="TIMESTAMP")), BINDINGS)


@pytest.mark.parametrize(
    ("sql", "position", "grain", "is_start"),
    [
        ("CAST(t AS DATE)", 0, "1 day", True),
        ("date_trunc('week', t)", 1, "7 days", True),
        ("date_trunc('QUARTERS', t)", 1, "3 months", True),
        ("time_bucket(INTERVAL 6 HOUR, t)", 1, "6 hours", True),
        ("time_bucket(INTERVAL '1 year', t)", 1, "1 year", True),
        ("date_trunc('decade', t)", 1, "1 year", False),  # not the start of the year
        ("month(t)", 0, "1 month", False),
        ("dayname(t)", 0, "1 day", False),
        ("isoyear(t)", 0, "7 days", False),  # it changes on a Monday, not on 1 January
        ("date_part('hour', t)", 1, "1 hour", False),
        ("strftime(t, '%Y')", 0, "1 year", False),
        ("strftime(t, '%d.%m.%Y')", 0, "1 day", False),
    ],
)
def test_a_call_that_depends_only_on_the_bucket(sql, position, grain, is_start):
    assert bucket_call(sql) == (position, GRAINS[grain], is_start)


@pytest.mark.parametrize(
    "sql",
    [
        "t",
        "epoch(t)",
        "CAST(t AS TIME)",
        "strftime(t, '%Y %f')",
        "time_bucket(INTERVAL '1 month 1 day', t)",
        "time_bucket(INTERVAL 1 DAY, t, INTERVAL 1 HOUR)",
    ],
)
def test_other_expressions_are_no_buckets(sql):
    assert bucket_call(sql) is None
