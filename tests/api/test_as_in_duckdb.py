"""What a program for DuckDB does with its connection works with a lake's."""

import json

import duckdb
import pytest

import skipstone
from skipstone import NotSupportedError, ProgrammingError


def test_execute_and_executemany(db):
    db.execute("CREATE TABLE t (a INT)")
    assert db.executemany("INSERT INTO t VALUES (?)", [[1], [2]]).rowcount == 2
    lazy = db.execute("FROM t WHERE a > ?", [1]).pl(lazy=True)
    assert lazy.collect().rows() == [(2,)]


def test_prepared_statements(twins):
    twins.run("""CREATE TABLE t (a INT, d DATE); PREPARE put AS INSERT INTO t VALUES (?, ?);
        EXECUTE put(1, '2024-01-02'); EXECUTE put(1 + 1, DATE '2024-01-01' + 9);
        EXECUTE put(NULL, NULL); PREPARE named AS FROM t WHERE a >= $low AND d < $high;
        PREPARE numbered AS SELECT $2 AS x, a FROM t WHERE a = $1; ALTER TABLE t ADD z INT""")
    twins.check("EXECUTE named(high := '2024-01-05', low := 0)")
    twins.check("EXECUTE numbered(2, [1.5, NULL])")
    twins.run("PREPARE unnamed AS SELECT typeof($1)")
    twins.check("EXECUTE unnamed(3::TINYINT)")
    twins.check("EXECUTE unnamed(0.25)")
    twins.run("PREPARE wide AS PIVOT t ON a USING count(d + ?) GROUP BY z")
    twins.check("EXECUTE wide(1)")
    for sql, message in (
        ("EXECUTE put(1)", r"takes \$1, \$2"),
        ("DEALLOCATE put; EXECUTE put(1, NULL)", "prepared"),
        ("PREPARE wrong AS SELECT nothing FROM t", "nothing"),
    ):
        with pytest.raises(ProgrammingError, match=message):
            twins.db.sql(sql)


@pytest.mark.plain_folder
def test_a_python_function_is_one_connections(db, lake):
    def initial(name: str) -> str:
        return name[0]

    db.sql("CREATE TABLE t AS FROM (VALUES (1, 'ada'), (2, 'bob')) v(id, name)")
    db.create_function("initial", initial)
    db.sql("UPDATE t SET name = initial(name) WHERE initial(name) = 'b'")
    assert db.sql("FROM t WHERE name = initial(name)").fetchall() == [(2, "b")]
    with pytest.raises(NotSupportedError, match="initial"):
        db.sql("ALTER TABLE t ADD CHECK (initial(name) <> '')")
    db.remove_function("initial")
    with skipstone.connect(lake) as other:
        for each in (db, other):
            with pytest.raises(ProgrammingError, match="initial"):
                each.sql("SELECT initial(name) FROM t")


@pytest.mark.plain_folder
def test_a_duckdb_file_moves_in(db, tmp_path):
    with duckdb.connect(path := tmp_path / "old.duckdb") as old:
        old.execute(
            "CREATE TABLE t AS FROM range(5) r(i); CREATE SCHEMA s; CREATE VIEW s.v AS FROM main.t"
        )
    before = path.read_bytes()
    db.sql(f"ATTACH '{path}'; CREATE TABLE t AS FROM old.t; INSERT INTO t FROM old.t WHERE i = 0")
    assert db.sql("SELECT count(*) FROM t JOIN old.s.v USING (i)").fetchall() == [(6,)]
    for sql in ("DELETE FROM old.t", "USE old", "ATTACH ':memory:' AS m", "DETACH old; FROM old.t"):
        with pytest.raises((NotSupportedError, ProgrammingError)):
            db.sql(sql)
    assert path.read_bytes() == before


@pytest.mark.plain_folder
def test_several_texts_may_be_null(twins, save):
    path = save("a,b\n1,NA\n-,x\n3,\n")
    twins.run("CREATE TABLE t (a INT, b TEXT)")
    for texts in ("['NA', '-']", "['NA', '-', '']"):
        twins.run(f"COPY t FROM '{path}' (HEADER, NULLSTR {texts}, PARALLEL false)")
    twins.check("FROM t")


