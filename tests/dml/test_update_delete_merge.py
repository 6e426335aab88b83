"""UPDATE, DELETE and MERGE do what they do in DuckDB, wherever the rows are stored."""

import datetime as dt
from decimal import Decimal

import pyarrow as pa
import pytest
from oracle import comparable

import skipstone

ROWS = "SELECT i, i * 7 % 10, nullif('s' || i % 4, 's0'), {'x': i} FROM range(%d, %d) r(i)"


@pytest.fixture
def filled(twins):
    """Twins with rows in a copy, in its tail and in the log, and deleted rows in each."""
    twins.run("""
        CREATE TABLE t (id INT NOT NULL, n INT DEFAULT 42, s VARCHAR, p STRUCT(x INT));
        CREATE TABLE u AS SELECT i * 5 AS id, -i AS n, 'u' AS s, {'x': 0} AS p FROM range(9) r(i);
        CREATE SCHEMA staging; CREATE TABLE staging.t AS FROM u;
        CREATE VIEW v AS FROM t WHERE n > 4;
        CREATE TEMP TABLE mine AS SELECT 3 AS id;
        CREATE TEMP MACRO twice(x) AS 2 * x
    """)
    for start, then in [(0, "CREATE INDEX by_n ON t (n)"), (10, "CHECKPOINT"), (20, "")]:
        twins.run("INSERT INTO t " + ROWS.replace("%d, %d", f"{start}, {start + 10}"))
        twins.db.sql(then)
    twins.run("DELETE FROM t WHERE id IN (4, 14, 24)")
    return twins


MERGE = "MERGE INTO t USING u ON t.id = u.id"


