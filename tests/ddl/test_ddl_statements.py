"""Tables, views, schemas, temporary objects and settings behave as in DuckDB."""

import pytest

import skipstone


@pytest.mark.parametrize(
    "insert",
    [
        "INSERT INTO t VALUES (1, 'a', 1.25), ('2', 7, '3')",
        "INSERT INTO t VALUES (1, DEFAULT, DEFAULT), (2.6, 1.50, NULL)",
        "INSERT INTO t (VALUES (1, 1.5, 0), (2, 1.25, 0))",
        "INSERT INTO t (d, id) VALUES (0.5, 1)",
        "INSERT INTO t DEFAULT VALUES",
        "INSERT INTO main.t AS x BY NAME SELECT 'b' AS S, 4 AS id",
        "INSERT INTO t (id) (SELECT i FROM range(3) r(i))",
        "INSERT INTO t BY POSITION SELECT id + 1, s || 'x', d FROM t WHERE id = 0",
        "INSERT INTO t SELECT 1, 'a', 1 WHERE false",
        "INSERT INTO t (id) SELECT x FROM (VALUES (1), (NULL)) v(x) WHERE x IS NOT NULL",
        "WITH q AS (SELECT max(id) + 5 AS n FROM t) INSERT INTO t (id) SELECT n FROM q",
        "WITH q AS (SELECT 5 AS n) INSERT INTO t (id) WITH r AS (FROM q) FROM r",
        "WITH q AS (SELECT 5) INSERT INTO t (id, s) VALUES ((FROM q), 1.5), (DEFAULT, 2)",
        "INSERT INTO t (id, s) SELECT 1 AS returning, 2",
        "INSERT INTO t (id) VALUES ((SELECT count(*) FROM t))",
        "INSERT INTO t (id, s) PIVOT t ON s USING max(d) GROUP BY id RETURNING id",
        "INSERT INTO t (id) FROM range(2) RETURNING t.id * 2, s -- done",
    ],
)
def test_insert(twins, insert):
    twins.run(
        "CREATE TABLE t (id INT NOT NULL DEFAULT 1 + 8, s VARCHAR DEFAULT 'it''s', d DECIMAL(4, 1))"
    )
    twins.run("INSERT INTO t VALUES (0, 'first', 0)")
    ours, theirs = twins.db.sql(insert), twins.duck.execute(insert)
    assert ours.columns == [column[0] for column in theirs.description]
    assert ours.fetchall() == theirs.fetchall()
    twins.check("FROM t", ordered=True)


def test_a_volatile_default_is_drawn_for_each_row_and_kept(db):
    db.sql(
        "CREATE TABLE t (id INT, u UUID DEFAULT uuid(), h HUGEINT DEFAULT random() * 1e30 - 5e29)"
    )
    db.sql("INSERT INTO t (id) FROM range(50); CREATE INDEX i ON t (id)")
    rows = db.sql("FROM t ORDER BY id").fetchall()
    assert len({u for _, u, _ in rows}) == len({h for _, _, h in rows}) == 50
    assert all(abs(h) <= 5e29 for _, _, h in rows)
    assert db.sql("SET use_indexes = 'always'; FROM t ORDER BY id").fetchall() == rows


@pytest.mark.parametrize(
    "create",
    [
        "CREATE TABLE c AS SELECT a, a, a + 1, (SELECT max(a) FROM t) FROM t",
        "CREATE TABLE c(x) AS SELECT a, s FROM t",
        "CREATE TABLE c AS FROM t WITH NO DATA",
        "CREATE TABLE c AS (FROM t WHERE a > 9)",
        "CREATE TABLE c AS PIVOT t ON s USING sum(a)",
        "CREATE TABLE c AS VALUES (1, 'a')",
        "CREATE TABLE c (\"select\" INT NOT NULL, values VARCHAR(3) DEFAULT 'a,b)', e ENUM('x'),)",
        "CREATE TEMP TABLE c AS SELECT (SELECT max(a) FROM t), * FROM t",
        "CREATE TEMP TABLE c AS PIVOT t ON s USING sum(a)",
        "CREATE VIEW c(x) AS SELECT a, s FROM t",
        "CREATE TEMP VIEW c AS SELECT a FROM t WHERE a > 1",
    ],
)
def test_create(twins, create):
    twins.run("CREATE TABLE t AS FROM (VALUES (1, 'p'), (2, 'q')) v(a, s)")
    twins.run(create)
    twins.check("FROM c")
    twins.check("DESCRIBE c", ordered=True)
    twins.check("SHOW TABLES", ordered=True)


