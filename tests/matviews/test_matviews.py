"""Materialized views keep giving their query's answer as their tables change."""

import logging
from pathlib import Path

import pytest

import skipstone

TOTALS = "SELECT g, count(*) AS n, sum(v) AS s, avg(v) AS a FROM t GROUP BY g"
EXTREMES = "SELECT g, min(v) AS low, max(v) AS high, sum(v / 2) AS half, count(*) FROM t GROUP BY g"


@pytest.fixture
def twins(twins):
    twins.run("CREATE TABLE t AS SELECT i AS id, i % 5 AS g, i AS v FROM range(20000) r(i)")
    return twins


def create(twins, query, name="m", clauses=""):
    twins.duck.execute(f"CREATE VIEW {name} AS {query}")
    twins.db.sql(f"CREATE MATERIALIZED VIEW {name} {clauses} AS {query}")


def shown(db, name="m"):
    result = db.sql("SHOW MATERIALIZED VIEWS")
    return next(dict(zip(result.columns, row, strict=True)) for row in result if row[0] == name)


def source(twins, query):
    return twins.check(query, modes=["'always'", "true", "false"])[0].scans[0].source


def test_pending_changes_are_applied_on_read_until_a_writer_refreshes(twins):
    create(twins, TOTALS)
    twins.run("INSERT INTO t VALUES (-1, 9, NULL), (-2, 9, 4), (-3, NULL, 1)")
    twins.run("DELETE FROM t WHERE id IN (-2, 7); UPDATE t SET g = 8 WHERE id = 1")
    assert shown(twins.db)["pending_rows"] == 7
    assert source(twins, TOTALS) == source(twins, "FROM m") == "m"
    twins.run("INSERT INTO t SELECT i, 3, i FROM range(5000) r(i)")
    assert shown(twins.db)["pending_rows"] == 0
    twins.run("DELETE FROM t WHERE g = 2 OR id = -2")
    assert (shown(twins.db)["pending_rows"], shown(twins.db)["rows"]) == (0, 7)
    assert source(twins, TOTALS) == "m"


def test_a_refresh_reads_only_what_has_changed(twins):
    create(twins, TOTALS)
    twins.run("INSERT INTO t VALUES (1, 1, 1)")
    path = Path(twins.db.sql("SHOW FILES FROM t").fetchall()[0][3])
    hidden = path.rename(path.with_suffix(".away"))
    twins.db.sql("REFRESH MATERIALIZED VIEW m")
    assert shown(twins.db)["pending_rows"] == 0
    hidden.rename(path)
    assert source(twins, "FROM m") == "m"


def test_extremes_outlast_deletes_that_do_not_touch_them(twins):
    create(twins, EXTREMES.replace("sum(v / 2) AS half, ", ""))
    twins.run("DELETE FROM t WHERE id = 777")
    assert source(twins, "FROM m") == "m"
    twins.run("DELETE FROM t WHERE id = 19999")
    assert source(twins, "FROM m") == "t"
    assert "cannot be taken out" in twins.db.sql("EXPLAIN FROM m").fetchall()[0][1]
    assert source(twins, "SELECT g, count(*) FROM t GROUP BY g") == "m"
    twins.db.sql("REFRESH MATERIALIZED VIEW m")
    assert source(twins, "FROM m") == "m"


def test_floats_are_never_subtracted(twins):
    twins.run(
        "CREATE TABLE x AS SELECT i AS id, if(i = 0, 1e30, 1)::DOUBLE AS v FROM range(9) r(i)"
    )
    create(twins, "SELECT sum(v) AS s FROM x")
    twins.run("DELETE FROM x WHERE id = 0")
    assert source(twins, "FROM m") == "x"
    twins.db.sql("REFRESH MATERIALIZED VIEW m")
    assert source(twins, "FROM m") == "m"


def test_equal_keys_that_differ_stay_apart(twins):
    twins.run("""CREATE TABLE x (k VARCHAR COLLATE NOCASE, z DOUBLE);
                 INSERT INTO x VALUES ('A', '-0.0'), ('a', 0), ('a', 0)""")
    create(twins, "SELECT k, z, count(*) AS n FROM x GROUP BY ALL")
    assert source(twins, "SELECT count(*) FROM x WHERE ascii(k) = 97 AND 1 / z > 0") == "m"
    twins.run("DELETE FROM x WHERE ascii(k) = 65")
    assert source(twins, "FROM m") == "m"


