"""Loads, index builds and compaction on workers give the same lake as in one process."""

import re
from pickle import dumps

import pyarrow as pa
import pytest
from oracle import Twins
from shared_workers import EXCHANGE_MODES, force_exchange_mode, kill_workers, report

import skipstone

ROWS = """
SELECT i AS id, hash(i) % 1000 AS h, 'secret ' || hash(i + 1) % 5000 AS s, CAST(i % 3 AS INT) AS p
FROM range(60000) t(i)"""
COLUMNS = "(id BIGINT, h UBIGINT, s VARCHAR, p INT)"
SMALL_FILES = "WITH (file_rows = 8192)"


@pytest.fixture
def db(db, workers):
    return workers.use(db)


def writers_of(db, table="t"):
    """Return the marks of the workers that wrote the table's files, taken from the file names."""
    files = db.sql(f"SHOW FILES FROM {table}").to_arrow_table()["path"].to_pylist()
    return {re.fullmatch(r".*/(?:(\w{12})-)?[0-9-]+\.parquet", path)[1] for path in files}


def by_workers(db, table="t"):
    return len(writers := writers_of(db, table)) > 1 and None not in writers


@pytest.mark.thorough
@pytest.mark.parametrize("form", ["parquet", "csv", "json"])
@pytest.mark.parametrize("layout", ["", "CLUSTER BY (h)", "PARTITIONED BY (p)"])
def test_a_load_is_one_commit(twins, tmp_path, form, layout):
    db = twins.db
    twins.duck.execute(f"CREATE TABLE t AS {ROWS}")
    for part in range(4):
        twins.duck.execute(
            f"COPY (FROM t WHERE id // 15000 = {part}) TO '{tmp_path}/{part}.{form}'"
        )
    db.sql(f"CREATE TABLE t {COLUMNS} {layout} WITH (file_rows = 8192, write_only = true)")
    version = db.version
    assert db.load("t", tmp_path / f"*.{form}").rowcount == 60000
    assert db.version == version + 1 and by_workers(db) and db.check() == []
    twins.check("FROM t", ordered=not layout, modes=["true"])
    if layout:
        [scan] = twins.scans(f"FROM t WHERE {'h = 7' if 'CLUSTER' in layout else 'p = 1'}")
        assert scan.files_read <= max(1, scan.files_total / 2)


@pytest.mark.thorough
def test_one_large_file_is_split_among_workers(twins, tmp_path, monkeypatch):
    monkeypatch.setattr("skipstone.cluster.query.file_splits._LARGE_FILE_BYTES", 0)
    twins.duck.execute(f"CREATE TABLE t AS {ROWS}")
    twins.duck.execute(f"COPY t TO '{tmp_path}/a[1].parquet' (row_group_size 4096)")
    twins.db.sql(f"CREATE TABLE t {COLUMNS} {SMALL_FILES}")
    twins.db.load("t", tmp_path / "a[1].parquet")
    assert by_workers(twins.db)
    twins.check("FROM t", ordered=True, modes=["true"])


@pytest.mark.thorough
@pytest.mark.parametrize("exchange_mode", EXCHANGE_MODES[::2])
@pytest.mark.parametrize(
    "query",
    [
        "FROM {} LIMIT 50000",
        "FROM {} ORDER BY i DESC LIMIT 50000",
        "SELECT i % 2 AS odd, median(i) AS middle FROM {} GROUP BY 1",
        "SELECT DISTINCT i % 2 AS odd FROM {}",
        "FROM {} WHERE i = -1",
    ],
)
def test_a_table_is_made_of_a_query_of_files(twins, tmp_path, monkeypatch, query, exchange_mode):
    force_exchange_mode(monkeypatch, exchange_mode)
    twins.duck.execute(f"COPY (FROM range(60000) r(i)) TO '{tmp_path}/a.parquet'")
    twins.run("CREATE TABLE t AS " + query.format(f"'{tmp_path}/a.parquet'"))
    twins.check("FROM t", modes=["true"])


