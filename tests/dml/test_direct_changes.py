"""Small writes by key, whose rows a direct lookup finds, do what they do in DuckDB."""

import threading
from datetime import UTC, datetime, timedelta
from uuid import UUID

import duckdb
import pytest
from direct import decode_at_once

import skipstone

TABLE = """CREATE TABLE t (
    id INTEGER PRIMARY KEY, s VARCHAR NOT NULL DEFAULT 'new', n BIGINT DEFAULT 5, u UUID,
    moment TIMESTAMPTZ, price DECIMAL(9, 2) DEFAULT 1.005)"""
ROWS = "SELECT i, 's' || i, i, md5(i::TEXT)::UUID, to_timestamp(i), i / 4 FROM range(5000) r(i)"
UPSERT = "INSERT INTO t (id, s, n) VALUES (?, 'in', 7) ON CONFLICT DO UPDATE SET"


@pytest.fixture
def filled(twins, monkeypatch):
    decode_at_once(monkeypatch)
    twins.run(f"{TABLE}; INSERT INTO t {ROWS}")
    return twins


def outcome(run, *call):
    try:
        return run(*call).fetchall()
    except (skipstone.Error, duckdb.Error):
        return None


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM t WHERE id = ?",
        "DELETE FROM t WHERE id = ? AND n > 4 RETURNING *",
        "UPDATE t SET s = 'it''s', n = NULL WHERE id = ?",
        "UPDATE t SET (s, n) = ('a', 1) WHERE id = ?",
        "UPDATE t SET s = NULL WHERE id = ?",
        "UPDATE t SET n = 1.5, price = 0.125, s = 5 WHERE id = ?",
        "UPDATE t AS x SET n = x.n + 1, price = price - 0.25 WHERE id = ?",
        "UPDATE t SET n = n + 9223372036854775804, price = price + 0.125 WHERE id = ?",
        "UPDATE t SET n = n + 9223372036854775804 WHERE id = ?",
        "UPDATE t SET n = id - 1 WHERE id = ?",
        "UPDATE t SET n = n - 1 - 2 WHERE id = ?",
        "UPDATE t SET n = n --1\n WHERE id = ?",
        "UPDATE t SET n = n - $1 WHERE id = $1",
        "UPDATE t SET n = DEFAULT WHERE id = ?",
        "UPDATE t SET id = 7 WHERE id = ?",
        "UPDATE t SET id = -id WHERE id = ?",
        "UPDATE t AS x SET n = x.n * 2 + id WHERE id = ? RETURNING *",
        "UPDATE t SET n = main.t.n + 1 WHERE id = ?",
        "UPDATE t SET n = (SELECT max(n) + 1 FROM t) WHERE id = ?",
        "UPDATE t SET n = $1, s = 'p' WHERE id = $1",
        "UPDATE t SET s = to_json(t) WHERE id = ?",
        "UPDATE t AS x SET s = x::TEXT, n = len(x.s) WHERE id = ?",
        f"{UPSERT} s = excluded.s, price = 2",
        f"{UPSERT} n = excluded.id",
        f"{UPSERT} n = t.n + excluded.n",
        f"{UPSERT} n = excluded.n + 1",
        f"{UPSERT} n = n + excluded.id",
        f"{UPSERT} n = n + excluded.n RETURNING *",
        f"{UPSERT} s = 'x' WHERE n > 4",
        f"{UPSERT} s = NULL",
        "INSERT INTO t (id, s) VALUES (?, NULL) ON CONFLICT DO UPDATE SET s = excluded.s",
        "INSERT INTO t (id) VALUES ($1) ON CONFLICT DO UPDATE SET n = $1",
        "INSERT INTO t (id) VALUES (?)",
        "INSERT OR IGNORE INTO t (id) VALUES (?)",
        "INSERT OR REPLACE INTO t (id, s) VALUES (?, 'r')",
    ],
)
def test_as_in_duckdb(filled, statement):
    for id_ in (1, 2, 3, 3, 4999, 6000, 6000):
        expected = outcome(filled.duck.execute, statement, [id_])
        assert outcome(filled.db.sql, statement, [id_]) == expected, id_
    filled.check("FROM t", modes=["true"])
    filled.db.sql("CHECKPOINT")
    filled.check("FROM t WHERE id < 9 OR id > 4990", modes=["true"])


def test_a_repeated_update_of_constants_runs_no_query(filled, monkeypatch):
    update = "UPDATE t SET s = 'x', n = n + 1, u = ? WHERE id = ?"
    filled.run(update, [UUID(int=1), 1])
    with monkeypatch.context() as patch:
        patch.delattr("skipstone.engine.private_api.submit")
        filled.run(update, [UUID(int=2), 2])
    filled.check("FROM t WHERE id < 4")


@pytest.mark.parametrize(
    ("statement", "id_"),
    [("UPDATE t SET n = 0 WHERE id = ?", 9), (f"{UPSERT} n = 0", 9), (f"{UPSERT} n = 0", 6000)],
)
def test_two_writers_of_one_key_conflict(filled, statement, id_):
    db = filled.db
    db.sql(statement, [1])
    db.sql(f"BEGIN; {statement}", [id_])
    other = threading.Thread(target=db.sql, args=[statement, [id_]])
    other.start()
    other.join()
    with pytest.raises((skipstone.ConflictError, skipstone.IntegrityError)):
        db.sql("COMMIT")
    assert db.sql("SELECT count(*) FROM t WHERE id = ?", [id_]).fetchall() == [(1,)]


@pytest.mark.parametrize("zone", ["UTC", "Asia/Tokyo"])
def test_defaults_of_the_current_time(db, zone):
    db.sql(f"""SET timezone = '{zone}'; CREATE TABLE e (
        n INT, a TIMESTAMP DEFAULT now(), b TIMESTAMPTZ DEFAULT current_timestamp)""")
    db.sql("INSERT INTO e (n) VALUES (1); BEGIN; INSERT INTO e (n) VALUES (2), (3)")
    rows = db.sql("SELECT a = b::TIMESTAMP, b = now(), b FROM e ORDER BY n").fetchall()
    assert [row[:2] for row in rows] == [(True, False), (True, True), (True, True)]
    assert abs(rows[0][2] - datetime.now(UTC)) < timedelta(minutes=1)


def test_a_volatile_default_differs_in_each_row(db):
    db.sql("CREATE TABLE e (id UUID PRIMARY KEY DEFAULT uuid(), n INT)")
    db.sql("INSERT INTO e (n) VALUES (1), (2), (3)")
    assert db.sql("SELECT count(DISTINCT id) FROM e").fetchall() == [(3,)]
