"""A partitioned table keeps each partition in its own files, which can be overwritten alone."""

import pytest

import skipstone
from skipstone import ConflictError, IntegrityError, NotSupportedError, ProgrammingError

EVENTS = """SELECT i AS id, ['east', 'west', NULL][i % 3 + 1] AS zone,
            TIMESTAMP '2024-01-30' + to_minutes(i) AS ts FROM range({}, {}) r(i)"""


def partitions(db):
    return [name for (name,) in db.sql("SHOW PARTITIONS t")]


def files(db, layout="t"):
    return {(row[2], row[3]) for row in db.sql("SHOW FILES FROM t") if row[0] == layout}


@pytest.mark.parametrize("arrangement", ["", "PRIMARY KEY (id)", "CLUSTER BY (id, ts)"])
def test_each_file_has_one_partition_and_a_copy_spans_them(twins, arrangement):
    db = twins.db
    db.sql(f"""CREATE TABLE t {arrangement} PARTITIONED BY (zone, month(ts)) WITH (file_rows = 900)
               AS {EVENTS.format(0, 6000)}; CREATE INDEX by_id ON t (id)""")
    twins.duck.execute(f"CREATE TABLE t AS {EVENTS.format(0, 6000)}")
    for low in range(6000, 12000, 600):
        twins.run(f"INSERT INTO t {EVENTS.format(low, low + 600)}")
        twins.run(f"DELETE FROM t WHERE id % 97 = {low % 97}")
    zones = ("east", "west", "__HIVE_DEFAULT_PARTITION__")
    assert partitions(db) == [f"zone={z}/ts_month=2024-0{m}" for z in zones for m in (1, 2)]
    for _ in range(2):
        [scan, *_] = twins.scans("FROM t WHERE zone = 'west' AND ts < '2024-02-01'")
        assert scan.cubes_read == 1 < scan.cubes_total
        twins.check("SELECT zone, count(*), sum(id) FROM t GROUP BY ALL")
        twins.check("FROM t WHERE id BETWEEN 7000 AND 9000")
        assert db.check() == []
        db.sql("OPTIMIZE t")
    assert {partition for partition, _ in files(db)} == set(partitions(db))
    assert {partition for partition, _ in files(db, "by_id")} == {None}
    assert not any("zone" in path for _, path in files(db))


def test_values_that_look_alike_stay_apart(db):
    values = [
        None,
        "NULL",
        "",
        "__HIVE_DEFAULT_PARTITION__",
        "a/b=c",
        "a%2Fb%3Dc",
        "../" * 200,
        "A",
        "a",
    ]
    db.sql("CREATE TABLE t (id INT) PARTITIONED BY (p STRING); SET default_collation = 'nocase'")
    db.write("t", [{"id": i, "p": value} for i, value in enumerate(values)])
    logged = partitions(db)
    db.sql("CHECKPOINT")
    assert len(set(logged)) == len(files(db)) == len(values) and partitions(db) == logged
    db.write("t", [{"id": -1, "p": None}, {"id": -2, "p": "a"}], mode="overwrite_partitions")
    assert db.sql("SELECT list(id ORDER BY id) FROM t").fetchall() == [([-2, -1, *range(1, 8)],)]


def test_a_period_is_the_same_in_every_time_zone(db):
    db.sql("CREATE TABLE t (ts TIMESTAMPTZ, n DOUBLE) PARTITIONED BY (hour(ts), year(ts), n)")
    for zone, zero in (("Asia/Kolkata", "0.0"), ("America/Lima", "-0.0")):
        db.sql(
            f"SET TimeZone = '{zone}'; INSERT INTO t VALUES ('2023-12-31 23:59:00+00', '{zero}')"
        )
        db.sql("INSERT INTO t VALUES ('infinity', 10), ('infinity', 9); CHECKPOINT")
    endless = "ts_hour=infinity/ts_year=infinity"
    assert partitions(db) == [
        "ts_hour=2023-12-31-23/ts_year=2023/n=0.0", f"{endless}/n=9.0", f"{endless}/n=10.0",
    ]  # fmt: skip


@pytest.mark.parametrize(
    "choice", ["ts_day = '2024-01-31'", "day(ts) = DATE '2024-01-31'", "ts = '2024-01-31 09:00'"]
)
def test_optimize_of_a_partition_leaves_the_others(db, choice):
    db.sql(f"CREATE TABLE t PARTITIONED BY (day(ts)) AS {EVENTS.format(0, 4000)}")
    db.sql(f"INSERT INTO t {EVENTS.format(0, 4000)}")
    before = files(db)
    db.sql(f"OPTIMIZE t PARTITION ({choice})")
    assert [partition for partition, _ in before - files(db)] == ["ts_day=2024-01-31"] * 2
    assert [partition for partition, _ in files(db) - before] == ["ts_day=2024-01-31"]


