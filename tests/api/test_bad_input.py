"""Bad input gives a short error that names the cause, and leaves the lake as it was."""

import json
import os
import resource
import signal
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

import skipstone
from skipstone import (
    CorruptionError,
    DataError,
    IntegrityError,
    NotSupportedError,
    OperationalError,
    ProgrammingError,
)

MERGE = "MERGE INTO trips USING v"
BOTH_WAYS = "WHEN MATCHED THEN DELETE WHEN NOT MATCHED BY SOURCE THEN DELETE"


@pytest.fixture
def db(db):
    db.sql(
        "CREATE TABLE trips (id INT NOT NULL, fare INT, tags INT[]); CREATE VIEW v AS FROM trips"
    )
    db.sql("INSERT INTO trips SELECT i, i * 7 % 100, NULL FROM range(100) r(i)")
    db.sql("CREATE INDEX by_fare ON trips (fare)")
    return db


@contextmanager
def unchanged(db, lake):
    before = db.version, sorted((lake / "data").rglob("*"))
    yield
    assert (db.version, sorted((lake / "data").rglob("*"))) == before
    assert db.sql("SELECT count(*) FROM trips").fetchall() == [(100,)]


@pytest.mark.parametrize(
    ("sql", "kind", "message"),
    [
        ("SELEC 1", ProgrammingError, 'Did you mean "SELECT"'),
        ("SELECT id FROM trips WHERE", ProgrammingError, "syntax error"),
        ("SELECT 'open", ProgrammingError, "unterminated|never closed"),
        ("SELECT fair FROM trips", ProgrammingError, r"LINE 1: SELECT fair FROM trips\n +\^"),
        ("FROM trip", ProgrammingError, 'Did you mean "trips"'),
        ("SELECT rowid, trips FROM trips", NotSupportedError, "rowid cannot"),
        *(
            (
                f"DELETE FROM trips WHERE rowid IN (SELECT rowid FROM {rows})",
                NotSupportedError,
                "rowid",
            )
            for rows in ("trips t(a)", "query_table('trips')")
        ),
        ("WITH x AS (DELETE FROM trips RETURNING *) FROM x", NotSupportedError, "CTE cannot"),
        (f"{MERGE} ON random() < 0.5 {BOTH_WAYS}", NotSupportedError, "random"),
        (f"{MERGE} CROSS JOIN (SELECT uuid()) ON true {BOTH_WAYS}", NotSupportedError, "random"),
        (
            f"{MERGE} ON false WHEN NOT MATCHED THEN INSERT (id) VALUES (count(*))",
            ProgrammingError,
            "(?i)aggregate",
        ),
        ("UPDATE trips SET id = nope FROM trips t AT (VERSION => 3)", ProgrammingError, "nope"),
        ("SELECT error('stop') FROM trips", DataError, "stop"),
        ("FROM trips WHERE id = 'x'", DataError, "'x'"),
        ("FROM 'absent.csv'", OperationalError, 'No file matches "absent.csv"'),
        ("COPY trips FROM 'absent.csv'", OperationalError, "absent.csv"),
        ("INSERT INTO trips VALUES (1, 1, NULL); SELEC", ProgrammingError, "SELEC"),
        ("INSERT INTO trips (id) VALUES (1), (NULL)", IntegrityError, r"NOT NULL.*: trips\.id$"),
        ("INSERT INTO trips (fare) FROM range(9)", IntegrityError, r"NOT NULL.*: trips\.id$"),
        ("INSERT INTO trips (id) SELECT 'x'", DataError, "'x'"),
        ("INSERT INTO trips (id) SELECT i * 3000 FROM range(999999) r(i)", DataError, "range"),
        ("INSERT INTO trips VALUES (1)", ProgrammingError, '"trips" has 3 columns'),
        ("INSERT INTO trips (fair) SELECT 1", ProgrammingError, "fair"),
        ("INSERT INTO v SELECT 1", ProgrammingError, "is a view"),
        ("INSERT OR REPLACE INTO trips (id) VALUES (1)", ProgrammingError, "no PRIMARY KEY"),
        ("CREATE TABLE Trips (a INT)", ProgrammingError, "already exists"),
        ("CREATE TABLE t (a INTT)", ProgrammingError, "INTT"),
        ("CREATE TABLE t (a INT, A INT)", ProgrammingError, "already exists"),
        ("CREATE TABLE nowhere.t (a INT)", ProgrammingError, 'Schema "nowhere"'),
        ("CREATE TABLE t (a INT) CLUSTER BY (b)", ProgrammingError, 'no column "b"'),
        ("CREATE TABLE t (a INT) WITH (file_row = 1)", ProgrammingError, 'mean "file_rows"'),
        ("CREATE TABLE t (a INT) WITH (file_rows = 0)", ProgrammingError, "from 1 to"),
        ("CREATE TABLE t (a INT UNIQUE DEFERRABLE)", NotSupportedError, "deferred"),
        ("CREATE TABLE t (a INT, CHECK (b > 0))", ProgrammingError, "b"),
        ("CREATE TABLE t (a INT, CHECK (a IN (FROM trips)))", NotSupportedError, "query"),
        ("CREATE TABLE t (a INT REFERENCES trips (id))", ProgrammingError, "not UNIQUE"),
        ("CREATE TABLE t (a INT DEFAULT nextval('s'))", ProgrammingError, "sequence that exists"),
        ("CREATE TABLE t (a INT, b AS (b + 1))", skipstone.DatabaseError, "(?i)circular"),
        ("CREATE TABLE t AS SELECT error('stop') AS a", DataError, "stop"),
        ("CREATE VIEW w AS SELECT fair FROM trips", ProgrammingError, "fair"),
        ("CREATE INDEX i ON trips (fair)", ProgrammingError, 'Did you mean "fare"'),
        ("CREATE INDEX i ON trips USING zoder (id)", ProgrammingError, 'Did you mean "zorder"'),
        ("CREATE INDEX i ON trips (id) WITH (fpp = 1)", ProgrammingError, 'no option "fpp"'),
        ("CREATE INDEX i ON trips (id, id DESC)", ProgrammingError, "twice"),
        ("CREATE INDEX i ON trips (tags)", ProgrammingError, "cannot be a key"),
        ("CREATE INDEX i ON trips id", ProgrammingError, r"expected \(.*\n\n.*\n +\^"),
        ("CREATE INDEX i ON v (id)", ProgrammingError, "is a view"),
        ("CREATE INDEX by_fare ON trips (id)", ProgrammingError, "already has"),
        ("CREATE UNIQUE INDEX i ON trips USING bloom (id)", NotSupportedError, "sorted copy"),
        ("DROP INDEX by_far", ProgrammingError, 'Did you mean "by_fare"'),
        ("DROP TABLE v", ProgrammingError, "is a view"),
        ("DELETE FROM v", ProgrammingError, "is a view"),
        ("DELETE FROM trips WHERE fair = 1", ProgrammingError, r"DELETE FROM trips .*\n +\^"),
        ("DELETE FROM trips LIMIT 1", ProgrammingError, "syntax error"),
        ("DELETE FROM trips USING v LIMIT 1", ProgrammingError, "syntax error"),
        ("DELETE FROM trips WHERE id = ?", ProgrammingError, "parameter"),
        ("UPDATE trips SET fair = 1", ProgrammingError, "fair"),
        ("UPDATE trips SET id = 1, ID = 2", ProgrammingError, "same column"),
        ("UPDATE trips SET id = sum(id)", ProgrammingError, "(?i)aggregate"),
        ("UPDATE trips SET id = unnest([1, 2])", ProgrammingError, "UNNEST"),
        ("UPDATE trips SET id = rank() OVER ()", ProgrammingError, "(?i)window"),
        ("UPDATE trips SET id = nullif(id, 99)", IntegrityError, r"NOT NULL.*: trips\.id$"),
        ("UPDATE trips SET fare = id * 30000000", DataError, "(?i)overflow"),
        (
            "MERGE INTO trips USING v USING (id) WHEN MATCHED THEN ERROR 'no'",
            IntegrityError,
            ": no",
        ),
        ("MERGE INTO trips USING v ON true", ProgrammingError, "(?i)syntax error"),
        ("TRUNCATE v", ProgrammingError, "is a view"),
        ("ALTER TABLE trips ADD COLUMN Fare INT", ProgrammingError, "already has"),
        ("ALTER TABLE trips ADD COLUMN c INT NOT NULL", IntegrityError, r"trips\.c$"),
        ("ALTER TABLE trips ADD COLUMN c INT DEFAULT 'x'", DataError, "'x'"),
        ("ALTER TABLE trips DROP CONSTRAINT c", ProgrammingError, 'no constraint "c"'),
        ("ALTER TABLE trips DROP PRIMARY KEY", ProgrammingError, "PRIMARY KEY"),
        ("ALTER TABLE trips ADD c INT, ADD d INT", NotSupportedError, "one change"),
        ("ALTER TABLE trips RENAME id TO fare", ProgrammingError, "already has"),
        ("ALTER TABLE trips RENAME TO v", ProgrammingError, "already exists"),
        ("ALTER TABLE trips ALTER tags SET NOT NULL", IntegrityError, r"trips\.tags$"),
        ("ALTER TABLE trips ALTER id TYPE UUID", DataError, "UUID"),
        ("ALTER TABLE trips ALTER fare TYPE INT[] USING [fare]", ProgrammingError, "be a key"),
        ("ALTER TABLE trips ALTER id TYPE INT USING unnest([1, 2])", ProgrammingError, "UNNEST"),
        ("ALTER TABLE trips SET (retention = 'a while')", ProgrammingError, "no period"),
        ("COMMIT", ProgrammingError, "No transaction"),
        ("SAVEPOINT s", ProgrammingError, "No transaction"),
        ("FROM trips AT (VERSION => 99)", ProgrammingError, "no version 99"),
        ("FROM trips AT (VERSION => -1)", ProgrammingError, "whole number"),
        ("FROM trips AT (VERSION => 0)", ProgrammingError, "did not exist"),
        ("FROM trips AT (VERSION => NULL)", ProgrammingError, "NULL"),
        ("FROM trips AT (TIMESTAMP => 'noon')", DataError, "noon"),
        ("SELECT fair FROM trips AT (VERSION => 1)", ProgrammingError, "fair"),
        ("FROM v AT (VERSION => 2)", ProgrammingError, "is a view"),
        ("SUMMARIZE FROM trips AT (VERSION => 1)", NotSupportedError, "temporary table first"),
        ("FROM changes('trips', 3, 1)", ProgrammingError, "earlier version first"),
        ("FROM changes('trip', 1, 3)", ProgrammingError, 'Did you mean "trips"'),
        ("FROM changes('trips')", ProgrammingError, "two versions"),
        ("CREATE TABLE trips CLONE trips", ProgrammingError, "already exists"),
        ("RESTORE TABLE trips TO 1", ProgrammingError, "VERSION or TIMESTAMP"),
        ("UNDROP TABLE trips", ProgrammingError, "in use"),
        ("UNDROP TABLE absent", ProgrammingError, "has been dropped"),
        ("VACUUM trips RETAIN 1 EON", ProgrammingError, "no period"),
        ("CREATE TEMP SEQUENCE s", NotSupportedError, "temporary"),
        ("CREATE MACRO m() AS x", ProgrammingError, "x"),
        ("COMMENT ON SCHEMA main IS 'x'", NotSupportedError, "COMMENT"),
        ("EXPLAIN ANALYZE INSERT INTO trips (id) VALUES (1)", NotSupportedError, "takes a query"),
        ("FROM json_execute_serialized_sql('{}')", NotSupportedError, "Use query"),
        ("INSERT INTO trips (id) VALUES (1) RETURNING (FROM v)", NotSupportedError, "a query"),
        ("SHOW HISTORY FOR trip", ProgrammingError, 'Did you mean "trips"'),
        ("CREATE TABLE t (a INT" + "[]" * 60 + ")", NotSupportedError, "nests"),
        ("INSTALL httpfs", NotSupportedError, "INSTALL"),
        ("SET autoinstall_known_extensions = true", NotSupportedError, "cannot be changed"),
        ("SET use_index = false", ProgrammingError, 'Did you mean "use_indexes"'),
    ],
)
def test_bad_sql(db, lake, sql, kind, message):
    with unchanged(db, lake), pytest.raises(kind, match=message) as caught:
        db.sql(sql)
    assert len(str(caught.value)) < 400
    assert not any(
        own in str(caught.value) for own in ("read_parquet", "scratch_", "trial_", "row id")
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "SELECT " + "(" * 200_000 + "1" + ")" * 200_000, "nest at most 1,000"),
        (lambda: "UPDATE trips SET id = " + "abs(" * 1001 + "1" + ")" * 1001, "nest at most"),
        (lambda: "SELECT id" + " + 1" * 2000 + " FROM trips", "depth limit of 1000"),
        (lambda: f"SELECT '{'x' * 64_000_000}'", "at most 64,000,000 characters"),
        (lambda: f"CREATE TABLE t ({', '.join(f'c{i} INT' for i in range(10_001))})", "10,000 col"),
    ],
)
def test_a_statement_past_a_limit_is_refused(db, lake, make, message):
    with unchanged(db, lake), pytest.raises(skipstone.DatabaseError, match=message):
        db.sql(make())