def test_a_column_may_have_any_name(twins):
    names = ["place", "bucket", "source", "this_unit", "c1", "c0", '"a ""b"', '"r0.nothing"']
    rows = f"SELECT {', '.join(f'hash(i, {n}) % 9999 AS {e}' for n, e in enumerate(names))}"
    twins.duck.execute(f"CREATE TABLE t AS {rows} FROM range(30000) r(i)")
    twins.db.sql(f"CREATE TABLE t CLUSTER BY (c0) {SMALL_FILES} AS {rows} FROM range(30000) r(i)")
    for name in names:
        twins.db.sql(f"DROP INDEX IF EXISTS ix; CREATE INDEX ix ON t ({name})")
        assert twins.scans(f"FROM t WHERE {name} = 77")[0].files_read <= 2


def test_a_stream_is_read_once(db):
    batches = iter(pa.table({"i": range(49999, -1, -1)}).to_batches(5000))
    db.sql(f"CREATE TABLE t (i BIGINT) CLUSTER BY (i) {SMALL_FILES}")
    db.write("t", pa.RecordBatchReader.from_batches(pa.schema({"i": pa.int64()}), batches))
    assert db.sql("FROM t").fetchall() == [(i,) for i in range(50000)]
    assert by_workers(db)


def test_a_small_write_does_not_wake_the_warehouse(db):
    db.sql("CREATE WAREHOUSE idle; USE WAREHOUSE idle; RESET distribute")
    db.sql(f"CREATE TABLE t AS {ROWS}; CREATE INDEX by_h ON t (h); INSERT INTO t FROM t; OPTIMIZE")
    assert db.sql("SELECT count(*) FROM t WHERE h < 1000").fetchall() == [(120000,)]
    assert db.sql("SHOW WAREHOUSES").fetchall()[0][:2] == ("idle", "suspended")


def test_a_bad_value_stores_nothing(db, save, parquet_files):
    db.sql(f"CREATE TABLE t (i INT NOT NULL) {SMALL_FILES}")
    good, bad = save("i\n" + "1\n" * 90000, "a.csv"), save("i\n2\nx\n", "b.csv")
    with pytest.raises(skipstone.DataError, match=r"b\.csv"):
        db.load("t", good, bad)
    with pytest.raises(skipstone.IntegrityError, match="NOT NULL"):
        db.sql("INSERT INTO t SELECT nullif(i, 2999999) FROM range(3000000) r(i)")
    assert db.sql("FROM t").fetchall() == [] and not parquet_files()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("index", "condition"),
    [
        ("(s)", "s = 'secret 17'"),
        ("USING zorder (h, id)", "h < 100 AND id < 6000"),
        ("USING kdtree (h, id)", "h < 100 AND id < 6000"),
        ("USING bloom (s)", "s = 'secret 17x'"),
    ],
)
@pytest.mark.parametrize("layout", ["", "PARTITIONED BY (p)"])
def test_an_index_built_by_workers_skips_files(twins, index, condition, layout):
    twins.duck.execute(f"CREATE TABLE t {COLUMNS}")
    twins.db.sql(f"CREATE TABLE t {COLUMNS} {layout} WITH (file_rows = 4096)")
    twins.run(f"INSERT INTO t {ROWS}; DELETE FROM t WHERE id % 7 = 0")
    version = twins.db.version
    twins.db.sql(f"CREATE INDEX ix ON t {index}")
    assert twins.db.version == version + 1 and twins.db.check() == []
    scan = twins.check(f"FROM t WHERE {condition}")[2].scans[0]
    assert scan.files_read <= scan.files_total / 3


def test_upserts_and_compaction(twins):
    twins.duck.execute("CREATE TABLE t (id BIGINT PRIMARY KEY, s VARCHAR)")
    twins.db.sql(f"CREATE TABLE t (id BIGINT PRIMARY KEY, s VARCHAR) {SMALL_FILES}")
    for step in (1, 2, 3):
        twins.run(f"INSERT OR REPLACE INTO t SELECT i, 'v{step}' FROM range(0, 90000, {step}) r(i)")
    twins.db.compact("t", strategy="full")
    assert by_workers(twins.db) and twins.db.check() == []
    twins.check("FROM t")


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_a_shuffle_that_has_no_room_goes_to_the_bucket(workers, s3_lake, root_key, is_encrypted):
    with s3_lake.connect(key=root_key if is_encrypted else None, spill_size=0) as db:
        twins = Twins(workers.use(db))
        twins.duck.execute(f"CREATE TABLE t AS {ROWS}")
        db.sql("SET distribute = 'never'")
        db.sql(f"CREATE TABLE t {SMALL_FILES} AS {ROWS}; SET distribute = 'always'")
        spilled = {}

        def keep_what_is_read(request):
            if request.command == "GET" and "/spill-" in request.path:
                spilled[request.path] = s3_lake.get(request.path.split("/", 2)[2])

        s3_lake.proxy.fault = keep_what_is_read
        twins.check(query := "SELECT id, min(s) FROM t GROUP BY id", modes=["true"])
        assert spilled and any(b"secret 1" in body for body in spilled.values()) != is_encrypted
        assert report(db, query).is_distributed
    assert not s3_lake.objects("lake/spill-")


