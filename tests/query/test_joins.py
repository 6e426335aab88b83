"""The join keys of one side prune the other side, and no kind of join loses a row to that."""

import re

import pyarrow as pa
import pytest
from many_files_table import files_read


@pytest.fixture(scope="module")
def star(many_files):
    many_files.run("""
        CREATE TABLE d AS SELECT (i * 50)::INTEGER AS k, 'name ' || i AS name, i % 400 AS region,
            printf('k%06d', i * 50) AS label, DATE '1950-01-01' + (i * 10)::INTEGER AS since
        FROM range(2000) r(i);
        INSERT INTO d VALUES (NULL, 'nobody', 7, NULL, NULL);
        CREATE TABLE r AS SELECT i AS region, 'region ' || i AS title FROM range(400) r(i);
        CREATE TEMP TABLE wanted AS FROM (VALUES (5, 'a'), (77777, 'a'), (30000, 'b')) v(n, tag);
        CREATE VIEW named AS SELECT k AS key FROM d WHERE name LIKE '% 123'
    """)
    frame = pa.table({"n": [11, 99999]})
    many_files.db.register("frame", frame)
    many_files.duck.register("frame", frame)
    return many_files


@pytest.mark.parametrize(
    "query",
    [
        "FROM t JOIN d ON t.id = d.k WHERE d.name = 'name 700'",
        "FROM d, t WHERE k = id AND regexp_matches(name, '^name 1[89]99$')",
        "FROM t JOIN d ON t.code = d.label WHERE name IN ('name 1', 'name 1500')",
        "FROM t JOIN d ON t.day = d.since WHERE name = 'name 700'",
        "FROM t JOIN d ON t.id + 1 = d.k * 2 WHERE name = 'name 700'",
        "FROM t JOIN d ON t.s.n = d.k WHERE name = 'name 700'",
        "FROM t JOIN (SELECT k AS id FROM d WHERE name = 'name 3') USING (id)",
        "FROM d LEFT JOIN t ON t.id = d.k WHERE name IN ('name 700', 'nobody')",
        "FROM t RIGHT JOIN d ON t.id = d.k WHERE name = 'name 700'",
        "FROM t LEFT JOIN d ON t.id = d.k WHERE name = 'name 700'",
        "FROM t SEMI JOIN d ON t.id = d.k AND name = 'name 700'",
        "FROM t JOIN named ON id = key",
        "FROM t JOIN d ON id = k JOIN r USING (region) WHERE title = 'region 399' AND k < 40000",
        "FROM t JOIN d ON id = k WHERE name = 'no such name'",
        "FROM t WHERE id IN (SELECT k FROM d WHERE name = 'name 700')",
        "FROM t WHERE id = ANY (SELECT max(k) FROM d GROUP BY region HAVING region < 2)",
        "FROM t WHERE EXISTS (SELECT 1 FROM d WHERE d.k = t.id AND name = 'name 700')",
        "FROM t WHERE id = (SELECT max(k) FROM d)",
        "FROM t WHERE id > (SELECT max(k) - 500 FROM d)",
        "FROM t WHERE id IN (SELECT unnest([3, 88888]))",
        "FROM t WHERE id IN [3, 88888, NULL]",
        "FROM t WHERE code = ANY (['k000003', 'k088888'])",
        "FROM t WHERE id IN (FROM frame)",
        "FROM t JOIN frame ON id = n",
        "FROM t JOIN wanted w ON id = w.n WHERE w.tag = 'b'",
        "FROM t JOIN (VALUES (4), (44444)) v(n) ON id = n",
        "FROM t, range(500, 520) r(n) WHERE id = n",
        "FROM t JOIN d ON id = k WHERE name = 'name 700' AND since < current_date",
        "FROM t JOIN frame ON id = n WHERE day < current_date",
        "FROM t WHERE id IN [5, 50000] AND ts < now()",
        "FROM t NATURAL JOIN (SELECT k AS id FROM d WHERE name = 'name 3')",
        "FROM t WHERE ts >= (SELECT max(ts) FROM t) - INTERVAL 1 HOUR AND ts < now()",
        "FROM t WHERE id = ANY ('[3, 88888]'::BIGINT[])",
        "FROM (WITH p(x) AS (VALUES (7), (70000)) FROM t JOIN p ON id = x) t",
        "FROM (WITH m AS (SELECT max(k) AS x FROM d) FROM t, m, m AS again WHERE id = m.x) t",
        "FROM t JOIN t AS other ON t.id = other.id WHERE other.id BETWEEN 10 AND 20",
    ],
)
def test_a_small_side_prunes_the_other(star, query):
    assert files_read(star, f"SELECT count(*), sum(t.id), max(t.price) {query}") <= 5


