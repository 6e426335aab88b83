"""A view's definition means the same in whatever query the view is used."""

import duckdb
import pytest
from oracle import Twins
from server_process import Account

import skipstone

TABLES = """
    CREATE TABLE t AS SELECT 1 a, {'x': 5} s, 2 b;
    CREATE TABLE gone AS SELECT 3 g;
    CREATE TABLE o AS SELECT 99 b, 99 k, 99 x, 99 "user", 99 "current_date", 99 hello, 99 g;
"""
VIEWS = {
    "lost_column": "SELECT a + b AS r FROM t",
    "lost_table": "SELECT g AS r FROM gone",
    "qualified": "SELECT a + 1 AS k, k AS r FROM t QUALIFY row_number() OVER (ORDER BY a) = k - 1",
    "nested": "SELECT r FROM qualified",
    "joined": "SELECT q.r FROM o, qualified q",
    "grouped": "SELECT length(max(user)) AS r FROM t GROUP BY a HAVING user::VARCHAR <> '99'",
    "aliased": "SELECT a + 1 AS k, k AS r FROM t GROUP BY k HAVING k = 2 ORDER BY k + 1",
    "fields": "SELECT s.x AS r FROM t GROUP BY s HAVING s.x = 5 QUALIFY rank() OVER () = s.x - 4",
    "dated": "SELECT count(*) AS r FROM t HAVING max(current_date)::VARCHAR <> '99'",
    "lambdas": "SELECT list_transform([s], lambda o: o.x)[1] AS r FROM t",
    "catalogued": "SELECT count(*) * 0 AS r FROM pg_am",
    "ids": "SELECT rowid AS r FROM t",
    "plain": "SELECT a AS r FROM t",
}
PLACES = [
    "SELECT v.r FROM o, {} v",
    "SELECT (SELECT max(r) FROM {}) AS r FROM o",
    "WITH RECURSIVE gone AS (SELECT 99 g), pg_am AS (SELECT 1) SELECT v.r FROM o, {} v",
]
MORE_PLACES = [
    "SELECT v.r FROM o s LEFT JOIN {} v ON true",
    "SELECT v.r FROM o FULL JOIN {} v ON v.r = 2",
    "SELECT v.r FROM o, LATERAL (SELECT r FROM {}) v",
    "SELECT 99 AS k, 99 AS b, (SELECT max(r) FROM {}) AS r",
    "SELECT b FROM o WHERE EXISTS (FROM {} WHERE r < 50)",
    "SELECT b FROM o ORDER BY (SELECT max(r) FROM {})",
    "SELECT (SELECT max(r) FROM {0}) AS r FROM o GROUP BY (SELECT max(r) FROM {0})",
    "SELECT (WITH c AS (FROM {}) SELECT max(r) FROM c) AS r FROM o",
    "WITH c AS (FROM {}) SELECT c.r FROM o, c",
    "WITH c AS (FROM {}) SELECT (SELECT max(r) FROM c) AS r FROM o",
    "/* c */ (WITH t AS (SELECT 99 a) SELECT v.r FROM o, t, {} v WHERE o.b = 99)",
    "(SELECT v.r FROM o, {0} v WHERE r = 2) UNION ALL (SELECT v.r FROM o, {0} v WHERE r <> 2)",
    "WITH RECURSIVE gone(g) AS (SELECT 1 UNION SELECT r FROM gone, o, {}) FROM gone",
    "SELECT u.r FROM o, unnest([(SELECT max(r) FROM {})]) u(r)",
    "VALUES ((SELECT max(r) FROM o, {}))",
    "SELECT v.r FROM (SELECT 99 x) s, (SELECT 99 a) t, (SELECT 1) k, {} v",
]
WRITES = [
    "UPDATE w SET x = v.r FROM {} v",
    "UPDATE w SET x = (SELECT max(r) FROM {})",
    "DELETE FROM w USING {} v WHERE v.r < 50",
    "MERGE INTO w USING {} v ON v.r < 50 WHEN MATCHED THEN UPDATE SET x = v.r",
    "INSERT INTO w (x) SELECT v.r FROM o, {} v",
]


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    with skipstone.connect(tmp_path_factory.mktemp("views") / "lake") as db:
        twins = Twins(db)
        twins.run(TABLES)
        for name, query in VIEWS.items():
            twins.run(f"CREATE VIEW {name} AS {query}")
        twins.run(f"CREATE TEMP VIEW passing AS {VIEWS['qualified']}")
        for name in ("qualified", "joined"):
            twins.duck.execute(f"CREATE VIEW stored_{name} AS {VIEWS[name]}")
            db.sql(f"CREATE MATERIALIZED VIEW stored_{name} AS {VIEWS[name]}")
        twins.run("ALTER TABLE t DROP COLUMN b; DROP TABLE gone; UPDATE o SET x = 99")
        yield twins