@pytest.mark.parametrize(
    "sql",
    [
        "UPDATE t SET n = n + 1",
        "UPDATE t SET n = id, id = n WHERE n = 7 RETURNING *",
        "UPDATE t SET n = DEFAULT, s = DEFAULT WHERE s IS NULL",
        "UPDATE t AS x SET (n, s) = ('5', x.id + 0.5), p = {'x': 2.6} WHERE x.id > 17",
        "UPDATE main.t SET n = main.t.n * 2 WHERE main.t.id < 5 RETURNING t.n + 1",
        "UPDATE t SET s = n IS DISTINCT FROM 7, n = CASE WHEN id > 5 THEN 1 END -- note",
        "UPDATE t SET n = (SELECT max(n) FROM t AS o WHERE o.id < t.id) WHERE id IN (FROM mine)",
        "UPDATE t SET n = u.n FROM u WHERE u.id = t.id",
        "UPDATE t SET n = u.n FROM u JOIN v USING (id) WHERE u.id = t.id RETURNING id",
        "UPDATE t SET s = w FROM (VALUES (1, 'a'), (25, 'b'), (NULL, 'c')) x(k, w) WHERE id = k",
        "UPDATE t SET s = to_json(t) WHERE n = 1",
        "UPDATE t SET n = twice(n) WHERE id < twice(6) RETURNING twice(id)",
        "WITH t AS (SELECT 3 AS k) UPDATE main.t x SET n = 0 WHERE x.id IN (FROM t)",
        "UPDATE t SET n = 1 WHERE false",
        "DELETE FROM t",
        "DELETE FROM t WHERE s = 's1' OR n < 2 RETURNING id, s AS label",
        "DELETE FROM t x USING u WHERE x.n = -u.n",
        "DELETE FROM t USING u, mine WHERE t.id = u.id + mine.id",
        "DELETE FROM t WHERE NOT EXISTS (SELECT * FROM u WHERE u.id = t.id)",
        "DELETE FROM t WHERE rowid NOT IN (SELECT min(rowid) FROM t GROUP BY n)",
        "DELETE FROM t USING t o WHERE t.n = o.n AND t.rowid > o.rowid",
        "DELETE FROM t WHERE EXISTS (SELECT 1 FROM staging.t WHERE staging.t.id = main.t.id)",
        "DELETE FROM t WHERE EXISTS (SELECT 1 FROM u AS t WHERE t.id = main.t.id)",
        "UPDATE t SET n = staging.t.n FROM staging.t WHERE main.t.id = staging.t.id",
        "UPDATE t x SET n = staging.t.n FROM staging.t WHERE x.id = staging.t.id",
        """MERGE INTO t USING staging.t USING (id)
           WHEN MATCHED THEN UPDATE WHEN NOT MATCHED THEN INSERT""",
        """MERGE INTO staging.t USING t ON main.t.id = staging.t.id
           WHEN MATCHED THEN UPDATE WHEN NOT MATCHED BY SOURCE THEN DELETE RETURNING *""",
        "DELETE FROM t USING range(3) r WHERE id = r.range",
        "UPDATE t SET n = (DEFAULT), (s) = ROW('one') WHERE id < 3",
        "MERGE INTO t USING (SELECT now() AS ts) ON ts = now() WHEN MATCHED THEN DELETE",
        "TRUNCATE TABLE t",
        f"{MERGE} WHEN MATCHED THEN UPDATE WHEN NOT MATCHED THEN INSERT",
        f"{MERGE} WHEN NOT MATCHED AND n < -6 THEN INSERT (id) VALUES (id + 100) RETURNING *",
        f"""{MERGE} WHEN MATCHED AND t.n = 0 THEN DELETE
            WHEN MATCHED AND CASE WHEN t.id = 5 THEN true END THEN DO NOTHING
            WHEN NOT MATCHED BY SOURCE AND n > 7 THEN UPDATE SET n = -n, s = DEFAULT
            WHEN MATCHED THEN UPDATE SET s = u.s || t.s
            WHEN NOT MATCHED BY TARGET THEN INSERT VALUES (id, DEFAULT, NULL, p)
            RETURNING merge_action, *""",
        f"{MERGE} AND u.n < -2 WHEN NOT MATCHED BY SOURCE THEN DELETE",
        f"{MERGE} WHEN MATCHED AND u.n > 0 THEN ERROR WHEN MATCHED THEN INSERT *",
        f"{MERGE} WHEN MATCHED THEN DO NOTHING",
        """MERGE INTO t USING (SELECT 'z' AS s, unnest([2, 4, 99]) AS id) USING (id)
           WHEN MATCHED THEN UPDATE BY NAME WHEN NOT MATCHED THEN INSERT BY NAME""",
        """MERGE INTO t a USING u JOIN mine m ON u.n = -m.id ON a.id = u.id
           WHEN MATCHED THEN UPDATE SET n = m.id WHEN NOT MATCHED BY SOURCE THEN DELETE""",
        """WITH w AS (SELECT id + 9 AS id FROM v) MERGE INTO t USING w USING (id)
           WHEN MATCHED THEN DELETE WHEN NOT MATCHED THEN INSERT (id) VALUES (twice(id))""",
        """MERGE INTO t USING range(-100010, 12) r(id) USING (id)
           WHEN MATCHED THEN DELETE WHEN NOT MATCHED AND id > -3 THEN INSERT (id) VALUES (id)""",
        "MERGE INTO t USING (FROM u LIMIT 0) e USING (id) WHEN NOT MATCHED BY SOURCE THEN DELETE",
    ],
)
def test_a_change_matches_duckdb(filled, sql):
    ours, theirs = filled.db.sql(sql), filled.duck.execute(sql)
    assert ours.columns == [column[0] for column in theirs.description]
    assert comparable(ours.fetchall(), False, None) == comparable(theirs.fetchall(), False, None)
    filled.check("FROM t")
    filled.db.sql("OPTIMIZE")
    filled.check("FROM t WHERE n < 8")
    assert filled.db.check() == []


