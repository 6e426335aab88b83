"""Hive's statements for indexes, tables, partitions and LOAD DATA are accepted or refused."""

import gzip
import os
from pathlib import Path

import pytest

import skipstone
from skipstone.index.compact import Compact
from skipstone.sql.parser.script import parse_script

INDEX_TABLE = "default__t_i__"


def rows(db, query):
    return db.sql(query).fetchall()


@pytest.fixture
def hive(db):
    db.sql("""
        CREATE TABLE t (id INT, name STRING) PARTITIONED BY (dt STRING, hr INT);
        INSERT INTO TABLE t PARTITION (dt = 'a', hr = 1) VALUES (5, 'x'), (6, 'y'), (5, 'z');
        INSERT INTO t PARTITION (dt = "b", hr) VALUES (7, 'x', 1), (8, NULL, 2)
    """)
    return db


@pytest.mark.skipif("SKIPSTONE_OUTSIDE" not in os.environ, reason="SKIPSTONE_OUTSIDE is not set")
def test_the_index_statements_of_hives_own_tests_parse(db):
    folder = Path(os.environ["SKIPSTONE_OUTSIDE"]) / "hive"
    lines = (folder / "index-statements.txt").read_text().splitlines()
    assert len(lines) > 100 and all(len(parse_script(line)) == 1 for line in lines)
    db.sql("CREATE TABLE src (key INT, value STRING)")
    db.sql(f"LOAD DATA LOCAL INPATH '{folder}/kv1.txt' OVERWRITE INTO TABLE src")
    assert rows(db, "SELECT count(*), count(*) FILTER (value = 'val_' || key) FROM src") == [
        (500, 500)
    ]
    for line in lines:
        if line.startswith("create index src_index_") and "table src(" in line:
            db.sql(f"{line}; ALTER INDEX {line.split()[2]} ON default.src REBUILD")
    assert rows(db, "SELECT sum(len(_offsets)) FROM src_idx_src_index_7") == [(500,)]


def test_a_deferred_index_is_empty_until_its_rebuild(hive):
    hive.sql("CREATE INDEX i ON TABLE t (id) AS 'COMPACT' WITH DEFERRED REBUILD COMMENT \"by id\"")
    hive.sql("INSERT INTO t VALUES (9, 'w', 'c', 1); OPTIMIZE")
    shown = ("i", "t", "id", INDEX_TABLE, "compact", "by id")
    assert rows(hive, "SHOW FORMATTED INDEXES ON t IN default") == [(*shown, 0, 0.0)]
    assert rows(hive, f"FROM {INDEX_TABLE}") == []

    query = f"SELECT id, _offsets, dt, hr FROM {INDEX_TABLE} ORDER BY id"
    hive.sql("ALTER INDEX i ON t PARTITION (dt = 'a') REBUILD")
    assert rows(hive, query) == [(5, [0, 2], "a", 1), (6, [1], "a", 1)]
    hive.sql("DELETE FROM t WHERE id = 6; OPTIMIZE")
    assert rows(hive, query) == [(5, [0, 1], "a", 1)]
    hive.sql("ALTER INDEX i ON t REBUILD; INSERT INTO t VALUES (4, 'v', 'd', 1); OPTIMIZE")
    assert [row[0] for row in rows(hive, query)] == [4, 5, 7, 8, 9]
    [(path,)] = rows(hive, f"SELECT _bucketname FROM {INDEX_TABLE} WHERE id = 9")
    assert rows(hive, f"SELECT id FROM '{path}'") == [(9,)]


def test_an_index_table_is_a_table_that_can_only_be_read(hive):
    hive.sql("CREATE INDEX i ON TABLE t (name) AS 'bitmap' IN TABLE names PARTITIONED BY (dt)")
    assert [row[0] for row in rows(hive, "DESCRIBE names")] == [
        "name",
        "_bucketname",
        "_offsets",
        "dt",
    ]
    assert rows(hive, "SHOW TABLES") == [("names",), ("t",)]
    assert rows(hive, "SELECT count(*) FROM names") == [(len(rows(hive, "TABLE names")),)] == [(5,)]
    for statement in [
        "INSERT INTO names (name) VALUES ('x')",
        "DELETE FROM names",
        "DROP TABLE names",
        "ALTER TABLE names RENAME TO other",
        "CREATE OR REPLACE TABLE names (a INT)",
        "CREATE INDEX j ON names (name)",
    ]:
        with pytest.raises(skipstone.ProgrammingError, match="table of an index"):
            hive.sql(statement)
    with pytest.raises(skipstone.ProgrammingError, match="in use"):
        hive.sql("CREATE INDEX j ON TABLE t (id) AS 'compact' IN TABLE t")
    hive.sql("CREATE TABLE twin CLONE t; DROP TABLE t")
    assert rows(hive, "SHOW TABLES") == [("default__twin_i__",), ("twin",)]