def test_workers_keep_an_encrypted_lakes_data_encrypted(workers, tmp_path, root_key, monkeypatch):
    import ray

    fetched, get = [], ray.get
    monkeypatch.setattr(ray, "get", lambda *a, **k: fetched.append(v := get(*a, **k)) or v)
    with skipstone.connect(tmp_path / "encrypted", key=root_key) as db:
        twins = Twins(workers.use(db))
        twins.duck.execute(f"CREATE TABLE t AS {ROWS}")
        db.sql(f"CREATE TABLE t {SMALL_FILES} AS {ROWS}; CREATE INDEX by_s ON t (s); ROTATE KEYS")
        twins.run("INSERT INTO t FROM t")
        db.sql("REKEY")
        twins.check("SELECT s, count(*) FROM t GROUP BY s")
        twins.check("FROM t WHERE s < 'secret 3'")
        assert by_workers(db) and db.check() == []
    shuffled = [bytes(each) for each in fetched if hasattr(each, "nbytes") or type(each) is bytes]
    files = [path.read_bytes() for path in (tmp_path / "encrypted").rglob("*") if path.is_file()]
    assert sum(map(len, shuffled)) > 1 << 20
    assert not any(b"secret 1" in each for each in shuffled + files)


@pytest.mark.thorough
@pytest.mark.parametrize("sink", ["ShuffleWrite", "CubeWrite", "FileWorkSink"])
def test_a_build_survives_a_killed_worker(twins, monkeypatch, parquet_files, sink):
    twins.duck.execute(f"CREATE TABLE t AS {ROWS}")
    twins.db.sql(f"CREATE TABLE t {SMALL_FILES} AS {ROWS}")
    killed = kill_workers(monkeypatch, lambda task, n: not n and sink.encode() in dumps(task.sink))
    twins.db.sql("CREATE INDEX by_h ON t (h); CREATE INDEX by_s ON t USING bloom (s)")
    assert killed and twins.db.check() == []
    twins.check("FROM t WHERE h < 500 OR s = 'secret 1'")


@pytest.mark.thorough
def test_the_spill_files_of_killed_workers_are_removed(workers, tmp_path, monkeypatch):
    with skipstone.connect(tmp_path / "tight", spill_size=0) as db:
        workers.use(db, "xsmall").sql(f"CREATE TABLE t {SMALL_FILES} AS {ROWS}")
        killed = kill_workers(
            monkeypatch, lambda task, n: not n and 0 in task.splits and not task.paths(task.splits)
        )
        query = "SELECT count(m) FROM (SELECT id, min(s) AS m FROM t GROUP BY id)"
        assert db.sql(query).fetchall() == [(60000,)] and killed
    assert not list(tmp_path.glob("tight/spill-*"))


def test_the_files_of_a_task_whose_report_is_lost_do_not_count(twins, monkeypatch, parquet_files):
    from ray.exceptions import RayError

    from skipstone.cluster.scheduling.job import Job

    receive, lost = Job._receive, []

    def lose_one(*arguments):
        if (report := receive(*arguments)).results and not lost:
            lost.append(report)
            raise RayError
        return report

    monkeypatch.setattr(Job, "_receive", lose_one)
    twins.duck.execute(f"CREATE TABLE t AS {ROWS}")
    twins.db.sql(f"CREATE TABLE t CLUSTER BY (h) {SMALL_FILES} AS {ROWS}")
    twins.check("FROM t")
    assert lost and len(parquet_files()) == len(twins.db.sql("SHOW FILES FROM t").fetchall())