@pytest.mark.parametrize(
    "query",
    [
        "SELECT g, median(v) AS mid, count(DISTINCT v % 9) AS kinds FROM t GROUP BY g",
        "SELECT a.id, b.v FROM t a LEFT JOIN t b ON a.id = b.v + 19990 WHERE a.id > 19980",
        "SELECT id, rank() OVER (ORDER BY v DESC) AS place FROM t ORDER BY place LIMIT 4",
        "SELECT g FROM t UNION SELECT 7 FROM range(2)",
    ],
)
def test_any_other_query_is_stored_whole_and_read_while_it_is_fresh(twins, query):
    create(twins, query)
    assert (shown(twins.db)["refresh"], source(twins, "FROM m")) == ("full", "m")
    twins.run("INSERT INTO t VALUES (20001, 6, 20001)")
    assert source(twins, "FROM m") == "t"
    twins.db.sql("OPTIMIZE t")
    assert source(twins, "FROM m") == "m"
    twins.check("FROM m", ordered="LIMIT" in query)


def test_a_large_view_is_clustered_and_takes_changes_in_runs(twins):
    twins.run("CREATE TABLE big AS SELECT i, hash(i) % 200000 AS k FROM range(400000) r(i)")
    create(twins, "SELECT k, sum(i) AS s FROM big GROUP BY k", "sums", "CLUSTER BY (k)")
    create(twins, "SELECT i + 1 AS j, k FROM big WHERE i % 2 = 0", "evens", "CLUSTER BY (k)")
    for step in range(3):
        for name in ("sums", "evens"):
            [scan] = twins.check(f"FROM {name} WHERE k = 77", modes=["'always'"])[0].scans
            assert scan.source == name and scan.blocks_read < scan.blocks_total
            twins.check(f"SELECT count(*), sum(#1), sum(#2) FROM {name}", modes=["'always'"])
        twins.run(f"UPDATE big SET k = 77 WHERE i < {(9, 400, 0)[step]}")
    assert len({row[1] for row in twins.db.sql("SHOW FILES FROM sums")}) == 2
    twins.db.sql("OPTIMIZE sums")
    assert len({row[1] for row in twins.db.sql("SHOW FILES FROM sums")}) == 1
    assert twins.db.check() == []


@pytest.mark.parametrize(
    "value", ["random() < 2", "now() > '2020-01-01'", "current_date > '2020-01-01'"]
)
def test_a_view_that_may_vary_is_computed_at_each_read(twins, value, caplog):
    query = f"SELECT g, count(*) AS n FROM t WHERE {value} GROUP BY g"
    with caplog.at_level(logging.WARNING):
        create(twins, query)
    assert "may vary" in caplog.text and shown(twins.db)["refresh"] == "none"
    assert source(twins, query) == source(twins, "FROM m") == "t"


@pytest.mark.parametrize(
    "key",
    [
        "date_trunc('day', moment)",
        "moment > '1970-01-01 03:00'",
        "v + hour(to_timestamp(0))",
        "[moment]",
        "uuid_extract_timestamp(('01941f29-7c00-7000-8000-00000000000' || v % 2)::UUID)::DATE",
    ],
)
def test_a_view_that_depends_on_the_time_zone_rewrites_nothing(twins, key):
    twins.run(
        "SET TimeZone = 'UTC'; CREATE TABLE z AS SELECT to_timestamp(v) moment, v FROM t LIMIT 4100"
    )
    query = f"SELECT {key} AS k, count(*) AS n FROM z GROUP BY 1"
    create(twins, query)
    assert (source(twins, query), source(twins, "FROM m")) == ("z", "m")
    twins.run("SET TimeZone = 'America/Lima'; INSERT INTO z FROM z")
    assert source(twins, "FROM m") == "z"
    twins.run("DELETE FROM z WHERE v % 3 = 0; SET TimeZone = 'UTC'")
    assert (shown(twins.db)["pending_rows"], source(twins, "FROM m")) == (0, "m")


def test_other_settings_do_not_meet_the_stored_rows(twins):
    query = "SELECT sum(v / 2) AS s FROM t"
    create(twins, query)
    twins.run("SET integer_division = true")
    assert source(twins, query) == "t"


