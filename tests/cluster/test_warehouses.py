"""Warehouses are created, suspended, resized and cancelled, and workers share out the files."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from shared_workers import is_alive, report, wait_until

import skipstone

TABLE = "CREATE TABLE t WITH (file_rows = 2048) AS SELECT i FROM range(204800) r(i)"
SUM = "SELECT sum(i), count(*) FROM t WHERE i % 3 < 3"
TOTALS = [(sum(range(204800)), 204800)]
ENDLESS = "SELECT count(*) FROM t a, t b, t c WHERE hash(a.i + b.i, c.i) = 1"


def state(db):
    return [row[:5] for row in db.sql("SHOW WAREHOUSES").fetchall()]


@contextmanager
def stopped(process):
    os.kill(process, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(process, signal.SIGCONT)


def is_working(process):
    def ticks():
        with open(f"/proc/{process}/stat") as file:
            return int(file.read().rpartition(") ")[2].split()[11])

    before = ticks()
    time.sleep(0.3)
    return ticks() - before > 3


def test_a_warehouse_is_defined_for_every_connection(db, lake):
    version = db.version
    db.sql("CREATE WAREHOUSE \"Big one\" WITH (size = 'X-Large', auto_suspend = 0, threads = 4)")
    db.sql("CREATE WAREHOUSE w; CREATE WAREHOUSE IF NOT EXISTS W WITH (size = 'large')")
    db.sql("ALTER WAREHOUSE w SET (auto_suspend = 1.5); ALTER WAREHOUSE w SUSPEND")
    with skipstone.connect(lake, read_only=True) as other:
        assert other.sql("USE WAREHOUSE W; SHOW WAREHOUSES").fetchall() == [
            ("Big one", "suspended", "xlarge", 16, 0, 4, 0, False),
            ("w", "suspended", "xsmall", 1, 0, 1, 1.5, True),
        ]
        with pytest.raises(skipstone.AccessError, match="read-only"):
            other.sql("DROP WAREHOUSE w")
    db.sql("USE WAREHOUSE w; DROP WAREHOUSE w; DROP WAREHOUSE IF EXISTS w")
    assert [row[0] for row in state(db)] == ["Big one"] and db.version == version
    assert db.sql(f"SET distribute = 'always'; {TABLE}; {SUM}").fetchall() == TOTALS


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("CREATE WAREHOUSE W", "already exists"),
        ("CREATE WAREHOUSE v WITH (size = 'huge')", "size must be one of xsmall, small"),
        ("CREATE WAREHOUSE v WITH (sise = 'small')", 'Did you mean "size"'),
        ("ALTER WAREHOUSE w SET (auto_suspend = -1)", "number of seconds"),
        ("ALTER WAREHOUSE w SET (threads = 0)", "whole number"),
        ("ALTER WAREHOUSE w GROW", "SET, SUSPEND or RESUME"),
        ("USE WAREHOUSE ww", 'does not exist. Did you mean "w"'),
        ("DROP WAREHOUSE v", "does not exist"),
        ("SET distribute = 'sometimes'", "'auto', 'always' or 'never'"),
        ("BEGIN; DROP WAREHOUSE w", "inside a transaction"),
    ],
)
def test_a_wrong_statement_changes_nothing(db, statement, message):
    db.sql("CREATE WAREHOUSE w")
    with pytest.raises(skipstone.DatabaseError, match=message):
        db.sql(statement)
    db.rollback()
    assert state(db) == [("w", "suspended", "xsmall", 1, 0)]


def test_a_small_query_stays_in_the_process(db, workers):
    db.sql(f"{TABLE}; CREATE TABLE large AS FROM range(2000000) r(i)")
    workers.use(db).sql("RESET distribute")
    assert not report(db, SUM).files and not report(db, "FROM large WHERE i = 7").files
    assert not report(db, "SELECT i + 1 FROM large").files
    assert report(db, large := "SELECT sum(i) FROM large").files
    for statement in ("SET distribute = 'never'", "RESET distribute; RESET warehouse"):
        db.sql(statement)
        assert not report(db, large).files


@pytest.mark.thorough
def test_a_warehouse_suspends_when_idle_and_resumes_on_demand(db, lake, workers):
    db.sql(f"{TABLE}; CREATE WAREHOUSE w; USE WAREHOUSE w; SET distribute = 'always'")
    started = time.time()
    [first] = report(db, SUM).processes
    with skipstone.connect(lake) as other:
        other.sql("USE WAREHOUSE w; SET distribute = 'always'")
        assert report(other, SUM).processes == [first]
    assert state(db) == [("w", "running", "xsmall", 1, 1)]
    db.sql("ALTER WAREHOUSE w SET (auto_suspend = 1)")
    wait_until(lambda: not is_alive(first))
    assert state(db) == [("w", "suspended", "xsmall", 1, 0)]
    used, stored = db.sql("SHOW USAGE").fetchall()[-2:]
    assert used[2] == "w" and 0 < used[3] < time.time() - started
    assert stored[5] == sum(each.stat().st_size for each in (lake / "data").rglob("*.*"))

    db.sql("ALTER WAREHOUSE w SET (auto_suspend = 600)")
    assert db.sql("SHOW USAGE").fetchall()[-2] == used
    [second] = report(db, SUM).processes
    db.sql("ALTER WAREHOUSE w SUSPEND")
    wait_until(lambda: not is_alive(second))
    assert db.sql(SUM).fetchall() == TOTALS
    db.sql("DROP WAREHOUSE w")


@pytest.mark.thorough
def test_a_warehouse_is_resized_while_queries_run(db, workers):
    def query_until_told():
        while not is_done.is_set():
            assert db.sql(SUM).fetchall() == TOTALS

    db.sql(f"{TABLE}; CREATE WAREHOUSE w; USE WAREHOUSE w; SET distribute = 'always'")
    is_done, [first] = threading.Event(), report(db, SUM).processes
    with ThreadPoolExecutor() as pool:
        running = pool.submit(query_until_told)
        try:
            db.sql("ALTER WAREHOUSE w SET (size = 'small')")
            kept, added = report(db, SUM).processes
            db.sql("ALTER WAREHOUSE w SET (size = 'xsmall')")
            wait_until(lambda: not is_alive(added))
            with pytest.raises(
                skipstone.OperationalError, match=r"needs 512 workers.*has room for"
            ):
                db.sql("ALTER WAREHOUSE w SET (size = '6xlarge')")
        finally:
            is_done.set()
        running.result()
    assert kept == first and state(db) == [("w", "running", "xsmall", 1, 1)]
    db.sql("DROP WAREHOUSE w")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("change", "kept"), [("ALTER WAREHOUSE w SET (size = 'xsmall')", 1), ("DROP WAREHOUSE w", 0)]
)
def test_a_query_that_is_just_starting_does_not_undo_a_change_of_its_warehouse(
    db, workers, monkeypatch, change, kept
):
    def change_and_begin(job):
        monkeypatch.undo()
        with ThreadPoolExecutor() as pool:
            pool.submit(db.sql, change).result()
        job.begin()

    db.sql(f"{TABLE}; CREATE WAREHOUSE w WITH (size = 'small', auto_suspend = 0)")
    db.sql("USE WAREHOUSE w; SET distribute = 'always'; ALTER WAREHOUSE w RESUME")
    monkeypatch.setattr("skipstone.cluster.scheduling.job.Job.begin", change_and_begin)
    processes = report(db, SUM).processes
    wait_until(lambda: not any(map(is_alive, processes[kept:])))
    assert [is_alive(each) for each in processes] == [kept == 1, False]
    db.sql("DROP WAREHOUSE IF EXISTS w")


@pytest.mark.thorough
def test_a_late_call_from_before_a_resize_keeps_no_worker(db, workers, monkeypatch):
    def shrink_and_stop(pool, *arguments, **named):
        """Shrink just after the query has read the larger size, which it then tells the workers."""
        monkeypatch.undo()
        with ThreadPoolExecutor() as threads:
            threads.submit(db.sql, "ALTER WAREHOUSE w SET (size = 'xsmall')").result()
        return pool.stop(*arguments, **named)

    def change_and_begin(job):
        monkeypatch.undo()
        with ThreadPoolExecutor() as threads:
            threads.submit(db.sql, "ALTER WAREHOUSE w SET (auto_suspend = 0)").result()
        monkeypatch.setattr(
            "skipstone.cluster.workers.worker_pool.WorkerPool.stop", shrink_and_stop
        )
        job.begin()

    db.sql(f"{TABLE}; CREATE WAREHOUSE w WITH (size = 'small')")
    db.sql("USE WAREHOUSE w; SET distribute = 'always'; ALTER WAREHOUSE w RESUME")
    monkeypatch.setattr("skipstone.cluster.scheduling.job.Job.begin", change_and_begin)
    kept, removed = report(db, SUM).processes
    wait_until(lambda: not is_alive(removed))
    assert is_alive(kept)
    db.sql("DROP WAREHOUSE w")


def test_a_file_is_cached_once_and_mostly_stays_with_its_worker(s3_lake, workers):
    with s3_lake.connect() as db:
        db.sql(TABLE)
    with s3_lake.connect_cold() as db:
        workers.use(db, "xsmall").sql("SET steal_files = false")
        assert report(db, SUM).hits == [0]
        assert s3_lake.requests_of(lambda: db.sql(SUM).fetchall()) == []
        db.sql("ALTER WAREHOUSE shared SET (size = 'small')")
        grown, again = report(db, SUM), report(db, SUM)
        assert grown.hits == [grown.files[0], 0] and 35 <= grown.files[0] <= 65
        assert again.hits == again.files == grown.files


def test_an_idle_worker_steals_files_and_does_not_cache_them(s3_lake, workers):
    with s3_lake.connect() as db:
        db.sql(TABLE.replace("2048)", "20480)").replace("204800", "1024000"))
        files = len(db.sql("SHOW FILES FROM t").fetchall())
    with s3_lake.connect_cold() as db, ThreadPoolExecutor() as pool:
        slow = report(workers.use(db), "FROM t WHERE i = 1").processes[1]
        with stopped(slow):
            running = pool.submit(report, db, SUM)
            wait_until(
                lambda: (
                    len({each.path for each in s3_lake.proxy.requests if each.method == "GET"})
                    > files - 8
                )
            )
        robbed = running.result()
        assert sum(robbed.files) == files and robbed.stolen[0] > 5 and not robbed.stolen[1]
        db.sql("SET steal_files = false; SET TimeZone = 'Asia/Tokyo'")  # no DuckDB knows them now
        after = report(db, SUM)
        assert after.files[1] == robbed.files[1] + robbed.stolen[0]
        assert after.hits[0] == after.files[0] and after.hits[1] <= robbed.files[1] + 1
        [cache] = s3_lake.cache.parent.glob("cache0/warehouse-*/0")
        assert len([each for each in cache.iterdir() if each.name != "used"]) == after.files[0]


@pytest.mark.parametrize("how", ["interrupt", "Ctrl-C"])
@pytest.mark.thorough
def test_cancelling_stops_every_worker(db, workers, how):
    def cancel():
        wait_until(lambda: all(map(is_working, processes)))
        db.interrupt() if how == "interrupt" else signal.pthread_kill(main, signal.SIGINT)

    db.sql(TABLE)
    processes, main = report(workers.use(db), SUM).processes, threading.get_ident()
    threading.Thread(target=cancel).start()
    with pytest.raises(skipstone.OperationalError if how == "interrupt" else KeyboardInterrupt):
        db.sql(ENDLESS)
    assert not any(map(is_working, processes))
    assert report(db, SUM).processes == processes


def test_a_worker_of_an_earlier_protocol_is_left_alone(workers, lake, monkeypatch):
    """It has the name that this warehouse's worker gets, in the namespace of the first release."""
    import ray

    @ray.remote(num_cpus=0)
    class EarlierWorker:
        def ping(self):
            return "alive"

    warehouse_id = "7" * 32
    monkeypatch.setattr("skipstone.statements.admin.warehouses.new_id", lambda: warehouse_id)
    earlier = EarlierWorker.options(name=f"{warehouse_id}-1-0", namespace="skipstone").remote()
    try:
        with skipstone.connect(lake) as db:
            db.sql(f"{TABLE}; CREATE WAREHOUSE w; USE WAREHOUSE w; SET distribute = 'always'")
            assert db.sql(SUM).fetchall() == TOTALS and report(db, SUM).is_distributed
            db.sql("DROP WAREHOUSE w")
        assert ray.get(earlier.ping.remote()) == "alive"
    finally:
        ray.kill(earlier)