def test_sql_cannot_read_pythons_variables(db):
    secret = db.sql("SELECT 1").to_arrow_table()  # noqa: F841
    with pytest.raises(ProgrammingError, match="secret does not exist"):
        db.sql("FROM secret")


def test_a_folder_that_holds_something_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(OperationalError, match=r"not a Skipstone lake.*notes\.txt"):
        skipstone.connect(tmp_path)
    with pytest.raises(OperationalError, match="Not a directory"):
        skipstone.connect(tmp_path / "notes.txt")
    assert os.listdir(tmp_path) == ["notes.txt"]


def test_read_only(db, lake, tmp_path):
    with pytest.raises(OperationalError, match="no lake"):
        skipstone.connect(tmp_path / "absent", read_only=True)
    assert not (tmp_path / "absent").exists()
    with unchanged(db, lake), skipstone.connect(lake, read_only=True) as reader:
        assert reader.sql("CREATE TEMP TABLE t AS FROM trips").rowcount == 100
        for sql in (
            "INSERT INTO trips FROM t", "INSERT INTO trips VALUES (1, 1, NULL)", "DROP VIEW v",
            "CREATE SCHEMA s", "OPTIMIZE", "DELETE FROM trips", "TRUNCATE trips", "VACUUM",
            "ALTER TABLE trips RENAME TO u", "CREATE TABLE u CLONE trips",
        ):  # fmt: skip
            with pytest.raises(skipstone.AccessError, match="read-only"):
                reader.sql(sql)


