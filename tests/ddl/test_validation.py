"""A write that DuckDB would reject is rejected and stores nothing, and a valid one runs."""

import os
import threading

import duckdb
import pytest
from server_process import add_users

import skipstone
from skipstone.engine.cursor import EngineCursor

TABLES = """
    CREATE TABLE t (id INT PRIMARY KEY, a INT); INSERT INTO t VALUES (1, 1), (2, 2);
    CREATE TABLE u (id INT, b INT); INSERT INTO u VALUES (1, 10), (3, 30)
"""
MERGE = "MERGE INTO t USING u ON t.id = u.id WHEN"
PLACES = [
    "DELETE FROM t RETURNING {}",
    "DELETE FROM t WHERE {} > 0",
    "UPDATE t SET a = {}",
    "UPDATE t SET a = 3 WHERE {} > 0",
    "UPDATE t SET a = 3 RETURNING {}",
    "INSERT INTO t SELECT max(id) + 1, 5 FROM t RETURNING {}",
    "INSERT OR REPLACE INTO t VALUES (1, 5) RETURNING {}",
    "INSERT INTO t VALUES (1, 5) ON CONFLICT DO UPDATE SET a = {}",
    "INSERT INTO t VALUES (1, 5) ON CONFLICT DO UPDATE SET a = 3 WHERE {} > 0",
    MERGE + " MATCHED AND {} > 0 THEN DELETE",
    MERGE + " MATCHED THEN DELETE RETURNING {}",
    MERGE + " NOT MATCHED THEN INSERT VALUES (u.id, {})",
    "ALTER TABLE t ALTER a TYPE BIGINT USING {}",
]
EXPRESSIONS = ["abs(-7)", "count(*)", "row_number() OVER ()", "unnest([7])", "COLUMNS('^[ab]$')"]
REJECTED = [
    "DELETE FROM t LIMIT",
    "DELETE FROM t RETURNING DISTINCT a",
    "WITH t AS (SELECT 1 AS a) DELETE FROM t",
    "UPDATE t SET a = 1 FROM u JOIN u AS v ON v.id = t.id",
    "INSERT INTO t BY NAME (a) SELECT 5 AS id",
    "INSERT INTO t AS select VALUES (5, 5)",
    "WITH c AS (SELECT 1), c AS (SELECT 2) INSERT INTO u DEFAULT VALUES",
    MERGE + " MATCHED THEN DELETE WHEN MATCHED THEN UPDATE SET a = 1",
    "CREATE TABLE select (a INT)",
    "CREATE SCHEMA select",
    "CREATE INDEX select ON t (a)",
    "CREATE TABLE z (a, select) AS FROM t",
    "CREATE VIEW z (a, select) AS FROM t",
    "CREATE TABLE n (a INT,, b INT)",
    "CREATE VIEW IF NOT EXISTS t AS no query",
    "ALTER TABLE t RENAME a TO select",
    "ALTER TABLE t ALTER a TYPE INT USING (SELECT max(b) FROM u)",
]


def rejects(db, sql, params=None, match=None):
    version = db.version
    with pytest.raises(skipstone.ProgrammingError, match=match):
        db.sql(sql, params)
    assert db.version == version, sql


@pytest.mark.parametrize("place", PLACES)
def test_an_expression_is_allowed_only_where_duckdb_allows_it(twins, place):
    twins.run(TABLES)
    for sql in map(place.format, reversed(EXPRESSIONS)):
        try:
            twins.duck.execute(sql)
        except duckdb.Error:
            rejects(twins.db, sql)
        else:
            twins.db.sql(sql)
    twins.check("FROM t", modes=["true"])


def test_what_duckdb_rejects(twins):
    twins.run(TABLES)
    for sql in REJECTED:
        with pytest.raises(duckdb.Error):
            twins.duck.execute(sql)
        rejects(twins.db, sql)


