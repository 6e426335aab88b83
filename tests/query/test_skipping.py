"""Conditions skip cubes, files and blocks, and each reference reads the best layout."""

import pytest
from oracle import Twins

import skipstone

ROWS = """
    SELECT i AS id, i * 7919 % 200000 AS a,
        'k' || lpad((i * 104729 % 200000)::VARCHAR, 6, '0') AS s,
        (hash(i, 1) % 1000)::INT AS x, (hash(i, 2) % 1000)::DOUBLE AS y,
        TIMESTAMPTZ '2000-01-01 00:00:00+00' + to_minutes(i) AS moment,
        CASE WHEN i < 1000 THEN i END AS early, CASE WHEN i >= 1000 THEN i END AS late,
        i < 1000 AS flag
    FROM range(200000) r(i)
"""


@pytest.fixture(scope="module")
def big(tmp_path_factory):
    with skipstone.connect(tmp_path_factory.mktemp("lake")) as db:
        twins = Twins(db)
        twins.duck.execute(f"CREATE TABLE t AS {ROWS}")
        db.sql(f"CREATE TABLE t WITH (file_rows = 20000) AS {ROWS}")
        db.sql("CREATE INDEX by_a ON t (a); CREATE INDEX by_s ON t (s DESC) INCLUDE (id)")
        db.sql("CREATE INDEX by_place ON t USING zorder (x, y)")
        twins.run("CREATE VIEW v AS SELECT id, a AS renamed FROM t; CREATE VIEW w AS FROM v")
        yield twins


@pytest.mark.parametrize(
    ("condition", "source"),
    [
        ("id = 5", "t"),
        ("a = 5", "by_a"),
        ("5 = a", "by_a"),
        ("a = '5'", "by_a"),
        ("a = 2 + 3", "by_a"),
        ("a < 100", "by_a"),
        ("a >= 199900.5", "by_a"),
        ("a BETWEEN 10 AND 20", "by_a"),
        ("a NOT BETWEEN 10 AND 199990", "by_a"),
        ("a IN (1, 199999, NULL)", "by_a"),
        ("a = 1 OR a > 199990", "by_a"),
        ("NOT (a > 10 OR a IS NULL)", "by_a"),
        ("a IS NOT DISTINCT FROM 7", "by_a"),
        ("a = 5 AND id % 2 = 1 AND x >= 0", "by_a"),
        ("s = 'k000123'", "by_s"),
        ("s LIKE 'k0001%'", "by_s"),
        ("starts_with(s, 'k1999')", "by_s"),
        ("s < 'k0002'", "by_s"),
        ("early IS NOT NULL", "t"),
        ("late IS NULL", "t"),
        ("flag", "t"),
        ("moment < '2000-01-02'", "t"),
        ("moment < DATE '2000-01-01' + INTERVAL 2 DAY", "t"),
        ("moment > now() - INTERVAL 1 HOUR OR id = 1", "t"),
        ("x BETWEEN 10 AND 60 AND y BETWEEN 900 AND 950", "by_place"),
    ],
)
def test_a_selective_condition_reads_few_files(big, condition, source):
    [scan] = big.scans(f"SELECT id FROM t WHERE {condition}")
    assert (scan.table, scan.source, scan.rows_total) == ("t", source, 200000)
    assert scan.files_total >= 10
    assert 1 <= scan.files_read <= 2
    assert scan.blocks_read <= 3


@pytest.mark.parametrize("condition", ["a = 5 OR id % 2 = 0", "a % 10 = 1", "a <> 5", "true"])
def test_the_table_is_read_when_no_copy_helps(big, condition):
    [scan] = big.scans(f"SELECT sum(id) FROM t WHERE {condition}")
    assert (scan.source, scan.files_read) == ("t", scan.files_total)


def test_no_file_is_read_when_none_can_match(big):
    [scan] = big.scans("SELECT * FROM t WHERE id < 0")
    assert (scan.cubes_read, scan.cubes_total, scan.files_read) == (0, 1, 0)


def test_a_copy_serves_only_the_columns_that_it_includes(big):
    assert big.scans("SELECT id FROM t WHERE s = 'k000123'")[0].source == "by_s"
    assert big.scans("SELECT a FROM t WHERE s = 'k000123'")[0].source == "t"
    assert big.scans("SELECT * FROM t WHERE s = 'k000123'")[0].source == "t"


def test_each_reference_has_its_own_access_path(big):
    scans = big.scans(
        "SELECT l.id FROM t l JOIN t r ON l.id = r.id AND r.s < 'k001' WHERE l.a < 900"
    )
    assert [scan.source for scan in scans] == ["by_a", "by_s"]


