"""A dropped column is in no byte of the lake after OPTIMIZE and VACUUM, and is never published."""

import sqlite3

import pyarrow.parquet as pq
import pytest
from pyiceberg.table import StaticTable

import skipstone

pytestmark = pytest.mark.plain_folder

SECRET = "top-secret"
ROWS = f"SELECT i AS id, i % 3 AS part, '{SECRET}' || i AS ssn FROM range(3000) r(i)"
ERASE = "OPTIMIZE; VACUUM RETAIN 0 SECONDS"
DROP = "ALTER TABLE t DROP COLUMN ssn"


def holds_secret(path):
    """Whether the file has the secret: as it is, in hex as in statistics, or compressed."""
    data = path.read_bytes()
    if path.suffix == ".parquet":
        data += repr(pq.ParquetFile(path).read().to_pydict()).encode()
    return SECRET.encode() in data or SECRET.encode().hex().encode() in data


def files_with_secret(lake):
    return [path.name for path in lake.rglob("*") if path.is_file() and holds_secret(path)]


def publish(db, table="t"):
    return StaticTable.from_metadata(db.sql(f"PUBLISH TABLE {table} AS ICEBERG").fetchone()[0])


def handed_out(table):
    """Return the text of all data files and manifest entries of the current snapshot."""
    found = [
        (entry.data_file.lower_bounds, entry.data_file.upper_bounds)
        for manifest in table.current_snapshot().manifests(table.io)
        for entry in manifest.fetch_manifest_entry(table.io, discard_deleted=False)
    ]
    paths = (task.file.file_path for task in table.scan().plan_files())
    return repr([found, [pq.ParquetFile(path).read().to_pydict() for path in paths]])


LOSSES = {
    "copies": f"""
        CREATE TABLE t AS {ROWS}; CREATE INDEX whole ON t (id DESC);
        CREATE INDEX partial_copy ON t (part) INCLUDE (ssn); CREATE INDEX computed ON t ((id % 7));
        CREATE INDEX summary ON t USING bloom (id); {DROP}""",
    "partitions": f"CREATE TABLE t PARTITIONED BY (part) AS {ROWS}; {DROP}",
    "log, default and queries": f"""
        CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1); CHECKPOINT;
        ALTER TABLE t ADD ssn TEXT DEFAULT '{SECRET}'; INSERT INTO t (id) VALUES (2);
        FROM t WHERE ssn = '{SECRET}'; {DROP}""",
    "added again": f"CREATE TABLE t AS {ROWS}; {DROP}; ALTER TABLE t ADD ssn TEXT DEFAULT 'x'",
    "clone": f"CREATE TABLE t AS {ROWS}; {DROP}; CREATE TABLE c CLONE t",
    "index and view": f"""
        CREATE TABLE t AS {ROWS}; CREATE INDEX i ON t USING compact (ssn); DROP INDEX i;
        CREATE MATERIALIZED VIEW m AS SELECT max(ssn) FROM t; {DROP} CASCADE""",
    "copy of another zone": f"""
        SET TimeZone = 'Asia/Tokyo'; CREATE TABLE t AS SELECT *, now() AS seen FROM ({ROWS});
        CREATE INDEX i ON t ((seen::DATE)); SET TimeZone = 'UTC'; {DROP}""",
    "field": f"""
        CREATE TABLE t AS SELECT id, {{'part': part, 'ssn': ssn}} AS s FROM ({ROWS});
        CREATE MATERIALIZED VIEW m AS SELECT id, s FROM t;
        ALTER TABLE t ALTER s TYPE STRUCT(part INT)""",
    "deferred view": f"""
        CREATE TABLE t AS {ROWS};
        CREATE INDEX i ON TABLE t (ssn) AS 'AGGREGATE' WITH DEFERRED REBUILD
            IDXPROPERTIES ('AGGREGATES' = 'count(ssn)');
        ALTER INDEX i ON t REBUILD; CREATE OR REPLACE TABLE t AS SELECT id, 'x' AS ssn FROM t""",
    "restore": f"""
        CREATE TABLE t AS SELECT 1 AS id; CREATE INDEX i ON t (id);
        ALTER TABLE t ADD ssn TEXT; UPDATE t SET ssn = '{SECRET}'; OPTIMIZE;
        RESTORE t TO VERSION 2""",
    "restored": f"CREATE TABLE t AS {ROWS}; {DROP}; OPTIMIZE; RESTORE t TO VERSION 2",
    "published again": f"""
        CREATE TABLE t AS {ROWS}; PUBLISH TABLE t AS ICEBERG; {DROP}; PUBLISH TABLE t AS ICEBERG""",
}
QUICK = ("copies", "log, default and queries", "published again")


