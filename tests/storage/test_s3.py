"""Lakes and source files in S3 work with few requests, and survive S3's failures."""

import io
import itertools
import random
import traceback
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import servers
from deltalake import write_deltalake
from oracle import Twins
from proxies import in_sequence

import skipstone
from skipstone.store.backend import s3_client

ROWS = "SELECT i, hash(i) % 100000 AS h, md5(i::VARCHAR) AS s FROM range(200000) r(i)"


def parquet(**columns):
    pq.write_table(pa.table(columns), buffer := io.BytesIO())
    return buffer.getvalue()


def test_another_machine_sees_the_same_lake(s3_lake):
    with s3_lake.connect() as db:
        twins = Twins(db)
        twins.run(f"CREATE TABLE t AS {ROWS}")
        db.sql("CREATE INDEX by_h ON t (h); CREATE INDEX by_s ON t (s) AS 'bloom'")
        twins.run("DELETE FROM t WHERE i % 7 = 0; INSERT INTO t VALUES (-1, 5, 'new')")
        assert all(row[3].startswith(f"{s3_lake.url}/data/") for row in db.sql("SHOW FILES FROM t"))
    with s3_lake.connect_cold(read_only=True) as twins.db:
        twins.check("FROM t WHERE h = 5")
        twins.check("FROM t WHERE s = md5('8')")
        twins.check("SELECT count(*), sum(h), max(s) FROM t")
        assert twins.db.check() == []


def test_a_lookup_takes_few_requests_and_then_none(s3_lake):
    with s3_lake.connect() as db:
        db.sql(f"CREATE TABLE t AS {ROWS}; CREATE INDEX by_h ON t (h)")
    lookup = "EXPLAIN ANALYZE FROM t WHERE h = 5"
    with s3_lake.connect_cold() as db:
        s3_lake.proxy.delay, plans = 0.05, []
        cold = s3_lake.requests_of(lambda: plans.append(str(db.sql(lookup).fetchall())))
        assert 0 < in_sequence(cold) <= 5
        assert sum(each.bytes for each in cold) < 2_000_000
        assert f"{len(cold)} request" in plans[0]
    with s3_lake.connect(cache_dir=s3_lake.cache.with_name("cache0")) as db:
        assert s3_lake.requests_of(lambda: plans.append(str(db.sql(lookup).fetchall()))) == []
        assert "0 requests" in plans[1]


def test_the_variables_of_aws_are_used(s3_lake, monkeypatch):
    for name, value in servers.CREDENTIALS.items():
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_lake.proxy.url)
    with s3_lake.connect(storage_options=None) as db:
        assert db.sql("CREATE TABLE t AS FROM range(5000); SELECT count(*) FROM t").fetchone() == (
            5000,
        )
    assert len(s3_lake.objects("lake/data/")) >= 1


def test_a_large_file_goes_in_parts_and_a_failed_part_is_sent_again(s3_lake):
    faults = iter([500, "drop", "lose", 503])
    s3_lake.proxy.fault = lambda request: next(faults, None) if "partNum" in request.path else None
    with s3_lake.connect() as db:
        twins = Twins(db)
        twins.run("CREATE TABLE t AS SELECT unhex(sha256(i::VARCHAR)) AS b FROM range(400000) r(i)")
    assert sum("partNumber" in each.path for each in s3_lake.proxy.requests) > 3
    with s3_lake.connect_cold() as twins.db:
        twins.check("SELECT sum(hash(b)) FROM t", modes=["true"])


@pytest.mark.thorough
def test_listings_are_paged_and_deletes_batched(s3_lake):
    with s3_lake.connect() as db:
        db.sql("CREATE TABLE t WITH (file_rows = 1) AS FROM range(1100); DROP TABLE t")
        requests = s3_lake.requests_of(lambda: db.sql("VACUUM RETAIN 0 SECONDS"))
    assert s3_lake.objects() == ["lake/skipstone.json"]
    assert any("continuation-token" in each.path for each in requests)
    assert sum(each.method == "POST" for each in requests) == 2


@pytest.mark.parametrize("fault", [500, 503, "drop", "lose", "cut"])
def test_faults_are_survived(s3_lake, fault):
    rng = random.Random(0)
    s3_lake.proxy.fault = lambda request: fault if rng.random() < 0.2 else None
    with s3_lake.connect(cache_size=0) as db:
        twins = Twins(db)
        twins.run("CREATE TABLE t AS SELECT i, i % 9 AS n FROM range(9000) r(i)")
        db.sql("CREATE INDEX by_n ON t (n)")
        twins.run("UPDATE t SET n = n + 1 WHERE i % 2 = 0; INSERT INTO t FROM t")
        db.sql("OPTIMIZE; VACUUM RETAIN 0 SECONDS")
        twins.check("SELECT n, count(*), sum(i) FROM t WHERE n > 2 GROUP BY n")
        assert db.check() == []