@pytest.mark.parametrize(
    "query",
    [
        "FROM w WHERE renamed = 5",
        "WITH q AS (SELECT * FROM t) SELECT id FROM q WHERE a = 5",
        "FROM (SELECT a, count(*) FROM t GROUP BY a) WHERE a = 5",
        "FROM (SELECT a FROM t UNION ALL SELECT a FROM t) WHERE a = 5",
        "SELECT t.id FROM range(9) r(n) LEFT JOIN t ON t.a = n WHERE t.a = 5",
        "SELECT (SELECT id FROM t WHERE a = 5)",
        "SELECT histogram(x) AS query FROM t WHERE a = 5 AND s <> 'query'",
        "SELECT main.t.id FROM main.t WHERE main.t.a = 5",
    ],
)
def test_conditions_reach_through_views_and_subqueries(big, query):
    assert {(scan.source, scan.files_read) for scan in big.scans(query)} == {("by_a", 1)}


def test_use_indexes(big):
    by_cost, never, always = (each.scans[0] for each in big.check("SELECT a FROM t WHERE id = 5"))
    assert (by_cost.source, by_cost.files_read) == ("t", 1)
    assert (never.source, never.files_read) == ("t", never.files_total)
    assert always.source != "t"
    with pytest.raises(skipstone.ProgrammingError, match="'false', 'true' or 'always'"):
        big.db.sql("SET use_indexes = 'sometimes'")


def test_explain_says_which_source_won_and_why(big):
    result = big.db.sql("EXPLAIN SELECT x FROM t WHERE a = 5")
    text = repr(result)
    assert "t: reads index by_a (sorted on a)" in text
    assert "it has the least to read" in text
    assert f"files        1 of {result.scans[0].files_total}," in text
    assert "index by_s (sorted on s DESC): lacks a, x" in text
    assert "cubes" in text and "blocks" in text and "Planned in" not in text
    assert "Planned in" in repr(big.db.sql("EXPLAIN ANALYZE SELECT x FROM t WHERE a = ?", [5]))
    assert "whole tables, since it is a SUMMARIZE" in repr(big.db.sql("EXPLAIN SUMMARIZE t"))


@pytest.mark.parametrize("kind", ["zorder", "kdtree"])
def test_a_box_on_skewed_columns_reads_a_small_share(db, kind):
    db.sql("""
        CREATE TABLE t AS SELECT exp(hash(i, 1) % 1000 / 50) AS x,
            'prefix-' || lpad((hash(i, 2) % 1000)::VARCHAR, 3, '0') AS y FROM range(300000) r(i)
    """)
    db.sql(f"CREATE INDEX i ON t USING {kind} (x, y)")
    result = db.sql("FROM t WHERE x BETWEEN 2 AND 4 AND y BETWEEN 'prefix-300' AND 'prefix-330'")
    assert result.scans[0].source == "i"
    assert len(result.fetchall()) <= result.scans[0].rows_read <= 0.08 * 300000


def test_cluster_by_orders_the_table_itself(db):
    rows = "SELECT hash(i, 1) % 1000 AS x, hash(i, 2) % 1000 AS y FROM range(100000) r(i)"
    db.sql(f"CREATE TABLE one CLUSTER BY (x) WITH (file_rows = 10000) AS {rows}")
    db.sql(f"CREATE TABLE two CLUSTER BY (x, y) WITH (file_rows = 10000) AS {rows}")
    assert db.sql("FROM one WHERE x = 7").scans[0].files_read == 1
    assert db.sql("FROM two WHERE x < 50 AND y < 50").scans[0].files_read <= 2


@pytest.mark.thorough
def test_a_cube_of_thousands_of_blocks(twins):
    """Such a cube is pruned in two levels, and costed on a sample."""
    rows = """SELECT i AS id, i * 7 % 1100 AS a, nullif(i % 1000, 999)::VARCHAR AS s
              FROM range(1100) r(i)"""
    twins.duck.execute(f"CREATE TABLE t AS {rows}")
    twins.db.sql(f"CREATE TABLE t WITH (file_rows = 1) AS {rows}; CREATE INDEX by_a ON t (a)")
    for condition, files in [("a = 1099", 1), ("a IN (3, 300, 600, 900)", 4), ("s IS NULL", 1)]:
        [result] = twins.check(f"SELECT id FROM t WHERE {condition}", modes=["true"])
        assert (result.scans[0].files_read, result.scans[0].files_total) == (files, 1100)