@pytest.mark.plain_folder
def test_a_transaction_may_outlive_a_mistake(db):
    db.sql("SET default_transaction_invalidation_policy = 'SYNTACTIC_ERRORS_DO_NOT_INVALIDATE'")
    db.sql("BEGIN; CREATE TABLE t (a INT UNIQUE); INSERT INTO t VALUES (1)")
    for sql in ("SELEC 1", "FROM nothing"):
        with pytest.raises(ProgrammingError):
            db.sql(sql)
    db.sql("COMMIT; BEGIN")
    with pytest.raises(skipstone.IntegrityError):
        db.sql("INSERT INTO t VALUES (1)")
    with pytest.raises(ProgrammingError, match="rolled back"):
        db.sql("COMMIT")
    assert db.sql("FROM t").fetchall() == [(1,)]


def test_results_that_arrow_has_no_type_for(twins):
    twins.check("SELECT (), kahan_sum(1.5::DOUBLE) EXPORT_STATE IS NULL")
    sql = "SELECT kahan_sum(NULL::DOUBLE) EXPORT_STATE"
    assert twins.db.sql(sql).fetchall() == twins.duck.sql(sql).fetchall()
    with pytest.raises(NotSupportedError, match="cannot be stored"):
        twins.db.sql(f"CREATE TABLE t AS {sql}")


@pytest.mark.plain_folder
def test_duckdbs_plan_may_be_json(db):
    assert json.loads(db.sql("EXPLAIN (FORMAT JSON) SELECT 1").fetchall()[-1][1])


def test_no_message_advises_an_extension(db):
    with pytest.raises(skipstone.Error, match="loads no extensions") as error:
        db.sql("SELECT st_area('POINT (1 2)')")
    assert "INSTALL" not in str(error.value)


def test_a_star_does_not_show_rowid(twins):
    twins.run("""CREATE TABLE t AS SELECT i AS a, i * 2 AS b FROM range(5) r(i);
        CREATE TABLE u AS SELECT i AS a, 'x' AS c FROM range(3) r(i);
        CREATE VIEW late AS SELECT * FROM t WHERE rowid > 2""")
    for query in (
        "SELECT * FROM t ORDER BY rowid DESC",
        "SELECT rowid, * FROM t WHERE a = 2",
        "SELECT t.rowid, *, u.rowid FROM t JOIN u USING (a)",
        "SELECT x.*, u.* FROM t x JOIN u ON x.rowid = u.a",
        "SELECT * FROM t WHERE rowid IN (SELECT min(rowid) FROM t GROUP BY a % 2)",
        "SELECT * FROM t SEMI JOIN u ON u.rowid = t.a",
        "FROM late",
    ):
        twins.check(query)
    twins.run(
        "DELETE FROM u WHERE rowid IN (SELECT rowid FROM (SELECT rowid, * FROM u) WHERE a = 1)"
    )
    twins.check("FROM u")
    assert twins.db.sql("DELETE FROM u WHERE a = 2 RETURNING *, rowid").fetchall() == [(2, "x", 2)]
    twins.run("UPDATE t SET b = 7 WHERE t.rowid < 2")
    twins.check("FROM t")


def test_indexes_are_listed(twins):
    twins.run("""CREATE TABLE t (a INT, b INT); CREATE UNIQUE INDEX pair ON t (a, b, a);
        CREATE INDEX total ON t ((a + b)); COMMENT ON INDEX total IS 'sum'""")
    twins.check("SELECT index_name, table_name, is_unique, comment FROM duckdb_indexes()")
    twins.check("SELECT indexname FROM pg_indexes")


def test_a_temporary_table_has_indexes(db):
    db.sql("CREATE TEMP TABLE t AS SELECT 1 AS a; CREATE UNIQUE INDEX once ON t (a)")
    db.sql("BEGIN; DROP INDEX once; ROLLBACK")
    with pytest.raises(skipstone.IntegrityError):
        db.sql("INSERT INTO t VALUES (1)")
    db.sql("DROP INDEX once")
    assert db.sql("FROM duckdb_indexes()").fetchall() == []
