"""History costs what changed, expires by itself, and a full disk can be freed."""

import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import closing

import pytest
from format_reader import Reader
from moving_clock import DAY, HOUR, MovingClock
from server_process import Server, add_users
from shared_workers import wait_until
from simulation import shrink_limits

import skipstone

UPSERT = "INSERT OR REPLACE INTO t SELECT (i * {0}) % 3000, i % 4, i + {0} FROM range(500) r(i)"


@pytest.fixture
def clock(monkeypatch):
    shrink_limits(monkeypatch, entry_rows=40)
    return MovingClock(monkeypatch)


def rows(db, table="t", version=None):
    at = "" if version is None else f" AT (VERSION => {version})"
    return db.sql(f"FROM {table}{at} ORDER BY ALL").fetchall()


def history_bytes(db, layout="t"):
    return sum(row[3] for row in db.sql("SHOW STORAGE") if row[1] == layout)


def fill(db, clauses=""):
    """Give the table `t` a history with merges, and return its rows by version."""
    db.sql(f"""CREATE TABLE t (id INT, p INT, v BIGINT, PRIMARY KEY (id, p)) {clauses};
               INSERT INTO t SELECT i, i % 4, hash(i) >> 1 FROM range(3000) r(i);
               CREATE INDEX by_v ON t (v); CREATE INDEX of_v ON t USING bloom (v)""")
    past = {}
    for step in (1, 7, 11, 13, 17, 19, 23, 29):
        past[db.version] = rows(db)
        db.sql(UPSERT.format(step))
        db.sql(f"DELETE FROM t WHERE id % 97 = {step}; INSERT INTO t VALUES (-{step}, 0, 0)")
    return past


@pytest.mark.parametrize("clauses", ["", "PARTITIONED BY (p)"])
def test_old_versions_share_the_newest_files(db, clock, parquet_files, clauses):
    past = fill(db, clauses)
    first, *_, last = past
    changes = f"FROM changes('t', {first}, {last}) ORDER BY ALL"
    changed, before, count = db.sql(changes).fetchall(), history_bytes(db), len(parquet_files())
    db.sql("OPTIMIZE")
    clock.advance(2 * HOUR)
    db.sql("CREATE TABLE other (n INT)")
    assert history_bytes(db) < before and history_bytes(db, "by_v") == 0
    assert len(parquet_files()) < count
    assert {version: rows(db, "t", version) for version in past} == past
    assert db.sql(changes).fetchall() == changed
    counted = f"SELECT count(*), min(id) FROM t AT (VERSION => {first})"
    assert db.sql(counted).fetchall() == [(3000, 0)]

    db.sql(f"CREATE TABLE twin CLONE t AT (VERSION => {last}); RESTORE TABLE t TO VERSION {first}")
    assert (rows(db, "twin"), rows(db)) == (past[last], past[first])
    assert [row[-1] > 0 for row in db.sql("SHOW INDEXES ON twin")] == [True, True]
    assert db.check() == []

    clock.advance(8 * DAY)
    db.sql("DROP TABLE other")
    assert history_bytes(db) == 0
    with pytest.raises(skipstone.ProgrammingError, match="VACUUM has removed"):
        rows(db, "t", first)


@pytest.mark.plain_folder
def test_the_format_page_is_enough_to_read_through_a_checkpoint(db, lake, clock):
    past = fill(db)
    clock.advance(2 * HOUR)
    assert db.sql("VACUUM").fetchall()
    with closing(Reader(lake)) as reader:
        assert {v: sorted(reader.rows("main.t", v).fetchall()) for v in past} == past


def test_versions_keep_their_columns(db, clock):
    past = fill(db)
    for change in ("ADD w INT DEFAULT 5", "DROP v", "ADD v VARCHAR DEFAULT 'x'"):
        db.sql(f"DROP INDEX IF EXISTS by_v; DROP INDEX IF EXISTS of_v; ALTER TABLE t {change}")
        past[db.version] = rows(db)
        db.sql("DELETE FROM t WHERE id = (SELECT max(id) FROM t); OPTIMIZE")
    clock.advance(2 * HOUR)
    db.sql("VACUUM")
    assert {version: rows(db, "t", version) for version in past} == past
    db.sql(f"CREATE TABLE twin CLONE t AT (VERSION => {min(past)}); ALTER TABLE twin ADD w DATE")
    assert rows(db, "twin") == [(*row, None) for row in past[min(past)]]


def test_a_dropped_table_comes_back_with_its_indexes_until_it_expires(db, clock, parquet_files):
    fill(db)
    right = rows(db)
    db.sql("DROP TABLE t")
    clock.advance(2 * HOUR)
    db.sql("VACUUM; UNDROP TABLE t; SET use_indexes = 'always'")
    assert rows(db) == right and db.sql("FROM t WHERE v = 3").scans[0].source == "by_v"
    db.sql("DROP TABLE t")
    clock.advance(8 * DAY)
    db.compact()
    assert parquet_files() == set()


