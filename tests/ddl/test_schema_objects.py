"""Sequences, generated columns, types, macros and comments act as in DuckDB, and last."""

import gc
import subprocess
import sys
import weakref

import pytest

import skipstone
from skipstone import DataError, NotSupportedError, ProgrammingError


def rows(db, sql, params=None):
    return db.sql(sql, params).fetchall()


@pytest.mark.parametrize(
    "options", ["", "START 5 INCREMENT BY 3", "INCREMENT -2 MINVALUE -6 MAXVALUE 3 CYCLE"]
)
def test_one_connection_draws_as_duckdb_does(twins, options):
    twins.run(f"""CREATE SEQUENCE s {options}; CREATE TABLE t (id INT DEFAULT nextval('s'), v INT);
        INSERT INTO t (v) VALUES (1); INSERT INTO t (v) VALUES (2), (3);
        INSERT INTO t VALUES (DEFAULT, 4), (nextval('main.s'), 5);
        INSERT INTO t (v) FROM range(6, 5000); CREATE VIEW latest AS SELECT currval('s')""")
    twins.check("SELECT list_sort(list(id)) FROM t")
    twins.check("DESCRIBE t")
    twins.check("SELECT nextval('s'), 1", modes=["true"])
    twins.check("FROM latest")


def test_a_sequence_ends_at_its_limit(db):
    db.sql("CREATE SEQUENCE s MAXVALUE 2")
    assert rows(db, "SELECT nextval('s') FROM range(2)") == [(1,), (2,)]
    with pytest.raises(DataError, match="maximum"):
        db.sql("SELECT nextval('s')").fetchall()


def test_no_value_comes_back(db, lake):
    db.sql("CREATE TABLE t (id SERIAL, v INT); CREATE TABLE seen (id INT)")
    version, drawn = db.version, []
    insert = "INSERT INTO t (v) VALUES (0) RETURNING id"
    for undo in ("ROLLBACK", f"COMMIT; RESTORE TABLE t TO VERSION {version}", "TRUNCATE t; END"):
        drawn += rows(db, f"BEGIN; {insert}")
        db.sql(undo)
    db.sql("CREATE TABLE copy CLONE t; DROP TABLE t; UNDROP TABLE t; SELECT setval('t_id_seq', 1)")
    with skipstone.connect(lake) as other:
        drawn += rows(other, insert) + rows(other, insert.replace(" t ", " copy "))
    drawn += rows(db, insert)
    assert len(set(drawn)) == 6
    db.sql("SELECT setval('t_id_seq', 900)")
    assert rows(db, insert) == [(901,)]


@pytest.mark.plain_folder
def test_a_crash_leaves_a_gap(db, lake):
    db.sql("CREATE SEQUENCE s")
    draws = "[print(db.sql(\"SELECT nextval('s')\").fetchone()[0], flush=True) for _ in range(9)]"
    program = (
        f"import os, sys, skipstone; db = skipstone.connect(sys.argv[1]); {draws}; os._exit(1)"
    )
    printed = subprocess.run(
        [sys.executable, "-c", program, lake], capture_output=True, check=False
    )
    version = db.version
    assert rows(db, "SELECT nextval('s')")[0][0] > max(map(int, printed.stdout.split())) == 9
    assert db.version == version


@pytest.mark.plain_folder
def test_sequences_do_not_keep_a_closed_engine_alive(lake):
    with skipstone.connect(lake) as db:
        db.sql("CREATE SEQUENCE s; SELECT nextval('s')")
        engine = weakref.ref(db._backend.connection_state.engine)
    gc.collect()
    assert engine() is None


def test_closing_does_not_undo_anothers_setval(db, lake):
    db.sql("CREATE SEQUENCE s")
    with skipstone.connect(lake) as other:
        assert [rows(other, "SELECT nextval('s')") for _ in range(20)][-1] == [(20,)]
        db.sql("SELECT setval('s', 22)")
    assert rows(db, "SELECT nextval('s')") == [(23,)]