@pytest.mark.parametrize(
    "loss",
    [pytest.param(each, marks=[pytest.mark.thorough] * (each not in QUICK)) for each in LOSSES],
)
def test_no_byte_of_a_dropped_column_is_left(db, lake, loss):
    db.sql(LOSSES[loss])
    expected = db.sql("FROM t ORDER BY id").fetchall()
    assert files_with_secret(lake)
    db.sql(ERASE)
    assert files_with_secret(lake) == []
    version = db.version
    db.sql("OPTIMIZE")
    assert db.version == version
    assert (db.sql("FROM t ORDER BY id").fetchall(), db.check()) == (expected, [])


def test_a_dropped_column_is_erased_even_if_sqlite_does_not_zero_free_space(lake, monkeypatch):
    def connect(*arguments, connect=sqlite3.connect, **options):
        (driver := connect(*arguments, **options)).execute("PRAGMA secure_delete = OFF")
        return driver

    monkeypatch.setattr(sqlite3, "connect", connect)
    with skipstone.connect(lake) as db:
        db.sql(f"{LOSSES['log, default and queries']}; {ERASE}")
        assert files_with_secret(lake) == []


@pytest.mark.thorough
def test_compaction_erases_a_dropped_column_too(db, lake):
    db.sql(LOSSES["copies"])
    assert db.compact() and not db.compact()
    db.sql("VACUUM RETAIN 0 SECONDS")
    assert files_with_secret(lake) == []


@pytest.mark.parametrize("was_published", [False, True])
def test_a_dropped_column_is_not_published(db, caplog, was_published):
    db.sql(f"CREATE TABLE t AS {ROWS}")
    if was_published:
        assert SECRET in handed_out(publish(db))
    db.sql(f"{DROP}; CREATE TABLE c CLONE t; ALTER TABLE c ADD ssn TEXT")
    assert ("PUBLISH it again" in caplog.text) == was_published
    for name in ("t", "c"):
        table = publish(db, name)
        assert SECRET not in handed_out(table)
        assert table.scan("id >= 10").to_arrow().num_rows == 2990


def test_no_deleted_value_is_published_as_a_bound(db):
    db.sql(f"CREATE TABLE t AS FROM (VALUES ('a'), ('b'), ('{SECRET}')) v(s)")
    publish(db)
    db.sql("DELETE FROM t WHERE s > 'b'")
    for _ in range(2):  # the second uses the rewritten file again
        table = publish(db)
        assert SECRET not in handed_out(table)
        assert [len(table.scan(f"s = '{each}'").plan_files()) for each in "bc"] == [1, 0]


def test_the_hidden_column_of_a_merge_engine_is_not_published(db):
    db.sql("""CREATE TABLE t (id INT PRIMARY KEY, seq INT, a INT)
                  WITH (merge_engine = 'partial-update', sequence_field = 'seq');
              INSERT INTO t VALUES (1, 1, 5), (1, 2, NULL)""")
    assert "_sequences" not in handed_out(table := publish(db))
    assert table.scan().to_arrow().to_pylist() == [{"id": 1, "seq": 2, "a": 5}]
