"""Transactions have snapshot isolation: each sees one version, and conflicts are detected."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import skipstone
from skipstone import ConflictError, ProgrammingError
from skipstone.engine.cursor import EngineCursor
from skipstone.write import pending_files


@pytest.fixture
def db(db):
    db.sql("CREATE TABLE t AS SELECT i AS id, 0 AS n FROM range(3) r(i); CREATE INDEX i ON t (n)")
    db.sql("INSERT INTO t VALUES (3, 0)")
    return db


@pytest.fixture(params=["connection", "cursor", "thread"])
def other(request, db, lake):
    """A function that runs SQL outside the transaction that `db.sql` opens, and returns rows."""
    with skipstone.connect(lake) as connection, ThreadPoolExecutor(1) as pool:
        cursor = db.cursor()

        def on_cursor(sql):
            rows = cursor.execute(f"BEGIN; {sql}").fetchall()
            cursor.execute("COMMIT")
            return rows

        yield {
            "connection": lambda sql: connection.sql(sql).fetchall(),
            "cursor": on_cursor,
            "thread": lambda sql: pool.submit(db.sql, sql).result().fetchall(),
        }[request.param]


def rows(db, sql="FROM t ORDER BY ALL"):
    return db.sql(sql).fetchall()


def test_a_transaction_sees_one_version_and_its_own_changes(db, other):
    db.sql("BEGIN")
    other("INSERT INTO t VALUES (4, 0); ALTER TABLE t RENAME TO old; CREATE TABLE theirs (a INT)")
    db.sql("CREATE SCHEMA s; USE s; CREATE TABLE mine AS FROM main.t; CREATE VIEW v AS FROM mine")
    db.sql("ALTER TABLE mine ADD c INT DEFAULT 1; DELETE FROM t WHERE id = 0")
    assert rows(db, "SELECT count(*), sum(c) FROM v") == [(4, 4)]
    assert rows(db, "SELECT count(*) FROM query_table('t')") == [(3,)]
    listed = "SELECT list(table_name ORDER BY 1) FROM information_schema.tables"
    assert sorted(rows(db, listed)[0][0]) == ["mine", "t", "v"]
    assert sorted(other(listed)[0][0]) == ["old", "theirs"]
    version = other("SHOW HISTORY")[0][0]
    db.sql("COMMIT")
    assert db.version == version + 1
    assert other("SELECT (SELECT sum(id) FROM main.old), sum(c) FROM s.v") == [(10, 4)]
    assert rows(db, "SELECT count(*) FROM mine") == [(4,)]


def test_a_table_made_since_does_not_exist(db, other):
    db.sql("BEGIN")
    other("CREATE TABLE u AS SELECT 1 AS a; FROM u")
    other("FROM u")
    with pytest.raises(ProgrammingError, match="does not exist"):
        db.sql("FROM u")


def test_own_rows_keep_their_identity_when_others_commit_first(db, other):
    db.sql(
        "BEGIN; INSERT INTO t VALUES (10, 1); INSERT INTO t SELECT i, 2 FROM range(11, 9000) r(i)"
    )
    db.sql("INSERT INTO t VALUES (9000, 3); CREATE INDEX j ON t (id DESC)")
    db.sql("DELETE FROM t WHERE id BETWEEN 12 AND 8999; UPDATE t SET n = -n WHERE id IN (3, 10)")
    assert rows(db, "SELECT id FROM t") == [(0,), (1,), (2,), (11,), (9000,), (3,), (10,)]
    other("INSERT INTO t SELECT -1, i FROM range(5000) r(i); DELETE FROM t WHERE id < 0 AND n > 0")
    db.sql("COMMIT")
    expected = [(-1, 0), (0, 0), (1, 0), (2, 0), (3, 0), (10, -1), (11, 2), (9000, 3)]
    assert rows(db) == rows(db, "SET use_indexes = 'always'; FROM t ORDER BY ALL") == expected
    assert db.check() == []


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("UPDATE t SET n = 1 WHERE id = 3", "DELETE FROM t WHERE id > 1; OPTIMIZE"),
        ("DELETE FROM t WHERE id = 0", "DELETE FROM t WHERE id = 0; VACUUM RETAIN 0 SECONDS"),
        ("INSERT INTO t SELECT i, 0 FROM range(9000) r(i)", "ALTER TABLE t ALTER n SET NOT NULL"),
        ("INSERT INTO t VALUES (5, 5)", "TRUNCATE t"),
        ("INSERT INTO t VALUES (5, 5)", "DROP TABLE t; CREATE TABLE t (id BIGINT, n INT)"),
        ("ALTER TABLE t ALTER n SET NOT NULL", "INSERT INTO t VALUES (5, NULL)"),
        ("ALTER TABLE t ALTER n TYPE TEXT", "INSERT INTO t VALUES (5, 5)"),
        ("ALTER TABLE t ADD a INT", "ALTER TABLE t ADD b INT"),
        ("ALTER TABLE t DROP id", "CREATE INDEX j ON t (id)"),
        ("CREATE INDEX j ON t (id)", "ALTER TABLE t DROP id"),
        ("CREATE TABLE u AS FROM t; DROP TABLE t", "UPDATE t SET n = 1"),
        ("TRUNCATE t", "INSERT INTO t VALUES (5, 5)"),
        ("CREATE TABLE u (a INT)", "CREATE VIEW u AS SELECT 1"),
        ("CREATE TABLE u CLONE t", "OPTIMIZE; VACUUM RETAIN 0 SECONDS"),
    ],
)
def test_conflicts(db, lake, ours, theirs, parquet_files):
    db.sql(f"BEGIN; {ours}")
    with skipstone.connect(lake) as second:
        second.sql(theirs)
        before = second.version, rows(second)
        with pytest.raises(ConflictError):
            db.sql("COMMIT")
    assert not db.in_transaction
    assert (db.version, rows(db)) == before
    db.sql("VACUUM RETAIN 0 SECONDS")
    assert parquet_files() == {row[3] for row in db.sql("SHOW FILES FROM t")}


@pytest.mark.parametrize(
    ("ours", "theirs", "total"),
    [
        ("UPDATE t SET n = 1 WHERE id = 0", "UPDATE t SET n = 10 WHERE id > 0; OPTIMIZE", 31),
        ("UPDATE t SET n = 1", "CREATE INDEX j ON t (id); DROP INDEX i; OPTIMIZE", 4),
        ("ALTER TABLE t ADD c INT; UPDATE t SET n = 1", "INSERT INTO t VALUES (5, 10)", 14),
        ("ALTER TABLE t ALTER n TYPE BIGINT USING 2", "OPTIMIZE; DROP INDEX i", 8),
        ("CREATE INDEX j ON t (id)", "UPDATE t SET n = 1; OPTIMIZE; VACUUM RETAIN 0 SECONDS", 4),
        ("INSERT INTO t VALUES (5, 1)", "ALTER TABLE t SET (write_only = true)", 1),
    ],
)
def test_what_does_not_conflict(db, lake, ours, theirs, total):
    db.sql(f"BEGIN; {ours}")
    with skipstone.connect(lake) as second:
        second.sql(theirs)
    db.sql("COMMIT; SET use_indexes = 'always'")
    assert rows(db, "SELECT sum(n) FROM t WHERE id >= 0") == [(total,)]
    assert db.check() == []


def test_rollback_leaves_nothing(db, parquet_files):
    db.sql("CREATE TEMP TABLE kept AS SELECT 1 AS a; CREATE TEMP VIEW seen AS FROM t")
    before = db.version, rows(db), parquet_files(), rows(db, "SHOW TABLES")
    with pytest.raises(KeyError), db.transaction():
        db.sql("CREATE TABLE u AS FROM range(9000); DROP TABLE t; CREATE TEMP TABLE new AS FROM u")
        db.sql("UPDATE kept SET a = 2; ALTER TABLE kept RENAME TO moved; DROP VIEW seen")
        db.write("w", [{"a": 1}])
        db.cursor().executemany("INSERT INTO w VALUES (?)", [[2], [3]])
        raise KeyError
    assert (db.version, rows(db), parquet_files(), rows(db, "SHOW TABLES")) == before
    assert rows(db, "SELECT a, count(*) FROM kept, seen GROUP BY a") == [(1, 4)]


@pytest.mark.parametrize(
    "failing", ["INSERT INTO t VALUES ('x', 0)", "SELEC 1", "BEGIN", "RELEASE s"]
)
def test_after_a_failed_statement_nothing_commits(db, failing):
    db.sql("BEGIN; DELETE FROM t")
    with pytest.raises(skipstone.DatabaseError):
        db.sql(f"{failing}; COMMIT")
    with pytest.raises(ProgrammingError, match="ROLLBACK"):
        db.sql("SELECT 1")
    with pytest.raises(ProgrammingError, match="rolled back"):
        db.sql("COMMIT")
    assert len(rows(db)) == 4


def test_the_connections_commit_ends_its_cursors_transactions(db, lake, parquet_files):
    cursor = db.cursor()
    cursor.execute("BEGIN; DELETE FROM t WHERE id = 0")
    assert len(rows(db)) == 4
    db.commit()
    cursor.execute("BEGIN; DELETE FROM t")
    db.rollback()
    cursor.execute("BEGIN; INSERT INTO t SELECT i, 0 FROM range(9000) r(i)")
    files = parquet_files()
    db.close()
    assert parquet_files() < files
    with skipstone.connect(lake) as again:
        assert len(rows(again)) == 3


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("BEGIN; BEGIN", "already open"),
        ("BEGIN; OPTIMIZE", "inside a transaction"),
        (
            """CREATE TEMP TABLE p (i INT UNIQUE); CREATE TEMP TABLE c (i INT REFERENCES p (i));
               BEGIN; INSERT INTO p VALUES (1)""",
            "foreign key",
        ),
        ("BEGIN; VACUUM", "inside a transaction"),
        ("BEGIN READ ONLY; DELETE FROM t", "read-only"),
    ],
)
def test_what_a_transaction_refuses(db, sql, message):
    with pytest.raises(skipstone.Error, match=message):
        db.sql(sql)


def test_a_reader_does_not_wait_for_a_commit(db, lake, monkeypatch):
    inside, done = threading.Event(), threading.Event()
    ids = pending_files.PendingFiles.for_commit
    monkeypatch.setattr(
        pending_files.PendingFiles,
        "for_commit",
        lambda self: (inside.set(), done.wait(60), ids(self))[-1],
    )
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(db.sql, "DELETE FROM t")
        inside.wait()
        with skipstone.connect(lake) as fresh:
            assert len(rows(db)) == len(rows(fresh)) == 4
        assert not writing.done()
        done.set()
    assert rows(db) == []


def test_files_older_than_vacuums_grace_period_are_not_committed(db, monkeypatch):
    db.sql("BEGIN; INSERT INTO t SELECT i, 0 FROM range(9000) r(i)")
    later = time.time() + pending_files.GRACE_SECONDS
    monkeypatch.setattr(time, "time", lambda: later)
    with pytest.raises(skipstone.OperationalError, match="24 hours"):
        db.sql("COMMIT")


def test_the_search_path_outlives_schemas_that_come_and_go(db):
    unplanned = "SELECT count(*) FROM query_table('t')"
    db.sql("BEGIN; CREATE SCHEMA s; USE s; CREATE TABLE t (id INT)")
    assert rows(db, unplanned) == [(0,)]
    assert rows(db, "SELECT current_schema()") == [("s",)]
    db.sql("COMMIT; BEGIN; DROP SCHEMA s CASCADE")
    assert rows(db, unplanned) == [(4,)]
    db.sql("ROLLBACK; INSERT INTO t VALUES (1)")
    assert rows(db, unplanned) == rows(db, "SELECT count(*) FROM s.t") == [(1,)]


def test_time_stands_still_in_a_transaction(db):
    clock = "SELECT now(), current_timestamp, current_time, localtime, localtimestamp, ago('1 day')"
    db.sql("SET TimeZone = 'Asia/Kolkata'; CREATE TABLE u (k INT, seen TIMESTAMPTZ DEFAULT now())")
    outside = db.sql(f"{clock}, current_date")
    with db.transaction():
        inside = db.sql(f"{clock}, current_date")
        db.sql("INSERT INTO u (k) VALUES (1); INSERT INTO u VALUES (2, '2020-01-01'), (3, now())")
        db.write("u", [{"k": 4}])
        db.sql("CREATE TEMP TABLE x (k INT, seen TIMESTAMPTZ DEFAULT now())")
        db.sql("INSERT INTO x (k) VALUES (1); CREATE SCHEMA s")
        db.cursor().executemany("UPDATE x SET seen = DEFAULT WHERE k = ?", [[1], [2]])
        assert rows(db, "SELECT seen FROM x") == rows(db, "FROM query('SELECT now()')")
        db.sql("UPDATE u SET seen = DEFAULT WHERE k = 3; DELETE FROM u WHERE seen <> now()")
        db.sql("ALTER TABLE u ADD added TIMESTAMPTZ DEFAULT current_timestamp")
        assert rows(db, "SELECT count(*) FROM query_table('u') WHERE added = now()") == [(3,)]
        assert rows(db, f"{clock}, current_date") == inside.fetchall()
    assert (inside.columns, inside.types) == (outside.columns, outside.types)
    assert inside.fetchall()[0][2].utcoffset() == outside.fetchall()[0][2].utcoffset()
    assert rows(db, "SELECT count(*) FROM u WHERE seen < now()") == [(3,)]
    assert rows(db, "UPDATE u SET seen = now() WHERE k = 1 RETURNING seen = now()") == [(True,)]


def test_a_rollback_cannot_take_anothers_temporary_rows(db):
    db.sql("CREATE TEMP TABLE x (a INT)")
    with db.cursor() as cursor:
        cursor.execute("BEGIN; INSERT INTO x VALUES (1)")
        with pytest.raises(ConflictError):
            db.sql("INSERT INTO x VALUES (2)")
        cursor.execute("DROP TABLE x")
        with pytest.raises(ConflictError):
            db.sql("CREATE TEMP TABLE y (a INT); ALTER TABLE y RENAME TO x")
    thread = threading.Thread(target=db.sql, args=["BEGIN; INSERT INTO x VALUES (3)"])
    thread.start()
    thread.join()
    db.sql("INSERT INTO x VALUES (2)")
    assert rows(db, "FROM x") == [(2,)]


def test_a_reader_does_not_wait_for_work_on_temporary_tables(db, monkeypatch):
    inside, done, hold = threading.Event(), threading.Event(), EngineCursor.materialize
    monkeypatch.setattr(
        EngineCursor, "materialize", lambda *given: (inside.set(), done.wait(60), hold(*given))[-1]
    )
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(db.sql, "CREATE TEMP TABLE slow AS FROM t")
        inside.wait()
        assert rows(db, "CREATE TABLE u AS FROM t; SELECT count(*) FROM u") == [(4,)]
        assert not slow.done()
        done.set()


def test_the_version_is_the_one_that_a_transaction_reads(db, lake):
    """So a position that is saved in a transaction skips no commit."""
    with skipstone.connect(lake) as other, db.cursor() as own, db.cursor() as joining:
        db.sql("CREATE TABLE feed (n INT)")
        start = db.version
        own.execute("BEGIN")
        other.sql("INSERT INTO feed VALUES (1)")
        with db.transaction():
            other.sql("INSERT INTO feed VALUES (2)")
            db.sql("INSERT INTO feed VALUES (3)")
            assert (own.version, db.version, joining.version) == (start, start + 1, start + 1)
        assert (own.version, db.version, joining.version) == (start, start + 3, start + 3)


def test_savepoints(db):
    db.sql("""CREATE TABLE s (k INT PRIMARY KEY, v INT); BEGIN; INSERT INTO s VALUES (1, 1);
        SAVEPOINT a; INSERT OR REPLACE INTO s VALUES (1, 2), (2, 2); SAVEPOINT b; DROP TABLE s""")
    assert db.sql("ROLLBACK TO b; SELECT sum(v) FROM s").fetchall() == [(4,)]
    for _ in range(2):
        with pytest.raises(skipstone.IntegrityError):
            db.sql("INSERT INTO s VALUES (3, 3); INSERT INTO s VALUES (1, 0)")
        db.sql("ROLLBACK TO SAVEPOINT a")
    with pytest.raises(skipstone.ProgrammingError, match='"b" does not exist'):
        db.sql("RELEASE b")
    db.sql("ROLLBACK TO a; INSERT INTO s VALUES (2, 9); RELEASE SAVEPOINT a; COMMIT")
    assert db.sql("FROM s ORDER BY k").fetchall() == [(1, 1), (2, 9)]
    with pytest.raises(skipstone.NotSupportedError, match="temporary"):
        db.sql("BEGIN; SAVEPOINT a; CREATE TEMP TABLE own (a INT); ROLLBACK TO a")
    db.rollback()
