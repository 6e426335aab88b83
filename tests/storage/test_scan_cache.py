"""The scan cache changes no answer, stays within its limits, and may be damaged at any time."""

import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from eager_cache import fill_eagerly
from oracle import Twins

import skipstone

pytestmark = pytest.mark.plain_folder

ROWS = "SELECT i AS id, i % 7 AS k, md5(i::TEXT) AS s FROM range(60000) r(i)"
TOTALS = "SELECT k, count(*), sum(id), max(s) FROM t GROUP BY k"


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache" / "skipstone"


@pytest.fixture
def twins(db):
    twins = Twins(db)
    db.sql(f"CREATE TABLE t WITH (file_rows = 8192) AS {ROWS}; CACHE TABLE t")
    twins.duck.execute(f"CREATE TABLE t AS {ROWS}")
    return twins


def cached_rows(db, sql):
    report = db.sql(f"EXPLAIN {sql}").fetchall()[0][1].replace(",", "")
    return sum(map(int, re.findall(r"(\d+) rows come from the scan cache", report)))


def files_in(cache):
    return [path for path in cache.glob("scans/*/*/*") if path.is_file()]


def test_scans_read_the_cache_and_still_skip(twins):
    db = twins.db
    twins.check("FROM t", ordered=True)
    assert cached_rows(db, TOTALS) == 60_000
    twins.check(near := "FROM t WHERE id + 1 BETWEEN 9000 AND 9100 AND k < 5")
    assert 0 < cached_rows(db, near) <= 8192
    twins.check("SELECT count(*), min(id), max(id) FROM t WHERE id > 100")
    twins.check("FROM t ORDER BY id DESC LIMIT 3 OFFSET 9000", ordered=True)
    assert db.sql("SHOW STORAGE").fetchone()[4] > 1_000_000
    assert "cache" not in str(db.sql("SELECT database_name FROM duckdb_databases()").fetchall())
    assert db.sql("SELECT table_name FROM information_schema.tables").fetchall() == [("t",)]


@pytest.mark.parametrize("deleted", ["id = 59999", "id % 5 = 4", "id > 8000"])
def test_writes_after_a_fill(twins, deleted):
    db, before = twins.db, twins.db.version
    db.sql("ALTER TABLE t SET (write_only = true)")
    twins.run(f"DELETE FROM t WHERE {deleted}")
    twins.run("INSERT INTO t SELECT -i, 1, 'new' FROM range(9000) r(i)")
    twins.run("INSERT INTO t VALUES (-9999, 2, 'logged')")
    for _ in ("filtered in the query", "marked in the cache"):
        twins.check("FROM t", ordered=True)
        twins.check("SELECT nullif(id, 3) AS n FROM t ORDER BY n DESC LIMIT 1")
        twins.check("SELECT max(id) FROM t")
        assert cached_rows(db, TOTALS) >= 60_000
        assert len(db.sql(f"SELECT k FROM t AT (VERSION => {before})").fetchall()) == 60_000
        db.sql("CACHE TABLE t")
    db.sql(f"RESTORE TABLE t TO VERSION {before}")
    assert db.sql("SELECT count(s) FROM t WHERE k >= 0").fetchone() == (60_000,)


def test_logged_rows_beside_a_cached_scan_follow_each_write(twins, monkeypatch):
    monkeypatch.setattr("skipstone.table.scan_cache.log_tables._LEAST_CACHED_ROWS", 1)
    for write in (
        "INSERT INTO t VALUES (-1, 1, 'a'), (-2, 9, 'zz'), (-3, NULL, NULL)",
        "DELETE FROM t WHERE id = -2",
        "INSERT INTO t VALUES (-4, 9, 'b')",
        "ALTER TABLE t ALTER k TYPE DOUBLE",
        "BEGIN; INSERT INTO t VALUES (-5, 8, 'c')",
        "ROLLBACK; INSERT INTO t VALUES (-6, 8, 'd')",
    ):
        twins.run(write)
        twins.check(TOTALS)
        twins.check("SELECT s FROM t")
    assert "cache" not in str(twins.db.sql("SHOW DATABASES").fetchall())


