"""Earlier versions can be read, cloned and restored until VACUUM removes them."""

import os
import sqlite3
import time
from contextlib import closing

import pytest

import skipstone
from skipstone import ConflictError, ProgrammingError


@pytest.fixture
def db(db):
    db.sql("CREATE TABLE t AS SELECT i AS id, i * 7919 % 50000 AS a FROM range(50000) r(i)")  # 1
    db.sql("CREATE INDEX by_a ON t (a)")  # 2
    db.sql("UPDATE t SET a = -1 WHERE id < 2")  # 3
    db.sql("DELETE FROM t WHERE id IN (0, 5)")  # 4
    return db


def rows(db, sql, params=None):
    return sorted(db.sql(sql, params).fetchall())


def test_show_history(db):
    db.sql("BEGIN; CREATE TABLE u AS SELECT 1 a; INSERT INTO t VALUES (1, 1); TRUNCATE u; COMMIT")
    result = db.sql("SHOW HISTORY")
    assert result.columns == ["version", "time", "operation", "table", "rows_added", "rows_removed"]
    assert [(version, *rest) for version, _, *rest in result.fetchall()] == [
        (5, "TRUNCATE", "u", 0, 1),
        (5, "INSERT", "t", 1, 0),
        (5, "CREATE TABLE", "u", 1, 0),
        (4, "DELETE", "t", 0, 2),
        (3, "UPDATE", "t", 2, 2),
        (2, "CREATE INDEX", "t", 0, 0),
        (1, "CREATE TABLE", "t", 50000, 0),
    ]
    for version, moment, *_ in db.sql("SHOW HISTORY FOR t"):
        at_time = rows(db, "FROM t AT (TIMESTAMP => ?) WHERE id < 9", [moment])
        assert at_time == rows(db, f"FROM t AT (VERSION => {version}) WHERE id < 9")


def test_clone_and_restore_by_time(db):
    [moment] = [at for version, at, *_ in db.sql("SHOW HISTORY FOR t") if version == 3]
    db.sql(f"CREATE TABLE u CLONE t AT (TIMESTAMP => '{moment}')")
    db.sql(f"RESTORE TABLE t TO TIMESTAMP '{moment}'")
    for name in ("u", "t"):
        found = rows(db, f"FROM {name} WHERE id IN (0, 1, 5)")
        assert found == [(0, -1), (1, -1), (5, 39595)]


def test_at_reads_an_earlier_version(db):
    db.sql("ALTER TABLE t RENAME a TO b; ALTER TABLE t ADD a TEXT; OPTIMIZE")
    result = db.sql("SELECT x.id FROM main.t x AT (VERSION => 1 + 1) WHERE a = 7919")
    assert (result.fetchall(), result.scans[0].source) == ([(1,)], "by_a")
    both = "SELECT old.a, t.b FROM t old AT (version => $v) JOIN t USING (id) WHERE id = 1"
    assert [rows(db, both, {"v": v}) for v in (2, 3)] == [[(7919, -1)], [(-1, -1)]]
    counts = "SELECT (SELECT count(*) FROM t AT (VERSION => 1)), count(*) AS now FROM t"
    assert (rows(db, counts), db.sql(counts).columns) == ([(50000, 49998)], ["column0", "now"])
    assert rows(db, "SELECT count(*) FROM t AT (TIMESTAMP => now() + INTERVAL 1 DAY)") == [(49998,)]
    assert [row[0] for row in db.sql("DESCRIBE FROM t AT (VERSION => 1)")] == ["id", "a"]
    db.sql("""MERGE INTO t USING t o AT (VERSION => 1) USING (id)
              WHEN NOT MATCHED THEN INSERT (id, b) VALUES (id, o.a)""")
    assert rows(db, "SELECT id, b FROM t WHERE id IN (0, 5)") == [(0, 0), (5, 39595)]


