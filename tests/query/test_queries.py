"""Any DuckDB query gives DuckDB's rows, names and types."""

import datetime as dt

import pytest
from oracle import Twins, plain_duckdb

import skipstone
from skipstone.plan.analysis.analyzer import TAKES_TABLE_NAMES

SETUP = """
    CREATE SCHEMA s;
    CREATE TABLE t {0} AS SELECT i AS a, i * 37 % 100 AS b, 'n' || i % 7 AS s,
        {{'a': 99 - i, 'x': i}} AS st, DATE '2024-01-01' + i::INT AS d FROM range(100) r(i);
    CREATE TABLE u {0} AS SELECT i * 2 AS a, i AS c FROM range(40) r(i);
    CREATE TABLE s.t {0} AS SELECT i + 1000 AS a, i AS z FROM range(30) r(i);
    CREATE TABLE "é ""q" {0} AS SELECT 'ü' AS "ö;--", 5 AS "_row_id", 6 AS filename;
    CREATE VIEW v AS SELECT a AS k, b, s FROM t WHERE a >= 10;
    CREATE VIEW w(key) AS SELECT k, b FROM v -- a comment
    ;
    CREATE VIEW s.near AS SELECT * FROM t;
    CREATE VIEW twice AS SELECT a, b AS a, 3 AS a_1 FROM t;
    CREATE VIEW scalar AS SELECT (SELECT max(a) FROM t);
"""

