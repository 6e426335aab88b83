"""Threads and processes share a lake, and a commit is atomic and durable."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pytest

import skipstone
from skipstone.catalog.catalog import Catalog
from skipstone.write.transaction import Transaction

WRITER = """
import sys, skipstone
lake, writer, batches = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
db = skipstone.connect(lake)
db.sql("CREATE TABLE IF NOT EXISTS t (writer INT, batch INT, n INT)")
db.sql("CREATE INDEX IF NOT EXISTS by_n ON t (n)")
for batch in range(batches):
    db.sql("INSERT INTO t SELECT ?, ?, n FROM range(10) r(n)", [writer, batch])
    print(batch, flush=True)
"""
BATCHES = "SELECT writer, batch, count(*) FROM t GROUP BY ALL ORDER BY ALL"


def start_writer(lake, writer, batches):
    command = [sys.executable, "-c", WRITER, str(lake), str(writer), str(batches)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


@pytest.mark.plain_folder
def test_processes_create_append_and_read_at_once(lake):
    writers = [start_writer(lake, writer, 20) for writer in range(3)]
    writers[0].stdout.readline()
    with skipstone.connect(lake) as db:
        db.sql("SET use_indexes = 'always'")
        seen = 0
        while any(writer.poll() is None for writer in writers):
            batches = db.sql(BATCHES).fetchall()
            assert len(batches) >= seen
            assert {count for _, _, count in batches} == {10}
            seen = len(batches)
            time.sleep(0.02)
        assert [(writer.communicate(), writer.returncode)[1] for writer in writers] == [0, 0, 0]
        expected = [(writer, batch, 10) for writer in range(3) for batch in range(20)]
        assert db.sql(BATCHES).fetchall() == expected
        assert db.sql(f"SET use_indexes = false; {BATCHES}").fetchall() == expected


def test_threads_share_a_connection(db):
    db.sql("CREATE TEMP TABLE one AS SELECT 1 AS one")

    def work(writer):
        for batch in range(8):
            db.write("t", [{"writer": writer, "batch": batch, "n": n} for n in range(10)])
            db.sql("CREATE INDEX IF NOT EXISTS by_n ON t (n)")
            db.sql(f"CREATE OR REPLACE VIEW v{writer} AS FROM t")
            for source in ("t", f"v{writer}", "t, one", "query_table('t')"):
                count = db.sql(f"SELECT count(*) FROM {source} WHERE writer = ?", [writer])
                assert count.fetchall() == [(10 * (batch + 1),)]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert len(db.sql(BATCHES).fetchall()) == 32


def test_a_table_that_comes_and_goes_is_never_read_as_empty(db):
    def churn():
        for _ in range(60):
            db.sql("CREATE TABLE t AS FROM range(5); SHOW TABLES; DROP TABLE t; SHOW TABLES")

    counts = set()
    with ThreadPoolExecutor(1) as pool:
        churning = pool.submit(churn)
        while not churning.done():
            with suppress(skipstone.ProgrammingError):
                counts.add(db.sql("SELECT count(*) FROM t").fetchone())
        churning.result()
    assert counts == {(5,)}


def before_next_commit(monkeypatch, action):
    commit = Catalog.commit

    def interposed(catalog, decide):
        monkeypatch.setattr(Catalog, "commit", commit)
        action()
        return commit(catalog, decide)

    monkeypatch.setattr(Catalog, "commit", interposed)


def test_a_write_to_a_table_that_was_replaced_meanwhile_runs_again(db, parquet_files, monkeypatch):
    db.sql("CREATE TABLE t (a INT)")
    before_next_commit(monkeypatch, lambda: db.sql("CREATE OR REPLACE TABLE t (a VARCHAR)"))
    db.sql("INSERT INTO t FROM range(5000)")
    assert db.sql("SELECT max(a), count(*) FROM t").fetchall() == [("999", 5000)]
    assert len(parquet_files()) == 1


@pytest.mark.parametrize(
    "sql",
    [
        "CREATE INDEX IF NOT EXISTS i ON t (a)",
        "CREATE MATERIALIZED VIEW IF NOT EXISTS m AS SELECT a, count(*) AS n FROM t GROUP BY a",
        "CREATE TABLE IF NOT EXISTS c CLONE t",
    ],
)
def test_if_not_exists_holds_when_another_writer_commits_first(db, monkeypatch, sql):
    db.sql("CREATE TABLE t (a INT); INSERT INTO t VALUES (1); INSERT INTO t VALUES (2)")
    before_next_commit(monkeypatch, lambda: db.sql(sql))
    db.sql(sql)
    assert sum(row[2].startswith(("CREATE", "CLONE")) for row in db.sql("SHOW HISTORY")) == 2


def test_a_stream_is_not_read_twice(db, monkeypatch):
    db.sql("CREATE TABLE t (a BIGINT)")
    before_next_commit(monkeypatch, lambda: db.sql("ALTER TABLE t ADD COLUMN b INT"))
    with pytest.raises(skipstone.ConflictError):
        db.write("t", pa.table({"a": [1]}).to_reader())
    assert db.sql("FROM t").fetchall() == []


def test_a_statement_that_keeps_conflicting_takes_the_lock(db, lake, monkeypatch):
    db.sql("CREATE TABLE t AS SELECT 0 AS n")
    commit, other_writes = Transaction.commit, []

    def overtaken(transaction):
        monkeypatch.setattr(Transaction, "commit", commit)
        other_writes.append(db.sql("UPDATE t SET n = n + 1"))
        monkeypatch.setattr(Transaction, "commit", overtaken)
        return commit(transaction)

    monkeypatch.setattr(Transaction, "commit", overtaken)
    db.sql("UPDATE t SET n = n + 100")
    monkeypatch.undo()
    assert other_writes
    assert db.sql("FROM t").fetchall() == [(100 + len(other_writes),)]


def test_threads_update_one_row_without_a_lost_update(db):
    db.sql("CREATE TABLE t AS SELECT 0 AS n")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(db.sql, ["UPDATE t SET n = n + 1"] * 80))
    assert db.sql("FROM t").fetchall() == [(80,)]


@pytest.mark.parametrize("slow", ["CREATE INDEX j ON t (a)", "ALTER INDEX i REBUILD", "OPTIMIZE"])
@pytest.mark.parametrize("meanwhile", ["INSERT INTO t VALUES (0); OPTIMIZE", "DROP INDEX i"])
def test_maintenance_that_is_overtaken_changes_no_answer(db, monkeypatch, slow, meanwhile):
    db.sql("CREATE TABLE t AS SELECT 1 AS a; CREATE INDEX i ON t (a); INSERT INTO t VALUES (2)")
    before_next_commit(monkeypatch, lambda: db.sql(meanwhile))
    if "REBUILD" in slow and "DROP" in meanwhile:
        with pytest.raises(skipstone.ProgrammingError, match="does not exist"):
            db.sql(slow)
    else:
        db.sql(slow)
    expected = [(0,), (1,), (2,)]["DROP" in meanwhile :]
    for mode in ("false", "'always'"):
        assert db.sql(f"SET use_indexes = {mode}; FROM t ORDER BY a").fetchall() == expected


@pytest.mark.plain_folder
def test_files_and_their_folders_are_synced_before_the_commit(db, lake, monkeypatch):
    synced, at_commit, fsync = set(), set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (synced.add(os.fstat(fd).st_ino), fsync(fd)))
    before_next_commit(monkeypatch, lambda: at_commit.update(synced))
    db.sql("CREATE TABLE t WITH (file_rows = 2) AS FROM range(5)")
    files = [Path(row[3]) for row in db.sql("SHOW FILES FROM t")]
    needed = [*files, files[0].parent, lake / "data", lake]
    assert len(files) == 3
    assert {path.stat().st_ino for path in needed} <= at_commit


@pytest.mark.plain_folder
def test_a_lake_can_be_moved(db, lake, tmp_path):
    db.sql("CREATE TABLE t AS SELECT 1 AS a")
    db.close()
    with skipstone.connect(lake.rename(tmp_path / "moved")) as moved:
        assert (moved.version, moved.sql("FROM t").fetchall()) == (1, [(1,)])
