"""Open connections stay correct when a failover or a restore loses the latest commits."""

import sqlite3
import time
from contextlib import closing

import pytest
import servers
from server_process import Server, add_users

import skipstone
from skipstone import ConflictError

pytestmark = pytest.mark.plain_folder


class SqliteBackup:
    def __init__(self, folder):
        self._live, self._saved = folder / "catalog.db", folder / "saved.db"
        self.url = f"sqlite:///{self._live}"

    def save(self):
        self._copy(self._live, self._saved)

    def go_back(self):
        self._copy(self._saved, self._live)

    def _copy(self, source, target):
        with closing(sqlite3.connect(source)) as one, closing(sqlite3.connect(target)) as other:
            one.backup(other)


class Standby:
    def __init__(self, server):
        self.url, self.save, self.go_back = server.new_url(), server.make_standby, server.fail_over


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.thorough)])
def catalog(request, tmp_path):
    if request.param == "sqlite":
        yield SqliteBackup(tmp_path)
    else:
        request.getfixturevalue("postgres")  # which skips the test if that is not installed
        with closing(servers.Postgres()) as server:
            yield Standby(server)


@pytest.fixture
def connect(lake, catalog, root_key):
    return lambda: skipstone.connect(lake, catalog=catalog.url, key=root_key)


def ids(db, table="t"):
    return [id_ for (id_,) in db.sql(f"SELECT id FROM {table} ORDER BY id")]


@pytest.mark.parametrize("later_commits", [0, 2, 3])
def test_an_open_connection_follows_what_the_catalog_has(connect, catalog, later_commits, caplog):
    """Its own version is then ahead of the catalog's, the same, or behind."""
    with connect() as db:
        db.sql("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)")
        catalog.save()
        db.sql("INSERT INTO t VALUES (2); CREATE TABLE lost (id INT)")
        assert ids(db, "t AT (VERSION => 3)") == [1, 2] and db.sql("DESCRIBE lost")
        catalog.go_back()
        added = list(range(10, 10 + later_commits))
        with connect() as other:
            for id_ in added:
                other.sql("INSERT INTO t VALUES (?)", [id_])

        assert db.sql("DELETE FROM t WHERE id = 2").rowcount == 0
        assert "has lost the commit of version 4" in caplog.text
        assert db.sql("SHOW TABLES").fetchall() == [("t",)]
        db.sql("INSERT INTO t VALUES (2)")
        assert ids(db, "t AT (VERSION => 3)") == [1, (added or [2])[0]]
    with connect() as db:
        assert (ids(db), db.check()) == ([1, 2, *added], [])


@pytest.mark.parametrize("step", ["COMMIT", "FROM t AT (VERSION => 3)"])
def test_a_transaction_goes_on_only_if_its_start_has_survived(connect, catalog, step):
    with connect() as db, connect() as early:
        db.sql("CREATE TABLE t (id INT); INSERT INTO t VALUES (1)")
        early.sql("BEGIN; INSERT INTO t VALUES (4)")
        catalog.save()
        db.sql("INSERT INTO t VALUES (2); BEGIN; DELETE FROM t WHERE id = 2")
        catalog.go_back()
        with connect() as other:
            other.sql("INSERT INTO t VALUES (3)")
        with pytest.raises(ConflictError, match="failed over or been restored"):
            db.sql(step)
        db.rollback()
        early.sql("COMMIT")
        assert ids(db) == [1, 3, 4]


def test_nothing_is_encrypted_with_a_key_that_is_lost(connect, catalog):
    with connect() as db:
        db.sql("SET query_history = false; CREATE TABLE t AS SELECT 1 AS id")
        catalog.save()
        db.sql("ROTATE KEYS; INSERT INTO t VALUES (2)")
        catalog.go_back()
        with connect() as other:
            other.sql("ROTATE KEYS")
        db.sql("INSERT INTO t VALUES (3); INSERT INTO t FROM range(10, 5000)")
    with connect() as db:
        assert (ids(db), db.check()) == ([1, 3, *range(10, 5000)], [])


@pytest.mark.thorough
def test_a_server_forgets_a_grant_that_is_lost(connect, catalog, lake, root_key):
    with connect() as db:
        add_users(db, "ann")
        db.sql("CREATE TABLE t AS SELECT 1 AS id")
        catalog.save()
        db.sql("GRANT SELECT ON t TO ann")
        server = Server(lake, "--catalog", catalog.url, "--key", root_key)
        with closing(server), server.connect("ann") as ann:
            assert ids(ann) == [1]
            catalog.go_back()
            db.sql("CREATE ROLE another")
            with pytest.raises(skipstone.AccessError):
                ids(ann)


def test_a_connection_that_was_long_idle_just_catches_up(db, lake, monkeypatch, caplog):
    with skipstone.connect(lake) as idle:
        idle.sql("CREATE TABLE t AS SELECT 1 AS id")
        db.sql("INSERT INTO t VALUES (2)")
        later = time.time_ns() + 3 * 86400 * 10**9
        monkeypatch.setattr(time, "time_ns", lambda: later)
        db.sql("VACUUM")
        idle.sql("INSERT INTO t VALUES (3)")
        assert (ids(idle), caplog.text) == ([1, 2, 3], "")
