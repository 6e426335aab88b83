"""The cache saves requests, keeps to its size, and never changes an answer."""

import random
import shutil
import stat

import pytest
from oracle import plain_duckdb

ROWS = "SELECT i, md5(i::VARCHAR || '{}') AS s FROM range(10000) r(i)"
DIGEST = "SELECT count(*), sum(hash(i, s)) FROM "


@pytest.fixture
def scan(s3_lake):
    """A function that checks a table through a new connection, and counts the requests."""
    with s3_lake.connect_cold() as db:
        for table in "abcdefgh":
            db.sql(f"CREATE TABLE {table} AS {ROWS.format(table)}")

    def scan(table, **options):
        expected = plain_duckdb().sql(f"{DIGEST} ({ROWS.format(table)})").fetchall()
        with s3_lake.connect(**options) as db:
            s3_lake.proxy.requests.clear()
            assert db.sql(DIGEST + table).fetchall() == expected
            return len(s3_lake.proxy.requests)

    return scan


def test_the_cache_outlives_a_connection_and_any_damage(s3_lake, scan):
    assert scan("a") > 0 == scan("a")
    assert stat.S_IMODE(s3_lake.cache.stat().st_mode) == 0o700
    rng = random.Random(0)
    for damage in (
        lambda data: data[: len(data) // 2],
        lambda data: rng.randbytes(len(data)),
        lambda data: data[: len(data) // 2] + b"x" + data[len(data) // 2 + 1 :],
        lambda data: b"",
    ):
        for path in s3_lake.cache.iterdir():
            path.write_bytes(damage(path.read_bytes()))
        assert scan("a") > 0 == scan("a")
    shutil.rmtree(s3_lake.cache)
    assert scan("a") > 0 == scan("a")
    shutil.rmtree(s3_lake.cache)
    s3_lake.cache.write_text("not a folder")
    assert scan("a") > 0


def test_the_least_recently_read_is_evicted_first(s3_lake, scan):
    for table in "abacadaeafagah":
        scan(table, cache_size="2MB")
        assert sum(path.stat().st_blocks * 512 for path in s3_lake.cache.iterdir()) <= 2_000_000
    assert [scan(table, cache_size="2MB") > 0 for table in "hab"] == [False, False, True]


def test_a_writer_caches_what_it_wrote(s3_lake):
    with s3_lake.connect() as db:
        db.sql(f"CREATE TABLE t AS {ROWS.format('')}")
        assert s3_lake.requests_of(db.sql(DIGEST + "t").fetchall) == []
        db.sql("DROP TABLE t; VACUUM RETAIN 0 SECONDS")
    assert [path.name for path in s3_lake.cache.iterdir()] == ["used"]
