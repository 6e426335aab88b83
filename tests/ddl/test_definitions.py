"""A definition can be read back, and ALTER changes a table's layout and keeps all else."""

import pytest

import skipstone
from skipstone import ProgrammingError

DEFINITIONS = r"""
    CREATE SCHEMA "a b";
    CREATE TABLE p (id BIGSERIAL PRIMARY KEY, "it's" TEXT COLLATE nocase NOT NULL DEFAULT 'x');
    CREATE TABLE "a b".c (
        k INT, lsn INT, p BIGINT REFERENCES main.p, n INT CHECK (n > k), ts TIMESTAMP,
        m ENUM('a', 'b'), twice AS (n * 2), PRIMARY KEY (k), UNIQUE (lsn, n) NOT ENFORCED
    ) PARTITIONED BY (month(ts)) COMMENT 'a\\b' WITH (
        retention = '1.5 days', merge_engine = 'aggregation', sequence_field = 'lsn',
        'fields.n.aggregate-function' = 'sum', write_only = true
    );
    CREATE UNIQUE INDEX u ON p (id + 1 DESC); COMMENT ON INDEX u IS 'one';
    CREATE INDEX b ON "a b".c USING bloom (n) WITH (fpp = 0.001);
    CREATE INDEX s ON "a b".c USING art (n) INCLUDE (ts); ALTER TABLE "a b".c RENAME n TO amount;
    CREATE TABLE h (id INT COMMENT 'first', v TEXT) PARTITIONED BY (dt STRING)
        CLUSTER BY (v DESC, id)
        ROW FORMAT DELIMITED FIELDS TERMINATED BY '\t' NULL DEFINED AS '\\N' STORED AS TEXTFILE
        TBLPROPERTIES ('skip.header.line.count' = '1');
    CREATE INDEX hi ON TABLE h (id) AS 'compact' WITH DEFERRED REBUILD IDXPROPERTIES ('a' = 'b')
        COMMENT 'it\\s';
    CREATE INDEX ha ON TABLE h (v) AS 'aggregate' IDXPROPERTIES ('AGGREGATES' = 'count(v)');
    CREATE VIEW v (x) AS SELECT id FROM p; COMMENT ON COLUMN v.x IS 'the id';
    CREATE MATERIALIZED VIEW m CLUSTER BY (n DESC) AS SELECT v, count(*) AS n FROM h GROUP BY v;
"""


def rows(db, sql):
    return db.sql(sql).fetchall()


def definition(db, name):
    [(sql,)] = rows(db, f"SHOW CREATE {name}")
    return sql


def test_show_create_makes_the_same_objects(db, tmp_path):
    db.sql(DEFINITIONS)
    names = "TABLE p", 'TABLE "a b".c', "TABLE h", "VIEW v", "MATERIALIZED VIEW m"
    texts = [definition(db, each) for each in names]
    with skipstone.connect(tmp_path / "again") as again:
        again.sql('CREATE SCHEMA "a b";' + "".join(texts))
        assert [definition(again, each) for each in names] == texts
        for sql in (
            "FROM information_schema.columns",
            "FROM information_schema.table_constraints",
            "SELECT * EXCLUDE (bytes, col_names) FROM (SHOW INDEXES)",
            'SHOW TBLPROPERTIES "a b".c',
            "DESCRIBE FORMATTED h",
            "SHOW IDXPROPERTIES hi ON h",
        ):
            assert sorted(rows(again, sql), key=repr) == sorted(rows(db, sql), key=repr) != []


def test_every_show_is_a_subquery(db):
    db.sql("CREATE TABLE t PARTITIONED BY (i) AS FROM range(3) r(i); CREATE INDEX by_i ON t (i)")
    for show in (
        "HISTORY", "FILES FROM t", "PARTITIONS t", "INDEXES", "LAYOUTS", "DATABASES", "ACCOUNTS",
        "MATERIALIZED VIEWS", "WAREHOUSES", "CREATE TABLE t", "TABLES LIKE 't*'", "TABLES",
        "GRANTS",
    ):  # fmt: skip
        direct, nested = db.sql(f"SHOW {show}"), db.sql(f"WITH s AS ( show {show}) FROM s")
        assert (nested.types, nested.fetchall()) == (direct.types, direct.fetchall()), show
    db.sql("CREATE TABLE sizes AS SELECT count(*) AS n FROM (SHOW FILES FROM t), t")
    assert rows(db, "SELECT n, '(SHOW FILES)' FROM sizes") == [(12, "(SHOW FILES)")]


