"""Primary keys are enforced as in DuckDB, and upserts resolve them correctly.

test_merge_engines_property.py covers the merge engines at random.
"""

import re
from decimal import Decimal

import duckdb
import pyarrow as pa
import pytest

import skipstone
from skipstone import (
    ConflictError,
    CorruptionError,
    DataError,
    IntegrityError,
    NotSupportedError,
    ProgrammingError,
)
from skipstone.table.caches import delete_positions
from skipstone.write import upsert

TABLE = "CREATE TABLE t (k INT PRIMARY KEY, a INT, b VARCHAR DEFAULT 'none')"
ROWS = "INSERT INTO t SELECT i, i * 10, 'b' || i FROM range(6) r(i)"
MANY = "SELECT i AS k, -i AS a FROM range(3, 40000) r(i)"


def aggregating(db, type_, function):
    db.sql(f"""CREATE TABLE t (k INT PRIMARY KEY, n {type_})
               WITH (merge_engine = 'aggregation', 'fields.n.aggregate-function' = '{function}')""")


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO t VALUES (7, 1, 'x'), (6, 2, DEFAULT) RETURNING *",
        "INSERT OR REPLACE INTO t VALUES (1, NULL, 'x'), (9, 9, 'y')",
        "INSERT OR REPLACE INTO t (a, k) VALUES (5, 1), (6, 9) RETURNING k, b",
        "INSERT OR REPLACE INTO t BY NAME SELECT 2 AS k, 'x' AS b RETURNING *",
        f"INSERT OR REPLACE INTO t BY NAME {MANY}",
        "INSERT OR REPLACE INTO t SELECT k + 3, a, b FROM t",
        "INSERT OR IGNORE INTO t VALUES (1, 0, 'x'), (8, 1, 'first'), (8, 2, 'second') RETURNING b",
        f"INSERT OR IGNORE INTO t (k, a) {MANY}",
        "INSERT OR IGNORE INTO t VALUES (1, 0, 'x'), (8, 1, '5') RETURNING CAST(b AS INT)",
        "INSERT INTO t VALUES (1, 0, 'x') ON CONFLICT (k) DO NOTHING",
        "INSERT INTO t (k) VALUES (1), (8) ON CONFLICT DO UPDATE SET a = a + 1, b = excluded.b",
        "INSERT INTO t AS o VALUES (1, 5, ''), (2, 50, '') ON CONFLICT (K) DO UPDATE "
        "SET (a, b) = (excluded.a, DEFAULT) WHERE excluded.a > o.a RETURNING k, a + 1",
        "INSERT INTO t (k) VALUES (1) ON CONFLICT DO UPDATE SET k = 10 RETURNING *",
        f"INSERT INTO t BY NAME {MANY} ON CONFLICT DO UPDATE SET a = t.a + excluded.a",
        "WITH s AS (FROM t WHERE false) INSERT INTO t FROM s ON CONFLICT DO UPDATE SET a = 1",
        "UPDATE t SET k = k + 1",
        "UPDATE t SET a = 0 WHERE k = 2",
        "MERGE INTO t USING (VALUES (1), (7)) s(k) USING (k) WHEN MATCHED THEN DELETE "
        "WHEN NOT MATCHED THEN INSERT (k) VALUES (s.k)",
    ],
)
def test_writes_match_duckdb(twins, sql):
    twins.run(f"{TABLE}; {ROWS}")
    twins.db.sql("CREATE INDEX by_a ON t (a)")
    expected = twins.duck.execute(sql)
    names, result = [column[0] for column in expected.description], twins.db.sql(sql)
    assert (result.columns, sorted(result.fetchall())) == (names, sorted(expected.fetchall()))
    twins.check("FROM t WHERE k < 20")
    twins.check("SELECT count(*), sum(a), count(DISTINCT b) FROM t")
    assert twins.db.check() == []


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("INSERT INTO t (k) VALUES (9), (2)", '"k: 2"'),
        ("INSERT INTO t (k) VALUES (9), (9)", '"k: 9"'),
        (f"INSERT INTO t BY NAME {MANY}", '"k: 3"'),
        ("INSERT INTO t (k) SELECT 10 + i % 39999 FROM range(40000) r(i)", '"k: 10"'),
        ("INSERT INTO t (k) VALUES (NULL)", "t.k"),
        ("INSERT OR IGNORE INTO t (a) VALUES (1)", "t.k"),
        ("UPDATE t SET k = 2 WHERE k = 1", '"k: 2"'),
        ("INSERT INTO t (k) VALUES (1) ON CONFLICT DO UPDATE SET k = 2", '"k: 2"'),
        (
            "MERGE INTO t USING range(1) ON false WHEN NOT MATCHED THEN INSERT (k) VALUES (4)",
            "k: 4",
        ),
    ],
)
def test_a_key_violation_is_named_and_nothing_is_stored(twins, lake, sql, message):
    twins.run(f"{TABLE}; {ROWS}")
    with pytest.raises(duckdb.ConstraintException):
        twins.duck.execute(sql)
    with pytest.raises(IntegrityError, match=message):
        twins.db.sql(sql)
    twins.check("FROM t")
    assert not list(lake.glob("data/*"))