@pytest.mark.parametrize(
    ("status", "kind", "message"),
    [
        (403, skipstone.AccessError, "refuses the credentials"),
        (503, skipstone.OperationalError, "S3 answers 503"),
        ("drop", skipstone.OperationalError, "cannot be reached"),
    ],
)
def test_a_lasting_fault_is_named_and_stores_nothing(s3_lake, monkeypatch, status, kind, message):
    monkeypatch.setitem(s3_client._RETRIES, "max_retries", 1)
    options = s3_lake.options["storage_options"] | {"session_token": "the-token"}
    with s3_lake.connect(cache_size=0, storage_options=options) as db:
        db.sql("CREATE TABLE t AS FROM range(5000)")
        keys, s3_lake.proxy.fault = s3_lake.objects(), lambda request: status
        for sql in ("INSERT INTO t FROM range(5000)", "SELECT sum(hash(range)) FROM t"):
            with pytest.raises(kind, match=message) as caught:
                db.sql(sql).fetchall()
            shown = "".join(traceback.format_exception(caught.value))
            assert not any(each in shown for each in ("the-token", *servers.CREDENTIALS.values()))
        with pytest.raises(kind, match=message):
            s3_lake.connect()
        s3_lake.proxy.fault = lambda request: None
        assert (db.version, s3_lake.objects()) == (1, keys)
        assert db.sql("SELECT count(DISTINCT range) FROM t").fetchall() == [(5000,)]


def test_a_wrong_location_or_catalog_is_refused_and_nothing_is_written(s3_lake, tmp_path):
    s3_lake.connect().close()
    other = {**s3_lake.options, "catalog": f"sqlite:///{tmp_path}/other.db"}
    skipstone.connect(f"{s3_lake.url}2", **other).close()
    s3_lake.put("photos/cat.jpg", b"")
    keys, empty = s3_lake.objects(), f"sqlite:///{tmp_path}/empty.db"
    for url, options, message in [
        (s3_lake.url, other, "another lake's"),
        (f"{s3_lake.url}3", other, "another lake's"),
        (s3_lake.url, other | {"catalog": empty}, "is empty"),
        (s3_lake.url, other | {"catalog": None}, "needs a catalog"),
        (f"s3://{s3_lake.bucket}/photos", other | {"catalog": empty}, "not a Skipstone lake"),
        ("s3://no-such-bucket/lake", other | {"catalog": empty}, "no such bucket"),
        ("s3://user:password@bucket/lake", other, "no credentials in it"),
        (
            s3_lake.url,
            other | {"storage_options": {"endpoint": s3_lake.proxy.url}},
            "no credentials",
        ),
        (
            s3_lake.url,
            other | {"storage_options": s3_lake.moto.options() | {"reg": "x"}},
            'no "reg"',
        ),
        (s3_lake.url, other | {"cache_size": "much"}, "is a size"),
    ]:
        with pytest.raises(skipstone.Error, match=message):
            skipstone.connect(url, **options)
    assert s3_lake.objects() == keys
    assert not (tmp_path / "empty.db").exists()


@pytest.mark.parametrize("data", [None, b"short"])
def test_a_lost_object_is_named(s3_lake, data):
    with s3_lake.connect() as db:
        db.sql("CREATE TABLE t AS FROM range(5000)")
        [key] = (key for key in s3_lake.objects() if key.endswith(".parquet"))
        s3_lake.moto.s3.delete_object(Bucket=s3_lake.bucket, Key=key)
        if data:
            s3_lake.put(key, data)
        assert key in str(db.check())  # whatever the cache has
    with s3_lake.connect_cold() as db, pytest.raises(skipstone.CorruptionError, match=key):
        db.sql("FROM t").fetchall()


def test_a_query_whose_version_is_vacuumed_is_right_or_says_so(s3_lake):
    with s3_lake.connect() as db, s3_lake.connect_cold(threads=1) as reader:
        db.sql("CREATE TABLE t WITH (file_rows = 20000) AS FROM range(3000000) r(i)")
        reader.sql("BEGIN; SHOW TABLES")
        stream = reader.cursor().execute("SELECT repeat('x', 100) || i FROM t")
        db.sql("DROP TABLE t; VACUUM RETAIN 0 SECONDS")
        with pytest.raises(skipstone.ConflictError, match="VACUUM"):
            reader.sql("SELECT sum(hash(i)) FROM t")
        with pytest.raises(skipstone.ConflictError, match="VACUUM"):
            stream.fetchall()