@pytest.mark.parametrize(
    "query",
    [
        "SELECT name FROM d ANTI JOIN t ON t.holes = d.k + 1 WHERE name IN ('name 5', 'nobody')",
        "SELECT (1) FROM d WHERE name = 'name 9' AND NOT EXISTS (FROM t WHERE id = k)",
        "SELECT k FROM d WHERE name = 'name 9' AND k > (SELECT avg(price) FROM t WHERE id = k)",
        "SELECT k, (SELECT max(price) FROM t WHERE id = k) AS p FROM d WHERE name = 'name 9'",
        "SELECT k FROM d WHERE name = 'name 9' AND k IN (SELECT id FROM t)",
    ],
)
def test_a_small_side_prunes_a_table_in_a_subquery_or_an_anti_join(star, query):
    assert files_read(star, query) <= 5


@pytest.mark.parametrize(
    "query",
    [
        "FROM t LEFT JOIN d ON t.id = d.k AND name = 'name 700'",
        "FROM t LEFT JOIN d ON t.id = d.k WHERE name = 'name 700' OR t.id > 99000",
        "FROM t LEFT JOIN d ON t.id = d.k WHERE name IS DISTINCT FROM 'name 700' AND k IS NULL",
        "FROM t LEFT JOIN frame ON id = n WHERE current_date > '2020-01-01' AND user <> 'x'",
        "FROM t LEFT JOIN unnest([5]) f(n) ON id = n WHERE current_date > '2020-01-01'",
        "FROM t LEFT JOIN unnest([5]) f(n) ON id = n WHERE f::VARCHAR LIKE '%NULL%'",
        "FROM (SELECT id, id % 7 AS key FROM t JOIN unnest([300]) f(n) ON id = n WHERE key = 6) t",
        "FROM t LEFT JOIN d ON id = k WHERE k NOT IN []",
        "FROM t LEFT JOIN d ON id = k WHERE 1 = 1 OR name = 'name 5'",
        "FROM t LEFT JOIN (SELECT k, [k] AS l FROM d WHERE k = 50) ON id = k WHERE l + [1] = [1]",
        "FROM t WHERE id IN (SELECT k FROM d WHERE k > 50 OR k::TINYINT = 0) AND ts < now()",
        "FROM t WHERE contains(row(1, 3000), id)",
        "FROM t WHERE contains('[k000001k050000]', code)",
        "FROM t FULL JOIN named ON id = key",
        "FROM t ANTI JOIN named ON id = key",
        "FROM t ASOF JOIN named ON id >= key",
        "FROM t JOIN d ON t.holes IS NOT DISTINCT FROM d.k WHERE name = 'nobody'",
        "FROM t JOIN named ON id = key OR id = 99000",
        "FROM t LEFT JOIN named ON id = key WHERE coalesce(key, 0) = 0",
        "FROM t WHERE id NOT IN (FROM named)",
        "FROM t WHERE (id IN (FROM named)) IS NOT TRUE",
        "FROM t WHERE id IN (FROM named UNION ALL SELECT 99000)",
        "FROM t WHERE id IN (SELECT id + 0 FROM named)",
        "FROM t WHERE EXISTS (SELECT count(*) FROM named WHERE key = id)",
        "FROM t WHERE NOT EXISTS (FROM named WHERE key = id)",
        "FROM t JOIN (SELECT 'K000005' COLLATE NOCASE AS c) ON code = c",
        "FROM t JOIN (SELECT '77' AS c) ON id = c",
        "FROM t JOIN (SELECT 5.5 AS c UNION ALL SELECT 70000.0) ON id = c",
        "FROM (FROM t ORDER BY id DESC LIMIT 5) t JOIN d ON id = k + 49 WHERE k > 1000",
        "FROM (SELECT id, rank() OVER (ORDER BY id) n FROM t) t JOIN named ON id = key AND n > 99",
        "FROM t JOIN d ON id = k AND region = 0 WHERE id < 90 AND k::TINYINT >= 0",
        "FROM t WHERE s.n < (SELECT max(k) * 10000000000 FROM d)",
        "FROM t WHERE id::INTEGER > (SELECT -k::BIGINT * 100000 FROM d WHERE k = 99950)",
        "FROM t WHERE id = ((SELECT [k] FROM d WHERE k = 1) + [500])[1]",
        "FROM t WHERE id = ((SELECT [max(k)] FROM d HAVING false) + [500])[1]",
    ],
)
def test_join_pruning_loses_no_row(star, query):
    star.check(f"SELECT count(*), sum(t.id) {query}", modes=["true", "'always'"])


