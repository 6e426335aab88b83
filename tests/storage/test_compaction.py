"""Writers and the compaction job keep the number of sorted runs low, also when concurrent."""

import re
import subprocess
import sys
import threading
import time

import pytest

from skipstone.catalog.admin import leases
from skipstone.maintain.compaction import policy

COUNTERS = """
    CREATE TABLE t (k INT PRIMARY KEY, n INT, p INT) {} WITH (merge_engine = 'aggregation',
        'fields.n.aggregate-function' = 'sum', file_rows = 5000, write_only = {});
    CREATE INDEX by_n ON t (n)
"""
COUNT = "INSERT INTO t SELECT i, 1, i % 2 FROM range({}) r(i)"
WRITER = f"""
import sys, skipstone
with skipstone.connect(sys.argv[1], threads=1) as db:
    for _ in range(8):
        db.sql({COUNT.format(3000)!r})
        db.write("u", [{{"k": k, "who": sys.argv[2]}} for k in range(50)], mode="upsert")
        db.sql("INSERT OR IGNORE INTO u VALUES (0, 'nobody')")
        db.sql("INSERT INTO u VALUES (-1, '') ON CONFLICT DO UPDATE SET who = who || 'x'")
"""


def layouts(db):
    return {
        row["layout"]: row for row in db.sql("SHOW LAYOUTS FROM t").to_arrow_table().to_pylist()
    }


def job(lake, *options):
    command = [sys.executable, "-m", "skipstone", "compact", lake, *options]
    command = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", *command]  # as after & in a script
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


@pytest.mark.plain_folder
def test_writers_keep_the_runs_few_and_apart(db):
    db.sql("CREATE TABLE t (k BIGINT PRIMARY KEY, n INT) WITH (file_rows = 4096)")
    db.sql("CREATE INDEX by_n ON t (n)")
    for turn in range(16):
        db.sql(f"INSERT OR REPLACE INTO t SELECT hash(i, {turn}) % 50000, i FROM range(5000) r(i)")
        assert all(each["runs"] <= 5 for each in layouts(db).values())
    own, [(live,)] = layouts(db)["t"], db.sql("SELECT count(*) FROM t").fetchall()
    assert own["rows"] - own["dead_rows"] == live and own["pending_rows"] == 0
    assert sum(map(int, own["run_rows"].split(", "))) == own["rows"]
    assert 1.5 < own["write_amplification"] < 4
    ends = {}
    for _, cube, _, path, *_ in (row for row in db.sql("SHOW FILES FROM t") if row[0] == "t"):
        ends.setdefault(cube, []).extend(
            db.sql("SELECT min(k), max(k) FROM read_parquet(?)", [path]).fetchone()
        )
    assert max(map(len, ends.values())) > 2 and all(each == sorted(each) for each in ends.values())


def test_a_write_stalls_when_runs_pile_up(db, lake, monkeypatch):
    """With no budget a writer merges nothing, until the runs pile up. It then waits its turn."""
    monkeypatch.setattr(policy, "writer_budget", lambda *_: policy.CompactionBudget(max_rows=0))
    db.sql(
        "CREATE TABLE t (k INT PRIMARY KEY) WITH (file_rows = 100); CREATE INDEX by_k ON t (k DESC)"
    )
    writes = (f"INSERT INTO t SELECT i * 99 + {turn} FROM range(100) r(i)" for turn in range(99))
    for _ in range(policy.THRESHOLDS.stall_at - 1):
        db.sql(next(writes))
    assert layouts(db)["t"]["runs"] == policy.THRESHOLDS.stall_at - 1
    state = db._backend.connection_state
    [table] = state.lake.catalog.snapshot().definitions.tables
    writer = threading.Thread(target=db.sql, args=[next(writes)])
    with leases.lease(state.lake.catalog.database, table.id):
        writer.start()
        writer.join(0.5)
        assert writer.is_alive()
    writer.join()
    assert [(each["runs"], each["pending_rows"]) for each in layouts(db).values()] == [(1, 0)] * 2


def test_runs_that_share_no_key_are_no_burden(db, monkeypatch):
    monkeypatch.setattr(policy, "writer_budget", lambda *_: policy.CompactionBudget(max_rows=0))
    db.sql("CREATE TABLE t (k INT PRIMARY KEY) WITH (file_rows = 100)")
    for turn in range(policy.THRESHOLDS.stall_at + 1):
        db.sql(f"INSERT INTO t FROM range({turn * 100}, {turn * 100 + 100})")
    assert layouts(db)["t"]["write_amplification"] == 1


