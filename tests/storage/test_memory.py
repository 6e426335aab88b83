"""`memory_limit` bounds the whole process, and one cache serves every kind of entry."""

import subprocess
import sys

import pyarrow as pa
import pytest

import skipstone
from skipstone.engine.error_translation import OutOfMemoryError
from skipstone.table.writer.cube_writer import CubeWriter

WIDE = "SELECT i AS id, repeat(md5(i::VARCHAR), 320) AS body FROM range(60000) r(i)"
EMBEDDINGS = """
import numpy as np, pyarrow as pa
values = pa.FixedSizeListArray.from_arrays(np.random.rand(1536000).astype('f4'), 1536)
batches = (pa.record_batch({'id': np.arange(1000) * 80 + n, 'e': values}) for n in range(80))
db.sql('CREATE TABLE t (id BIGINT PRIMARY KEY, e FLOAT[1536])')
schema = pa.schema({'id': pa.int64(), 'e': values.type})
db.write('t', pa.RecordBatchReader.from_batches(schema, batches), mode='upsert')
"""


def caches(db):
    return {name: rest for name, *rest in db.sql("SHOW CACHES")}


@pytest.mark.plain_folder
def test_the_cache_keeps_to_the_smallest_limit_of_the_open_lakes(db, tmp_path):
    db.sql("CREATE TABLE t (PRIMARY KEY (k)) AS SELECT md5(i::VARCHAR) k FROM range(400000) r(i)")
    upsert = "INSERT OR REPLACE INTO t SELECT md5(i::VARCHAR) FROM range(500) r(i)"
    db.sql(f"{upsert}; {upsert}")
    size, hits, misses = caches(db)["primary keys"]
    assert size > 12_000_000 and hits > 0 and misses > 0
    with skipstone.connect(tmp_path / "small", memory_limit="50MB"):
        db.sql(upsert)
        assert sum(size for size, *_ in caches(db).values()) <= 10_000_000
    db.sql(upsert)
    assert caches(db)["primary keys"][0] >= size
    db.sql("SET memory_limit = '50MB'")
    assert sum(size for size, *_ in caches(db).values()) <= 10_000_000


@pytest.mark.plain_folder
def test_closing_a_lake_frees_its_part_of_the_cache(db, tmp_path):
    before = caches(db)["manifests"][0]
    with skipstone.connect(tmp_path / "other") as other:
        other.sql("CREATE TABLE t AS FROM range(10000); SELECT sum(range) FROM t")
        assert caches(db)["manifests"][0] > before
    assert caches(db)["manifests"][0] <= before


@pytest.mark.parametrize("clauses", ["(PRIMARY KEY (s, i))", "CLUSTER BY (n DESC)"])
def test_a_sort_that_runs_out_of_memory_goes_by_ranges(twins, monkeypatch, clauses):
    def write(writer, cursor, source, params=None, order=(), *arguments, **options):
        whole(writer, cursor, source, params, order, *arguments, **options)
        if order and writer.rows > 1000:
            raise OutOfMemoryError("Out of Memory Error")

    whole, db = CubeWriter.write, twins.db
    monkeypatch.setattr(CubeWriter, "write", write)
    rows = "SELECT i, nullif(i % 3, 1) AS n, md5((i // 2)::VARCHAR) AS s FROM range(9000) r(i)"
    twins.duck.execute(f"CREATE TABLE t AS {rows}")
    db.sql(f"CREATE TABLE t {clauses} AS {rows}; CREATE INDEX z ON t USING zorder (i, n)")
    keys, order = ("s, i", "s, i") if "KEY" in clauses else ("n", "n DESC")
    in_order = twins.duck.sql(f"SELECT {keys} FROM t ORDER BY {order}").fetchall()
    assert db.sql(f"SELECT {keys} FROM t").fetchall() == in_order
    twins.check("FROM t WHERE i < 4000 AND n = 2")
    assert db.check() == []


@pytest.mark.thorough
@pytest.mark.plain_folder
@pytest.mark.parametrize(
    "work",
    [
        f"db.sql('''CREATE TABLE t AS {WIDE}; CREATE INDEX i ON t (id DESC)''')",
        f"db.sql('''CREATE TABLE t AS {WIDE}; UPDATE t SET id = -id; OPTIMIZE''')",
        EMBEDDINGS,
    ],
    ids=["index", "update", "embeddings"],
)
def test_wide_rows_stay_within_the_limit(lake, work):
    program = f"""import skipstone
db = skipstone.connect({str(lake)!r}, memory_limit='512MB', threads=2)
{work}
print(next(line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line))"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) * 1024 < 512e6 + 200e6


@pytest.mark.thorough
@pytest.mark.plain_folder
def test_a_connection_that_needs_little_takes_no_memory_from_another(db, lake):
    def rows():  # the writer is busy, and waits for the reader
        count = reader.sql("SELECT count(DISTINCT a) + len(list(a)) AS n FROM t").to_arrow_table()
        yield from count.to_batches()

    db.sql("CREATE TABLE t AS SELECT md5(i::TEXT) AS a FROM range(2500000) AS r(i)")
    options = {"memory_limit": "500MB", "threads": 1}
    with skipstone.connect(lake, **options) as reader, skipstone.connect(lake, **options) as writer:
        writer.write("u", pa.RecordBatchReader.from_batches(pa.schema({"n": pa.int64()}), rows()))
    assert db.sql("FROM u").fetchall() == [(5_000_000,)]


@pytest.mark.thorough
@pytest.mark.plain_folder
def test_connections_that_work_at_once_share_the_limit(db, lake):
    db.sql("CREATE TABLE t AS SELECT md5(i::TEXT) AS a FROM range(5000000) AS r(i)")
    program = f"""import skipstone
from concurrent.futures import ThreadPoolExecutor
def work(_):
    with skipstone.connect({str(lake)!r}, memory_limit='512MB', threads=2) as db:
        return db.sql('SELECT max(n) FROM (SELECT rank() OVER (ORDER BY a) AS n FROM t)').fetchall()
assert list(ThreadPoolExecutor(4).map(work, range(4))) == 4 * [[(5000000,)]]
print(next(line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line))"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    # The peak depends on how soon the limits are lowered. With no sharing, it is far higher.
    assert int(done.stdout) * 1024 < 900e6