QUERIES = [
    "FROM t",
    "FROM t SELECT a WHERE b = 3",
    "TABLE u",
    "(SELECT a FROM t WHERE a < 3) UNION ALL (SELECT a FROM u WHERE a > 70);",
    "SELECT a FROM t WHERE a < 9 EXCEPT SELECT a FROM u",
    "FROM (SELECT a FROM t UNION ALL BY NAME SELECT c, a FROM u) WHERE a = 4",
    "FROM (SELECT a FROM t UNION ALL SELECT s FROM t) WHERE a > '98'",
    "SELECT x.a, y.a FROM t x JOIN t y ON x.b = y.a WHERE x.a = 5 AND y.b > 0",
    "SELECT * FROM x: t, y: u WHERE x.a = 1 AND y.a = 2",
    "SELECT * FROM t JOIN u USING (a) WHERE a = 4",
    "SELECT * FROM t FULL JOIN u USING (a) WHERE a = 3 OR a = 78",
    "SELECT * FROM u RIGHT JOIN t USING (a) WHERE a = 3",
    "SELECT count(*) FROM t NATURAL JOIN u WHERE a > 10",
    "SELECT t.a, u.a FROM t ASOF JOIN u ON t.a >= u.a WHERE u.a = 10",
    "SELECT t.a, u.a FROM t ASOF LEFT JOIN u ON t.a >= u.a WHERE t.a = 11",
    "SELECT t.a, u.c FROM t POSITIONAL JOIN u WHERE t.a = 35",
    "SELECT * FROM (FROM t WHERE b < 50) x POSITIONAL JOIN u",
    "SELECT t.a, q FROM t, LATERAL (SELECT max(c) AS q FROM u WHERE u.a < t.b) WHERE t.a = 1",
    "SELECT a FROM t WHERE EXISTS (SELECT 1 FROM u WHERE c = 3 AND b = 6)",
    "SELECT a FROM t WHERE a NOT IN (SELECT a FROM u WHERE c < 39) AND a < 5",
    "SELECT (SELECT max(s) FROM t), (SELECT max(s) FROM t), 1 + (FROM u SELECT c WHERE a = 2)",
    "SELECT * FROM (SELECT (SELECT max(s) FROM t))",
    "SELECT a IN (SELECT a FROM u) FROM t WHERE a < 3",
    "SELECT main.t.s, skipstone.main.t.a + 1 FROM t WHERE main.t.a = 7",
    "SELECT s.t.z + 1, s.t.a FROM s.t WHERE s.t.z = 3",
    "SELECT main.t.a, s.t.a FROM main.t, s.t WHERE main.t.a = 1 AND s.t.z = 2",
    "SELECT st.a FROM t WHERE st.a = 0",
    "SELECT t.st.x, st.* FROM t WHERE t.st.a = 1",
    "SELECT a FROM (SELECT st.a, a FROM t) WHERE a = 0",
    "SELECT a FROM (SELECT (st).a, a FROM t) WHERE a = 0",
    "SELECT a FROM (SELECT #2, a AS b FROM t) x(a) WHERE a = 37",
    "SELECT a FROM (SELECT unnest(st), a FROM t) WHERE a = 0",
    "SELECT t FROM t WHERE a = 2",
    "SELECT #2 FROM t WHERE a = 2",
    "SELECT s.upper() FROM t WHERE a = 2",
    "SELECT COLUMNS('^[ab]$') FROM t WHERE a = 2",
    "FROM (SELECT * RENAME (a AS b, b AS a) FROM t) WHERE a = 37",
    "FROM (SELECT * EXCLUDE (a) FROM t) x(a) WHERE a = 37",
    "SELECT b + 1 AS e FROM t WHERE e = 38",
    "SELECT a AS b FROM t WHERE b = 37",
    "SELECT b FROM t x(b, a) WHERE a = 37",
    "FROM (SELECT b, count(*) FROM t GROUP BY ROLLUP (b)) WHERE b IS NULL",
    "FROM (SELECT s, sum(a) AS a FROM t GROUP BY ALL) WHERE a > 700 AND s = 'n1'",
    "SELECT a, sum(b) OVER (ORDER BY a) FROM t WHERE a > 95 QUALIFY a > 97",
    "WITH t AS (SELECT * FROM t WHERE a > 97) SELECT a FROM t",
    "WITH t AS (SELECT 1 AS k) SELECT * FROM t, w WHERE key = 12",
    "WITH t AS (SELECT 1 AS k) SELECT count(*) FROM main.t",
    "WITH x AS (FROM u), u AS (SELECT 1 AS a) SELECT count(*) FROM x",
    "WITH q AS (FROM t) SELECT x.a, y.a FROM q x, q y WHERE x.a = 1 AND y.a = 90",
    "WITH RECURSIVE r(n) AS (FROM u SELECT max(c) UNION SELECT a FROM r, t WHERE b = n) FROM r",
    "WITH RECURSIVE u AS (SELECT 1 AS n UNION ALL SELECT n + 1 FROM u WHERE n < 3) FROM u",
    "FROM v WHERE k = 15",
    "SELECT w.key, x.b FROM w JOIN w x ON w.key = x.b WHERE x.key < 20",
    "SELECT main.v.k FROM v WHERE main.v.k = 11",
    "FROM s.near WHERE a = 1003",
    "FROM twice WHERE a_1 = 37",
    "FROM scalar",
    'SELECT "ö;--", _row_id, filename FROM "é ""q" WHERE _row_id = 5',
    "SELECT 'é🦆', a /* from u 'x */ FROM `t` -- 5\n WHERE a = 1",
    "SELECT\u00a0a FROM\u00a0t WHERE a = 1",
    "SELECT a FROM 't' WHERE s = E'n\\x31' AND s = $$n1$$ AND s = 'n'\n'1'",
    "SELECT a FROM t WHERE a = 1_0 OR a = 2e1 OR a = -(-30) OR a = +40 OR a = 50.",
    "SELECT count(*) FROM t USING SAMPLE 10",
    "SELECT count(*) FROM t TABLESAMPLE reservoir(100 ROWS) WHERE a = 1",
    "PIVOT t ON s USING max(a) GROUP BY d",
    "FROM t PIVOT (max(a) FOR s IN ('n1', 'n2') GROUP BY b) WHERE b = 37",
    "UNPIVOT u ON a, c",
    "SELECT * EXCLUDE (std) FROM (SUMMARIZE u)",  # whose last digit depends on the threads
    "DESCRIBE SELECT k, c FROM v, u",
    "FROM query('SELECT count(*) FROM ' || 't')",
    "FROM query_table('u')",
    "SELECT E'C:\\Users\\New', count(*) FROM t",
    "SELECT a FROM t WHERE a NOT BETWEEN '9.4' AND NULL::DOUBLE",
    "FROM histogram(u, c)",
    "FROM range((SELECT 3)), unnest((SELECT list(a) FROM u WHERE c < 2))",
    "VALUES ((SELECT max(a) FROM t), 1)",
    "SELECT a FROM t ORDER BY a LIMIT (SELECT count(*) FROM u WHERE c < 2)",
    "SELECT count(*) FROM t, information_schema.tables WHERE table_name = 'u' AND a < 5",
    "SELECT count(*) FROM t WHERE d < current_date AND d > now() - INTERVAL 1000 YEAR",
    """FROM (SELECT DATE '2024-01-03' AS "current_date"), t SELECT a WHERE d = current_date""",
    "SELECT a FROM t WHERE " + " OR ".join(f"a = {i * 3}" for i in range(900)),
    "SELECT count(*) FROM t WHERE a IN (" + ", ".join(map(str, range(50, 5000))) + ")",
    "SELECT count(*) FROM t WHERE " + "NOT " * 600 + "a = 1",
]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with skipstone.connect(tmp_path_factory.mktemp("lake")) as db:
        twins = Twins(db)
        twins.duck.execute("ATTACH ':memory:' AS skipstone; USE skipstone")
        twins.duck.execute(SETUP.format(""))
        db.sql(SETUP.format("WITH (file_rows = 10)"))
        db.sql("CREATE INDEX by_b ON t (b); CREATE INDEX narrow ON t (s) INCLUDE (a)")
        db.sql("CREATE INDEX by_c ON u (c DESC)")
        yield twins