def test_identity_columns(db):
    db.sql("""CREATE TABLE t (id BIGINT GENERATED ALWAYS AS IDENTITY (START WITH 10), v INT);
        INSERT INTO t (v) VALUES (1); INSERT INTO t VALUES (DEFAULT, 2)""")
    db.write("t", [{"v": 3}])
    for sql in ("INSERT INTO t VALUES (1, 1)", "INSERT INTO t FROM t", "UPDATE t SET id = 1"):
        with pytest.raises(ProgrammingError, match="ALWAYS"):
            db.sql(sql)
    db.sql("ALTER TABLE t ADD other SMALLSERIAL")
    assert rows(db, "FROM t ORDER BY v") == [(10, 1, 1), (11, 2, 2), (12, 3, 3)]
    db.sql("ALTER TABLE t DROP other")
    assert rows(db, "SELECT sequence_name FROM duckdb_sequences()") == [("t_id_seq",)]


def test_generated_columns_follow_every_write(twins, tmp_path):
    twins.run("""CREATE TABLE t (k INT PRIMARY KEY, e AS (d || s), n INT NOT NULL,
            d BIGINT AS (n * 2), s TEXT);
        INSERT INTO t VALUES (1, 1, 'a'); INSERT INTO t SELECT i, i, 'b' FROM range(2, 50000) r(i);
        UPDATE t SET n = 7 WHERE k = 2; UPDATE t SET n = 8 WHERE k = 3;
        INSERT INTO t (k, n) VALUES (4, 9) ON CONFLICT DO UPDATE SET n = excluded.n;
        INSERT OR REPLACE INTO t VALUES (5, 0, 'c'); ALTER TABLE t RENAME s TO "t s" """)
    twins.db.write("t", [{"k": 6, "n": 1}], mode="upsert")
    twins.duck.execute("UPDATE t SET n = 1 WHERE k = 6")
    twins.check("FROM t WHERE k < 9")
    twins.check("DESCRIBE t")
    assert rows(twins.db, "UPDATE t SET n = 2 WHERE k = 1 RETURNING e") == [("4a",)]
    assert rows(twins.db, "INSERT INTO t VALUES (0, 3, 'z') RETURNING e") == [("6z",)]
    with pytest.raises(ProgrammingError, match="generated"):
        twins.db.write("t", [{"k": -1, "d": 1}])
    with pytest.raises(ProgrammingError, match="generated"):
        twins.db.sql("ALTER TABLE t DROP n")
    twins.db.sql("ALTER TABLE t ADD half AS (d // 2)")
    assert rows(twins.db, "SELECT count(*) FROM t WHERE half <> n") == [(0,)]
    twins.db.sql("CREATE OR REPLACE TABLE t PARTITIONED BY () AS FROM t; UPDATE t SET n = 9")
    assert rows(twins.db, "SELECT DISTINCT d, half FROM t") == [(18, 9)]
    with pytest.raises(NotSupportedError, match="same value"):
        twins.db.sql("CREATE TABLE u (a INT, b AS (random()))")


MACROS = """
    CREATE TABLE t AS SELECT i, i % 5 AS k, {'a': i} AS s FROM range(40) r(i);
    CREATE TYPE mood AS ENUM ('low', 'high'); CREATE TYPE pair AS STRUCT(m mood, n INT);
    CREATE MACRO twice(x) AS x * 2; CREATE MACRO plus(x, y := 10) AS twice(x) + y;
    CREATE MACRO total(x) AS sum(x); CREATE MACRO one() AS 1; CREATE MACRO first_of(p) AS p.a;
    CREATE MACRO most(v) AS (SELECT max(i) FROM t WHERE k = v);
    CREATE MACRO above(l, n) AS list_filter(l, lambda i: i > n);
    CREATE MACRO of_kind(v) AS TABLE SELECT i, v AS kind FROM t WHERE k = v;
    CREATE MACRO either(a) AS a, (a, b) AS a + b; CREATE MACRO shout(x) AS x.upper();
    CREATE MACRO has(x, l) AS x IN l; CREATE MACRO odd() AS [1, 3]; CREATE MACRO same(x) AS x;
    CREATE SCHEMA other; CREATE MACRO other.twice(x) AS x * 20;
    CREATE VIEW v AS SELECT plus(i), 'low'::mood AS m FROM of_kind(2);
"""