def test_overwriting_partitions(db, lake):
    db.sql("CREATE TABLE t (k INT PRIMARY KEY, p INT) PARTITIONED BY (p); CREATE INDEX i ON t (k)")
    db.sql("INSERT INTO t VALUES (1, 1), (2, 2); OPTIMIZE; INSERT INTO t VALUES (3, 1), (4, 10)")
    version = db.version
    with pytest.raises(IntegrityError, match='"k: 2"'):
        db.write("t", [{"k": 2, "p": 1}], mode="overwrite_partitions")
    db.write("t", [{"k": 3, "p": 1}, {"k": 5, "p": 3}], mode="overwrite_partitions")
    assert db.sql("FROM t ORDER BY k").fetchall() == [(2, 2), (3, 1), (4, 10), (5, 3)]
    assert db.sql(f"SELECT count(*) FROM t AT (VERSION => {version}) WHERE p = 1").fetchall() == [
        (2,)
    ]
    db.sql("DELETE FROM t WHERE p = 3")
    assert partitions(db) == ["p=1", "p=2", "p=10"]

    with skipstone.connect(lake) as other:
        with db.transaction():
            db.write("t", [{"k": 6, "p": 1}], mode="overwrite_partitions")
            other.sql("INSERT INTO t VALUES (7, 2)")
        with pytest.raises(ConflictError, match="same partitions"), db.transaction():
            db.write("t", [{"k": 8, "p": 1}], mode="overwrite_partitions")
            other.sql("INSERT INTO t VALUES (9, 1)")
    assert db.sql("SELECT list(k ORDER BY k) FROM t").fetchall() == [([2, 4, 6, 7, 9],)]


def test_an_overwritten_partition_has_only_the_new_rows(db):
    db.sql("""CREATE TABLE t (k INT PRIMARY KEY, p INT, n INT) PARTITIONED BY (p)
              WITH (merge_engine = 'aggregation', 'fields.n.aggregate-function' = 'sum');
              INSERT INTO t VALUES (1, 1, 1), (2, 2, 2), (3, 1, 3)""")
    db.write("t", [{"k": 1, "p": 2, "n": 10}] * 2, mode="overwrite_partitions")
    assert db.sql("FROM t ORDER BY k").fetchall() == [(1, 2, 20), (3, 1, 3)]


@pytest.mark.parametrize(
    ("sql", "kind", "message"),
    [
        ("CREATE TABLE u (a INT) PARTITIONED BY (b)", ProgrammingError, 'no column "b"'),
        ("CREATE TABLE u (a INT) PARTITIONED BY (a INT)", ProgrammingError, "already exists"),
        ("CREATE TABLE u (a INT) PARTITIONED BY (a, a)", ProgrammingError, "twice"),
        ("CREATE TABLE u (a INT) PARTITIONED BY (day(a))", ProgrammingError, "day.. cannot"),
        ("CREATE TABLE u (a DATE) PARTITIONED BY (week(a))", NotSupportedError, "not by week"),
        ("CREATE TABLE u (a INT[]) PARTITIONED BY (a)", ProgrammingError, "no bounds"),
        ("ALTER TABLE t DROP p", ProgrammingError, "PARTITIONED BY"),
        ("ALTER TABLE t ALTER p TYPE VARCHAR", ProgrammingError, "PARTITIONED BY"),
        ("OPTIMIZE t PARTITION (q = 1)", ProgrammingError, 'partitioned by p; not by "q"'),
        ("OPTIMIZE t PARTITION (p = 1.5)", ProgrammingError, '"1.5" is no value'),
        ("OPTIMIZE t PARTITION (p = '')", ProgrammingError, '"" is no value'),
        ("CREATE TABLE u (a INT) PARTITIONED BY ()", ProgrammingError, "expected a name"),
        ("SHOW PARTITIONS plain", ProgrammingError, "not partitioned"),
    ],
)
def test_bad_input(db, sql, kind, message):
    db.sql("CREATE TABLE t (a INT, p INT) PARTITIONED BY (p); CREATE TABLE plain (a INT)")
    with pytest.raises(kind, match=message):
        db.sql(sql)