def test_an_unnamed_subquery_of_a_temporary_view(twins):
    twins.run("CREATE TABLE t AS FROM range(3); CREATE TEMP VIEW v AS FROM t")
    twins.check("SELECT (SELECT count(*) FROM v) + 1")


def test_replace_and_if_exists(twins):
    twins.run("CREATE TABLE t AS SELECT 1 AS a; CREATE VIEW v AS FROM t")
    twins.check("FROM v")
    twins.run("CREATE TABLE IF NOT EXISTS t (other INT); CREATE VIEW IF NOT EXISTS v AS SELECT 0")
    twins.run("CREATE OR REPLACE TABLE t AS SELECT a + 1 AS a FROM t")
    twins.check("FROM v")
    twins.run("CREATE OR REPLACE VIEW v AS SELECT a * 10 FROM t; DROP TABLE IF EXISTS absent")
    twins.check("FROM v")


def test_a_view_outlives_its_table(db, lake):
    db.sql("CREATE TABLE t AS SELECT 1 AS a; CREATE VIEW v AS FROM t; DROP TABLE t")
    with skipstone.connect(lake) as other:
        with pytest.raises(skipstone.ProgrammingError, match="name t does not exist"):
            other.sql("FROM v")
        db.sql("CREATE TABLE t AS SELECT 2 AS a")
        assert other.sql("FROM v").fetchall() == [(2,)]


def test_views_that_read_each_other_are_an_error(db):
    db.sql("CREATE VIEW a AS SELECT 1; CREATE VIEW b AS FROM a; CREATE OR REPLACE VIEW a AS FROM b")
    with pytest.raises(skipstone.ProgrammingError, match="recurs"):
        db.sql("FROM a")


def test_schemas(twins, lake):
    twins.run("CREATE SCHEMA s; CREATE TABLE t AS SELECT 'main' AS a; CREATE TABLE u AS SELECT 1")
    twins.run(
        "USE s; CREATE TABLE t (a VARCHAR NOT NULL DEFAULT 's'); INSERT INTO t DEFAULT VALUES"
    )
    twins.check("FROM t, main.t AS other, u")
    twins.check("SHOW TABLES")
    columns = "table_schema, table_name, column_name, data_type, is_nullable, column_default"
    twins.check(f"SELECT {columns} FROM information_schema.columns")
    twins.check("SELECT table_schema, table_name, table_type FROM information_schema.tables")
    with skipstone.connect(lake) as other:
        assert other.sql("FROM t").fetchall() == [("main",)]
    with pytest.raises(skipstone.ProgrammingError, match="CASCADE"):
        twins.db.sql("DROP SCHEMA s")
    twins.run("DROP SCHEMA s CASCADE")
    twins.check("FROM t")


def test_temporary_objects_belong_to_one_connection(twins, lake):
    twins.run("CREATE TABLE t AS FROM range(5) r(a); CREATE TABLE u AS FROM range(3) r(a)")
    twins.check("FROM t")
    twins.run("CREATE TEMP TABLE t (a BIGINT PRIMARY KEY); INSERT INTO t SELECT a + 10 FROM u")
    twins.run("UPDATE t SET a = a + (SELECT count(*) FROM u) * 10; DELETE FROM t WHERE a = 40")
    twins.check("FROM t, u")
    twins.check("FROM main.t")
    twins.run("CREATE TEMP MACRO total() AS (SELECT sum(a) FROM u)")
    twins.run("SET VARIABLE top = (SELECT max(a) FROM u)")
    twins.check("SELECT total()")
    twins.check("FROM u WHERE a = getvariable('top')")
    twins.run("INSERT INTO u FROM t")
    with skipstone.connect(lake) as other:
        assert other.sql("SELECT count(*), (SELECT count(*) FROM u) FROM t").fetchall() == [(5, 5)]
    with pytest.raises(skipstone.ProgrammingError, match="cannot use temporary objects"):
        twins.db.sql("CREATE VIEW v AS SELECT total()")
    twins.run("CREATE TEMP VIEW w AS FROM u")
    with pytest.raises(skipstone.NotSupportedError, match="temporary view"):
        twins.db.sql("ALTER TABLE w RENAME TO hidden")
    twins.run("DROP TABLE t")
    twins.check("FROM t")