@pytest.mark.parametrize(
    "source",
    [
        "old AT (VERSION => $version)",
        "main.old AS o(id) AT (VERSION => $version)",
        "changes('u', $version)",
        "'rows.csv'",
        "of_a_file",
    ],
)
@pytest.mark.plain_folder
def test_sources_that_duckdb_cannot_read(db, save, monkeypatch, source):
    monkeypatch.chdir(save("id,b\n1,x\n").parent)
    db.sql(f"{TABLES}; CREATE VIEW of_a_file AS FROM 'rows.csv'")
    db.sql("ALTER TABLE u ALTER b TYPE TEXT; CREATE TABLE old AS SELECT 1 AS id, 'x' AS b")
    params = {"version": db.version} if "$" in source else None
    db.sql("ALTER TABLE old ALTER b TYPE INT USING 0; INSERT INTO u VALUES (1, 'x')")
    for update in (
        "UPDATE t SET a = {value} FROM {source} WHERE lower(b) = 'x'",
        "UPDATE t SET a = {value} FROM {source}, range(1) WHERE lower(b) = 'x'",
        "UPDATE t SET a = {value} WHERE 'x' IN (SELECT lower(b) FROM {source})",
    ):
        sql = update + " RETURNING {returned}"
        rejects(db, sql.format(source=source, value="rank() OVER ()", returned="a"), params)
        rejects(db, sql.format(source=source, value="7", returned="max(a)"), params)
        valid = sql.format(source=source, value="7", returned="a")
        assert db.sql(valid, params).fetchall() == [(7,), (7,)]
    rejects(db, f"INSERT INTO u SELECT id, b FROM {source} RETURNING count(*)", params)


@pytest.mark.plain_folder
@pytest.mark.parametrize("clause", ["FROM {} WHERE t.id = k", "WHERE id IN (SELECT k FROM {})"])
def test_validation_does_not_consume_a_pipe(db, tmp_path, clause):
    def update(value):
        os.mkfifo(path := tmp_path / f"{len(value)}.csv")
        feeder = threading.Thread(target=path.write_text, args=["k\n1\n"], daemon=True)
        feeder.start()
        try:
            return db.sql(f"UPDATE t SET a = {value} " + clause.format(f"'{path}'")).rowcount
        finally:
            unblocking = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            feeder.join()
            os.close(unblocking)

    db.sql(TABLES)
    with pytest.raises(skipstone.ProgrammingError):
        update("rank() OVER ()")
    assert update("7") == 1


def test_a_statement_is_validated_again_when_definitions_change(db):
    db.sql(f"{TABLES}; CREATE TEMP MACRO f(x) AS x")
    db.sql("DELETE FROM t WHERE id = 9 RETURNING f(a)")
    db.sql("CREATE OR REPLACE TEMP MACRO f(x) AS sum(x)")
    rejects(db, "DELETE FROM t WHERE id = 1 RETURNING f(a)")
    db.sql("BEGIN; CREATE TABLE n AS SELECT 1 AS c; ALTER TABLE t RENAME a TO c")
    assert db.sql("UPDATE t SET c = n.c + 1 FROM n").rowcount == 2
    with pytest.raises(skipstone.ProgrammingError, match="Aggregate"):
        db.sql("DELETE FROM n RETURNING sum(c)")


def test_a_statement_is_validated_once_whatever_its_literals(db, monkeypatch):
    db.sql(TABLES)
    bound, columns = [], EngineCursor.columns
    monkeypatch.setattr(
        EngineCursor, "columns", lambda *args: bound.append(args[1]) or columns(*args)
    )
    for number in range(3):
        db.sql(f"UPDATE t SET a = {number} WHERE id = 1")
    assert len([sql for sql in bound if sql.startswith("UPDATE")]) <= 1


def test_a_cte_may_be_called_changes(twins):
    twins.run(TABLES)
    twins.run(
        "WITH c AS (SELECT 1), changes(k) AS (FROM c) DELETE FROM t WHERE id IN (FROM changes)"
    )
    twins.check("FROM t")


def test_many_runs_and_null_parameters(db):
    db.sql(TABLES)
    for sql in (
        "INSERT INTO u VALUES (?, 1) RETURNING count(*)",
        "DELETE FROM u WHERE COLUMNS(*) > ?",
    ):
        with pytest.raises(skipstone.ProgrammingError):
            db.cursor().executemany(sql, [[None], [0]])
    assert db.sql("FROM u").fetchall() == [(1, 10), (3, 30)]