def test_macros_and_types_mean_what_they_do_in_duckdb(twins):
    twins.run(MACROS)
    for sql in (
        "SELECT twice(i + 1), plus(k), plus(k, y := i) AS z FROM t WHERE twice(i) < 9",
        "SELECT DISTINCT twice(k) - twice(twice(1)) FROM t",
        "SELECT twice(k), total(i) FROM t GROUP BY twice(k) HAVING total(i) > 150",
        "SELECT total(i) FROM t LIMIT 1",
        "SELECT -i FROM t ORDER BY one(), i LIMIT 2",
        "SELECT most(2), most(k), above([1, 2, 3], i) FROM t WHERE i < 3",
        "SELECT first_of(s), either(i), either(i, 2), shout('a'), i.twice() FROM t WHERE i < 3",
        "SELECT other.twice(1), main.twice(1), (SELECT twice(max(i)) FROM t)",
        "FROM of_kind(1) a JOIN of_kind(twice(1)) b ON a.i + 1 = b.i",
        "FROM t, of_kind(t.k) WHERE t.i = 3",
        "WITH twice(x) AS (SELECT 1) SELECT twice(x) FROM twice",
        "SELECT twice(COLUMNS('^[ik]$')) FROM t WHERE i = 3",
        "SELECT 'high'::mood > 'low'::mood, CAST(['low'] AS mood[]), ('low', 1)::pair, mood 'low'",
        "SELECT 'twice(1)' AS twice, NULL::STRUCT(mood mood) AS mood",
        "SELECT has('ell', 'hello'), has(1, [1]), 3 IN odd(), 2 IN (most(9)), 2 IN (same(most(9)))",
        "SELECT -i AS i FROM t ORDER BY same(i) LIMIT 2",
        "SELECT DISTINCT ON (same(1)) i FROM t ORDER BY i, same(-1), same('b')",
        "SELECT count(*) FROM t GROUP BY ROLLUP (one())",
        "FROM of_kind(1) WITH ORDINALITY LIMIT 0",
        "FROM v",
        "SUMMARIZE SELECT m FROM v",
    ):
        twins.check(sql)
    twins.check("SELECT plus(?, y := ?) AS n FROM t WHERE i = twice(?)", [1, 2, 3])
    twins.run("""CREATE TABLE u (m mood DEFAULT 'low'::mood, p pair[], n INT DEFAULT twice(2));
        INSERT INTO u (p) VALUES ([('high', twice(3))]); UPDATE u SET n = plus(n) + most(1);
        CREATE TABLE w AS SELECT twice(n) FROM u""")
    twins.check("FROM u, w")


def test_a_macro_skips_and_leaves_nothing_stale(twins, lake):
    twins.db.sql("CREATE TABLE t CLUSTER BY (i) WITH (file_rows = 100) AS FROM range(1000) r(i)")
    twins.duck.execute("CREATE TABLE t AS FROM range(1000) r(i)")
    twins.run("CREATE MACRO small(x) AS x < 50; CREATE MACRO bucket(x) AS x % 3")
    query = "SELECT bucket(i) AS b, count(*) AS n FROM t GROUP BY b"
    twins.db.sql(f"CREATE MATERIALIZED VIEW m AS {query}; CREATE INDEX by_b ON t (bucket(i))")
    twins.duck.execute(f"CREATE VIEW m AS {query}")
    assert twins.scans("FROM t WHERE small(i)")[0].files_read == 1
    assert twins.check(query)[-1].scans[0].source == "m"
    twins.run("BEGIN; CREATE OR REPLACE MACRO bucket(x) AS x % 4")
    for end in ("SELECT 1", "ROLLBACK", "CREATE OR REPLACE MACRO bucket(x) AS x % 7"):
        twins.run(end)
        for sql in (query, "FROM m", "FROM t WHERE bucket(i) = 2", "SUMMARIZE SELECT b FROM m"):
            twins.check(sql)
    with skipstone.connect(lake) as other:
        assert len(rows(other, "FROM m")) == 7
    with pytest.raises(ProgrammingError, match='"m" needs'):
        twins.db.sql("DROP MACRO bucket")