def test_a_key_that_one_write_repeats(db):
    db.sql(f"{TABLE}; INSERT OR REPLACE INTO t VALUES (1, 1, 'a'), (1, 2, 'b')")
    db.write("t", [{"k": 2, "a": 1}, {"k": 2, "a": 2}], mode="upsert")
    db.cursor().executemany("INSERT OR REPLACE INTO t VALUES (?, ?, '')", [(3, 1), (3, 2)])
    db.sql("INSERT OR REPLACE INTO t SELECT 4, i, '' FROM range(-200000, 3) r(i)")
    assert db.sql("SELECT k, a FROM t ORDER BY k").fetchall() == [(k, 2) for k in (1, 2, 3, 4)]
    adds = "INSERT INTO t (k, a) VALUES {} ON CONFLICT DO UPDATE SET a = a + excluded.a * ?"
    with pytest.raises(IntegrityError, match='"k: 7" comes twice'):
        db.sql(adds.format("(7, 1), (7, 1)"), [1])
    db.cursor().executemany(adds.format("(?, ?)"), [(7, 1, 0), (7, 2, 10)])
    assert db.sql("SELECT a FROM t WHERE k = 7").fetchall() == [(21,)]


def test_an_upsert_leaves_the_columns_that_it_lacks(db):
    db.sql(f"{TABLE}; {ROWS}")
    assert db.write("t", pa.table({"a": [7, 8], "K": [1, 9]}), mode="upsert").rowcount == 2
    db.write("t", [{"k": 2, "b": None}], mode="upsert")
    found = db.sql("FROM t WHERE k IN (1, 2, 9) ORDER BY k").fetchall()
    assert found == [(1, 7, "b1"), (2, 20, None), (9, 8, "none")]
    db.write("t", [{"k": 1, "a": 0}, {"k": 2}], mode="upsert")
    assert db.sql("SELECT a FROM t WHERE k IN (1, 2) ORDER BY k").fetchall() == [(0,), (20,)]


def test_the_order_of_a_write_is_always_kept(db):
    db.sql(f"{TABLE}; SET preserve_insertion_order = false")
    rows = pa.table({"k": [i % 10 for i in range(4000)], "a": range(4000)})
    for _ in range(5):
        db.write("t", pa.Table.from_batches(rows.to_batches(100)), mode="upsert")
        assert db.sql("SELECT min(a) FROM t").fetchall() == [(3990,)]