def test_a_newer_format(db, lake):
    with closing(sqlite3.connect(lake / "skipstone.db")) as catalog, catalog:
        catalog.execute("UPDATE lake SET format_version = 98")
    with pytest.raises(NotSupportedError, match=r"format version 98.*Upgrade"):
        skipstone.connect(lake)
    (lake / "skipstone.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(NotSupportedError, match="format version 99"):
        skipstone.connect(lake)


def test_a_catalog_that_is_missing_damaged_or_of_another_lake(db, lake, tmp_path):
    db.close()
    skipstone.connect(tmp_path / "other").close()
    catalog = lake / "skipstone.db"
    for content, message in [
        ((tmp_path / "other" / "skipstone.db").read_bytes(), "another lake's"),
        (b"not a database" * 100, "damaged"),
        (b"", "damaged"),
        (None, "missing"),
    ]:
        catalog.unlink() if content is None else catalog.write_bytes(content)
        with pytest.raises(CorruptionError, match=f"skipstone.db.* {message}"):
            skipstone.connect(lake)


def cut(path):
    path.write_bytes(path.read_bytes()[:-20])


def blank(path):
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize("damage", [Path.unlink, cut, blank])
def test_a_damaged_data_file_is_named(db, lake, damage):
    query = "SELECT sum(id) FROM trips"
    db.sql(f"DROP INDEX by_fare; {query}")
    path = Path(db.sql("SHOW FILES FROM trips").fetchone()[3])
    damage(path)
    with skipstone.connect(lake) as fresh:
        for connection, sql in [
            (db, query),
            (fresh, query),
            (fresh, "CREATE INDEX i ON trips (id)"),
        ]:
            with pytest.raises(CorruptionError, match=str(path)):
                connection.sql(sql)


def test_rebuild_repairs_a_damaged_copy(db):
    cut(Path(db.sql("SHOW FILES FROM trips").fetchall()[-1][3]))
    assert db.sql("SET use_indexes = 'always'; FROM trips").scans[0].source == "trips"
    result = db.sql("ALTER INDEX by_fare REBUILD; FROM trips")
    assert (result.scans[0].source, len(result.fetchall())) == ("by_fare", 100)


@contextmanager
def disk_full_at(size):
    """Make the operating system refuse to let any file grow past the size."""
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_disk_that_fills_during_a_write(db, lake):
    insert = "INSERT INTO trips (id) SELECT hash(i) % 999999999 FROM range(900000) r(i)"
    with (
        unchanged(db, lake),
        pytest.raises(OperationalError, match="File too large"),
        disk_full_at(1 << 20),
    ):
        db.sql(insert)
    assert db.sql(insert).rowcount == 900000


def test_a_disk_that_fills_during_the_commit(db):
    with pytest.raises(OperationalError, match="catalog"), disk_full_at(4096):
        db.sql("INSERT INTO trips (id) VALUES (1)")
    db.sql("INSERT INTO trips (id) VALUES (1)")
    assert db.sql("SELECT count(*) FROM trips").fetchall() == [(101,)]


def test_failed_maintenance_does_not_fail_the_write(db, caplog):
    for _ in range(4):
        db.sql("INSERT INTO trips (id) VALUES (1); CHECKPOINT")
    Path(db.sql("SHOW FILES FROM trips").fetchall()[1][3]).unlink()
    assert db.sql("INSERT INTO trips (id) VALUES (1)").rowcount == 1
    assert "is missing" in caplog.text