def test_an_expression_never_sees_a_deleted_row(db):
    db.sql("CREATE TABLE t AS SELECT if(i % 99 = 7, 'x', '1') AS s FROM range(9000) r(i)")
    db.sql("CACHE TABLE t; DELETE FROM t WHERE s = 'x'")
    for _ in range(2):
        assert db.sql("SELECT count(*) FROM t WHERE s::INT = 1").fetchone() == (8909,)
        db.sql("CACHE TABLE t")


def test_no_name_in_a_query_finds_a_helper_column(twins):
    twins.check("SELECT k + 1 AS _row_id, _row_id * 2 FROM t WHERE id IN (SELECT max(id) FROM t)")
    twins.check("SELECT count(*) FROM t a, t b WHERE a.id = b.id + 1 AND a.k <> b.k")


def test_a_users_error_is_not_taken_for_damage(twins, cache):
    with pytest.raises(skipstone.Error, match="meter"):
        twins.db.sql("SELECT if(k = 3, error('Could not read meter'), k) FROM t").fetchall()
    assert files_in(cache)


def test_changes_of_the_schema(twins):
    for change in ("ADD n INT DEFAULT 4", "RENAME s TO text", "ALTER k TYPE DOUBLE", "DROP n"):
        twins.run(f"ALTER TABLE t {change}")
        twins.check("FROM t WHERE id % 50 = 0")
        twins.db.sql("CACHE TABLE t")
        twins.check("FROM t WHERE id % 50 = 0")
        assert cached_rows(twins.db, "FROM t") == 60_000


def test_a_cached_table_is_read_until_a_slightly_better_copy_is_cached_too(twins):
    twins.db.sql("CREATE INDEX by_k ON t (k)")
    assert twins.scans(most := "SELECT max(s) FROM t WHERE k < 4")[0].source == "t"
    assert twins.scans("SELECT max(s) FROM t WHERE k = 0")[0].source == "by_k"
    twins.db.sql("CACHE TABLE t")
    assert twins.scans(most)[0].source == "by_k"


def test_use_fills_it_in_the_background(db, cache, monkeypatch):
    db.sql(f"CREATE TABLE t AS {ROWS}")
    expected = [(179_994,)]
    assert all(db.sql("SELECT sum(k) FROM t").fetchall() == expected for _ in range(30))
    assert not cache.exists()  # so little use does not pay
    fill_eagerly(monkeypatch, waits=False)
    deadline = time.monotonic() + 60
    while not cached_rows(db, "SELECT sum(k) FROM t") and time.monotonic() < deadline:
        assert db.sql("SELECT sum(k) FROM t").fetchall() == expected
    assert cached_rows(db, "SELECT sum(k) FROM t") == 60_000
    assert cached_rows(db, "SELECT max(s) FROM t") == 0  # a large column that no query wanted


def test_threads_read_and_write_during_fills(db, monkeypatch):
    fill_eagerly(monkeypatch, waits=False)
    db.sql("CREATE TABLE t AS SELECT i AS id, 1 AS n FROM range(20000) r(i)")

    def work(number):
        for at in range(15):
            if number == 0:
                db.sql(f"UPDATE t SET id = -id WHERE id % 400 = {at}")
            assert db.sql("SELECT sum(n), sum(abs(id)) FROM t").fetchone() == (20_000, 199_990_000)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


def _overwrite(path, share, keeps_time):
    stat = path.stat()
    with path.open("r+b") as file:
        for offset in range(int(stat.st_size * share), stat.st_size - 9000, 100_000):
            file.seek(offset)
            file.write(b"\xaa" * 64)
    if keeps_time:
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: shutil.rmtree(path.parents[3]),
        lambda path: path.write_bytes(b""),
        lambda path: os.truncate(path, path.stat().st_size // 2),
        lambda path: _overwrite(path, 0.3, keeps_time=False),
        lambda path: _overwrite(path, 0.3, keeps_time=True),
        lambda path: _overwrite(path, 0, keeps_time=True),
    ],
)
def test_damage_changes_no_answer(twins, cache, damage):
    twins.check("SELECT max(k) FROM t WHERE k < 3")
    damage(*files_in(cache))
    twins.check(TOTALS)
    with skipstone.connect(cache.parents[1] / "lake") as other:
        assert sorted(other.sql(TOTALS)) == sorted(twins.db.sql(TOTALS))
    assert not files_in(cache)
    twins.db.sql("CACHE TABLE t")
    assert cached_rows(twins.db, TOTALS) == 60_000