def test_changes_lists_inserted_and_deleted_rows(db):
    assert rows(db, "FROM changes('t', 2, 3)") == [
        (0, -1, "insert"), (0, 0, "delete"), (1, -1, "insert"), (1, 7919, "delete"),
    ]  # fmt: skip
    db.sql("ALTER TABLE t ADD c INT DEFAULT 9; OPTIMIZE")
    assert rows(db, "SELECT id, c, c._change FROM changes(?, 2) c", ["main.t"]) == [
        (0, 9, "delete"), (1, 9, "delete"), (1, 9, "insert"), (5, 9, "delete"),
    ]  # fmt: skip
    assert rows(db, "FROM changes('t', 4, 4)") == rows(db, "FROM changes('t', 4)") == []
    assert rows(db, "SELECT count(*) FROM changes('t', 0, 4) WHERE _change = 'insert'") == [
        (49998,)
    ]
    db.sql("CREATE OR REPLACE TABLE t AS SELECT 'x' AS s, 1 AS id")
    assert rows(db, "SELECT _change, s, count(a) FROM changes('t', 4) GROUP BY ALL") == [
        ("delete", None, 49998), ("insert", "x", 0),
    ]  # fmt: skip


def test_changes_across_a_change_of_type_alter_no_value(db):
    db.sql("ALTER TABLE t ALTER a TYPE INT")
    assert len(rows(db, "FROM changes('t', 4) WHERE id = 1")) == 2
    db.sql("ALTER TABLE t ALTER a TYPE DOUBLE")
    with pytest.raises(skipstone.NotSupportedError, match="BIGINT to DOUBLE"):
        db.sql("FROM changes('t', 4)")


def test_a_clone_shares_files_and_nothing_else(db, parquet_files):
    before = parquet_files()
    db.sql("CREATE TABLE now CLONE t; CREATE TABLE first CLONE t AT (VERSION => ?)", [2])
    assert parquet_files() == before
    db.sql("DELETE FROM now WHERE id = 1; INSERT INTO first VALUES (1, 0); DROP TABLE t")
    db.sql("VACUUM RETAIN 0 SECONDS")
    assert parquet_files() == before
    assert rows(db, "FROM now WHERE id < 3") == [(2, 15838)]
    result = db.sql("SELECT id FROM first WHERE a = 0")
    assert (result.fetchall(), result.scans[0].source) == ([(0,), (1,)], "by_a")
    db.sql("CREATE OR REPLACE TABLE now CLONE first; DROP TABLE first; VACUUM RETAIN 0 SECONDS")
    assert rows(db, "SELECT count(*) FROM now") == [(50001,)]
    assert db.check() == []


def test_restore(db, parquet_files):
    expected = rows(db, "FROM t AT (VERSION => 3)")
    db.sql("CREATE OR REPLACE TABLE t AS SELECT 1 AS z, 2 AS a; CREATE INDEX by_z ON t (z)")
    before = parquet_files()
    db.sql("RESTORE TABLE t TO VERSION 3")
    assert (rows(db, "FROM t"), parquet_files()) == (expected, before)
    assert [row[0] for row in db.sql("SHOW INDEX ON t")] == ["by_a"]
    db.sql("CREATE INDEX by_id ON t (id DESC); RESTORE t TO VERSION AS OF ?", [1])
    db.sql("ALTER TABLE t ADD z INT; INSERT INTO t VALUES (-1, 0, 5); VACUUM RETAIN 0 SECONDS")
    result = db.sql("FROM t WHERE a = 0")
    assert result.fetchall() == [(0, 0, None), (-1, 0, 5)]
    assert min(row[-1] for row in db.sql("SHOW INDEX ON t")) > 0.999
    assert db.check() == []


def test_undrop(db):
    expected = rows(db, "FROM t")
    db.sql("DROP TABLE t; CREATE TABLE t AS SELECT 1 AS later; DROP TABLE t")
    assert db.sql("SHOW HISTORY FOR t").fetchone()[2:] == ("DROP TABLE", "t", 0, 1)
    db.sql("UNDROP TABLE t; ALTER TABLE t RENAME TO later; UNDROP TABLE t")
    assert (rows(db, "FROM t"), rows(db, "FROM later")) == (expected, [(1,)])
    assert db.sql("FROM t WHERE a = 5").scans[0].source == "by_a"
    db.sql("BEGIN; INSERT INTO later VALUES (2); DROP TABLE later; UNDROP TABLE later; COMMIT")
    assert rows(db, "FROM later") == [(1,), (2,)]
    db.sql("DROP TABLE t; VACUUM t RETAIN 0 SECONDS")
    with pytest.raises(ProgrammingError, match="VACUUM has removed"):
        db.sql("UNDROP TABLE t")