def test_parameters(filled):
    filled.run("UPDATE t SET s = ? FROM (SELECT ? AS k) WHERE id = k AND '?' <> ?", ["a", 3, "b"])
    filled.run("DELETE FROM t WHERE id = $Low OR id > $high", {"low": 1, "high": 27})
    filled.run("UPDATE t SET n = $2 WHERE id BETWEEN $1 AND $2", [5, 7])
    filled.check("FROM t")
    returned = filled.db.sql("DELETE FROM t WHERE id = ? RETURNING id + ?", [2, 10])
    assert returned.fetchall() == [(12,)]


def test_names_with_a_schema_mean_what_they_do_in_duckdb(filled, tmp_path):
    (tmp_path / "t.csv").write_text("id\n1\n")
    in_file = f"EXISTS (SELECT 1 FROM '{tmp_path}/t.csv' WHERE t.id = main.t.id)"
    for start in ("SELECT id", "DELETE"):
        with pytest.raises(skipstone.NotSupportedError, match="needs AS"):
            filled.db.sql(f"{start} FROM t WHERE {in_file}")
    filled.run(f"DELETE FROM t WHERE {in_file.replace(' WHERE', ' AS t WHERE')}")
    with pytest.raises(skipstone.ProgrammingError, match="staging"):
        filled.db.sql("DELETE FROM main.t WHERE main.t.id = staging.t.id")
    filled.run("CREATE TABLE w AS SELECT 0 AS id, {t: {id: 5}} AS staging, {id: 6} AS t")
    filled.run("UPDATE w SET id = staging.t.id")
    merged = filled.run("""MERGE INTO main.t USING u ON main.t.n = -u.n
                           WHEN MATCHED THEN DELETE WHEN NOT MATCHED THEN INSERT""")
    assert len(merged.scans) == 3  # planned, with one for each kind of match and the source's
    filled.check("FROM t, w")


def test_executemany(db):
    db.sql("CREATE TABLE t AS SELECT 1 a; CREATE TABLE u AS SELECT 2 a; CREATE TABLE r (a INT)")
    db.sql("CREATE TEMP TABLE mine (a INT NOT NULL)")
    cursor = db.cursor()
    cursor.executemany("INSERT INTO r SELECT a FROM changes(?, 0)", [["t"], ["u"]])
    for sql in ("INSERT INTO mine VALUES (?)", "UPDATE r SET a = coalesce(?, error('no'))"):
        with pytest.raises(skipstone.DatabaseError):
            cursor.executemany(sql, [[7], [None]])
    assert db.sql("FROM r UNION ALL FROM mine").fetchall() == [(1,), (2,)]


def test_a_row_that_matches_twice_is_changed_once(filled):
    source = "(VALUES (1, 5), (1, 6), (2, 5), (2, NULL)) x(id, n)"
    filled.db.sql(f"""MERGE INTO t USING {source} USING (id)
                      WHEN MATCHED AND x.n IS NULL THEN DELETE WHEN MATCHED THEN UPDATE BY NAME""")
    assert filled.db.sql("SELECT id, n FROM t WHERE id IN (1, 2)").fetchall() in (
        [(1, 5)],
        [(1, 6)],
    )


def test_what_is_random_is_evaluated_once(db):
    db.sql("CREATE TABLE t AS SELECT i AS id, 0.0::DOUBLE AS x FROM range(5000) r(i)")
    returned = db.sql("UPDATE t SET x = 1 + random() WHERE random() < 0.5 RETURNING *").fetchall()
    assert 2000 < len(returned) < 3000
    assert sorted(db.sql("FROM t WHERE x > 0").fetchall()) == sorted(returned)
    for rows in (1000, 300_000):
        merged = db.sql(f"""
            MERGE INTO t USING (SELECT if(random() < 0.5 AND i < 5000, i, -1e6 * {rows} - i) AS id
                                FROM range({rows}) r(i)) USING (id)
            WHEN MATCHED THEN UPDATE SET x = 0 WHEN NOT MATCHED THEN INSERT VALUES (id, 0)""")
        assert merged.rowcount == rows


