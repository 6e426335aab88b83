"""A PostgreSQL catalog neither loses nor repeats a commit when the network fails."""

import itertools
import threading
import traceback
from contextlib import closing
from urllib.parse import quote

import psycopg
import pytest
from proxies import TcpProxy
from servers import PASSWORD, free_port

import skipstone
from skipstone.catalog.db import postgres as catalog


@pytest.fixture
def proxy(postgres):
    with closing(TcpProxy(postgres.port)) as proxy:
        yield proxy


@pytest.fixture
def db(lake, postgres, proxy):
    with skipstone.connect(lake, catalog=postgres.new_url(proxy.port)) as db:
        db.sql("CREATE TABLE t (n INT); INSERT INTO t VALUES (0); FROM t")
        yield db


def test_statements_take_few_round_trips(db, proxy):
    def round_trips(sql):
        for _ in range(8):  # by when psycopg has prepared its statements
            before = proxy.round_trips
            db.sql(sql).fetchall()
        return proxy.round_trips - before

    assert round_trips("FROM t WHERE n = 0") == 1
    assert round_trips("INSERT INTO t VALUES (1)") <= 4


@pytest.mark.parametrize("fault", ["drop", "lose", "hang"])
@pytest.mark.parametrize("sql", ["INSERT INTO t VALUES (1)", "INSERT INTO t FROM range(5000)"])
def test_a_connection_lost_at_any_message_neither_loses_nor_doubles(db, proxy, fault, sql):
    lose_each_message_in_turn(db, proxy, fault, sql)


def lose_each_message_in_turn(db, proxy, fault, sql):
    added = 1 if "VALUES" in sql else 5000
    for at in itertools.count():
        messages, [(before,)] = itertools.count(), db.sql("SELECT count(*) FROM t").fetchall()
        proxy.fault = lambda data, seen=messages, at=at: fault if next(seen) == at else None
        db.sql(sql)
        proxy.fault = lambda data: None
        assert db.sql("SELECT count(*) FROM t").fetchall() == [(before + added,)]
        if next(messages) <= at:
            break
    assert at > 2
    assert db.check() == []


def test_an_interrupt_ends_the_wait_for_the_write_lock(lake, postgres):
    url = postgres.new_url()
    with skipstone.connect(lake, catalog=url) as db, skipstone.connect(lake, catalog=url) as other:
        db.sql("CREATE TABLE t (n INT); BEGIN; INSERT INTO t VALUES (1)")
        with other._backend.connection_state.lake.catalog.database.writing() as holder:
            holder.has_tables()  # which takes the lock
            threading.Timer(0.1, db.interrupt).start()
            with pytest.raises(skipstone.OperationalError, match="Interrupted"):
                db.commit()
        assert db.sql("INSERT INTO t VALUES (2); FROM t").fetchall() == [(2,)]


def test_a_restart_is_waited_for_even_within_a_transaction(db, postgres):
    db.sql("BEGIN; UPDATE t SET n = n + 1")
    postgres.crash_and_restart()
    assert db.sql("COMMIT; FROM t").fetchall() == [(1,)]


def test_a_commit_whose_outcome_is_unknown_says_so(db, proxy, monkeypatch):
    monkeypatch.setattr(catalog, "RECONNECT_SECONDS", 0.1)
    is_down = False

    def fault(data):
        nonlocal is_down
        was_down, is_down = is_down, is_down or b"COMMIT\0" in data
        return "drop" if was_down else "lose" if is_down else None

    proxy.fault = fault
    with pytest.raises(skipstone.OperationalError, match="stored whole or not at all"):
        db.sql("INSERT INTO t FROM range(5000)")
    proxy.fault = lambda data: None
    assert db.sql("SELECT count(*) FROM t").fetchone() in [(1,), (5001,)]
    assert db.check() == []