def test_a_row_on_which_the_view_fails_fails_no_write_and_no_other_query(twins, caplog):
    create(twins, "SELECT g, sum(v::INTEGER) AS s, count(*) AS n FROM t GROUP BY g")
    twins.run(
        "INSERT INTO t SELECT i, 1, 1 << 30 FROM range(5000) r(i) UNION ALL SELECT 1, 1, 1e12"
    )
    assert 'view "m" fails' in caplog.text and "source column v" in caplog.text
    twins.db.compact()
    twins.db.sql("OPTIMIZE")
    assert source(twins, "SELECT g, count(*) FROM t GROUP BY g") == "t"
    with pytest.raises(skipstone.DataError):
        twins.db.sql("FROM m").fetchall()


@pytest.mark.parametrize(
    "statement",
    [
        "TRUNCATE t",
        "ALTER TABLE t ALTER v TYPE DECIMAL(9, 1)",
        "CREATE OR REPLACE TABLE t AS SELECT 5 AS v, 'x' AS g",
        "ALTER TABLE t ADD COLUMN w INTEGER DEFAULT 4",
        "ALTER TABLE t DROP COLUMN id",
    ],
)
def test_a_view_follows_a_table_that_is_replaced_or_altered(twins, statement):
    create(twins, TOTALS)
    twins.run(statement)
    twins.duck.execute(f"CREATE OR REPLACE VIEW m AS {TOTALS}")
    assert source(twins, "FROM m") == source(twins, TOTALS) == "m"


def test_a_view_follows_another_view_that_is_replaced(twins):
    twins.run("CREATE TABLE u AS FROM t LIMIT 7; CREATE VIEW p (a, b) AS SELECT g, id % 2 FROM t")
    create(twins, "SELECT a, sum(b) AS s FROM p GROUP BY a")
    for replacement in ("(b, a) AS SELECT g, id % 2 FROM t", "AS SELECT g AS a, v AS b FROM u"):
        twins.run(f"CREATE OR REPLACE VIEW p {replacement}")
        assert source(twins, "FROM m") == "m"
    twins.db.sql("DROP TABLE t")
    for statement in (
        "DROP TABLE u",
        "CREATE OR REPLACE VIEW p AS SELECT 1 AS a",
        "ALTER TABLE u ALTER v TYPE TEXT",
    ):
        with pytest.raises(skipstone.ProgrammingError, match='view "m" needs'):
            twins.db.sql(statement)


def test_hour_buckets_of_a_date_are_not_rolled_up_wrongly(twins):
    twins.run("CREATE TABLE d AS SELECT DATE '2025-01-01' + (v % 99)::INTEGER AS day FROM t")
    create(twins, "SELECT time_bucket(INTERVAL 5 HOURS, day) b, count(*) n FROM d GROUP BY 1")
    twins.check("SELECT time_bucket(INTERVAL 10 HOURS, day), count(*) FROM d GROUP BY 1")


def test_a_temporary_table_hides_nothing_from_a_view(twins):
    create(twins, "SELECT max(v) AS top FROM t")
    twins.db.sql("CREATE TEMP TABLE t AS SELECT 1 AS v")
    assert twins.db.sql("FROM m").fetchall() == [(19999,)]


@pytest.mark.parametrize("later", ["SET TimeZone = 'Asia/Tokyo'", "INSERT INTO s VALUES ('', 'x')"])
def test_erased_rows_leave_every_view(db, lake, later):
    db.sql("""CREATE TABLE s AS FROM (VALUES ('a secret', '1'), ('plain', '2')) v(name, n);
              CREATE MATERIALIZED VIEW m AS SELECT name, median(n::INTEGER) FROM s GROUP BY 1""")
    db.sql(f"{later}; DELETE FROM s WHERE n = '1'; OPTIMIZE; VACUUM RETAIN 0 SECONDS")
    assert not any(b"a secret" in path.read_bytes() for path in lake.rglob("*.parquet"))


def test_vacuum_and_merges_keep_the_rows_that_a_view_must_subtract(twins):
    create(twins, TOTALS)
    twins.run("DELETE FROM t WHERE id = 3")
    twins.db.sql("ALTER TABLE t SET (write_only = true); VACUUM RETAIN 0 SECONDS")
    assert source(twins, TOTALS) == "m"
    twins.run("DELETE FROM t WHERE id < 9000")
    assert shown(twins.db)["pending_rows"] == 8999
    assert twins.db.compact("t") and shown(twins.db)["pending_rows"] == 0
    assert source(twins, TOTALS) == "m"