def test_syntax_that_duckdb_lacks_is_accepted_and_validated(db):
    db.sql("CREATE TABLE `a b` (k INTERVAL PRIMARY KEY, n INT) PARTITIONED BY (p INT)")
    upsert = "INSERT INTO TABLE `a b` PARTITION (p = 1) VALUES ('1 day', ?) ON CONFLICT DO UPDATE"
    for number in (1, 2):
        db.sql(f"{upsert} SET n = n + excluded.n", [number])
    rejects(db, f"{upsert} SET n = 0 WHERE rank() OVER () > 0", [1])
    rejects(db, "DELETE FROM `a b` RETURNING sum(n)", match="Aggregate")
    assert db.sql("DELETE FROM `a b` RETURNING n").fetchall() == [(3,)]


def test_a_user_who_sees_only_some_tables(account):
    with account.connect("boss") as boss:
        boss.sql(f"{TABLES}; CREATE VIEW ids AS SELECT id FROM u")
        add_users(boss, "ann")
        boss.sql("GRANT SELECT, DELETE ON t TO ann; GRANT SELECT ON ids TO ann")
    with account.connect("ann") as ann:
        delete = "DELETE FROM t WHERE id IN (FROM ids) RETURNING "
        rejects(ann, delete + "count(*)", match="Aggregate")
        assert ann.sql(delete + "id").fetchall() == [(1,)]


@pytest.mark.parametrize(
    "source",
    [
        "x: u AT (VERSION => {})",
        "x: main.u AT (VERSION => {})",
        "x: changes('u', {} - 1)",
        "range(1), LATERAL changes('u', {} - 1) x",
        "u x AT (VERSION => {}) WHERE x.rowid >= 0",
    ],
)
def test_validation_accepts_a_valid_write_from_any_source(db, source):
    db.sql(TABLES)
    value = f"(SELECT max(x.b) FROM {source.format(db.version)})"
    for sql in (
        f"UPDATE t SET a = {value} WHERE id = 1",
        f"{MERGE} MATCHED THEN UPDATE SET a = {value}",
    ):
        rejects(db, f"{sql} RETURNING count(*)")
        assert db.sql(f"{sql} RETURNING a").fetchall() == [(30,)]


def test_lists_of_any_length_share_one_validation(twins, monkeypatch):
    twins.run(TABLES)
    bound, columns = [], EngineCursor.columns
    monkeypatch.setattr(
        EngineCursor, "columns", lambda *args: bound.append(args[1]) or columns(*args)
    )
    for count in (200, 201, 3):
        rows = ", ".join(f"({n}, 'it''s {n}', NULL)" for n in range(count))
        twins.run(f"MERGE INTO u USING (VALUES {rows}) s(id) USING (id) WHEN MATCHED THEN DELETE")
        twins.run(f"DELETE FROM t WHERE id IN {tuple(range(2, count + 2))}")
    judged = [sql for sql in bound if sql.startswith(("MERGE", "DELETE"))]
    assert len(judged) <= 2 and all(len(sql) < 200 for sql in judged)
    rejects(twins.db, "DELETE FROM t WHERE id IN (1, 2, 3, 4) RETURNING count(*)")
    rejects(twins.db, "UPDATE t SET a = 1 WHERE id IN (1, 2, 3, 4, max(a))")
    twins.run(
        "UPDATE t SET a = [NULL, NULL, DATE '2020-01-01', NULL][3].year() + len('IN (1,2,3)')"
    )
    twins.check("FROM t")


def test_hives_forms_keep_their_own_names(db):
    db.sql(f"{TABLES}; CREATE DATABASE IF NOT EXISTS default; CREATE SCHEMA `select`")
    db.sql("CREATE INDEX primary ON TABLE u (b) AS 'compact'; CREATE INDEX `on` ON u (id)")
    db.sql('CREATE TABLE z (`select`, "from", PRIMARY KEY (`select`)) AS FROM t')
    assert db.sql("FROM z").columns == ["select", "from"]
