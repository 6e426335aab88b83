"""Kills, Ctrl-C and losses of power lose no acknowledged commit, and show no part of another."""

import itertools
import os
import random
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import bank_writer
import pytest
from bank_harness import audit, bank_writers

import skipstone
from skipstone.catalog.db.sqlite.locks import CatalogLocks
from skipstone.engine import private_api

KILLS = int(os.environ.get("SKIPSTONE_KILLS", "15"))


def test_four_writers_and_many_kills(db, lake):
    bank_writer.open_bank(db)
    rng = random.Random(0)
    with bank_writers(lake) as writers:
        for _ in range(4):
            writers.start()
        for kill in range(KILLS):
            writers.read_until("done")
            time.sleep(rng.random() * 0.1)
            writers.kill(rng.choice(writers.pids))
            writers.start()
            if kill % 10 == 0:
                audit(db, writers.acknowledged)
    assert len(writers.acknowledged) >= KILLS
    audit(db, writers.acknowledged)
    db.sql("SET use_indexes = 'always'")
    audit(db)
    assert db.check() == []


def rebuild(shadow, inode, path):
    """Rebuild at `path` what a disk would hold that had stored only what was synced."""
    path.mkdir()
    listing = shadow / f"folder-{inode}"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        kind, child, name = line.split(" ", 2)
        if kind == "file":
            synced = shadow / f"file-{child}"
            (path / name).write_bytes(synced.read_bytes() if synced.exists() else b"")
        elif name not in (".", ".."):
            rebuild(shadow, child, path / name)


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")
@pytest.mark.thorough
def test_losing_all_that_was_not_synced(tmp_path):
    source, library = Path(__file__).parents[1] / "support/power_loss.c", tmp_path / "power_loss.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    rng = random.Random(0)
    for round_ in range(5):
        disk, shadow, after = (tmp_path / f"{name}{round_}" for name in ("disk", "shadow", "after"))
        disk.mkdir()
        shadow.mkdir()
        environment = {"LD_PRELOAD": str(library), "SHADOW": str(shadow)}
        opening = (
            "import sys, skipstone, bank_writer;"
            "bank_writer.open_bank(skipstone.connect(sys.argv[1]))"
        )
        subprocess.run(
            [sys.executable, "-c", opening, disk / "lake"],
            env=os.environ | environment,
            cwd=source.parent,
            check=True,
        )
        with bank_writers(disk / "lake", **environment) as writers:
            writers.start()
            for _ in range(rng.randint(10, 60)):
                writers.read_until("done")
            time.sleep(rng.random() * 0.02)
        rebuild(shadow, disk.stat().st_ino, after)
        with skipstone.connect(after / "lake") as db:
            audit(db, writers.acknowledged)
            assert db.check() == []


@contextmanager
def interrupted_at(call):
    """Raise Ctrl-C at the nth call of any function of Skipstone's."""
    calls, package = 0, os.path.dirname(skipstone.__file__)

    def count(frame, event, _):
        nonlocal calls
        # Python prints, and does not raise, what interrupts the closing of a generator.
        is_generator = frame.f_code.co_flags & 0x20
        if frame.f_code.co_filename.startswith(package) and not is_generator:
            calls += 1
            if calls == call:
                raise KeyboardInterrupt

    sys.settrace(count)
    try:
        with suppress(KeyboardInterrupt):
            yield lambda: calls >= call
    finally:
        sys.settrace(None)


@pytest.mark.parametrize(
    "sql",
    ["INSERT INTO t VALUES (0, 1)", "UPDATE t SET n = n + 1", "INSERT INTO t FROM t LIMIT 3"],
)
@pytest.mark.thorough
def test_ctrl_c_at_any_point(db, lake, sql):
    db.sql("CREATE TABLE t WITH (file_rows = 3) AS SELECT i, 1 AS n FROM range(3) r(i)")
    db.sql("CREATE INDEX i ON t (i); CREATE TABLE model CLONE t")
    totals = "SELECT count(*), sum(n) FROM "
    before = db.sql(totals + "t").fetchall()
    after = db.sql(f"{sql}; {totals} t").fetchall()
    with skipstone.connect(lake) as other:
        for call in range(1, 10_000, 3 if "VALUES" in sql else 23):
            other.sql("CREATE OR REPLACE TABLE t CLONE model")
            with interrupted_at(call) as has_come:
                db.sql(sql)
            if not has_come():
                break
            assert db.sql(totals + "t").fetchall() in (before, after)
    assert call > 50
    assert db.check() == []


def test_ctrl_c_as_a_commit_ends_leaves_no_lock(db, lake, monkeypatch):
    """Also while its traceback is kept, as at Python's prompt."""
    db.sql("CREATE TABLE t (n INT)")
    end = CatalogLocks.end_transaction

    def interrupted(locks):
        if locks.in_transaction and locks._transaction_lock[0] is locks._database:
            monkeypatch.setattr(CatalogLocks, "end_transaction", end)
            raise KeyboardInterrupt
        end(locks)

    monkeypatch.setattr(CatalogLocks, "end_transaction", interrupted)
    with pytest.raises(KeyboardInterrupt) as kept:
        db.sql("INSERT INTO t VALUES (1)")
    with skipstone.connect(lake) as other:
        assert other.sql("INSERT INTO t VALUES (2); FROM t").fetchall() == [(1,), (2,)] and kept


@pytest.mark.parametrize(
    "sql",
    [
        "BEGIN; INSERT INTO mine SELECT now(); SELECT now() FROM t; ROLLBACK",
        "DROP TABLE IF EXISTS u; CREATE TABLE u CLONE t; SUMMARIZE u",
    ],
)
def test_a_connection_is_usable_after_ctrl_c(db, monkeypatch, sql):
    """It comes just before, or just after, each statement that DuckDB runs."""
    db.sql("CREATE TABLE t AS SELECT 1 AS a; CREATE TEMP TABLE mine (seen TIMESTAMPTZ)")
    submit, left = private_api.submit, 0

    def interrupted(*arguments):
        nonlocal left
        if (left := left - 1) == 0:
            raise KeyboardInterrupt
        result = submit(*arguments)
        if (left := left - 1) == 0:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(private_api, "submit", interrupted)
    for point in itertools.count(1):
        left = point
        with suppress(KeyboardInterrupt):
            db.sql(sql)
        if left > 0:
            break
        db.rollback()
        for clock in ("SELECT now()", "SELECT now(), count(*) FROM mine"):
            assert db.sql(clock).fetchone()[0] < db.sql(clock).fetchone()[0]
        assert db.sql("FROM mine").fetchall() == []
        assert {name for (name,) in db.sql("SHOW TABLES")} - {"u"} == {"t", "mine"}
    assert point > 10
