"""Where a constant falls among a column's sort keys."""

import datetime as dt
import struct

import pytest
from planner_inputs import BINDINGS, expression, row, sql_type

from skipstone.model.values.sort_keys import sort_key_codec
from skipstone.plan.pruning.constant_bounds import key_bands

SECOND = 10**6
DAY = 86_400 * SECOND
ONE_AND_A_HALF = 0x3FF8 << 48  # the bits of the DOUBLE 1.5


def bands(column_type, *constants):
    type_ = sql_type(column_type)
    return key_bands(type_, sort_key_codec(type_), list(map(expression, constants)), BINDINGS)


@pytest.mark.parametrize(
    ("column_type", "constant", "first", "past"),
    [
        ("INTEGER", "5", 5, 6),
        ("INTEGER", "-5", -5, -4),
        ("INTEGER", "2 + 3", 5, 6),
        ("INTEGER", "'5'", 5, 6),
        ("INTEGER", "5.0", 5, 6),
        ("INTEGER", "4.5", 5, 5),
        ("INTEGER", "-4.5", -4, -4),
        ("TINYINT", "1000", 1000, 1001),
        ("BIGINT", "9007199254740993", 2**53 + 1, 2**53 + 2),
        ("DECIMAL(9,2)", "1.5", 150, 151),
        ("DECIMAL(9,2)", "7", 700, 701),
        ("DECIMAL(9,2)", "1.505", 151, 151),
        ("DOUBLE", "1.5::DOUBLE", ONE_AND_A_HALF, ONE_AND_A_HALF + 1),
        ("DOUBLE", "-1.5::DOUBLE", -ONE_AND_A_HALF, -ONE_AND_A_HALF + 1),
        ("DOUBLE", "0", 0, 1),
        ("BOOLEAN", "true", 1, 2),
        ("VARCHAR", "'ab'", b"ab", b"ab\0"),
        ("VARCHAR", "'é'", b"\xc3\xa9", b"\xc3\xa9\0"),
        ("BLOB", r"'a\xFF'::BLOB", b"a\xff", b"a\xff\0"),
        ("UUID", "'00000000-0000-0000-0000-0000000000ff'", 255, 256),
        ("TIME", "'00:01:02.5'", 62_500_000, 62_500_001),
        ("DATE", "DATE '1970-01-11'", 10, 11),
        ("DATE", "'1969-12-31'", -1, 0),
        ("DATE", "TIMESTAMP '1970-01-11 00:00:00'", 10, 11),
        ("DATE", "TIMESTAMP '1970-01-11 12:00:00'", 11, 11),
        ("TIMESTAMP", "DATE '1970-01-02'", DAY, DAY + 1),
        ("TIMESTAMPTZ", "'1970-01-02 02:00:00+02'", DAY, DAY + 1),
        ("TIMESTAMPTZ", "'1970-01-02 01:00:00'", DAY, DAY + 1),  # in Berlin
    ],
)
def test_a_constant_that_needs_no_rounding_has_an_exact_band(column_type, constant, first, past):
    assert bands(column_type, constant) == [(first, past, True)]


def double(key):
    return f"'{struct.unpack('<d', struct.pack('<q', key))[0]!r}'::DOUBLE"


def timestamp(key):
    return f"TIMESTAMP '{dt.datetime(1970, 1, 1) + dt.timedelta(microseconds=key)}'"


@pytest.mark.parametrize(
    ("column_type", "constant", "value_of", "widest"),
    [
        ("BIGINT", "1e18", "{}::BIGINT".format, 30_000),
        ("BIGINT", "9007199254740992::DOUBLE", "{}::BIGINT".format, 1000),
        ("INTEGER", "1000000000::FLOAT", "{}::INTEGER".format, 3000),
        ("DOUBLE", "0.1", double, 1000),
        ("TIMESTAMP", "TIMESTAMPTZ '2024-06-01 12:00:00-11'", timestamp, 5 * DAY),
        ("TIMESTAMP", "'2024-06-01 12:00:00.000000400'::TIMESTAMP_NS", timestamp, 3 * SECOND),
    ],
)
def test_duckdb_agrees_about_the_values_outside_a_band(column_type, constant, value_of, widest):
    [(first, past, exact)] = bands(column_type, constant)
    assert not exact
    assert past - first <= widest
    below, above = value_of(first - 1), value_of(past)
    assert row(f"SELECT {below} < {constant}, {above} > {constant}") == (True, True)


def test_the_band_of_a_zoned_time_allows_for_a_change_of_the_clocks():
    # Berlin skips from 02:00 to 03:00 on that day, and DuckDB reads 02:30 as 03:30.
    local, zoned = "TIMESTAMP '2024-03-31 02:30:00'", "TIMESTAMPTZ '2024-03-31 03:30:00+02'"
    is_equal, key = row(f"SELECT {local} = {zoned}, epoch_us({local})")
    [(first, past, _)] = bands("TIMESTAMP", zoned)
    assert is_equal and first <= key < past


def test_a_null_has_no_band():
    assert bands("INTEGER", "1", "NULL", "3") == [(1, 2, True), None, (3, 4, True)]


def test_one_double_in_a_list_makes_every_band_inexact():
    # In the common type, DOUBLE, these two integers are equal.
    assert row(f"SELECT {2**53}::BIGINT IN ({2**53 + 1}, 1e0)") == (True,)
    [(first, past, exact), _] = bands("BIGINT", str(2**53 + 1), "1e0")
    assert first <= 2**53 < past and not exact


@pytest.mark.parametrize(
    ("column_type", "constants"),
    [
        ("INTEGER", ["'nan'::DOUBLE"]),
        ("INTEGER", ["'inf'::DOUBLE"]),
        ("INTEGER", ["true"]),
        ("BIGINT", ["1", "NULL::DOUBLE"]),
        ("INTEGER", ["'1'", "2.5"]),
        ("VARCHAR", ["5"]),
        ("DATE", ["DATE 'infinity'"]),
        ("TIMESTAMPTZ", ["TIMESTAMPTZ 'infinity'"]),
    ],
)
def test_nothing_is_claimed_where_the_comparison_is_not_understood(column_type, constants):
    assert bands(column_type, *constants) is None