def test_a_failed_rebuild_leaves_the_old_index(hive, monkeypatch, lake):
    hive.sql("CREATE INDEX i ON TABLE t (id) AS 'compact'")
    before, calls = rows(hive, "SHOW FILES FROM t"), iter([b""])
    monkeypatch.setattr(Compact, "summarize", lambda *_: {}[next(calls, None)])
    with pytest.raises(KeyError):
        hive.sql("ALTER INDEX i ON t REBUILD")
    assert rows(hive, "SHOW FILES FROM t") == before
    assert len(list(lake.glob("data/*/summary.bin"))) == 3


def test_location_storage_and_properties(hive, tmp_path, caplog):
    place = tmp_path / "else" / "where"
    hive.sql(f"""
        CREATE INDEX i ON TABLE t (id) AS 'bloom' IDXPROPERTIES ('fpp' = '0.5', 'Owner' = 'me')
        ROW FORMAT DELIMITED FIELDS TERMINATED BY '\\t' STORED AS RCFILE LOCATION '{place}'
    """)
    assert "Parquet" in caplog.text
    size = rows(hive, "SHOW INDEX ON t")[0][-2]
    hive.sql('ALTER INDEX i ON t SET IDXPROPERTIES ("fpp" = "1e-9")')
    assert rows(hive, "SELECT name FROM t WHERE id = 7") == [("x",)]
    hive.sql("ALTER INDEX i ON t REBUILD")
    assert rows(hive, "SHOW INDEX ON t")[0][-2] > size
    assert dict(rows(hive, "SHOW IDXPROPERTIES i ON t")) == {
        "field.delim": "\t", "stored_as": "RCFILE", "location": str(place), "fpp": "1e-9",
        "owner": "me",
    }  # fmt: skip
    (place / "mine.txt").write_text("kept")
    hive.sql("DROP INDEX i ON t")
    assert len(list(place.glob("*/summary.bin"))) == 6
    hive.sql("VACUUM")
    assert os.listdir(place) == ["mine.txt"]


def test_explain_changes_nothing(hive):
    [(_, text)] = rows(
        hive, "EXPLAIN CREATE INDEX i ON TABLE t (id) AS 'BITMAP' WITH DEFERRED REBUILD"
    )
    assert "bitmap on id" in text and "REBUILD" in text
    assert rows(hive, "EXPLAIN SHOW INDEX ON t") and not rows(hive, "SHOW INDEX ON t")


def test_overwriting_and_dropping_partitions(hive):
    def left():
        return rows(hive, "SELECT id, dt, hr FROM t ORDER BY id")

    hive.sql(
        "INSERT OVERWRITE TABLE t PARTITION (dt = 'b', hr) SELECT 16, name, 2 FROM t WHERE id = 6"
    )
    assert left() == [(5, "a", 1), (5, "a", 1), (6, "a", 1), (7, "b", 1), (16, "b", 2)]
    hive.sql(
        "INSERT OVERWRITE TABLE t PARTITION (hr = '01', dt = 'a') IF NOT EXISTS VALUES (0, '')"
    )
    hive.sql(
        "WITH c AS (SELECT ?, '', 'b', 1) INSERT OVERWRITE t PARTITION (dt, hr) FROM c",
        [1],
    )
    assert left()[:2] == [(1, "b", 1), (5, "a", 1)]
    hive.sql("INSERT OVERWRITE TABLE t PARTITION (dt = 'a', hr = 1) SELECT 1, '' WHERE false")
    assert left() == [(1, "b", 1), (16, "b", 2)]
    dropped = hive.sql("ALTER TABLE t DROP IF EXISTS PARTITION (hr = 2), PARTITION (dt = 'none')")
    assert (dropped.rowcount, left()) == (1, [(1, "b", 1)])
    hive.sql("CREATE TABLE u AS FROM range(3); INSERT OVERWRITE TABLE u SELECT sum(range) FROM u")
    assert rows(hive, "FROM u") == [(3,)]