@pytest.mark.parametrize("file_rows", [1, 1000])
@pytest.mark.parametrize(
    "sql",
    [
        "INSERT OR REPLACE INTO t (k, b) VALUES ({}, 2)",
        "INSERT OR IGNORE INTO t SELECT {}, NULL, 2",
        "INSERT INTO t VALUES ({}, NULL, 2), (5, 5, 5) ON CONFLICT DO UPDATE SET b = excluded.b",
    ],
)
def test_not_null_applies_to_the_row_that_is_stored(twins, sql, file_rows):
    twins.run("CREATE TABLE t (k INT PRIMARY KEY, a INT NOT NULL, b INT)")
    twins.db.sql(f"ALTER TABLE t SET (file_rows = {file_rows})")
    twins.run(f"INSERT INTO t VALUES (1, 1, 1); {sql.format(1)}")
    with pytest.raises(IntegrityError, match=r"t\.a"):
        twins.db.sql(sql.format(2))
    twins.check("FROM t")


def test_names_that_skipstone_might_use_itself(db):
    db.sql("""
        CREATE TABLE "the keys" (_row_id INT PRIMARY KEY, _sequences INT, excluded INT, value REAL)
        WITH (merge_engine = 'aggregation', sequence_field = '_sequences',
              'fields.value.aggregate-function' = 'product');
        INSERT INTO "the keys" VALUES (1, 5, 1, 2), (1, 4, 9, 3);
        INSERT INTO "the keys" VALUES (1, 0, 10, 0)
            ON CONFLICT DO UPDATE SET excluded = excluded + excluded.excluded
    """)
    assert db.sql('FROM "the keys"').fetchall() == [(1, 5, 11, 6.0)]


@pytest.mark.parametrize("engine", ["partial-update", "aggregation"])
def test_a_late_value_replaces_a_default(db, engine):
    db.sql(f"""
        {TABLE} WITH (merge_engine = '{engine}', sequence_field = 'a');
        INSERT INTO t (k, a) VALUES (1, 10); INSERT INTO t VALUES (1, 5, 'set'), (2, 5, 'set');
        INSERT INTO t (k, a) VALUES (2, 10)
    """)
    assert db.sql("SELECT a, b FROM t").fetchall() == [(10, "set")] * 2
    replaced = db.sql("INSERT OR REPLACE INTO t (k, a) VALUES (1, 9), (2, 11) RETURNING k")
    assert replaced.fetchall() == [(2,)]
    assert db.sql("FROM t ORDER BY k").fetchall() == [(1, 10, "set"), (2, 11, "set")]


def test_a_default_does_not_undo_a_partial_update(db):
    db.sql(f"{TABLE} WITH (merge_engine = 'partial-update'); {ROWS}")
    db.sql("INSERT INTO t (k, a) VALUES (1, 0), (9, 0)")
    assert db.sql("SELECT b FROM t WHERE a = 0 ORDER BY k").fetchall() == [
        ("b0",),
        ("b1",),
        ("none",),
    ]


def test_conflict_clauses_take_the_place_of_the_engine(db):
    db.sql("""CREATE TABLE t (k INT PRIMARY KEY, seq INT, n INT) WITH ('sequence.field' = 'seq',
              'merge-engine' = 'aggregation', 'fields.n.aggregate-function' = 'sum')""")
    for verb, row, expected in [
        ("", "5, 1", (5, 1)),
        ("", "4, 2", (5, 3)),
        ("OR IGNORE", "9, 9", (5, 3)),
        ("OR REPLACE", "4, 9", (5, 3)),
        ("OR REPLACE", "6, 9", (6, 9)),
    ]:
        db.sql(f"INSERT {verb} INTO t VALUES (1, {row})")
        assert db.sql("SELECT seq, n FROM t").fetchall() == [expected]
    assert db.sql("INSERT INTO t VALUES (1, 1, 1) RETURNING n").fetchall() == [(10,)]