def test_a_deleted_row_cannot_make_a_query_fail(twins):
    twins.run(
        "CREATE TABLE t AS SELECT i, if(i % 1000 = 7, 'bad', i::TEXT) s FROM range(50000) r(i)"
    )
    twins.db.sql("CREATE INDEX by_i ON t (i DESC)")
    twins.run("INSERT INTO t VALUES (-1, 'bad'), (-2, '5'); DELETE FROM t WHERE s = 'bad'")
    twins.check("SELECT count(*) FROM t WHERE s::INT > 4")
    twins.check("SELECT sum(s::INT) FROM t WHERE s::INT > 4 AND (i = 9 OR i = 49000 OR s = '0')")


@pytest.fixture
def large(twins):
    twins.run("CREATE TABLE t AS SELECT i AS id, i * 7919 % 60000 AS a FROM range(60000) r(i)")
    twins.db.sql("CREATE INDEX by_a ON t (a)")
    return twins


@pytest.mark.parametrize(
    "sql",
    [
        "UPDATE t SET id = -id WHERE a = 77",
        "DELETE FROM t WHERE a BETWEEN 70 AND 80",
        "DELETE FROM t USING (VALUES (77), (78)) k(key) WHERE key = a",
        "UPDATE t SET id = k FROM range(200) r(k) WHERE t.a = r.k AND k > 5",
        """MERGE INTO t USING (VALUES (0, 77), (0, -1)) s(id, a) USING (a)
           WHEN MATCHED THEN UPDATE WHEN NOT MATCHED THEN INSERT""",
    ],
)
def test_a_change_finds_its_rows_through_a_copy_and_writes_no_file(large, parquet_files, sql):
    files = parquet_files()
    assert {(scan.source, scan.files_read) for scan in large.run(sql).scans} == {("by_a", 1)}
    assert parquet_files() == files
    assert large.scans("FROM t WHERE a < 300")[0].source == "by_a"


@pytest.mark.parametrize("share", [0.001, 0.1, 0.9, 1])
def test_copies_stay_in_use_after_many_changes(large, share):
    large.run(f"UPDATE t SET a = a + 1 WHERE hash(id) % 1000 < {share * 1000}")
    large.run(f"DELETE FROM t WHERE hash(a) % 1000 < {share * 500}")
    for low in (0, 4090, 30000, 59990):
        assert large.scans(f"FROM t WHERE a BETWEEN {low} AND {low + 20}")[0].source == "by_a"
    large.check("SELECT count(*), sum(a), max(id) FROM t")
    assert "0" * 50 not in large.db.sql("EXPLAIN FROM t").to_text()  # no bitmap is printed
    assert large.db.check() == []


@pytest.mark.parametrize("every", [70_001, 101, 7])
def test_a_large_scan_leaves_out_exactly_the_deleted_rows(twins, every):
    twins.run("CREATE TABLE t AS SELECT i FROM range(300000) r(i)")
    twins.db.sql("CREATE INDEX by_i ON t (i DESC)")
    twins.run(f"DELETE FROM t WHERE i % {every} = 3 AND i BETWEEN 9 AND 250000")
    twins.check("SELECT count(*), sum(i), bit_xor(hash(i)) FROM t")


def test_deleted_rows_give_their_space_back(large):
    large.run("DELETE FROM t WHERE id % 10 > 0")
    assert sum(row[4] for row in large.db.sql("SHOW FILES FROM t")) == 2 * 6000
    large.run("DELETE FROM t")
    assert large.db.sql("SHOW FILES FROM t").fetchall() == []
    large.run("INSERT INTO t VALUES (1, 2)")
    large.check("FROM t")