def agree(twins, query):
    try:
        twins.duck.execute(query)
    except (duckdb.BinderException, duckdb.CatalogException):
        with pytest.raises(skipstone.ProgrammingError):
            twins.db.sql(query)
    else:
        twins.check(query, modes=["true"])


@pytest.mark.parametrize("view", [*VIEWS, "passing", "stored_qualified", "stored_joined"])
@pytest.mark.parametrize("places", [PLACES, pytest.param(MORE_PLACES, marks=pytest.mark.thorough)])
def test_a_view_sees_nothing_of_the_query_around_it(twins, view, places):
    for place in places:
        agree(twins, place.format(view))


@pytest.mark.parametrize("write", WRITES)
def test_a_view_sees_nothing_of_the_write_around_it(twins, write):
    twins.run("CREATE OR REPLACE TABLE w AS FROM o")
    with pytest.raises(skipstone.ProgrammingError, match='"b"'):
        twins.db.sql(write.format("lost_column"))
    twins.run(write.format("qualified"))
    twins.check("FROM w", modes=["true"])


@pytest.mark.parametrize("view", ["qualified", "plain"])
def test_the_tables_beside_a_view_are_still_pruned(twins, view):
    assert [
        s.rows_read for s in twins.scans(f"FROM o, {view} WHERE o.b = 1") if s.table == "o"
    ] == [0]


def test_a_file_that_loses_a_column_after_the_query_was_cached(db, save):
    path = save("a,b\n1,2\n")
    db.sql(f"CREATE VIEW v AS SELECT a, b FROM read_csv('{path}'); CREATE TABLE o AS SELECT 99 b")
    assert db.sql("SELECT v.* FROM o, v").fetchall() == [(1, 2)]
    save("a,c\n1,22\n")
    with pytest.raises(skipstone.ProgrammingError, match='"b"'):
        db.sql("SELECT v.* FROM o, v")


@pytest.mark.thorough
def test_a_reader_cannot_change_which_rows_a_definer_rights_view_shows(server):
    account = Account(server, "ann")
    try:
        account.owner.sql("""
            CREATE TABLE pay AS SELECT range AS n FROM range(5);
            CREATE VIEW lowest AS SELECT n, row_number() OVER (ORDER BY n) AS rn FROM pay
            QUALIFY rn = 1;
            GRANT SELECT ON lowest TO ann
        """)
        ann = account.connect("ann")
        assert ann.sql("SELECT n FROM (SELECT 1 AS rn), lowest").fetchall() == [(0,)]
        total = "(SELECT sum(n) FROM lowest)"
        assert ann.sql(f"SELECT {total} s FROM (SELECT 1 rn) GROUP BY {total}").fetchall() == [(0,)]
    finally:
        account.close()


def test_a_macro_does_not_change_how_tables_are_stored_or_read(db):
    twins = Twins(db)
    twins.run("""
        CREATE TABLE t AS SELECT range AS n, to_days(n::INT) + INTERVAL 1 YEAR AS i,
          -n::HUGEINT AS h, [i] AS l FROM range(5000);
        DELETE FROM t WHERE n % 3 = 0;
        CREATE TEMP TABLE mine AS SELECT 1 AS one;
        CREATE TEMP MACRO read_parquet(a) AS TABLE SELECT 1
    """)
    for macro in ("to_days(a)", "year(a)", "xor(a, b)", "get_bit(a, b)", "list_transform(a, b)"):
        twins.run(f"CREATE TEMP MACRO {macro} AS 0")
    twins.run("INSERT INTO t SELECT t.* FROM t, mine WHERE n < 9")
    twins.check("FROM t, mine", modes=["true"])
    twins.check("FROM t", modes=["true"])


def test_a_view_describes_the_table_of_its_own_schema(db):
    twins = Twins(db)
    twins.run("""
        CREATE SCHEMA s; CREATE TABLE t (a INT); CREATE TABLE s.t (b INT);
        CREATE VIEW s.v AS SELECT column_name FROM (DESCRIBE t)
    """)
    twins.check("FROM s.v")


@pytest.mark.parametrize(
    "hiding", ["CREATE TEMP TABLE t AS SELECT 2 a", "USE other; CREATE TABLE t AS SELECT 2 a"]
)
def test_a_materialized_view_never_reads_another_table_of_the_name(db, hiding):
    db.sql("""
        CREATE SCHEMA s; CREATE SCHEMA other; CREATE TABLE t AS SELECT 1 a;
        CREATE MATERIALIZED VIEW s.m AS SELECT sum(a) AS r FROM t; CREATE TEMP MACRO same(x) AS x
    """)
    assert db.sql("SELECT same(r) FROM s.m").fetchall() == [(1,)]
    db.sql(hiding)
    assert db.sql("FROM s.m").fetchall() == [(1,)]
    with pytest.raises(skipstone.NotSupportedError, match='"t" another meaning'):
        db.sql("SELECT same(r) FROM s.m")