def test_vacuum_keeps_what_retention_keeps(db, parquet_files, monkeypatch):
    db.sql("CREATE TABLE u WITH (retention = '30 days') AS FROM t; DROP INDEX by_a; OPTIMIZE")
    db.sql("TRUNCATE u")
    before = parquet_files()
    assert rows(db, "VACUUM") == []
    later = time.time_ns() + 8 * 86400 * 10**9
    monkeypatch.setattr(time, "time_ns", lambda: later)
    db.sql("DELETE FROM t WHERE id = 9")
    listed = rows(db, "VACUUM DRY RUN")
    assert (parquet_files(), len(rows(db, "FROM t AT (VERSION => 1)"))) == (before, 50000)
    assert rows(db, "VACUUM") == listed
    kept = {row[3] for row in db.sql("SHOW FILES FROM t")}
    assert {path for path, _ in listed} == before - parquet_files()
    assert len(parquet_files()) == len(kept) + 1
    assert len(rows(db, "FROM u AT (VERSION => 5)")) == 49998
    assert len(rows(db, f"FROM t AT (VERSION => {db.version - 1})")) == 49998
    for sql in ("FROM t AT (VERSION => 1)", "RESTORE t TO VERSION 4", "FROM changes('t', 2)"):
        with pytest.raises(ProgrammingError, match="VACUUM has removed"):
            db.sql(sql)


@pytest.mark.plain_folder
def test_vacuum_frees_the_catalog(db, lake, parquet_files):
    with skipstone.connect(lake) as idle:
        idle.sql("FROM t")
        for i in range(1000):
            db.sql("INSERT INTO t VALUES (?, 0)", [i])
        db.sql("CREATE VIEW v AS FROM t; DROP VIEW v; OPTIMIZE; VACUUM RETAIN 0 SECONDS")
        assert rows(idle, "SELECT count(*) FROM t") == [(50998,)]
    catalog_files = {*lake.glob("skipstone.db*")} - {lake / "skipstone.db-reserve"}
    assert sum(path.stat().st_size for path in catalog_files) < 350_000
    db.sql("DROP TABLE t; VACUUM RETAIN 0 SECONDS")
    with closing(sqlite3.connect(lake / "skipstone.db")) as catalog:
        names = catalog.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        filled = [name for (name,) in names if catalog.execute(f"SELECT 1 FROM {name}").fetchall()]
    assert (set(filled) - {"usage"}, parquet_files()) == ({"lake", "commits"}, set())


@pytest.mark.plain_folder
def test_vacuum_takes_only_its_own_old_leftovers(db, lake):
    old, fresh, unrelated = (lake / "data" / name for name in ("a" * 32, "b" * 32, "notes"))
    for folder in (old, fresh, unrelated):
        folder.mkdir()
        (folder / "0.parquet").write_text("left")
    for path in (old, unrelated, *(lake / "data").glob("*/*"), *(lake / "data").iterdir()):
        if fresh not in path.parents:
            os.utime(path, (0, 0))
    assert rows(db, "VACUUM RETAIN 0 SECONDS") == [(str(old / "0.parquet"), 4)]
    assert (old.exists(), fresh.exists(), unrelated.exists(), db.check()) == (False, True, True, [])


@pytest.mark.parametrize("query", ["SELECT sum(a) FROM t", "FROM t WHERE a = 7", "SUMMARIZE t"])
@pytest.mark.parametrize("warm", [True, False])
@pytest.mark.plain_folder
def test_a_query_whose_version_is_vacuumed_fails_clearly(db, lake, query, warm):
    with skipstone.connect(lake) as reader:
        reader.sql(f"BEGIN; {query if warm else ''}")
        db.sql("OPTIMIZE; VACUUM RETAIN 0 SECONDS")
        with pytest.raises(ConflictError, match="VACUUM"):
            reader.sql(query)


@pytest.mark.plain_folder
def test_a_stream_whose_version_is_vacuumed_does_not_just_end(db):
    db.sql("CREATE TABLE wide WITH (file_rows = 100000) AS FROM range(3000000) r(i)")
    db.sql("SET threads = 1")
    result = db.sql("SELECT repeat('x', 100) || i FROM wide")
    db.sql("DROP TABLE wide; VACUUM RETAIN 0 SECONDS")
    with pytest.raises(ConflictError, match="VACUUM"):
        result.to_arrow_table()