def test_replacing_the_rows_keeps_the_copies(large):
    def source():
        return large.scans("FROM t WHERE a = 5")[0].source

    large.run("CREATE OR REPLACE TABLE t AS SELECT a + 1 AS a, 'new' AS s FROM t")
    assert source() == "by_a"
    large.db.sql("CREATE INDEX by_a ON t (a)")  # as a script for DuckDB would
    with pytest.raises(skipstone.ProgrammingError, match="already has"):
        large.db.sql("CREATE INDEX by_a ON t (a)")
    rows = large.duck.sql("UPDATE t SET a = a - 2; SELECT s, a FROM t").to_arrow_table()
    assert large.db.write("t", rows, mode="overwrite").rowcount == 60000
    assert source() == "by_a"
    large.run("TRUNCATE t; INSERT INTO t SELECT hash(i) % 9999, '' FROM range(50000) r(i)")
    assert source() == "by_a"
    large.run("CREATE OR REPLACE TABLE t (b INT)")
    assert large.db.sql("SHOW INDEX ON t").fetchall() == []


def test_small_writes_make_no_file_until_a_flush(twins, parquet_files):
    twins.run("CREATE TABLE t (id INT, s VARCHAR)")
    twins.run("INSERT INTO t VALUES (0, 'a'); INSERT INTO t SELECT i, 'b' FROM range(1, 9) r(i)")
    assert not parquet_files()
    twins.run("INSERT INTO t SELECT i, 'large' FROM range(9, 9000) r(i)")
    twins.run("INSERT INTO t VALUES (9000, repeat('wide', 100000))")
    for i in range(9001, 9600):
        twins.run("INSERT INTO t VALUES (?, 'c')", [i])
    [scan] = twins.scans("FROM t", ordered=True)
    assert (scan.log_rows, scan.rows_total) == (599 % 256, 9600)


@pytest.mark.parametrize(
    ("type_", "values"),
    [
        ("TINYINT", [127, -128, True, 1.5, "7", Decimal("2.5"), None]),
        ("UBIGINT", [2**64 - 1, 0]),
        ("DOUBLE", [0.1, -0.0, float("nan"), 2**53 + 1, Decimal("0.3"), Decimal("-0.0")]),
        ("DECIMAL(5,2)", [Decimal("1.25"), Decimal("1.255"), 999, 0.1, Decimal("1E+2")]),
        ("VARCHAR", ["it's", "", "\0", 5, True, Decimal("1.50")]),
        ("BLOB", [b"\xff", "\\x00"]),
        ("DATE", [dt.date.max, dt.datetime(2020, 1, 2, 3), "2020-01-02"]),
        (
            "TIMESTAMP",
            [dt.datetime.min, dt.date(2020, 1, 2), dt.datetime(1999, 1, 1, tzinfo=dt.UTC)],
        ),
    ],
)
def test_values_that_bypass_duckdb_are_stored_as_it_would(twins, type_, values):
    twins.run(f"CREATE TABLE t (v {type_}, other INT)")
    for value in values:
        twins.run("INSERT INTO t (v) VALUES (?)", [value])
    if type_ in ("TINYINT", "DOUBLE", "DECIMAL(5,2)", "VARCHAR"):
        for literal in ("007", "-0.0", "1.10", "0.1234567890123456", "'1'", "NULL", "true"):
            twins.run(f"INSERT INTO t VALUES ({literal}, 1)")
    twins.check("FROM t", ordered=True)


def test_small_frames_and_dicts(db):
    db.sql("CREATE TABLE t (a BIGINT, s VARCHAR DEFAULT 'none')")
    db.write("t", pa.table({"s": ["x", "y", "z"], "a": [1, 2, 3]}).slice(1, 1))
    db.write("t", [{"a": 4, "s": None}, {"a": 5, "s": "v"}])
    db.write("t", [{"A": 6}])
    assert db.sql("FROM t").fetchall() == [(2, "y"), (4, None), (5, "v"), (6, "none")]