def test_every_ordered_type_can_be_a_key_and_a_sequence(twins):
    """Its least value and its greatest. The later of two rows has the older sequence."""
    db = twins.db
    for name, type_, *_ in twins.duck.sql("DESCRIBE FROM test_all_types()").fetchall():
        if re.search(r"\[|STRUCT|MAP|UNION|TUPLE|VARIANT|GEOMETRY", type_) or name == "large_enum":
            continue
        values = f'(SELECT "{name}" AS v FROM test_all_types() WHERE v IS NOT NULL)'
        pairs = f"SELECT a.v AS k, b.v AS s FROM {values} a, {values} b"
        db.sql(f"""
            CREATE OR REPLACE TABLE t (PRIMARY KEY (k)) WITH (sequence_field = 's')
            AS {pairs} ORDER BY s DESC;
            INSERT INTO t {pairs} ORDER BY s DESC;
        """)
        texts = "SELECT CAST(COLUMNS(*) AS VARCHAR) FROM ({}) ORDER BY ALL"
        expected = twins.duck.sql(texts.format(f"SELECT k, max(s) FROM ({pairs}) GROUP BY k"))
        assert db.sql(texts.format("FROM t")).fetchall() == expected.fetchall(), type_


@pytest.mark.parametrize("file_rows", [1, 1000])
@pytest.mark.parametrize(
    ("type_", "one", "other", "are_equal"),
    [
        ("DOUBLE", "0.0", "-0.0", True),
        ("FLOAT", "nan", "-nan", True),
        ("INTERVAL", "1 month", "30 days", True),
        ("TIMESTAMPTZ", "2024-01-01 01:00:00+01", "2024-01-01 00:00:00+00", True),
        ("VARCHAR", "a", "A", False),
        ("VARCHAR", "x" * 600, "x" * 599 + "y", False),
        ("BLOB", r"a", r"a\x00", False),
    ],
)
def test_which_keys_are_equal(db, file_rows, type_, one, other, are_equal):
    db.sql("SET default_collation = 'nocase'")
    for key in ("k", "k, n"):
        db.sql(f"""CREATE OR REPLACE TABLE t (k {type_}, n INT, PRIMARY KEY ({key}) NOT ENFORCED)
                   WITH (file_rows = {file_rows})""")
        for value in (one, other, one):
            db.sql("INSERT INTO t VALUES (?, 1)", [value])
        assert db.sql("SELECT count(*) FROM t").fetchall() == [(2 - are_equal,)]


def test_merging_rows_changes_no_value_that_it_passes_on(twins):
    rows = "SELECT row_number() OVER () AS k, *, ['-0.0'::DOUBLE] AS zero FROM test_all_types()"
    twins.duck.execute(f"CREATE TABLE t AS {rows}")
    twins.db.sql(f"""
        CREATE TABLE t PRIMARY KEY (k) WITH (merge_engine = 'partial-update') AS {rows};
        INSERT INTO t (k) VALUES (1), (2), (3)
    """)
    twins.check("SELECT CAST(COLUMNS(*) AS VARCHAR) FROM t", modes=["true"])


@pytest.mark.parametrize(
    ("type_", "function", "values", "total"),
    [
        ("BIGINT", "product", [3, 2**61 + 1], 3 * 2**61 + 3),
        (
            "DECIMAL(18,2)",
            "product",
            ["1.50", "1000000000000000.10"],
            Decimal("1500000000000000.15"),
        ),
        ("UHUGEINT", "sum", [2**127, 2**126 + 1], 2**127 + 2**126 + 1),
        ("ENUM('z', 'a')", "max", ["a", "z"], "a"),
        ("FLOAT", "sum", ["inf", 1], "inf"),
        ("DOUBLE", "sum", [1e308, 1e308], None),
        ("FLOAT", "product", [2.0**100, 2.0**100], None),
        ("TINYINT", "sum", [100, 100], None),
        ("UINTEGER", "product", [2**16, 2**16], None),
        ("HUGEINT", "sum", [2**126, 2**126], None),
        ("DECIMAL(4,1)", "sum", ["999.9", "0.1"], None),
        ("DECIMAL(38,0)", "sum", ["9" * 38, "9" * 38], None),
    ],
)
def test_aggregated_values_are_exact_or_refused(db, type_, function, values, total):
    aggregating(db, type_, function)
    first, second = (f"INSERT INTO t VALUES (7, '{value}')" for value in values)
    db.sql(first)
    if total is None:
        with pytest.raises(DataError, match=f'{function} of column "n"'):
            db.sql(second)
    else:
        db.sql(second)
    assert str(db.sql("SELECT n FROM t").fetchall()[0][0]) == str(total or values[0])


