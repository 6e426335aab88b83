"""Users see the text of their own statement, never the SQL that it was rewritten to."""

from contextlib import closing

import pytest
from oracle import Twins
from server_process import Account

import skipstone

SCRIPTS = [
    "SELECT current_query() FROM t",
    " /* why */ SELECT current_query(), a FROM t -- so\n ; ",
    "FROM t; /* second */ SELECT current_query() FROM t;",
    "SELECT a FROM t WHERE current_query() LIKE 'SELECT a FROM t %'",
    "FROM said",
    "FROM t, said",
    "SELECT asked() FROM t;",
    "FROM query('SELECT current_query() FROM t')",
    "SELECT pg_catalog.current_query(), system.main.current_query() FROM t",
    "SELECT (SELECT current_query() FROM t)",
    "INSERT INTO log SELECT a, current_query() FROM t; FROM log",
    "INSERT INTO log (n) VALUES (2); INSERT INTO log (n) FROM t ; FROM log",
    "INSERT INTO log VALUES (1, 'x') RETURNING current_query()",
    "INSERT INTO log VALUES (1, 'x'); UPDATE log SET q = current_query(); FROM log",
    "INSERT INTO log VALUES (1, 'x'); UPDATE log SET q = DEFAULT; FROM log",
    "INSERT INTO log VALUES (1, 'x'); DELETE FROM log RETURNING current_query()",
    "MERGE INTO log USING t ON n = a WHEN NOT MATCHED THEN INSERT (n) VALUES (a); FROM log",
    "INSERT INTO log (n) VALUES (1);"
    " INSERT INTO log (n) VALUES (1) ON CONFLICT DO UPDATE SET q = current_query(); FROM log",
    "CREATE OR REPLACE TABLE made AS SELECT current_query() q FROM t; FROM made",
    "CREATE OR REPLACE TEMP TABLE mine AS SELECT current_query() q FROM t; FROM mine",
    "CREATE OR REPLACE TEMP TABLE mine (n INT, q TEXT DEFAULT current_query());"
    " INSERT INTO mine (n) FROM t; FROM mine",
    "SET VARIABLE v = (SELECT current_query() FROM t); SELECT getvariable('v')",
    "BEGIN; INSERT INTO log SELECT year(now()) * 0, current_query() FROM t; COMMIT; FROM log",
]


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    with skipstone.connect(tmp_path_factory.mktemp("current") / "lake") as db:
        twins = Twins(db)
        twins.run("""
            CREATE TABLE t AS SELECT 1 a;
            CREATE TABLE log (n INT PRIMARY KEY, q VARCHAR DEFAULT current_query());
            CREATE VIEW said AS SELECT current_query() AS q FROM t;
            CREATE TEMP MACRO asked() AS current_query()
        """)
        yield twins


@pytest.mark.parametrize("script", SCRIPTS)
def test_current_query_is_the_users_text(twins, script):
    twins.run("TRUNCATE log")
    twins.check(script, modes=["true"])


def test_a_cached_query_gives_its_own_literals_and_parameters(twins):
    for value in ("1", "2", "'it''s'"):
        twins.check(f"SELECT current_query(), {value} v, ? p FROM t", [value], modes=["true"])


def test_many_runs_and_copies(twins, tmp_path):
    db, insert = twins.db, "INSERT INTO log (n) VALUES (?)"
    db.sql("TRUNCATE log")
    db.cursor().executemany(insert, [[1], [2]])
    assert db.sql("SELECT DISTINCT q FROM log").fetchall() == [(insert,)]
    db.sql(copy := f"COPY (SELECT current_query() FROM default.t) TO '{tmp_path}/q.parquet'")
    assert db.sql(f"FROM '{tmp_path}/q.parquet'").fetchall() == [(copy,)]


@pytest.mark.thorough
def test_the_owners_views_and_defaults_show_a_remote_user_no_path(server):
    with closing(Account(server, "ann")) as account:
        account.owner.sql("""
            CREATE TABLE t AS SELECT 1 a;
            CREATE TABLE log (n INT, q VARCHAR DEFAULT current_query());
            CREATE VIEW said AS SELECT current_query() FROM t;
            GRANT SELECT ON said TO ann
        """)
        assert account.connect("ann").sql("FROM said").fetchall() == [("FROM said",)]
        insert = "INSERT INTO log (n) FROM t RETURNING q"
        assert account.connect().sql(insert).fetchall() == [(insert,)]


@pytest.mark.parametrize("call", ["CALL enable_logging()", "FROM enable_profiling()"])
def test_the_engine_cannot_be_made_to_trace_its_sql(twins, call):
    with pytest.raises(skipstone.NotSupportedError, match="EXPLAIN ANALYZE"):
        twins.db.sql(call)
