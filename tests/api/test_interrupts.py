"""One interrupt() stops the running call, at whatever point it comes, and no later call."""

import itertools
import sqlite3
import threading
from contextlib import closing, suppress

import pytest

from skipstone import OperationalError
from skipstone.engine import private_api

ENDLESS = "SELECT count(*) FROM range(1000000000000) r(i) WHERE hash(i) = 8"
WRITES = {
    "partitions": lambda db: db.sql(
        "CREATE TABLE u PARTITIONED BY (p) AS SELECT i, i % 3 AS p FROM range(6000) r(i)"
    ),
    "index": lambda db: db.sql("CREATE INDEX by_n ON t (n)"),
    "update": lambda db: db.sql("UPDATE t SET n = n + 1 WHERE id < 5"),
    "upsert": lambda db: db.write("t", [{"id": "1", "n": "2"}], mode="upsert"),
    "executemany": lambda db: db.cursor().executemany("DELETE FROM t WHERE id = ?", [[1], [2]]),
    "script": lambda db: db.sql("SUMMARIZE t; INSERT INTO t VALUES (-1, 0)"),
}


class Interrupter:
    """Interrupts just after DuckDB has run `left` more queries, while none is running."""

    def __init__(self, db, monkeypatch):
        self.left, self.version, submit = 0, None, private_api.submit

        def counted(*arguments):
            result = submit(*arguments)
            self.left -= 1
            if self.left == 0:
                self.version = db.version
                db.interrupt()
            return result

        monkeypatch.setattr(private_api, "submit", counted)


@pytest.mark.parametrize("write", WRITES)
def test_an_interrupt_between_two_internal_queries_stores_nothing(db, monkeypatch, write):
    db.sql("CREATE TABLE t (PRIMARY KEY (id)) AS SELECT i AS id, i AS n FROM range(100) r(i)")
    interrupter, before = Interrupter(db, monkeypatch), db.version
    for point in itertools.count(1):
        interrupter.left, interrupter.version = point, None
        try:
            WRITES[write](db)
        except OperationalError as error:
            assert "Interrupted" in str(error) and db.version == before
        else:
            assert interrupter.version != before, "it came before the commit, and was lost"
            break
    interrupter.left = 0
    assert point > 1 and db.version > before and db.check() == []


def test_temporary_objects_stay_known_after_an_interrupt(db, monkeypatch):
    """Whether or not the statement took effect, its name means what it does in DuckDB."""
    db.sql("CREATE TABLE t AS SELECT 'lake' AS place")
    interrupter = Interrupter(db, monkeypatch)
    for point in itertools.count(1):
        interrupter.left = point
        with suppress(OperationalError):
            db.sql("CREATE TEMP TABLE t AS SELECT 'temp' AS place")
        has_come, interrupter.left = interrupter.left <= 0, 0
        [(exists,)] = db.sql("SELECT count(*) FROM duckdb_tables() WHERE temporary")
        assert db.sql("FROM t").fetchall() == [("temp" if exists else "lake",)]
        db.sql("DROP TABLE IF EXISTS temp.t")
        if not has_come:
            break
    assert point > 1


def test_an_interrupt_just_as_a_query_starts_is_repeated(db, monkeypatch):
    submit = private_api.submit

    def interrupted_first(cursor, sql, *rest):
        if sql == ENDLESS:
            db.interrupt()
        return submit(cursor, sql, *rest)

    monkeypatch.setattr(private_api, "submit", interrupted_first)
    with pytest.raises(OperationalError, match="Interrupted"):
        db.sql(ENDLESS)
    assert db.sql("SELECT count(*) FROM range(30000000)").fetchone() == (30_000_000,)


def test_an_interrupt_with_nothing_running_stops_nothing(db):
    result = db.sql("FROM range(20000000)")
    db.interrupt()
    assert result.to_arrow_table().num_rows == 20_000_000
    assert db.sql("CREATE TABLE t AS SELECT 1").rowcount == 1


@pytest.mark.parametrize("is_remote", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_an_interrupt_while_the_parameters_are_made(request, is_remote):
    db = (
        request.getfixturevalue("account").connect() if is_remote else request.getfixturevalue("db")
    )

    def parameters():
        yield [1]
        db.interrupt()
        yield [2]

    db.sql("CREATE TABLE t (n INT)")
    with pytest.raises(OperationalError, match="Interrupted"):
        db.cursor().executemany("INSERT INTO t VALUES (?)", parameters())
    assert db.sql("FROM t").fetchall() == []


@pytest.mark.plain_folder
def test_an_interrupt_ends_the_wait_for_the_write_lock(db, lake):
    db.sql("CREATE TABLE t (n INT); BEGIN; INSERT INTO t VALUES (1)")
    with closing(sqlite3.connect(lake / "skipstone.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        threading.Timer(0.1, db.interrupt).start()
        with pytest.raises(OperationalError, match="Interrupted"):
            db.commit()
    assert db.sql("FROM t").fetchall() == []