def test_files_in_s3_are_loaded_and_read_in_place(s3_lake, lake):
    csv = s3_lake.put("in/a b+c.csv", "id;name\n007;Zoë\n".encode())
    for day in (1, 2):
        s3_lake.put(f"events/day={day}/0.parquet", parquet(n=[day * 10]))
    events = f"s3://{s3_lake.bucket}/events"
    with skipstone.connect(lake, storage_options=s3_lake.options["storage_options"]) as db:
        db.load("people", csv)
        db.load("loaded", f"{events}/*/*.parquet")
        db.sql(f"CREATE EXTERNAL TABLE e FROM '{events}'")
        assert db.sql("FROM people").fetchall() == [("007", "Zoë")]
        for source in ("loaded", "e", f"read_parquet('{events}/*/*.parquet')"):
            assert db.sql(f"SELECT day, n FROM {source} ORDER BY n").fetchall() == [
                (1, 10),
                (2, 20),
            ]
        s3_lake.put("events/day=2/0.parquet", parquet(n=[21]))
        for source in ("e", f"read_parquet('{events}/*/*.parquet')"):
            assert db.sql(f"SELECT sum(n) FROM {source}").fetchall() == [(31,)]
        with pytest.raises(skipstone.NotSupportedError, match=r"^Skipstone cannot write to S3"):
            db.sql(f"COPY e TO '{events}.csv'")
        with pytest.raises(skipstone.Error, match=r"missing\.csv"):
            db.load("people", f"{events}/missing.csv")


def test_a_local_lake_reads_a_url_that_is_only_in_a_parameter(s3_lake, lake):
    url, options = s3_lake.put("in/a.parquet", parquet(n=[1])), s3_lake.options["storage_options"]
    with skipstone.connect(lake, storage_options=options) as db:
        db.sql("CREATE TABLE t AS FROM read_parquet(?)", [[url]])
    with skipstone.connect(lake, storage_options=options) as db:
        db.cursor().executemany("INSERT INTO t FROM read_parquet(?)", [[url], [url]])
        assert db.sql("SELECT sum(n) FROM t").fetchall() == [(3,)]


def test_a_delta_table_in_s3_changes_under_its_index(s3_lake, tmp_path):
    def append(**columns):
        write_deltalake(folder := tmp_path / "delta", pa.table(columns), mode="append")
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            if (key := path.relative_to(tmp_path).as_posix()) not in s3_lake.objects("delta/"):
                s3_lake.put(key, path.read_bytes())

    append(n=[1, 2])
    with s3_lake.connect() as db:
        db.sql(
            f"CREATE EXTERNAL TABLE e FROM 's3://{s3_lake.bucket}/delta'; CREATE INDEX i ON e (n)"
        )
        append(n=[2, 3])
        for sql in ("SET use_indexes = 'always'", "REFRESH TABLE e"):
            assert db.sql(f"{sql}; SELECT count(*) FROM e WHERE n = 2").fetchall() == [(2,)]


def test_an_index_table_names_files_as_others_know_them(s3_lake):
    external = s3_lake.put("in/a b%.parquet", parquet(n=[1]))
    with s3_lake.connect() as db:
        db.sql(f"CREATE EXTERNAL TABLE e FROM 's3://{s3_lake.bucket}/in'; CREATE TABLE t AS FROM e")
        for table, path in {"e": external, "t": db.sql("SHOW FILES FROM t").fetchone()[3]}.items():
            db.sql(f"CREATE INDEX i ON TABLE {table} (n) AS 'compact' IN TABLE of_{table}")
            assert db.sql(f"SELECT _bucketname FROM of_{table}").fetchall() == [(path,)]


def test_a_table_is_published_in_the_bucket(s3_lake):
    with s3_lake.connect() as db:
        db.sql("CREATE TABLE t AS FROM range(5000); DELETE FROM t WHERE range < 10")
        [(location,)] = db.sql("PUBLISH TABLE t AS ICEBERG").fetchall()
        assert location.startswith(s3_lake.url)
        db.sql(f"CREATE EXTERNAL TABLE e FROM '{location}'")
        assert db.sql("SELECT count(*), min(range) FROM e").fetchall() == [(4990, 10)]


def test_each_request_of_a_write_may_be_the_last(s3_lake, monkeypatch):
    monkeypatch.setitem(s3_client._RETRIES, "max_retries", 0)
    with s3_lake.connect() as db:
        db.sql(
            "CREATE TABLE t WITH (file_rows = 3000) AS FROM range(9); CREATE INDEX i ON t (range)"
        )
        for allowed in itertools.count():
            count = itertools.count()
            s3_lake.proxy.fault = lambda _, n=count, a=allowed: None if next(n) < a else "lose"
            try:
                db.sql("INSERT INTO t FROM range(5000)")
                break
            except skipstone.OperationalError:
                s3_lake.proxy.fault = lambda request: None
                assert db.sql("SELECT count(*) FROM t").fetchall() == [(9,)]
        s3_lake.proxy.fault = lambda request: None
        assert allowed > 1
        assert (db.sql("SELECT count(*) FROM t").fetchall(), db.check()) == ([(5009,)], [])