@pytest.mark.parametrize(
    ("rest", "kind", "message"),
    [
        ("(k INT PRIMARY KEY, v INT PRIMARY KEY)", ProgrammingError, "only one"),
        ("(k INT, PRIMARY KEY (k, k))", ProgrammingError, "twice"),
        ("(key INT, PRIMARY KEY (kye))", ProgrammingError, 'Did you mean "key"'),
        ("(k INT[] PRIMARY KEY)", ProgrammingError, '"k" cannot be'),
        ("(k VARCHAR COLLATE nocase PRIMARY KEY)", NotSupportedError, "collation"),
        ("(k INT PRIMARY KEY) CLUSTER BY (k)", ProgrammingError, "CLUSTER BY"),
        ("(k INT PRIMARY KEY REFERENCES u (k))", ProgrammingError, '"u" does not exist'),
        ("(k INT) WITH (merge_engine = 'first-row')", ProgrammingError, "need a PRIMARY KEY"),
        ("@ WITH (merge_engine = 'dedupe')", ProgrammingError, 'merge engine "dedupe"'),
        ("@ WITH (merge_engin = 'first-row')", ProgrammingError, 'Did you mean "merge_engine"'),
        ("@ WITH (sequence_field = 'w')", ProgrammingError, 'no column "w"'),
        ("@ WITH (sequence_field = 'k')", ProgrammingError, "cannot be in the key"),
        ("@ WITH ('fields.v.aggregate-function' = 'max')", ProgrammingError, "'aggregation'"),
        ("@ WITH (#, 'fields.v.aggregate-function' = 'avg')", ProgrammingError, '"v".*"avg"'),
        ("@ WITH (#, 'fields.v.aggregate-function' = 'sum')", ProgrammingError, '"v" is VARCHAR'),
        ("@ WITH (#, 'fields.k.aggregate-function' = 'sum')", ProgrammingError, "in the key"),
        ("@ WITH (#, 'fields.v.agg' = 'max')", ProgrammingError, "Unknown table property"),
        (
            "@ WITH (#, sequence_field = 's', 'fields.v.aggregate-function' = 'listagg')",
            NotSupportedError,
            "listagg",
        ),
    ],
)
def test_a_wrong_definition_is_refused(db, rest, kind, message):
    rest = rest.replace("@", "(k INT PRIMARY KEY, s INT, v VARCHAR)")
    with pytest.raises(kind, match=message):
        db.sql("CREATE TABLE t " + rest.replace("#", "merge_engine = 'aggregation'"))
    assert db.version == 0


def test_the_key_and_its_settings_stay_with_the_table(twins):
    db = twins.db
    twins.run("CREATE TABLE d (a INT, b VARCHAR, c INT, CONSTRAINT pk PRIMARY KEY (b, a))")
    twins.check("DESCRIBE d", ordered=True)
    db.sql(f"{TABLE} WITH (sequence_field = 'a'); {ROWS}")
    version = db.version
    for change in ("DROP k", "ALTER k TYPE SMALLINT", "ALTER k DROP NOT NULL", "DROP a"):
        with pytest.raises(ProgrammingError, match="must stay"):
            db.sql(f"ALTER TABLE t {change}")
    db.sql("CREATE TABLE u CLONE t; ALTER TABLE u RENAME k TO id; ALTER TABLE u ADD c INT")
    db.sql(f"CREATE OR REPLACE TABLE t AS SELECT 1 AS x; RESTORE TABLE t TO VERSION {version}")
    for table, rest in (("t", ""), ("u", ", 0")):
        db.sql(f"INSERT INTO {table} VALUES (1, 0, 'late'{rest}), (2, 99, 'new'{rest})")
        assert db.sql(f"SELECT b FROM {table} WHERE a IN (10, 99)").fetchall() == [
            ("b1",),
            ("new",),
        ]