def test_each_value_for_a_fixed_partition_is_cast_by_itself(db):
    db.sql("""
        CREATE TABLE t (n BIGINT DEFAULT 4, s STRING) PARTITIONED BY (p INT);
        INSERT INTO t PARTITION (p = 1) VALUES (9007199254740993, 1), (1e3, 2.50 -- a comment
        ), (DEFAULT, 'x',);
        INSERT INTO t PARTITION (p = '__HIVE_DEFAULT_PARTITION__') VALUES (0, '')
    """)
    assert rows(db, "SHOW PARTITIONS t PARTITION (p = NULL)") == [("p=__HIVE_DEFAULT_PARTITION__",)]
    db.sql("TRUNCATE TABLE t PARTITION (p = '__HIVE_DEFAULT_PARTITION__')")
    assert rows(db, "SELECT n, s FROM t") == [(9007199254740993, "1"), (1000, "2.50"), (4, "x")]


def test_a_partly_rebuilt_index_outlives_its_partitions(hive):
    hive.sql("""
        CREATE INDEX i ON TABLE t (id) AS 'compact' WITH DEFERRED REBUILD;
        ALTER INDEX i ON t PARTITION (hr = 1) REBUILD;
        CREATE OR REPLACE TABLE t AS SELECT 1 AS id; OPTIMIZE
    """)
    assert rows(hive, f"FROM {INDEX_TABLE}") == []
    with pytest.raises(skipstone.ProgrammingError, match="lake's own"):
        folder = Path(rows(hive, "SHOW FILES FROM t")[0][3]).parent.parent
        hive.sql(f"CREATE INDEX j ON TABLE t (id) AS 'compact' LOCATION '{folder}'")


def test_an_overwrite_does_not_lose_rows_that_it_did_not_see(hive, lake):
    with skipstone.connect(lake) as other:
        hive.sql("BEGIN; INSERT OVERWRITE TABLE t PARTITION (dt, hr) FROM t")
        other.sql("INSERT INTO t VALUES (1, 'new', 'a', 1)")
        with pytest.raises(skipstone.ConflictError):
            hive.sql("COMMIT")


def test_load_data_reads_hives_text(db, tmp_path):
    db.sql("""
        CREATE TABLE t (id INT COMMENT 'key', s STRING, l INT[], m MAP(STRING, INT),
            p STRUCT(a INT, b STRING)) COMMENT 'all' PARTITIONED BY (dt STRING COMMENT 'day')
    """)
    (folder := tmp_path / "dt=x").mkdir()
    (folder / "000000_0").write_bytes(
        b'\xef\xbb\xbf1\1"a,b\0017\2\\N\1k\0033\0014\2z\r\n\r\n\1\1\1\\N\r\n'
    )
    (folder / "000001_0.gz").write_bytes(gzip.compress(b"3\1\\N\n"))
    (folder / "_SUCCESS").write_text("no rows")
    db.sql(f"LOAD DATA INPATH 'file://{folder}' INTO TABLE t PARTITION (dt = 'd')")
    assert rows(db, "FROM t ORDER BY id") == [
        (1, '"a,b', [7, None], {"k": 3}, {"a": 4, "b": "z"}, "d"),
        (3, None, None, None, None, "d"),
        (None, "", [], None, None, "d"),
    ]
    db.sql(f"LOAD DATA INPATH '{folder}/*.gz' OVERWRITE INTO TABLE t PARTITION (dt = 'd')")
    assert rows(db, "SELECT id FROM t") == [(3,)]
    comments = "SELECT comment FROM duckdb_columns() WHERE table_name = 't' AND comment <> ''"
    assert rows(db, comments) == [("key",), ("day",)]