@pytest.mark.parametrize(
    "query",
    [
        "SELECT id > {most} AS c, count(*) FROM t GROUP BY id > {most}",
        "SELECT id > {most} AS c, count(*) FROM t GROUP BY ALL HAVING id > {most}",
        "SELECT {one} AS c, count(*) FROM r GROUP BY {one}",
        "SELECT {one} AS c, count(*) FROM r GROUP BY 1 ORDER BY {one}",
        "SELECT {one} AS c FROM r UNION SELECT 1 ORDER BY {one}",
    ],
)
def test_a_repeated_subquery_is_still_one_expression(star, query):
    most, one = "(SELECT max(k) FROM d)", "(SELECT mixed FROM t WHERE id = region)"
    star.check(query.format(most=most, one=one), modes=["true", "'always'"])


def test_a_repeated_subquery_may_read_the_log_and_deleted_rows(twins):
    twins.run("CREATE TABLE t AS FROM range(50) r(id); CHECKPOINT; INSERT INTO t VALUES (70), (71)")
    twins.run("DELETE FROM t WHERE id IN (3, 71)")
    above = "id > (SELECT avg(id) FROM t)"
    twins.check(f"SELECT {above} AS c, count(*) FROM t GROUP BY {above}")


def test_a_name_that_duckdb_makes_up_is_not_the_outer_querys(star):
    inner = "SELECT count(*) FROM (SELECT id AS k, id AS k FROM t) WHERE k = k_1"
    star.check(f"SELECT ({inner}) AS n FROM (SELECT k AS k_1 FROM d WHERE k = 50)")


def test_files_that_were_counted_are_not_read_too(twins):
    rows = "SELECT i AS id, CASE WHEN i >= 500 THEN i END AS n FROM range(2000) r(i)"
    twins.duck.execute(f"CREATE TABLE t AS {rows}")
    twins.db.sql(f"CREATE TABLE t WITH (file_rows = 100) AS {rows}; CREATE INDEX i ON t (n + 0)")
    twins.db.sql("CREATE INDEX j ON t (coalesce(n, 5))")
    twins.check("SELECT count(*) FROM t WHERE coalesce(n, 5) IN [5, 700]")


def test_rowid_in_a_subquery_is_its_own_tables(star):
    star.check("FROM wanted WHERE EXISTS (SELECT 1 FROM t WHERE id = rowid AND id > 5000)")


def test_under_a_default_collation_equal_texts_may_differ(star):
    star.run("SET default_collation = 'nocase'; CREATE TABLE loud AS SELECT 'NAME 5' AS name")
    try:
        star.check(
            "SELECT id FROM t JOIN d ON id = k JOIN loud l USING (name) WHERE ascii(l.name) = 78"
        )
    finally:
        star.run("RESET default_collation")


def test_parameters_reach_the_small_side(star):
    joined = "SELECT ?, id FROM t JOIN d ON id = k WHERE name = ?"
    listed = "SELECT ?, id FROM t WHERE id IN (SELECT unnest(?))"
    lists = [(listed, [9, 98765]), ("SELECT ?, id FROM t WHERE id IN ?", list(range(7000, 8000)))]
    for sql, value in [(joined, "name 5"), (joined, "name 1999"), *lists]:
        assert 1 <= files_read(star, sql, ["x", value]) <= 5


def test_a_random_subquery_is_not_run_twice(star):
    sql = "SELECT count(*) FROM t WHERE id IN (SELECT (random() * 99999)::INTEGER)"
    assert {star.db.sql(sql).fetchall()[0] for _ in range(5)} == {(1,)}


def test_join_keys_choose_a_copy_or_probe_a_summary(star):
    sql = "SELECT sum(id) FROM t JOIN d ON mixed = k WHERE name = 'name 77'"
    for index, source in [("(mixed) INCLUDE (id)", "i"), ("USING bloom (mixed)", "t")]:
        star.db.sql(f"CREATE INDEX i ON t {index}")
        scan, explained = star.scans(sql)[0], star.db.sql(f"EXPLAIN {sql}").fetchall()[0][1]
        star.db.sql("DROP INDEX i")
        assert scan.source == source and scan.files_read <= 5
        assert "mixed, by 1 keys of d" in explained


def test_duckdbs_estimate_is_near_the_rows_of_the_files(db):
    db.sql("CREATE TABLE t WITH (file_rows = 10000) AS SELECT range AS id FROM range(200000)")

    def check(query):
        result = db.sql(f"EXPLAIN {query}")
        estimate = re.findall(r"~([0-9,]+) row", result.fetchall()[1][1])[0]
        assert 0.5 <= int(estimate.replace(",", "")) / result.scans[0].rows_read <= 2

    for query in ("FROM t", "FROM t WHERE id < 30000", "FROM t WHERE id + 1 > 150000"):
        check(query)
    db.sql("DELETE FROM t WHERE id % 100 = 0")
    check("FROM t")
