"""A writer whose clock is wrong costs no history, and does not keep history from expiring."""

import time
from datetime import UTC, datetime, timedelta

import pytest

import skipstone
from skipstone import ProgrammingError

HOUR, DAY, YEAR = 3600, 86400, 365 * 86400
EPOCH = datetime.fromtimestamp(0, UTC)


class Clock:
    """Replaces the process's clock with one that is `offset` seconds from the true time."""

    def __init__(self, db, monkeypatch):
        self.offset, self._db, true_time = 0, db, time.time_ns
        monkeypatch.setattr(time, "time_ns", lambda: true_time() + self.offset * 10**9)

    def write_at(self, offset, value):
        """Commit the value with the clock at this offset, and return a time just afterwards."""
        self.offset = offset
        self._db.sql(f"CREATE OR REPLACE TABLE t AS SELECT {value} AS n")
        return EPOCH + timedelta(microseconds=time.time_ns() // 1000)


@pytest.fixture
def clock(db, monkeypatch):
    return Clock(db, monkeypatch)


def readable(db):
    """Return the value of `t` at each version that is still retained."""
    found = []
    for version in range(1, db.version + 1):
        try:
            found += db.sql(f"FROM t AT (VERSION => {version})").fetchone()
        except ProgrammingError as error:
            assert "VACUUM has removed" in str(error)
    return found


@pytest.mark.parametrize("error", [YEAR, 2 * HOUR, -2 * HOUR, -YEAR])
@pytest.mark.parametrize("wrong", [[3], [5], [2, 3, 4]])
def test_vacuum_goes_by_the_times_that_are_surely_right(db, clock, error, wrong):
    for value in range(1, 6):
        clock.write_at(error * (value in wrong), value)
    clock.offset = 0
    db.sql("VACUUM; VACUUM RETAIN 1 HOUR")
    assert readable(db) == [1, 2, 3, 4, 5]
    clock.write_at(DAY, 6)
    clock.write_at(9 * DAY, 7)
    db.sql("VACUUM")
    assert readable(db) == [6, 7]


@pytest.mark.parametrize("error", [YEAR, 2 * HOUR, -YEAR])
def test_time_travel_passes_over_one_wrong_time(db, clock, error):
    times = {n: clock.write_at(60 * n + error * (n == 3), n) for n in range(1, 7)}
    for clock.offset in (HOUR, DAY):
        for n in (1, 4, 5, 6):
            found = db.sql("FROM t AT (TIMESTAMP => ?)", [times[n]])
            assert found.fetchall() == [(n,)]


def test_a_clock_that_is_behind_ends_no_open_transaction(db, lake, clock):
    clock.write_at(0, 1)
    with db.cursor() as cursor, skipstone.connect(lake) as other:
        cursor.execute("BEGIN; CREATE TABLE u AS FROM t")
        clock.offset = -3 * DAY
        other.sql("INSERT INTO t VALUES (2)")
        clock.offset = 0
        other.sql("VACUUM")
        assert cursor.execute("COMMIT; FROM u").fetchall() == [(1,)]


def test_time_travel_to_now_includes_a_commit_dated_in_the_future(db, clock):
    before = clock.write_at(0, 1)
    clock.write_at(YEAR, 2)
    clock.offset = 0
    assert db.sql("FROM t AT (TIMESTAMP => now())").fetchall() == [(2,)]
    assert db.sql("FROM t AT (TIMESTAMP => ?)", [before]).fetchall() == [(1,)]


def test_a_retention_of_zero_erases_what_seems_to_lie_in_the_future(db, clock):
    clock.write_at(YEAR, 1)
    db.sql("FROM t WHERE n = 1; SHOW QUERIES")
    clock.write_at(YEAR, 2)
    clock.offset = 0
    db.sql("VACUUM RETAIN 0 SECONDS")
    assert (db.sql("SHOW QUERIES").fetchall(), readable(db)) == ([], [2])
