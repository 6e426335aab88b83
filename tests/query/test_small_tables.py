"""A small table that is read again and again stays in DuckDB's memory, and is never stale."""

import pytest

import skipstone

QUERY = "SELECT k, count(*), max(s) FROM t WHERE i % 2 = 0 GROUP BY k"
ROWS = "SELECT i, i % 5 AS k, 'v' || i AS s FROM range(100) AS r(i)"


def kept_bytes(db):
    return {name: size for name, size, *_ in db.sql("SHOW CACHES")}["small tables"]


def read_often(twins, query=QUERY):
    for _ in range(4):
        twins.check(query, modes=["true"])


def test_it_is_read_without_its_file(twins, monkeypatch):
    twins.run(f"CREATE TABLE t AS {ROWS}")
    read_often(twins)
    assert kept_bytes(twins.db) > 10_000
    monkeypatch.delattr("skipstone.table.scan.scanner.read_verified_files")
    read_often(twins)


def test_each_change_shows(twins, lake):
    twins.run(f"CREATE TABLE t AS {ROWS}")
    for change in [
        "INSERT INTO t VALUES (200, 9, 'new')",
        "DELETE FROM t WHERE k = 1",
        "BEGIN; UPDATE t SET s = 'z' WHERE k = 2",
        "ROLLBACK",
        "ALTER TABLE t DROP s; ALTER TABLE t ADD s TEXT DEFAULT 'added'",
        "ALTER TABLE t ALTER k TYPE DOUBLE",
    ]:
        read_often(twins)
        twins.run(change)
    read_often(twins)
    with skipstone.connect(lake) as other:
        other.sql("DELETE FROM t")
    assert twins.db.sql(QUERY).fetchall() == []


@pytest.mark.parametrize(
    "create",
    [
        f"CREATE TABLE t PARTITIONED BY (k) AS {ROWS}",
        "CREATE TABLE t AS SELECT i, 1 AS k, repeat('x', 20000) AS s FROM range(100) AS r(i)",
    ],
)
def test_many_files_or_long_values_are_not_kept(db, create):
    db.sql(create)
    for _ in range(4):
        db.sql(QUERY)
    assert kept_bytes(db) < 10_000