def test_objects_are_dropped_with_care(db):
    db.sql("""CREATE SCHEMA s; CREATE TYPE s.e AS ENUM (SELECT 'a'); CREATE SEQUENCE s.q;
        CREATE TABLE t (e s.e, n INT DEFAULT nextval('s.q')); CREATE MACRO s.m() AS TABLE FROM t""")
    for sql in ("DROP TYPE s.e", "DROP SEQUENCE s.q", "CREATE OR REPLACE SEQUENCE s.q"):
        with pytest.raises(ProgrammingError, match='Table "t" uses'):
            db.sql(sql)
    with pytest.raises(ProgrammingError, match="still holds"):
        db.sql("DROP SCHEMA s")
    with pytest.raises(NotSupportedError, match="cannot hide"):
        db.sql("CREATE MACRO lower(x) AS x")
    db.sql("DROP TYPE s.e CASCADE")
    assert rows(db, "SHOW TABLES") == []
    with pytest.raises(ProgrammingError, match=r"t does not exist|m does not exist"):
        db.sql("FROM s.m()")
    db.sql("CREATE TABLE t AS SELECT 1 AS n")
    assert rows(db, "SUMMARIZE FROM s.m()")[0][0] == "n"
    db.sql("DROP SCHEMA s CASCADE; CREATE SCHEMA s; CREATE SEQUENCE s.q")
    db.sql("ALTER SEQUENCE s.q OWNED BY t.n; ALTER TABLE t ADD m INT; SELECT nextval('s.q')")
    with pytest.raises(ProgrammingError, match='"t" owns'):
        db.sql("DROP SEQUENCE s.q")
    db.sql("DROP TABLE t; CREATE OR REPLACE SCHEMA s; DROP SCHEMA s")


@pytest.mark.parametrize(
    ("kind", "definition", "use"),
    [
        ("SEQUENCE", "x", "SELECT nextval('x')"),
        ("MACRO", "x(a) AS a + 1", "SELECT x(1)"),
        ("MACRO TABLE", "x() AS TABLE SELECT 1", "FROM x()"),
        ("TYPE", "x AS ENUM ('a')", "SELECT 'a'::x"),
    ],
)
def test_a_dropped_object_is_gone_for_all(db, lake, kind, definition, use):
    db.sql(f"CREATE {kind.split()[0]} {definition}")
    with skipstone.connect(lake) as other:
        other.sql(f"{use}; DESCRIBE {use}; BEGIN; DROP {kind} x")
        with pytest.raises(ProgrammingError, match=r'x"? does not exist'):
            other.sql(use)
        assert len(rows(other, f"ROLLBACK; {use}")) == 1
        db.sql(f"DROP {kind} x")
        with pytest.raises(ProgrammingError, match=r'x"? does not exist'):
            other.sql(use)


@pytest.mark.parametrize("step", [1, -1])
def test_a_new_view_and_the_drop_of_its_macro_conflict(db, lake, step):
    db.sql("CREATE MACRO m(a) AS a + 1; CREATE TABLE t AS SELECT 1 AS a")
    loser, winner = ["DROP MACRO m", "CREATE MATERIALIZED VIEW v AS SELECT m(a) b FROM t"][::step]
    with skipstone.connect(lake) as other:
        db.sql(f"BEGIN; {loser}")
        other.sql(winner)
        with pytest.raises(skipstone.ConflictError, match='"m"'):
            db.sql("COMMIT")


def test_comments_are_listed(twins):
    twins.run("""CREATE TABLE t (a INT); CREATE VIEW v AS FROM t; CREATE SEQUENCE s;
        CREATE MACRO m(x) AS x; COMMENT ON TABLE t IS 'it''s'; COMMENT ON COLUMN t.a IS 'of t';
        COMMENT ON VIEW v IS 'gone'; COMMENT ON VIEW v IS NULL; COMMENT ON COLUMN v.a IS 'of v';
        COMMENT ON SEQUENCE s IS 'counts'; COMMENT ON MACRO m IS 'same'; ALTER TABLE t ADD b INT""")
    for listing in ("tables", "views", "columns", "sequences", "functions"):
        twins.check(f"SELECT comment FROM duckdb_{listing}() WHERE comment IS NOT NULL")


def test_a_replacement_keeps_the_values_that_it_gives_a_generated_column(db, caplog):
    db.sql("CREATE TABLE g (a INT, b INT GENERATED ALWAYS AS (a * 2)); INSERT INTO g VALUES (1)")
    db.sql("CREATE OR REPLACE TABLE g (PRIMARY KEY (a)) AS SELECT a, b * 100 AS b FROM g")
    assert rows(db, "FROM g") == [(1, 200)]
    assert 'expression for "b"' in caplog.text


def test_a_macro_that_was_rolled_back_is_gone(db):
    db.sql("""CREATE TABLE t (v INT); BEGIN; CREATE SEQUENCE s; CREATE SCHEMA other;
        CREATE MACRO same(x) AS x; CREATE MATERIALIZED VIEW total AS SELECT sum(v) FROM t""")
    db.rollback()
    with pytest.raises(skipstone.ProgrammingError, match="same"):
        db.sql("SELECT same(1)")