@pytest.mark.plain_folder
def test_the_job_does_what_it_is_given_and_says_why(db, lake):
    db.sql("CREATE SCHEMA s; USE s; " + COUNTERS.format("PARTITIONED BY (p)", "true"))
    db.sql("CREATE TABLE main.t CLONE t")
    for turn in range(3):
        for schema in ("s", "main"):
            db.sql(f"INSERT INTO {schema}.t SELECT i, 1, i % 2 FROM range({turn}, 99, 3) r(i)")
        db.sql("CHECKPOINT")
    assert (layouts(db)["t"]["cubes"], layouts(db)["by_n"]["pending_rows"]) == (6, 99)

    def log(*options):
        with job(lake, *options) as process:
            text = process.stderr.read()
        assert process.returncode == 0
        return re.sub(r"(?m)^[-0-9]+ [:0-9]+ | \([.0-9]+ s\)", "", text).splitlines()

    assert log("--database", "s", "--table", "t", "--partition", "p=1") == [
        "s.t, index by_n: extended the copy, since it lacked 99 rows",
        "s.t: merged 3 runs of p=1 with 49 rows into one with 49, since they were small, or of "
        "similar size",
    ]
    assert [line.split(" with")[0] for line in log("--database", "s")] == [
        "s.t: merged 3 runs of p=0"
    ]
    assert db.compact(database="s") == 0 and db.compact("main.t", strategy="full") == 2
    assert db.check() == []


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--table", "tt"], 1, 'Did you mean "t"'),
        (["--database", "nowhere"], 1, "does not exist"),
        (["--table", "t", "--partition", "p=1"], 1, "not partitioned"),
        (["--table", "t", "--partition", "p"], 2, "k=v"),
        (["--partition", "p=1"], 2, "needs --table"),
    ],
)
@pytest.mark.plain_folder
def test_wrong_options(db, lake, options, status, message):
    db.sql("CREATE TABLE t (p INT)")
    with job(lake, *options) as process:
        assert message in process.stderr.read()
    assert process.returncode == status


def test_the_job_creates_no_lake(lake):
    with job(lake) as process:
        assert "no lake" in process.stderr.read()
    assert process.returncode == 1 and not lake.exists()


@pytest.mark.thorough
def test_four_writers_of_the_same_keys_beside_two_jobs_of_which_one_is_killed(db, lake):
    db.sql(COUNTERS.format("", "true") + "; CREATE TABLE u (k INT PRIMARY KEY, who VARCHAR)")
    options = "--watch", "--interval", "0.02", "--strategy", "eager", "--threads", "1"
    with job(lake, *options) as doomed, job(lake, *options, "--table", "t") as survivor:
        try:
            writers = [
                subprocess.Popen([sys.executable, "-c", WRITER, lake, who]) for who in "abcd"
            ]
            assert "since" in doomed.stderr.readline()
            doomed.kill()
            assert [writer.wait() for writer in writers] == [0] * 4
            deadline = time.monotonic() + 60
            while any(each["runs"] > 1 or each["pending_rows"] for each in layouts(db).values()):
                assert time.monotonic() < deadline
                time.sleep(0.1)
        finally:
            doomed.kill()
            survivor.terminate()
        assert survivor.stderr.read().endswith("Stopped.\n")
    assert survivor.returncode == 0
    assert db.sql("SELECT n, count(*) FROM t GROUP BY n").fetchall() == [(32, 3000)]
    assert db.sql("SELECT count(*), count(DISTINCT who) FROM u WHERE k >= 0").fetchall() == [
        (50, 1)
    ]
    assert db.sql("SELECT who FROM u WHERE k = -1").fetchall() == [("x" * 31,)]
    assert db.check() == []


def test_a_lease_lasts_as_long_as_its_holder(db, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.6)
    database = db._backend.connection_state.lake.catalog.database
    with leases.lease(database, "work"), leases.lease(database, "work", timeout=1) as granted:
        assert not granted
    monkeypatch.setattr(leases, "_renew", lambda *_: None)
    with leases.lease(database, "work"), leases.lease(database, "work", timeout=60) as granted:
        assert granted