@pytest.mark.parametrize("query", QUERIES, ids=range(len(QUERIES)))
def test_a_query_matches_duckdb(shared, query):
    shared.check(query)


def test_a_table_with_no_filter_keeps_its_order(shared):
    shared.check("SELECT a FROM t", ordered=True, modes=["true"])


def test_one_fingerprint_with_other_literals(shared):
    templates = [
        "SELECT a, {0} FROM t WHERE b = {0} OR a = -{0}",
        "SELECT a, b FROM t WHERE a < 9 ORDER BY {1} LIMIT {0}",
        "SELECT (SELECT max(a) FROM t WHERE b < {0})",
        "SELECT a FROM t /* {0} */ WHERE d = DATE '2024-01-0{1}' + INTERVAL {0} DAY",
        "SELECT CAST(a AS DECIMAL(9, {1})) FROM t WHERE s = 'n{1}' AND a < {0}.5",
        "SELECT a FROM t WHERE s = E'n\\x3{1}'",
    ]
    for template in templates:
        for values in [(3, 1), (74, 2), (0, 1), (3, 2)]:
            shared.check(template.format(*values), ordered="ORDER" in template, modes=["true"])
    for table in ("t", "u", "t"):
        shared.check(f"SELECT count(*) FROM '{table}'")
    for number in (1, 2**127 + 5, 1):
        shared.check(f"SELECT {number} FROM t WHERE a = 1")


def test_parameters(shared):
    assert shared.scans("SELECT a FROM t WHERE b = ? AND s <> ?", [37, "x"])[0].files_read == 1
    shared.check("SELECT $2, a FROM t WHERE a BETWEEN $1 AND $1 + 2", [5, "it's"])
    shared.check(
        "SELECT a FROM t WHERE d = $Day OR a = $n", {"day": dt.date(2024, 1, 9), "n": None}
    )
    shared.check("SELECT a FROM t WHERE a IN ? AND a = ?", [[1, 2], "2"])
    with pytest.raises(skipstone.ProgrammingError, match="parameter"):
        shared.db.sql("SELECT a FROM t WHERE a = ? AND b = ?", [1])


def test_every_function_that_takes_a_tables_name_is_known():
    """An unknown one would read the shadow catalog's empty table."""
    macros = """SELECT function_name FROM duckdb_functions()
                WHERE regexp_matches(macro_definition, '[^_]query(_table)?[(]')"""
    found = {name for (name,) in plain_duckdb().sql(macros).fetchall()}
    assert found and found <= TAKES_TABLE_NAMES


def test_a_write_hidden_in_a_query_is_refused(shared):
    for write in ("DELETE FROM u RETURNING *", "INSERT INTO u VALUES (1, 1) RETURNING *"):
        with pytest.raises(skipstone.Error):
            shared.db.sql(f"WITH x AS ({write}) SELECT * FROM x")
    shared.check("FROM u")