def test_loads_and_overwrites_respect_the_key(db, tmp_path):
    (path := tmp_path / "rows.csv").write_text("k,a\n1,1\n2,2\n1,3\n")
    db.sql(TABLE)
    with pytest.raises(IntegrityError, match='"k: 1"'):
        db.load("t", path)
    db.sql(f"CREATE OR REPLACE TABLE t (PRIMARY KEY (k) NOT ENFORCED) AS FROM '{path}'")
    db.sql(f"COPY t FROM '{path}'")
    assert db.sql("FROM t ORDER BY k").fetchall() == [(1, 3), (2, 2)]
    db.write("t", [{"k": 5, "a": 1}, {"k": 5, "a": 2}], mode="overwrite")
    assert db.sql("FROM t").fetchall() == [(5, 2)]
    for table in ("missing", "plain"):
        db.sql("CREATE OR REPLACE TABLE plain (k INT)")
        with pytest.raises(ProgrammingError, match="PRIMARY KEY"):
            db.write(table, [{"k": 1}], mode="upsert")


def test_a_write_with_an_older_sequence_changes_nothing(db):
    db.sql(f"{TABLE} WITH (sequence_field = 'a'); {ROWS}")
    version = db.version
    db.sql("INSERT INTO t VALUES (1, 9, 'late')")
    assert db.version == version
    db.sql("INSERT INTO t VALUES (1, 9, 'late'), (2, 20, 'tie')")
    changes = db.sql(f"SELECT _change, b FROM changes('t', {version}) ORDER BY ALL")
    assert changes.fetchall() == [("delete", "b2"), ("insert", "tie")]


@pytest.mark.parametrize(
    ("ours", "theirs", "kind"),
    [
        ("INSERT INTO t (k) VALUES (9)", "INSERT INTO t (k) VALUES (9)", IntegrityError),
        ("INSERT INTO t (k) VALUES (9)", "INSERT INTO t (k) VALUES (8)", None),
        ("INSERT OR IGNORE INTO t (k) VALUES (9)", "INSERT INTO t (k) VALUES (9)", ConflictError),
        ("INSERT OR IGNORE INTO t (k) VALUES (1)", "DELETE FROM t WHERE k = 1", ConflictError),
        ("UPDATE t SET k = 9 WHERE k = 1", "INSERT INTO t (k) VALUES (9)", ConflictError),
        ("FROM t; INSERT OR REPLACE INTO t VALUES (1, 0, '')", "UPDATE t SET a = 1", ConflictError),
        ("INSERT OR REPLACE INTO t VALUES (1, 0, '')", "UPDATE t SET a = 1; OPTIMIZE", None),
        (f"INSERT OR REPLACE INTO t (k, a) {MANY}", "UPDATE t SET b = 'theirs'", None),
        (
            "INSERT OR REPLACE INTO t VALUES (1, 0, ''), (7, 0, ''); DELETE FROM t WHERE a = 0",
            "INSERT OR REPLACE INTO t VALUES (2, 1, ''), (8, 1, '')",
            None,
        ),
    ],
)
def test_transactions_that_write_the_same_key(twins, lake, ours, theirs, kind):
    twins.run(f"{TABLE}; {ROWS}")
    twins.db.sql(f"BEGIN; {ours}")
    with skipstone.connect(lake) as other:
        other.sql(theirs)
    twins.duck.execute(theirs.removesuffix("; OPTIMIZE"))
    if kind:
        with pytest.raises(kind):
            twins.db.sql("COMMIT")
    else:
        twins.db.sql("COMMIT")
        twins.duck.execute(ours)
    twins.check("SELECT count(*), sum(hash(k, a, b)) FROM t")