def test_a_wrong_url_is_named_without_its_password(lake, postgres):
    url = postgres.new_url()
    for wrong, kind, message in [
        (url.replace(PASSWORD, f"{PASSWORD}2"), skipstone.AccessError, "authentication failed"),
        (postgres.new_url(free_port()), skipstone.OperationalError, "Connection refused"),
        (url.replace("/postgres?", "/nothing?"), skipstone.OperationalError, "does not exist"),
        (url.replace(PASSWORD, f"a@{PASSWORD}"), skipstone.ProgrammingError, "%40"),
        (url + "&colour=red", skipstone.OperationalError, "colour"),
        (url.replace("postgresql", "mysql"), skipstone.Error, "in PostgreSQL"),
        (url.replace(f":{postgres.port}", ":port"), skipstone.Error, "postgresql://"),
    ]:
        with pytest.raises(kind, match=message) as caught:
            skipstone.connect(lake, catalog=wrong)
        assert PASSWORD not in "".join(traceback.format_exception(caught.value))
    assert not lake.exists()


def test_a_catalog_belongs_to_one_lake(lake, postgres, tmp_path):
    url = postgres.new_url()
    skipstone.connect(lake, catalog=url).close()
    for place, wrong, message in [
        (tmp_path / "other", url, "another lake's"),
        (lake, postgres.new_url(), "is empty"),
        (lake, None, "name that catalog"),
    ]:
        with pytest.raises(skipstone.Error, match=message):
            skipstone.connect(place, catalog=wrong)
    assert not (tmp_path / "other").exists()
    assert [path.name for path in lake.iterdir() if path.is_file()] == ["skipstone.json"]


def test_any_text_can_be_a_name_or_a_bound(db):
    name = "a%s:b \\ ' 😀"
    db.sql(f"""CREATE TABLE "{name}" PARTITIONED BY (s) AS SELECT chr(0) || '%(x)s' AS s""")
    db.sql(f'CREATE VIEW v AS FROM "{name}" WHERE s > chr(0)')
    assert db.sql("OPTIMIZE; FROM v").fetchall() == [("\0%(x)s",)]
    assert db.sql("FROM v WHERE s = ?", ["\0"]).fetchall() == []
    assert db.sql("SHOW QUERIES").fetchall()


def test_lakes_behind_a_pooler_stay_apart(tmp_path, postgres, pgbouncer):
    """Each transaction may get another session, which other clients have used."""
    url, plain = postgres.new_url(pgbouncer.port), postgres.new_url(pgbouncer.port)
    odd = url.replace("schema=", "schema=" + quote('A "b".%s %(c)s'))
    with (
        skipstone.connect(tmp_path / "a", catalog=odd) as a,
        skipstone.connect(tmp_path / "b", catalog=plain) as b,
        skipstone.connect(tmp_path / "b", catalog=plain, read_only=True) as reader,
        psycopg.connect(url.partition("?")[0], autocommit=True, prepare_threshold=None) as stranger,
    ):
        for db in (a, b):
            db.sql("CREATE TABLE t (n INT PRIMARY KEY)")
        for n in range(12):
            a.sql("INSERT INTO t VALUES (?)", [n])
            assert reader.sql("SELECT count(*) FROM t").fetchone() == (n,)
            stranger.execute("DISCARD ALL" if n % 2 else "SET search_path = public")
            b.sql("INSERT INTO t VALUES (?)", [100 + n])
        a.sql("CREATE ACCOUNT other; OPTIMIZE; VACUUM RETAIN 0 SECONDS")
        assert a.sql("SELECT min(n), max(n), count(*) FROM t").fetchone() == (0, 11, 12)
        assert b.sql("SELECT min(n), max(n), count(*) FROM t").fetchone() == (100, 111, 12)
        assert a.check() == b.check() == []
        for _ in range(2):
            left = stranger.execute("""
                SELECT name FROM pg_prepared_statements
                UNION SELECT name FROM pg_settings WHERE source = 'session'
            """)
            assert {name for (name,) in left} <= {"search_path", "application_name"}


@pytest.mark.parametrize("fault", ["drop", "lose", "hang"])
@pytest.mark.thorough
def test_a_connection_to_a_pooler_that_is_lost_neither_loses_nor_doubles(
    lake, postgres, pgbouncer, fault
):
    with (
        closing(TcpProxy(pgbouncer.port)) as proxy,
        skipstone.connect(lake, catalog=postgres.new_url(proxy.port)) as db,
    ):
        db.sql("CREATE TABLE t (n INT)")
        lose_each_message_in_turn(db, proxy, fault, "INSERT INTO t VALUES (1)")
