"""PyIceberg reads what Skipstone publishes, and gets Skipstone's rows."""

import datetime as dt
import shutil
import threading
from decimal import Decimal
from pathlib import Path

import pytest
from pyiceberg.table import StaticTable
from random_lakes import NESTED, VALUES, cast

import skipstone

pytestmark = pytest.mark.plain_folder  # PyIceberg would look for a bucket at AWS

ROWS = """
    SELECT i AS id, ['a b', 'c/%', NULL][i % 3 + 1] AS "the shop",
        TIMESTAMPTZ '1969-12-20 00:00:00Z' + to_minutes(i * 7) AS ts,
        (i / 4)::DECIMAL(9, 2) AS price, {'tags': [i], 'm': MAP {'k': i}} AS info
    FROM range(12000) r(i)
"""


def publish(db, table="t"):
    [(location,)] = db.sql(f"PUBLISH TABLE {table} AS ICEBERG").fetchall()
    return StaticTable.from_metadata(location)


def paths(table):
    return {task.file.file_path for task in table.scan().plan_files()}


def own_paths(db):
    return {row[3] for row in db.sql("SHOW FILES FROM t")}


def assert_same(db, table, condition="true"):
    db.register("published", table.scan(condition).to_arrow())
    theirs, ours = (
        db.sql(f"FROM {each} ORDER BY 1") for each in ("published", f"t WHERE {condition}")
    )
    assert (theirs.columns, theirs.fetchall()) == (ours.columns, ours.fetchall())


def test_updates_a_renamed_column_and_partitions(db):
    db.sql(
        f'CREATE TABLE t PARTITIONED BY ("the shop", month(ts)) WITH (file_rows = 1000) AS {ROWS}'
    )
    first = publish(db)
    assert paths(first) == own_paths(db)
    assert [str(each.transform) for each in first.spec().fields] == ["identity", "month"]
    db.sql("""
        UPDATE t SET price = -1 WHERE id = 7; DELETE FROM t WHERE id BETWEEN 100 AND 110;
        ALTER TABLE t RENAME price TO cost; ALTER TABLE t ADD COLUMN price VARCHAR;
        INSERT INTO t (id, price) VALUES (-1, 'new')
    """)
    second = publish(db)
    assert 1 <= len(paths(second) - own_paths(db)) <= 3
    assert len(second.snapshots()) == 2
    assert (
        second.scan(snapshot_id=first.current_snapshot().snapshot_id).to_arrow().num_rows == 12000
    )
    for condition in (
        "id = 7",
        "cost < 0.50",
        "ts < '1970-01-01T00:00:00+00:00'",
        "ts IS NULL",
        "\"the shop\" = 'c/%'",
    ):
        assert_same(db, second, condition)
        assert len(second.scan(condition).plan_files()) < len(paths(second)) / 2
    assert_same(db, second)
    assert paths(publish(db)) == paths(second)

    db.sql('ALTER TABLE t ADD COLUMN n INT DEFAULT 5; ALTER TABLE t RENAME "the shop" TO shop')
    assert_same(db, publish(db))
    db.sql("OPTIMIZE; ALTER TABLE t RENAME shop TO store; DELETE FROM t WHERE id = 1")
    location = publish(db).metadata_location
    db.sql("VACUUM RETAIN 0 SECONDS")
    assert_same(db, last := StaticTable.from_metadata(location))
    db.sql(f"CREATE EXTERNAL TABLE e FROM '{last.location()}'")
    assert db.sql("FROM e ORDER BY id").fetchall() == db.sql("FROM t ORDER BY id").fetchall()
    for statement in ("TRUNCATE t", "CREATE OR REPLACE TABLE t AS SELECT 'x' AS id"):
        db.sql(statement)
        assert_same(db, publish(db))


@pytest.mark.parametrize("partition", ["d", "day(d)", "year(ts), hour(ts)", "ts", "n", "x", "ok"])
def test_partitions_of_every_kind(db, partition):
    db.sql(f"""
        CREATE TABLE t PARTITIONED BY ({partition}) AS
        SELECT i, DATE '1969-12-30' + i::INT AS d, d + INTERVAL 30 MINUTE AS ts,
            (i - 1.5)::DECIMAL(20, 1) AS n, i / 2 AS x, i > 1 AS ok
        FROM (FROM range(4) UNION ALL SELECT NULL) r(i)
    """)
    table = publish(db)
    for condition in (
        "true",
        "d < '1970-01-01'",
        "ts = '1969-12-31T00:30:00'",
        "n < 0.0",
        "ok = true",
    ):
        assert_same(db, table, condition)