def test_a_slow_merge_of_rows_is_redone_outside_the_lock(db, lake, monkeypatch):
    monkeypatch.setattr(upsert, "LONGEST_LOCK_SECONDS", 0)
    aggregating(db, "TINYINT", "sum")
    with skipstone.connect(lake) as other:
        db.sql("BEGIN; INSERT INTO t VALUES (1, 1); INSERT INTO t VALUES (1, 2)")
        other.sql("INSERT INTO t VALUES (1, 100)")
        db.sql("COMMIT; BEGIN; INSERT INTO t VALUES (1, 20)")
        other.sql("INSERT INTO t VALUES (1, 10)")
        with pytest.raises(DataError, match='"k: 1"'):
            db.sql("COMMIT")
    assert db.sql("FROM t").fetchall() == [(1, 113)]


def test_a_lookup_after_upserts_reads_its_copy(twins):
    twins.run(f"{TABLE}; INSERT INTO t SELECT i, i % 5000, md5(i::TEXT) FROM range(200000) r(i)")
    twins.db.sql("CREATE INDEX by_a ON t (a)")
    for turn in range(9):
        twins.run(f"INSERT OR REPLACE INTO t SELECT i * 19 + {turn}, i, 'x' FROM range(10000) r(i)")
    for condition in (
        "a = 17",
        "a IN (3, 4999, NULL)",
        "a BETWEEN 20 AND 90",
        "a = 9999 OR a IS NULL OR a < 2",
    ):
        assert twins.scans(f"FROM t WHERE {condition}")[0].source == "by_a"
    twins.check("SELECT count(*), sum(x.a - y.a) FROM t x JOIN t y ON x.k + 1 = y.k")
    for key in (19, 20, 38 + 8, 199_999, 200_000):
        assert twins.scans("FROM t WHERE k = ?", [key])[0].files_read <= 2


@pytest.mark.plain_folder
def test_a_large_log_entry_is_a_file_that_is_checked_and_vacuumed(db, lake):
    db.sql(f"{TABLE}; INSERT INTO t SELECT i, i, 'text ' || i FROM range(20000) r(i)")
    [path] = lake.glob("data/*/log.arrows")
    db.sql("CREATE TABLE u CLONE t; DROP TABLE t; VACUUM RETAIN 0 SECONDS")
    path.write_bytes((whole := path.read_bytes())[:-9])
    assert str(path) in db.check()[0]
    with pytest.raises(CorruptionError, match=str(path)):
        db.sql("FROM u")
    path.write_bytes(whole)
    db.sql("CHECKPOINT; VACUUM RETAIN 0 SECONDS")
    assert not path.exists()
    assert db.sql("SELECT count(*) FROM u").fetchall() == [(20000,)]


@pytest.mark.parametrize("narrow_rows", [8, 10_000])
def test_a_range_over_two_blocks_with_deleted_rows(twins, monkeypatch, narrow_rows):
    monkeypatch.setattr(delete_positions, "SMALL_FILE_ROWS", 0)
    monkeypatch.setattr(delete_positions, "NARROW_ROWS", narrow_rows)
    twins.run("CREATE TABLE edge (k INT PRIMARY KEY, n INT)")
    twins.run("INSERT INTO edge SELECT i, i // 3 FROM range(40000) r(i)")
    twins.db.sql("CREATE INDEX by_n ON edge (n)")
    twins.run("DELETE FROM edge WHERE k % 7 = 0")
    [scan] = twins.scans("FROM edge WHERE n BETWEEN 1300 AND 1400")
    assert (scan.source, scan.files_read, scan.blocks_read) == ("by_n", 1, 2)
