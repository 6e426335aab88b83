"""ALTER TABLE applies to all rows, whether they are in files, in a copy or in the log."""

import pytest

import skipstone


@pytest.fixture
def twins(twins):
    twins.run("CREATE TABLE t AS SELECT i::INT AS id, i % 3 AS a, 'b' || i AS b FROM range(9) r(i)")
    twins.db.sql("CREATE INDEX by_id ON t (id DESC); CREATE INDEX narrow ON t (id) INCLUDE (b)")
    twins.run("INSERT INTO t VALUES (9, 0, NULL); DELETE FROM t WHERE id = 1")
    return twins


def agree(twins, table="t"):
    twins.check(f"SELECT CAST(COLUMNS(*) AS VARCHAR) FROM {table}")
    twins.check(f"DESCRIBE {table}", ordered=True, modes=["true"])


@pytest.mark.parametrize(
    "changes",
    [
        "ADD COLUMN c INT",
        "ADD c HUGEINT NOT NULL DEFAULT -5; ALTER c SET DEFAULT 2 + 2",
        "ADD c STRUCT(x INTERVAL, y TEXT[]) DEFAULT {x: '1 month', y: ['a,b', NULL, 'NULL']}",
        "ADD c MAP(UUID, BIT); ADD d TEXT COLLATE NOCASE DEFAULT 'it''s'; ALTER d DROP DEFAULT",
        "ADD COLUMN IF NOT EXISTS A TEXT; DROP COLUMN IF EXISTS absent",
        "ADD file_row_number INT DEFAULT 7; ADD rowid INT DEFAULT 8; RENAME b TO _row_id",
        "DROP b; ADD b DATE DEFAULT '2020-01-01'",
        "RENAME a TO x; RENAME COLUMN b TO a; ADD b INT DEFAULT 1; RENAME x TO X",
        "ALTER a SET NOT NULL; ALTER COLUMN a DROP NOT NULL",
    ],
)
def test_changes_that_rewrite_nothing(twins, lake, changes, parquet_files):
    files = parquet_files()
    for change in changes.split("; "):
        twins.run(f"ALTER TABLE t {change}")
    assert parquet_files() == files
    twins.run("INSERT INTO t (id) VALUES (10); UPDATE t SET id = -id WHERE id IN (2, 9)")
    agree(twins)
    twins.db.sql("CHECKPOINT")
    agree(twins)
    twins.db.sql("OPTIMIZE")
    with skipstone.connect(lake) as twins.db:
        agree(twins)
        assert twins.db.check() == []


@pytest.mark.parametrize(
    "change",
    [
        "ALTER id TYPE VARCHAR",
        "ALTER COLUMN a SET DATA TYPE DECIMAL(4, 1) USING a / 4 + id",
        "ALTER b TYPE USING [b, b]",
        "ADD v VARIANT DEFAULT 5",
    ],
)
def test_changes_that_rewrite(twins, change):
    before = twins.db.version, twins.db.sql("FROM t").fetchall()
    twins.run(f"ALTER TABLE t {change}")
    agree(twins)
    assert {row[-1] for row in twins.db.sql("SHOW INDEX ON t")} == {1.0}
    assert twins.db.sql("FROM t AT (VERSION => ?)", [before[0]]).fetchall() == before[1]


def test_an_added_default_is_evaluated_as_in_duckdb(twins):
    twins.run("ALTER TABLE t ADD u UUID DEFAULT uuid()")
    twins.run("ALTER TABLE t ADD seen TIMESTAMPTZ DEFAULT now()")
    twins.check("SELECT count(DISTINCT u), count(DISTINCT seen) FROM t")
    assert twins.db.sql("FROM t").fetchall() == twins.db.sql("FROM t").fetchall()


def test_a_renamed_table_keeps_its_indexes_and_history(twins):
    version = twins.db.version
    twins.run("CREATE VIEW v AS FROM t")
    twins.run("ALTER TABLE t RENAME TO u; ALTER VIEW v RENAME TO w")
    twins.run("ALTER TABLE IF EXISTS t RENAME TO x; CREATE TABLE t AS SELECT 1 AS one")
    agree(twins, "u")
    twins.check("FROM w")
    assert len(twins.db.sql("SHOW INDEX ON u").fetchall()) == 2
    assert len(twins.db.sql(f"FROM u AT (VERSION => {version})").fetchall()) == 9


def test_properties(twins):
    twins.db.sql("ALTER TABLE t SET (file_rows = 4); OPTIMIZE t")
    assert max(row[4] for row in twins.db.sql("SHOW FILES FROM t")) == 4
    twins.db.sql("ALTER TABLE t RESET (file_rows); DELETE FROM t WHERE id = 0; OPTIMIZE t")
    assert {row[4] for row in twins.db.sql("SHOW FILES FROM t")} == {8}


def test_an_index_of_one_column_is_dropped_with_it(db):
    db.sql("""CREATE TABLE t AS SELECT i AS a, i AS b, i AS c, i AS d FROM range(9) r(i);
        CREATE INDEX by_a ON t (a); CREATE INDEX has_a ON t USING bloom (a);
        CREATE INDEX by_bd ON t (b, d); CREATE UNIQUE INDEX one_c ON t (c);
        ALTER TABLE t DROP COLUMN a""")
    assert sorted(row[0] for row in db.sql("SHOW INDEX ON t")) == ["by_bd", "one_c"]
    for column, index in (("b", "by_bd"), ("c", "one_c")):
        with pytest.raises(skipstone.ProgrammingError, match=f'key of index "{index}"'):
            db.sql(f"ALTER TABLE t DROP COLUMN {column}")
        db.sql(f"ALTER TABLE t DROP COLUMN {column} CASCADE")
    assert db.sql("SHOW INDEX ON t").fetchall() == []
    assert db.sql("SELECT sum(d) FROM t").fetchall() == [(36,)]
    assert db.check() == []