def test_every_type_survives_changes_and_the_log(twins):
    twins.run("CREATE TABLE t AS SELECT row_number() OVER () AS id, * FROM test_all_types()")
    as_text = "SELECT CAST(COLUMNS(*) AS VARCHAR), typeof(COLUMNS(*)) FROM t"
    twins.run("UPDATE t SET id = id + 10")
    twins.db.sql("SET TimeZone = 'Asia/Tokyo'; UPDATE t SET id = id WHERE id = 11; RESET TimeZone")
    twins.run("""MERGE INTO t USING (FROM t) s USING (id)
                 WHEN MATCHED AND id > 11 THEN UPDATE SET id = -id""")
    twins.check(as_text, modes=["true"])
    twins.db.sql("CHECKPOINT")
    twins.check(as_text, modes=["true"])
    assert twins.db.check() == []


def test_a_writers_arrow_settings_do_not_reach_readers(twins, lake):
    rows = "SELECT {}, 'a text of over twelve bytes', [['x']], 1.5, 'b'::BLOB, MAP {{'k': [1]}}"
    twins.run(
        "CREATE TABLE t (id INT, s TEXT, l TEXT[][], d DECIMAL(4, 1), b BLOB, m MAP(TEXT, INT[]))"
    )
    with skipstone.connect(lake) as other:
        other.sql("SET arrow_large_buffer_size = true")
        with pytest.raises(skipstone.NotSupportedError):
            other.sql("SET arrow_output_version = '1.5'")
        for id_, db in enumerate([other, twins.db, other]):
            db.sql("INSERT INTO t " + rows.format(id_))
            twins.duck.execute("INSERT INTO t " + rows.format(id_))
        twins.run("DELETE FROM t WHERE id = 0")
        twins.check("FROM t WHERE s > 'a' AND d = 1.5 AND b = 'b'::BLOB")
        other.sql("CHECKPOINT")
        assert other.check() == []
    twins.check("FROM t")


def test_semi_structured_values(twins):
    twins.run("""CREATE TABLE t (id INT, v VARIANT, j JSON, s STRUCT(a INT, tags TEXT[]),
                                 m MAP(TEXT, INT), b BLOB)""")
    documents = ['{"user": {"plan": "pro"}, "n": [1, 2]}', '{"user": 5, "n": "x"}', "[1]", None]
    insert = """INSERT INTO t SELECT $id + i, $json::JSON::VARIANT, $json, {a: i, tags: ['x', 'y']},
                MAP {'k': i}, unhex('00ff') FROM range($rows) r(i)"""
    for i, document in enumerate(documents * 2):
        twins.run(insert, {"id": i * 5000, "json": document, "rows": 3000 if i < 4 else 2})
    twins.db.sql("CREATE INDEX by_id ON t (id)")
    twins.run("UPDATE t SET j = '{}', m = MAP {'z': 1} WHERE v.user.plan::TEXT = 'pro' AND s.a < 9")
    for maintenance in ("", "OPTIMIZE"):
        twins.db.sql(maintenance)
        twins.check(
            "SELECT v.user.plan::TEXT, v.n::TEXT, j->>'$.n[1]', count(*) FROM t GROUP BY ALL"
        )
        twins.check("SELECT id, unnest(s.tags), m['k'], b, v::JSON FROM t WHERE s.a < 2")
        twins.check("SELECT key, count(*) FROM t, json_each(j) GROUP BY 1")


@pytest.mark.thorough
def test_large_statements(twins):
    columns = [f"c{i}" for i in range(2000)]
    twins.run(f"CREATE TABLE wide ({' INT, '.join(columns)} INT)")
    twins.run(f"INSERT INTO wide VALUES ({', '.join(map(str, range(2000)))})")
    twins.run("UPDATE wide SET c1999 = c7 WHERE c1 = 1")
    twins.check("FROM wide", modes=["true"])
    twins.run("CREATE TABLE t (a INT, s TEXT)")
    twins.run("INSERT INTO t VALUES " + ", ".join(f"({i}, 's{i}')" for i in range(10_000)))
    twins.run(f"DELETE FROM t WHERE a IN ({', '.join(map(str, range(-9, 60_000, 3)))})")
    twins.check("FROM t", modes=["true"])
    twins.check("SELECT " + "[" * 70 + "1" + "]" * 70, modes=["true"])