def test_load_data_follows_the_row_format(db, tmp_path):
    db.sql(r"""
        CREATE TABLE t (id INT, s STRING) PARTITIONED BY (dt STRING)
        ROW FORMAT DELIMITED FIELDS TERMINATED BY '|' ESCAPED BY '\\' LINES TERMINATED BY '\n'
        NULL DEFINED AS 'nil' STORED AS TEXTFILE TBLPROPERTIES ("skip.header.line.count" = "1")
    """)
    (path := tmp_path / "rows").write_text("id|s|dt\n1|a\\|b\\\\|x|\n2|nil|y\\\n")
    db.sql(f"LOAD DATA LOCAL INPATH '{path}' INTO TABLE t")
    loaded = [(1, "a|b\\", "x"), (2, None, "y\\")]
    assert rows(db, "FROM t ORDER BY id") == loaded
    for line, message in [("1|a|x|more", "More than 3 fields"), ("1.5|a|x", "cannot hold")]:
        path.write_text(f"\n3|fine|x\n{line}\n")
        with pytest.raises(skipstone.DataError, match=message):
            db.sql(f"LOAD DATA LOCAL INPATH '{path}' OVERWRITE INTO TABLE t")
    assert rows(db, "FROM t ORDER BY id") == loaded


def test_databases_and_settings(hive):
    hive.sql("""
        SET hive.exec.dynamic.partition.mode=nonstrict; SET mapred.job.name=a b; SET hive.x;
        CREATE DATABASE IF NOT EXISTS default; CREATE DATABASE Shop; USE shop;
        CREATE TABLE `order` AS SELECT id, 'default.t' AS s FROM default.t WHERE id = 6;
        CREATE INDEX i ON TABLE `order` (`id`) AS 'compact'; USE default
    """)
    assert rows(hive, "SELECT s FROM shop.`order`, `default`.t LIMIT 1") == [("default.t",)]
    assert rows(hive, "SELECT id FROM shop.shop__order_i__") == [(6,)]
    assert rows(hive, "SHOW DATABASES") == [("Shop",), ("default",)]
    assert rows(hive, "SHOW TABLES IN default") == [("t",)]
    hive.sql("DROP DATABASE shop CASCADE")


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("CREATE INDEX i ON TABLE v (id) AS 'compact'", "is a view"),
        ("CREATE INDEX i ON TABLE t (id) AS 'os.system'", "Unknown index kind"),
        (
            "CREATE INDEX i ON TABLE t (id) AS 'aggregate' IDXPROPERTIES ('AGGREGATES'='f(id)')",
            "one of count, sum",
        ),
        (
            "CREATE INDEX i ON TABLE t (id) AS 'compact' STORED BY 'a.B'",
            "STORED BY is not supported",
        ),
        ("CREATE INDEX i ON TABLE t (id) AS 'compact' LOCATION 'hdfs://a/b'", "not a path"),
        ("CREATE INDEX i ON TABLE t (id) AS 'compact' PARTITIONED BY (no)", 'no column "no"'),
        ("CREATE TABLE u (a INT) ROW FORMAT SERDE 'a.B'", "SERDE is not supported"),
        ("CREATE TABLE u (a INT) ROW FORMAT DELIMITED FIELDS TERMINATED BY '||'", "one character"),
        ("CREATE TABLE u (a INT) CLUSTERED BY (a) INTO 4 BUCKETS", "no buckets"),
        ("INSERT INTO t PARTITION (id = 1) VALUES ('a', 'b', 1)", "not by"),
        ("INSERT INTO t PARTITION (dt, name) VALUES (1, 1, 'a', 'b')", "not partitioned by"),
        ("INSERT OVERWRITE TABLE t PARTITION (dt = 'a', hr = 1.5) SELECT 1, 'a'", "no value of"),
        ("INSERT OVERWRITE TABLE t PARTITION (dt = 'a', hr = 1) SELECT 1", "columns"),
        ("INSERT OVERWRITE TABLE t PARTITION (dt = 'a', hr = 1) SELECT 1, nope", "nope"),
        ("ALTER TABLE t DROP PARTITION (dt)", "expected ="),
        ("LOAD DATA INPATH '/no/such/file' OVERWRITE INTO TABLE t", "no file"),
    ],
)
def test_what_is_refused_changes_nothing(hive, statement, message):
    hive.sql("CREATE VIEW v AS FROM t")
    with pytest.raises(skipstone.DatabaseError, match=message):
        hive.sql(statement)
    assert rows(hive, "SELECT count(id) FROM t") == [(5,)]