@pytest.mark.parametrize("change", ["", "DELETE FROM t WHERE rowid = 1"])
def test_every_type(db, change):
    skipped = ("TIMESTAMP", "DATE", "TIME")  # Python holds neither their far values nor 24:00
    types = {name: each for name, each in (VALUES | NESTED).items() if not name.startswith(skipped)}
    columns = (
        f"unnest([{', '.join(cast(value, type_) for value in values)}]) AS c{at}"
        for at, (type_, values) in enumerate(types.items())
    )
    db.sql(f"CREATE TABLE t AS SELECT {', '.join(columns)}; CREATE TABLE back AS FROM t LIMIT 0")
    db.sql(f"ALTER TABLE t SET (write_only = true); {change}")
    db.register("published", publish(db).scan().to_arrow())
    db.sql("INSERT INTO back FROM published")
    as_text = "SELECT CAST(COLUMNS(*) AS VARCHAR) FROM "
    assert db.sql(as_text + "back").fetchall() == db.sql(as_text + "t").fetchall()


def test_the_nearest_type_that_keeps_the_values(db):
    db.sql("""
        CREATE TABLE t AS SELECT 5::HUGEINT AS total, TIMESTAMP_NS '2024-01-01' AS coarse,
            TIMESTAMP_NS '2024-01-01 00:00:00.000000001' AS fine, {'a': 1}::VARIANT AS v,
            TIMESTAMP_S '2024-01-01' AS s
    """)
    day = dt.datetime(2024, 1, 1)
    assert list(publish(db).scan().to_arrow().to_pylist()[0].values()) == [
        *(Decimal(5), day, "2024-01-01 00:00:00.000000001", '{"a":1}', day)
    ]


@pytest.mark.parametrize(
    "statements",
    [
        "CREATE TABLE t AS SELECT i, (hash(i) % 4294967296 - 2147483648::HUGEINT)::INT AS wide "
        "FROM range(9000) r(i)",
        "CREATE TABLE t AS SELECT i, [(hash(i) % 4294967296 - 2147483648::HUGEINT)::INT] AS wide "
        "FROM range(9000) r(i)",
        "CREATE TABLE t AS SELECT 1 AS i, INTERVAL 1 DAY AS gone; ALTER TABLE t DROP gone",
        "CREATE TABLE t (i INT PRIMARY KEY, seq INT, v INT) "
        "WITH (merge_engine = 'partial-update', sequence_field = 'seq');"
        "INSERT INTO t VALUES (1, 2, NULL); INSERT INTO t VALUES (1, 1, 9)",
    ],
)
def test_files_with_wide_integers_or_dropped_or_hidden_columns(db, statements):
    db.sql(statements)
    assert_same(db, publish(db))


def test_vacuum_keeps_the_latest_snapshot_until_unpublish(db, lake):
    db.sql("CREATE TABLE t AS FROM range(5000); CREATE TABLE other AS SELECT 1")
    first = publish(db)
    db.sql("DELETE FROM t WHERE range < 10; OPTIMIZE t")
    location = publish(db).metadata_location
    db.sql("TRUNCATE t; VACUUM; VACUUM other RETAIN 0 SECONDS; VACUUM RETAIN 0 SECONDS DRY RUN")
    assert first.scan().to_arrow().num_rows == 5000
    db.sql("DROP TABLE t; VACUUM RETAIN 0 SECONDS")
    latest = StaticTable.from_metadata(location)
    assert (len(latest.snapshots()), latest.scan().to_arrow().num_rows) == (1, 4990)
    assert not Path(first.metadata_location).exists()
    assert db.sql("SHOW PUBLICATIONS").fetchone()[:5] == ("t", "main", location, 1, 4990)
    db.sql("UNPUBLISH TABLE t; DROP TABLE other; VACUUM RETAIN 0 SECONDS")
    assert not [*(lake / "data").iterdir(), *(lake / "iceberg").iterdir()]
    with pytest.raises(skipstone.ProgrammingError, match="is published"):
        db.sql("UNPUBLISH TABLE t")


def test_beside_a_writer_and_after_a_move(lake, tmp_path):
    with skipstone.connect(lake) as db:
        db.sql("CREATE TABLE t (p INT, n INT) PARTITIONED BY (p); INSERT INTO t VALUES (0, 0)")
        is_done = threading.Event()

        def write():
            while not is_done.wait(0.002):
                db.sql("INSERT INTO t VALUES (1, 1), (NULL, -1)")

        (writer := threading.Thread(target=write)).start()
        try:
            for _ in range(5):
                table = publish(db)
                ones, nulls = (table.scan(each).to_arrow() for each in ("p = 1", "p IS NULL"))
                assert len(ones) == len(nulls) == (len(table.scan().to_arrow()) - 1) / 2
        finally:
            is_done.set()
            writer.join()
    with skipstone.connect(shutil.move(lake, tmp_path / "moved")) as db:
        assert_same(db, publish(db))