def test_a_new_layout_keeps_all_else(db):
    db.sql("""CREATE TABLE t (id INT, day INT CHECK (day > 0), v TEXT DEFAULT 'x' UNIQUE)
            WITH (file_rows = 9); INSERT INTO t VALUES (1, 1, 'a'), (2, 2, 'b');
        CREATE UNIQUE INDEX by_day ON t (day); COMMENT ON COLUMN t.v IS 'text'""")
    before, version = definition(db, "TABLE t"), db.version
    for change, shown in (
        ("CLUSTER BY (day)", 'CLUSTER BY ("day")'),
        ("CLUSTER BY ()", "UNIQUE"),
        ("ADD PRIMARY KEY (id)", 'PRIMARY KEY ("id")'),
        ("SET (merge_engine = 'first-row')", "first-row"),
        ("SET PARTITIONED BY (day)", 'PARTITIONED BY ("day")'),
        ("RESET PARTITIONED BY", "first-row"),
        ("DROP PRIMARY KEY", '"id" INTEGER NOT NULL'),
        ("ALTER id DROP NOT NULL", before),
    ):
        db.sql(f"ALTER TABLE t {change}")
        assert shown in definition(db, "TABLE t")
        assert rows(db, "FROM t ORDER BY id") == rows(db, f"FROM t AT (VERSION => {version})")


def test_a_swap_leaves_each_name_its_indexes_and_history(db):
    db.sql("""CREATE TABLE live WITH (file_rows = 7) AS SELECT 1 AS n, 'old' AS s;
        CREATE INDEX by_s ON live (s); CREATE MATERIALIZED VIEW m AS SELECT max(s) FROM live;
        CREATE TABLE staged (s TEXT PRIMARY KEY, x INT); INSERT INTO staged VALUES ('new', 2)""")
    version = db.version
    db.sql("ALTER TABLE live SWAP WITH staged; SET use_indexes = 'always'")
    assert rows(db, "FROM live, m, staged WHERE live.s = 'new'") == [("new", 2, "new", 1, "old")]
    assert rows(db, f"FROM live AT (VERSION => {version})") == [(1, "old")]
    assert all(each in definition(db, "TABLE live") for each in ("by_s", "file_rows", "PRIMARY"))
    db.sql("OPTIMIZE; DROP TABLE staged; VACUUM RETAIN 0 SECONDS")
    assert db.check() == []


@pytest.mark.parametrize(
    "change",
    [
        "ADD COLUMN s.c INT DEFAULT 7",
        "ADD COLUMN IF NOT EXISTS s.a INT",
        "ADD COLUMN l.element.z TEXT",
        "DROP COLUMN s.part.x",
        "DROP COLUMN m.value.q",
        "RENAME s.part.y TO w",
    ],
)
def test_fields_of_structs_change_as_in_duckdb(twins, change):
    twins.run("""CREATE TABLE t AS SELECT {'a': 1, 'part': {'x': 2, 'y': 3}} AS s,
            [{'p': 1}, NULL] AS l, MAP {1: {'p': 1, 'q': 2}} AS m;
        INSERT INTO t VALUES ({'a': NULL, 'part': NULL}, [], MAP {}), (NULL, NULL, NULL);
        ALTER TABLE t ALTER s SET DEFAULT {'a': 4, 'part': {'x': 5, 'y': 6}}""")
    twins.run(f"ALTER TABLE t {change}")
    twins.run("INSERT INTO t DEFAULT VALUES" if "RENAME" in change else "SELECT 1")
    twins.check("FROM t")


def test_a_structs_default_stays_short(db):
    db.sql("CREATE TABLE t (s STRUCT(a INT, b INT) DEFAULT {a: 1, b: 2})")
    for name in "cdefg":
        db.sql(f"ALTER TABLE t ADD s.{name} INT DEFAULT 3")
    assert len(definition(db, "TABLE t")) < 500
    assert rows(db, "INSERT INTO t DEFAULT VALUES RETURNING s.b, s.g") == [(2, 3)]


def test_hives_statements_run_as_typed(db, tmp_path):
    db.sql(f"""CREATE TABLE src (key STRING, value STRING) PARTITIONED BY (ds STRING);
        INSERT INTO src VALUES ('1', NULL, 'a'), ('2', 'two', 'b');
        CREATE TABLE dest LIKE src; CREATE TABLE IF NOT EXISTS dest LIKE src;
        ALTER TABLE dest ADD IF NOT EXISTS PARTITION (ds = 'x') PARTITION (ds = 'y');
        FROM src s
        INSERT OVERWRITE TABLE dest PARTITION (ds = 'x') SELECT key, value WHERE s.ds = 'a'
        INSERT INTO TABLE dest PARTITION (ds) SELECT key, value, ds WHERE key = '2'
        INSERT OVERWRITE LOCAL DIRECTORY '{tmp_path}/out' SELECT key, value ORDER BY key;
        ALTER TABLE dest ADD COLUMNS (n INT COMMENT 'a count', m DOUBLE);
        ANALYZE TABLE dest COMPUTE STATISTICS""")
    assert rows(db, "SHOW PARTITIONS dest") == [("ds=b",), ("ds=x",)]
    assert (tmp_path / "out/000000_0").read_text() == "1\x01\\N\n2\x01two\n"
    assert rows(db, "SHOW TABLES LIKE 'D*|x'") == [("dest",)]
    assert ("n", "INTEGER", "a count") in rows(db, "DESCRIBE EXTENDED dest")
    (tmp_path / "out/notes.txt").write_text("kept")
    with pytest.raises(ProgrammingError, match=r"notes\.txt"):
        db.sql(f"INSERT OVERWRITE DIRECTORY '{tmp_path}/out' SELECT 1")