def test_another_process_reads_it(twins, lake):
    report = f"skipstone.connect({str(lake)!r}).sql('EXPLAIN FROM t').fetchall()"
    script = f"import skipstone; print({report})"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert b"60,000 rows come from the scan cache" in printed.stdout


def test_it_stays_within_cache_size(lake, cache):
    with skipstone.connect(lake, cache_size="4MB") as db:
        twins = Twins(db)
        for name in "abt":
            db.sql(f"CREATE TABLE {name} WITH (file_rows = 8192) AS {ROWS}; CACHE TABLE {name}")
            assert 0 < sum(path.stat().st_blocks * 512 for path in files_in(cache)) <= 4_000_000
        twins.duck.execute(f"CREATE TABLE t AS {ROWS}")
        twins.check("FROM t", ordered=True)
        assert cached_rows(db, TOTALS) > 0


def test_nothing_is_kept_with_no_room_or_of_an_encrypted_lake(
    tmp_path, cache, root_key, monkeypatch
):
    fill_eagerly(monkeypatch)
    for name, options in {"none": {"cache_size": 0}, "secret": {"key": root_key}}.items():
        with skipstone.connect(tmp_path / name, **options) as db:
            db.sql(f"CREATE TABLE t AS {ROWS}; CACHE TABLE t; {TOTALS}").fetchall()
    assert not cache.exists()


@pytest.mark.parametrize(
    "removal", ["DELETE FROM t WHERE id = 5", "ALTER TABLE t DROP s", "DROP TABLE t", "TRUNCATE t"]
)
def test_erasing_rows_erases_them_from_the_cache(twins, cache, removal):
    [old] = files_in(cache)
    (leftover := old.parents[1] / f"{'0' * 32}.partial").mkdir()  # as of a killed process
    shutil.copy(old, leftover)
    twins.db.sql(f"{removal}; OPTIMIZE; VACUUM RETAIN 0 SECONDS")
    assert not files_in(cache)


def test_vacuum_erases_what_was_cached_before_the_lake_was_moved(twins, cache, lake, tmp_path):
    twins.db.close()
    with skipstone.connect(lake.rename(tmp_path / "moved")) as db:
        db.sql("VACUUM")
    assert not files_in(cache)


def test_the_files_of_a_deleted_lake_go_at_the_next_fill(twins, cache, lake, tmp_path):
    [old] = files_in(cache)
    twins.db.close()
    shutil.rmtree(lake)
    with skipstone.connect(tmp_path / "other") as db:
        db.sql(f"CREATE TABLE t AS {ROWS}; CACHE TABLE t")
    assert len(files_in(cache)) == 1 and not old.exists()


@pytest.mark.thorough
def test_workers_read_it(lake, cache, workers):
    with workers.use(skipstone.connect(lake, cache_dir=cache)) as db:
        db.sql(f"CREATE TABLE t WITH (file_rows = 8192) AS {ROWS}; CACHE TABLE t")
        for path in lake.rglob("*.parquet"):
            path.write_bytes(bytes(path.stat().st_size))
        report = db.sql("EXPLAIN ANALYZE SELECT sum(k) FROM t").fetchall()[0][1]
        assert "the workers took" in report
        assert db.sql("SELECT sum(k) FROM t").fetchone() == (179_994,)


def test_a_remote_user_gains_by_it_and_cannot_name_it(account):
    with account.connect() as db:
        db.sql(f"CREATE TABLE t AS {ROWS}; CACHE TABLE t")
        assert db.sql("SELECT sum(k) FROM t").fetchone() == (179_994,)
        assert {row[0]: row[1] for row in db.sql("SHOW CACHES")}["scan cache"] > 0
        assert "scan_cache" not in str(db.sql(f"EXPLAIN {TOTALS}").fetchall())
        with pytest.raises(skipstone.AccessError):
            db.sql(f'FROM "__duckdb_cache_{"0" * 32}".main.scan_cache')