def test_settings_reach_every_query(twins):
    twins.run("CREATE TABLE t AS SELECT TIMESTAMPTZ '2024-01-01 00:00:00+00' AS moment, 7 AS n")
    twins.run("SET TimeZone = 'Asia/Tokyo'; SET integer_division = true")
    twins.check("SELECT moment, n / 2 FROM t WHERE moment = '2024-01-01 09:00:00'")
    twins.run("RESET integer_division")
    twins.check("SELECT n / 2 FROM t")


def test_settings_do_not_change_what_is_stored(twins):
    twins.run("SET default_order = 'DESC'; SET preserve_insertion_order = false")
    twins.run("SET default_collation = 'nocase'; SET integer_division = true")
    rows = "SELECT i, chr(65 + (i % 58)::INT) AS s FROM range(300000) r(i)"
    twins.run(f"CREATE TABLE t AS {rows}")
    twins.db.sql("CREATE INDEX by_s ON t (s)")
    twins.run("RESET default_collation")
    assert twins.scans("SELECT sum(i) FROM t WHERE s = 'a'")[0].source == "by_s"


def test_names_values_and_paths_stay_data(tmp_path):
    nasty = "x'\"; DROP TABLE t; -- {0} %s \n é"
    name = '"' + nasty.replace('"', '""') + '"'
    for folder in ("it's [a] *?#%41 k=v", "{i} {uuid} ~ é"):
        with skipstone.connect(tmp_path / folder) as db:
            db.sql(
                f"CREATE SCHEMA {name}; USE {name}; CREATE TABLE {name} ({name} VARCHAR NOT NULL)"
            )
            db.sql(f"INSERT INTO {name} VALUES (?)", [nasty])
            db.write(name, [{nasty: nasty + "\0"}])
            db.sql(f"CREATE INDEX i ON {name} USING kdtree ({name}); SET use_indexes = 'always'")
            result = db.sql(f"FROM {name}.{name} WHERE {name} >= ? ORDER BY 1", [nasty])
            assert (result.columns, result.fetchall()) == ([nasty], [(nasty,), (nasty + "\0",)])


def test_columns_named_like_the_scans_own(twins):
    names = ["_row_id", "_row_id_", "file_row_number", "File_Index", "filename", "c0", "a.b"]
    columns = ", ".join(f'i + {n} AS "{name}"' for n, name in enumerate(names))
    twins.run(f"CREATE TABLE t AS SELECT {columns} FROM range(100, 110) r(i)")
    twins.db.sql("CREATE INDEX i ON t (_row_id DESC)")
    twins.run("INSERT INTO t FROM t")
    twins.db.sql("OPTIMIZE")
    twins.check('FROM t WHERE _row_id > 104 AND "a.b" < 115')


@pytest.mark.parametrize("file_rows", [3, 2048, 5000, 20000])
def test_no_file_exceeds_file_rows(db, file_rows):
    count = file_rows * 7 + 1
    uneven = f"FROM range({count * 2}) r(i) WHERE hash(i) % 2 = 0"
    db.sql(f"CREATE TABLE t WITH (file_rows = {file_rows}) AS {uneven}")
    db.sql("CREATE INDEX by_i ON t (i DESC)")
    shown = db.sql("SHOW FILES FROM t")
    assert shown.columns == ["layout", "cube", "partition", "path", "rows", "bytes"]
    assert max(row[4] for row in shown.fetchall()) <= file_rows
    assert (
        sum(row[4] for row in shown.fetchall())
        == 2 * db.sql("SELECT count(*) FROM t").fetchone()[0]
    )