def test_transactions_and_other_connections(twins, lake):
    with twins.db.transaction():
        twins.run("INSERT INTO t VALUES (1, 1, 1)")
        create(twins, TOTALS)
        twins.check("FROM m")
        with skipstone.connect(lake) as other:
            other.sql("INSERT INTO t VALUES (2, 2, 2)")
    twins.duck.execute("INSERT INTO t VALUES (2, 2, 2)")
    assert source(twins, TOTALS) == "m"
    with twins.db.transaction(), skipstone.connect(lake) as other:
        twins.check(TOTALS)
        other.sql("DELETE FROM t WHERE g = 1; REFRESH MATERIALIZED VIEW m")
        assert source(twins, TOTALS) == "m"
        twins.db.sql("REFRESH MATERIALIZED VIEW m FULL")
    twins.duck.execute("DELETE FROM t WHERE g = 1")
    assert source(twins, TOTALS) == "m" and shown(twins.db)["pending_rows"] == 0


@pytest.mark.parametrize(
    "statement",
    [
        "DROP TABLE t", "ALTER TABLE t DROP COLUMN v", "ALTER TABLE t RENAME TO u",
        "DROP VIEW plain", "ALTER TABLE t RENAME g TO h", "CREATE OR REPLACE TABLE t (g INT)",
    ],
)  # fmt: skip
def test_a_views_dependencies_are_dropped_only_with_cascade(twins, statement):
    db = twins.db
    db.sql("CREATE VIEW plain AS SELECT g, v FROM t")
    db.sql("CREATE MATERIALIZED VIEW m AS SELECT g, sum(v) AS s FROM plain GROUP BY g")
    db.sql("CREATE MATERIALIZED VIEW above AS SELECT max(s) FROM m")
    with pytest.raises(skipstone.ProgrammingError, match=r'Materialized view "m" needs'):
        db.sql(statement)
    assert len(db.sql("FROM m").fetchall()) == 5
    if "DROP" in statement:
        db.sql(f"{statement} CASCADE")
        assert db.sql("SHOW MATERIALIZED VIEWS").fetchall() == []


def test_statements(twins, lake):
    db = twins.db
    db.sql(f"CREATE MATERIALIZED VIEW m (k, n) AS {TOTALS} WITH NO DATA")
    assert shown(db)["remark"] == "it has not been refreshed yet"
    assert db.sql("SELECT n FROM m WHERE k = 1").fetchall() == [(4000,)]
    db.sql(
        "CREATE MATERIALIZED VIEW IF NOT EXISTS m AS SELECT 1; ALTER MATERIALIZED VIEW m REBUILD"
    )
    db.sql("ALTER MATERIALIZED VIEW m RENAME TO renamed")
    with skipstone.connect(lake, read_only=True) as other:
        assert other.sql(TOTALS).scans[0].source == "renamed"
        assert [row[0] for row in other.sql("DESCRIBE renamed")] == ["k", "n", "s", "a"]
    db.sql("CREATE OR REPLACE MATERIALIZED VIEW renamed AS SELECT max(id) FROM t")
    path = Path(db.sql("SHOW FILES FROM renamed").fetchall()[0][3])
    db.sql("DROP MATERIALIZED VIEW renamed; DROP MATERIALIZED VIEW IF EXISTS renamed")
    db.sql("VACUUM RETAIN 0 SECONDS")
    assert not path.exists()


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("CREATE MATERIALIZED VIEW n AS FROM missing", "missing does not exist"),
        ("CREATE MATERIALIZED VIEW n CLUSTER BY (no) AS FROM t", 'no column "no"'),
        ("CREATE MATERIALIZED VIEW n AS FROM t CLUSTER BY (g)", "CLUSTER BY before AS"),
        ("CREATE MATERIALIZED VIEW n AS SELECT v::TINYINT FROM t", "out of range"),
        ("CREATE MATERIALIZED VIEW n CLUSTER BY (g) AS FROM t ORDER BY v", "in one order"),
        ("CREATE MATERIALIZED VIEW t AS SELECT 1", "already exists"),
        ("CREATE TEMP MATERIALIZED VIEW n AS SELECT 1", "cannot be temporary"),
        ("CREATE OR REPLACE MATERIALIZED VIEW m AS FROM m", "cannot read itself"),
        ("CREATE OR REPLACE VIEW m AS SELECT 1", "already exists"),
        ("CREATE SCHEMA s; USE s; CREATE TABLE u (a INT);"
         " CREATE MATERIALIZED VIEW main.n AS FROM u", "does not follow USE"),
        ("DROP VIEW m", "is a materialized view"),
        ("DROP MATERIALIZED VIEW t", "is a table"),
        ("REFRESH MATERIALIZED VIEW mm", 'Did you mean "m"'),
        ("INSERT INTO m VALUES (1, 1, 1, 1)", "is a view"),
    ],
)  # fmt: skip
def test_bad_statements(twins, statement, message):
    create(twins, TOTALS)
    with pytest.raises(skipstone.Error, match=message):
        twins.db.sql(statement)
    assert [row[0] for row in twins.db.sql("SHOW MATERIALIZED VIEWS")] == ["m"]