def test_nothing_goes_unasked_with_auto_vacuum_off(db, clock, parquet_files):
    past = fill(db, "WITH (auto_vacuum = false)")
    db.sql("CREATE OR REPLACE TABLE t AS FROM t")
    before = parquet_files()
    clock.advance(8 * DAY)
    db.sql("CREATE TABLE other (n INT)")
    assert parquet_files() == before and rows(db, "t", min(past)) == past[min(past)]
    db.sql("ALTER TABLE t SET (auto_vacuum = true)")
    clock.advance(HOUR)
    db.sql("DROP TABLE other")
    assert parquet_files() < before


@pytest.mark.plain_folder
def test_a_long_transaction_keeps_its_files(db, lake, clock):
    fill(db, "WITH (retention = '0 seconds')")
    with skipstone.connect(lake) as reader, reader.transaction():
        right = rows(db)
        db.sql(f"{UPSERT.format(31)}; OPTIMIZE")
        clock.advance(3 * HOUR)
        db.sql("CREATE TABLE other (n INT)")
        assert rows(reader) == right
    clock.advance(HOUR)
    db.sql("DROP TABLE other")
    assert history_bytes(db) == 0


@pytest.mark.plain_folder
@pytest.mark.parametrize("read_only", [False, True])
def test_a_stream_of_an_old_version_keeps_its_files(db, lake, clock, read_only):
    db.sql("""CREATE TABLE t WITH (file_rows = 20000) AS
              SELECT i, repeat('x', 1000) AS s FROM range(300000) r(i)""")
    version = db.version
    db.sql("DELETE FROM t WHERE i % 10 = 0; OPTIMIZE")
    clock.advance(2 * HOUR)
    with skipstone.connect(lake, threads=1, read_only=read_only) as reader:
        batches = iter(reader.sql(f"FROM t AT (VERSION => {version})").to_arrow_reader())
        first = next(batches)
        db.sql("CREATE TABLE other (n INT)")
        assert len(first) + sum(map(len, batches)) == 300_000


@pytest.mark.plain_folder
def test_files_that_the_catalog_does_not_know_are_not_deleted_unasked(db, lake, clock):
    fill(db)
    (unknown := lake / "data" / ("0" * 32) / "0.parquet").parent.mkdir()
    unknown.touch()
    for each in (unknown, unknown.parent):
        os.utime(each, (0, 0))
    clock.advance(8 * DAY)
    db.compact()
    assert unknown.exists()
    db.sql("VACUUM")
    assert not unknown.exists()


@pytest.mark.thorough
@pytest.mark.plain_folder
def test_an_idle_server_expires_history(lake, monkeypatch):
    with skipstone.connect(lake) as db, monkeypatch.context() as patch:
        MovingClock(patch).advance(-8 * DAY)
        add_users(db, admin="boss")
        db.sql("CREATE TABLE t AS FROM range(100000); TRUNCATE t")
    with closing(Server(lake)) as server, server.connect("boss") as db:
        wait_until(lambda: history_bytes(db) == 0)


def in_own_mounts(folder, script):
    """Run a program in `folder`, where it may mount file systems that no one else sees."""
    command = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*command, "true"]).returncode:
        pytest.skip("mounts cannot be made here")
    start = "import os, skipstone\ndef run(command): assert os.system(command) == 0\n"
    program = [sys.executable, "-c", start + textwrap.dedent(script)]
    subprocess.run([*command, *program], cwd=folder, check=True)


@pytest.mark.plain_folder
@pytest.mark.parametrize(
    "junk",
    [
        "db.sql('INSERT INTO junk SELECT md5(random()::TEXT) FROM range(20000)')",
        pytest.param(
            "db.sql('INSERT INTO junk SELECT md5(random()::TEXT) FROM range(50)')",
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_a_full_disk_can_be_freed(tmp_path, junk):
    in_own_mounts(
        tmp_path,
        f"""
        run("mkdir m && mount -t tmpfs -o size=12m tmpfs m")
        with skipstone.connect("m/lake") as db:
            db.sql("CREATE TABLE junk (s TEXT); CREATE TABLE kept AS SELECT 7")
            try:
                while True: {junk}
            except skipstone.OperationalError:
                pass
        os.system("cat /dev/zero > m/other")
        with skipstone.connect("m/lake") as db:
            db.sql("DROP TABLE junk; VACUUM RETAIN 0 SECONDS")
            assert db.sql("FROM kept").fetchall() == [(7,)] and db.check() == []
        assert os.statvfs("m").f_bfree * 4096 > 7 << 20
        assert os.path.getsize("m/lake/skipstone.db-reserve") == 2 << 20
        """,
    )


@pytest.mark.plain_folder
@pytest.mark.thorough
def test_a_lake_on_a_read_only_mount_opens_and_follows_a_writer(db, lake, tmp_path):
    db.sql("CREATE TABLE t AS FROM range(100000)")
    db.close()
    in_own_mounts(
        tmp_path,
        """
        run("mkdir m && mount --bind lake m && mount -o remount,bind,ro m")
        with skipstone.connect("m", read_only=True) as db:
            count = lambda: db.sql("SELECT count(*), sum(range) > 0 FROM t").fetchone()[0]
            assert count() == 100000 and db.check() == []
            write = "{} -m skipstone sql lake 'INSERT INTO t VALUES (1)'".format(os.sys.executable)
            for more in (1, 2):
                run(write)
                assert count() == 100000 + more
        """,
    )
