"""Threads and processes share a lake, and a commit is atomic and durable."""

import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import skipstone
from skipstone.catalog.catalog import Catalog
from skipstone.engine.link import Link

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


def test_a_killed_writer_loses_no_acknowledged_commit(lake):
    rng = random.Random(0)
    acknowledged = set()
    for number in range(4):
        writer = start_writer(lake, number, 10_000)
        first = writer.stdout.readline()
        time.sleep(rng.random() * 0.3)
        writer.kill()
        printed = first + writer.stdout.read()
        writer.communicate()
        acknowledged |= {(number, int(batch), 10) for batch in printed.split()}
    with skipstone.connect(lake) as db:
        stored = db.sql(BATCHES).fetchall()
        assert acknowledged <= set(stored)
        assert {count for _, _, count in stored} == {10}
        assert db.sql(f"OPTIMIZE; SET use_indexes = 'always'; {BATCHES}").fetchall() == stored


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


def test_a_table_that_appears_during_a_query_is_not_read_as_empty(db, monkeypatch):
    columns = Link.columns

    def create_first(link, *arguments):
        monkeypatch.setattr(Link, "columns", columns)
        db.sql("CREATE TABLE t AS FROM range(5); SHOW TABLES")
        return columns(link, *arguments)

    monkeypatch.setattr(Link, "columns", create_first)
    assert db.sql("SELECT count(*) FROM t").fetchall() == [(5,)]


def before_next_commit(monkeypatch, action):
    commit = Catalog.commit

    def interposed(catalog, decide):
        monkeypatch.setattr(Catalog, "commit", commit)
        action()
        return commit(catalog, decide)

    monkeypatch.setattr(Catalog, "commit", interposed)


def test_a_write_to_a_table_that_was_replaced_meanwhile_conflicts(db, lake, monkeypatch):
    db.sql("CREATE TABLE t (a INT)")
    before_next_commit(monkeypatch, lambda: db.sql("CREATE OR REPLACE TABLE t (a INT)"))
    with pytest.raises(skipstone.ConflictError):
        db.sql("INSERT INTO t VALUES (1)")
    assert db.sql("FROM t").fetchall() == []
    assert list((lake / "data").iterdir()) == []


@pytest.mark.parametrize("slow", ["CREATE INDEX j ON t (a)", "ALTER INDEX i REBUILD", "OPTIMIZE"])
@pytest.mark.parametrize("meanwhile", ["INSERT INTO t VALUES (0); OPTIMIZE", "DROP INDEX i"])
def test_maintenance_that_is_overtaken_changes_no_answer(db, monkeypatch, slow, meanwhile):
    db.sql("CREATE TABLE t AS SELECT 1 AS a; CREATE INDEX i ON t (a); INSERT INTO t VALUES (2)")
    before_next_commit(monkeypatch, lambda: db.sql(meanwhile))
    if "REBUILD" in slow and "DROP" in meanwhile:
        with pytest.raises(skipstone.ConflictError):
            db.sql(slow)
    else:
        db.sql(slow)
    expected = [(0,), (1,), (2,)]["DROP" in meanwhile :]
    for mode in ("false", "'always'"):
        assert db.sql(f"SET use_indexes = {mode}; FROM t ORDER BY a").fetchall() == expected


def test_files_and_their_folders_are_synced_before_the_commit(db, lake, monkeypatch):
    synced, at_commit, fsync = set(), set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (synced.add(os.fstat(fd).st_ino), fsync(fd)))
    before_next_commit(monkeypatch, lambda: at_commit.update(synced))
    db.sql("CREATE TABLE t WITH (file_rows = 2) AS FROM range(5)")
    files = [Path(row[3]) for row in db.sql("SHOW FILES FROM t")]
    needed = [*files, files[0].parent, lake / "data", lake]
    assert len(files) == 3
    assert {path.stat().st_ino for path in needed} <= at_commit


def test_a_lake_can_be_moved(db, lake, tmp_path):
    db.sql("CREATE TABLE t AS SELECT 1 AS a")
    db.close()
    with skipstone.connect(lake.rename(tmp_path / "moved")) as moved:
        assert (moved.version, moved.sql("FROM t").fetchall()) == (1, [(1,)])