def test_a_damaged_backing_table_is_named_and_repaired(twins):
    create(twins, TOTALS)
    Path(twins.db.sql("SHOW FILES FROM m").fetchall()[0][3]).unlink()
    assert source(twins, TOTALS) == "t"
    assert "REFRESH MATERIALIZED VIEW ... FULL" in twins.db.check()[0]
    twins.db.sql("REFRESH MATERIALIZED VIEW m FULL")
    assert source(twins, TOTALS) == "m"


def test_hives_aggregate_index(twins):
    db, query = twins.db, "SELECT g, count(g) FROM t GROUP BY g"
    db.sql("""CREATE INDEX i ON TABLE t (g)
              AS 'org.apache.hadoop.hive.ql.index.AggregateIndexHandler'
              WITH DEFERRED REBUILD IDXPROPERTIES ("AGGREGATES"="count(g)")""")
    twins.run("INSERT INTO t FROM t")
    assert source(twins, query) == "t"
    db.sql("ALTER INDEX i ON t REBUILD")
    assert source(twins, query) == "default__t_i__"
    assert db.sql("SELECT _count_of_g FROM default__t_i__ WHERE g = 1").fetchall() == [(8000,)]
    [row] = db.sql("SHOW INDEX ON t").fetchall()
    assert (*row[:5], row[-1]) == ("i", "t", "g", "default__t_i__", "aggregate", 1)
    db.sql("ALTER INDEX i ON t SET IDXPROPERTIES ('aggregates' = 'count(*), sum(v)')")
    db.sql("ALTER INDEX i ON t REBUILD")
    assert source(twins, "SELECT sum(v) FROM t") == "default__t_i__"
    with pytest.raises(skipstone.ProgrammingError, match="goes with DROP INDEX"):
        db.sql("DROP MATERIALIZED VIEW default__t_i__")
    db.sql("DROP INDEX i ON t; CREATE INDEX j ON TABLE t (g) AS 'aggregate'; DROP TABLE t")
    assert db.sql("SHOW TABLES").fetchall() == []


def test_scattered_rows_that_have_none_of_a_view_s_columns(twins):
    twins.run("CREATE TABLE wide AS FROM range(9000) r(i); ALTER TABLE wide ADD z INT DEFAULT 4")
    twins.db.sql("CREATE MATERIALIZED VIEW by_z AS SELECT z, count(*) FROM wide GROUP BY z")
    twins.run("DELETE FROM wide WHERE i % 31 = 0")
    always = twins.check("SELECT z, count(*) FROM wide GROUP BY z")[-1]
    assert always.scans[0].source == "by_z"


def test_a_writer_merges_the_cubes_that_its_refreshes_add(db, monkeypatch):
    monkeypatch.setattr("skipstone.maintain.compaction.compactor._LONGEST_WAIT_SECONDS", 0)
    rows = "SELECT i AS k FROM range(100000) r(i) WHERE i % {} = 0"
    db.sql(f"CREATE TABLE wide AS {rows.format(1)}")
    db.sql("CREATE MATERIALIZED VIEW counts AS SELECT k, count(*) AS n FROM wide GROUP BY k")
    for _ in range(8):
        db.sql(f"INSERT INTO wide {rows.format(10)}")
    assert len(set(db.sql("SHOW FILES FROM counts").to_arrow_table()["cube"].to_pylist())) < 8
    assert db.sql("SELECT sum(n) FROM counts").fetchone() == (180_000,)
