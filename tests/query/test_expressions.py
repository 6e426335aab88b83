"""Conditions on expressions skip files, by statistics if they are monotonic, or by an index."""

import pytest
from many_files_table import files_read

import skipstone


@pytest.mark.parametrize(
    "condition",
    [
        "id + 5 = 40005",
        "100 - id BETWEEN -40100 AND -40000",
        "-id = -777",
        "id * -3 + 1 > -500",
        "id // 1000 = 42",
        "id / 4 < 100",
        "floor(ratio) = 3000",
        "round(price * 1.1, 1) = 550.0",
        "ceil(sqrt(id)) = 100",
        "wide * 2 = 1000",
        "CAST(id AS DOUBLE) = 70000",
        "CAST(price AS INTEGER) = 500",
        "year(day) = 2000",
        "extract(year FROM day) IN (1960, 2030)",
        "year(ts) = 2025 AND month(ts) = 3 AND day(ts) = 9",
        "date_trunc('month', day) = DATE '2001-02-01'",
        "date_trunc('day', ts + INTERVAL 1 MONTH) = '2025-03-31'",
        "ts::DATE = '2024-07-04'",
        "day + 7 = DATE '1999-01-01'",
        "day::VARCHAR LIKE '1987-05%'",
        "strftime(ts, '%Y-%m-%d') = '2025-01-02'",
        "strftime(day, '%Y%m') = '201203'",
        "epoch(ts) < 1704100000",
        "time_bucket(INTERVAL 6 HOUR, ts) = TIMESTAMP '2024-05-05 06:00:00'",
        "date_trunc('hour', tz) = TIMESTAMPTZ '2024-02-01 05:00:00+00'",
        "left(code, 4) = 'k042'",
        "substr(code, 1, 5) >= 'k0999'",
        "code[:4] = 'k007'",
        "'x' || code = 'xk000123'",
        "coalesce(holes, -1) = 31415",
        "coalesce(holes, id + 1) + 1 = 31412",
        "CASE WHEN id < 500 THEN 'low' WHEN id < 99800 THEN 'middle' ELSE 'high' END <> 'middle'",
        "CASE WHEN holes IS NULL THEN falling ELSE id END = 20001",
        "if(id > 50000, id - 50000, NULL) = 7",
        "NOT (id + 1 > 300)",
        "5 IS NULL OR id = 5",
        "code = printf('k%06d', greatest(77, 5))",
        "date_diff('day', DATE '2024-01-01', ts) = 300",
        "date_add(ts, INTERVAL 1 MONTH)::VARCHAR LIKE '2024-03-05%'",
        "s.n = 123",
        "t.s['n'] * 2 = 246",
        "(s).inner.name LIKE 'n0420%'",
        "v.n::INTEGER = 55555",
        "v['text']::VARCHAR = 'v001234'",
        "from_json.n::BIGINT + 1 BETWEEN 500 AND 600",
        "from_json.user.tag::VARCHAR = 't098765'",
    ],
)
def test_a_monotonic_expression_skips_files(many_files, condition):
    assert files_read(many_files, f"SELECT count(*), sum(id) FROM t WHERE {condition}") <= 5


@pytest.mark.parametrize(
    "condition",
    [
        "id % 1000 = 5",
        "abs(id - 50000) > 49990",
        "1000000 / id < 11",
        "id * 0 = 0",
        "id::VARCHAR < '11'",
        "month(day) = 1",
        "strftime(day, '%d-%Y') = '01-2000'",
        "strftime(day, '%Y-%d') = '2000-31'",
        "left(code, -3) = 'k001'",
        "substr(code, 5) = '999'",
        "ts::TIME = '12:00:00'",
        "coalesce(holes, 5) = 5",
        "TRY_CAST(id AS TINYINT) IS NULL",
        "(holes, id) = (NULL, 50000)",
        "(holes, code) IN ((NULL, 'k000010'), (7.0, 'k000007'))",
        "(holes, id) NOT IN ((1, 1), (2, 2))",
        "CASE WHEN holes > NULL THEN 1 ELSE 2 END = 2",
        "from_json.n::VARCHAR = '99'",
        "from_json.N::INTEGER IS NULL",
    ],
)
def test_an_expression_that_is_not_monotonic_loses_no_row(many_files, condition):
    many_files.check(f"SELECT count(*), sum(id) FROM t WHERE {condition}", modes=["true"])


def test_constants_may_vary_and_reach_through_a_subquery(many_files):
    sql = "SELECT sum(id) FROM (SELECT id, year(day + ?::INTEGER) AS y FROM t) WHERE y = ?"
    for params in ([0, 1970], [4000, 1970], [-4000, 2001]):
        assert 1 <= files_read(many_files, sql, params) <= 5
    for shift in (1, 60000):
        assert files_read(many_files, f"SELECT id FROM t WHERE id + {shift} = 70000") == 1


@pytest.mark.parametrize(
    ("zone", "start", "condition"),
    [
        (
            "America/New_York",
            "2024-11-03 05:30:00",
            "strftime(x, '%Y-%m-%d %H:%M') = '2024-11-03 01:50'",
        ),
        ("America/New_York", "2024-11-03 05:30:00", "x::TIMESTAMP < '2024-11-03 01:10:00'"),
        ("America/St_Johns", "2006-10-29 02:00:00", "x::DATE = '2006-10-29'"),
        ("UTC", "2024-11-03 05:30:00", "x AT TIME ZONE 'America/New_York' > '2024-11-03 01:45:00'"),
        ("UTC", "2024-01-30 23:30:00", "x::TIMESTAMP + INTERVAL 1 MONTH > '2024-02-29 23:45:00'"),
    ],
)
def test_a_clock_that_goes_back_loses_no_row(twins, zone, start, condition):
    """The file's first and last rows do not match, though some between them do."""
    twins.run(f"SET TimeZone = '{zone}'")
    moments = f"TIMESTAMPTZ '{start}+00' + INTERVAL (i) MINUTE"
    twins.run(f"CREATE TABLE t AS SELECT {moments} AS x FROM range(61) r(i)")
    [found] = twins.check(f"SELECT count(x) FROM t WHERE {condition}", modes=["true"])
    assert found.fetchall()[0][0] > 0


def test_bounds_follow_the_time_zone_of_the_moment(many_files):
    for zone in ("Pacific/Kiritimati", "Pacific/Pago_Pago", "UTC"):
        many_files.run(f"SET TimeZone = '{zone}'")
        assert files_read(many_files, "SELECT sum(id) FROM t WHERE tz::DATE = '2024-02-02'") <= 5


def test_a_variant_path_of_several_types(twins):
    twins.run("CREATE TABLE t (id INTEGER, v VARIANT)")
    for batch in (
        ["1", "2"],
        ["2.5", "7"],
        ['"7"', "3"],
        ["null", "7"],
        ["-7", "-6"],
        ["true", "7"],
    ):
        rows = ", ".join(f"""({i}, '{{"a": {a}}}'::JSON::VARIANT)""" for i, a in enumerate(batch))
        twins.run(f"INSERT INTO t VALUES {rows}")
        twins.db.sql("CHECKPOINT; ALTER TABLE t SET (write_only = true)")
    for test in ("= 7", "IS NULL", "< 2", "> 2"):
        twins.check(f"SELECT count(*), sum(id) FROM t WHERE TRY_CAST(v.a AS INTEGER) {test}")


@pytest.mark.parametrize(
    ("index", "condition"),
    [
        ("(lower(mixed_email)) INCLUDE (id)", "LOWER(t.mixed_email) = 'user77@example.org'"),
        ("(lower(mixed_email) DESC) INCLUDE (id)", "lower(mixed_email) LIKE 'user4242%'"),
        (
            "((mixed_json->>'$.user.id')) INCLUDE (id)",
            "json_extract_string(mixed_json, '$.user.id') = '5'",
        ),
        (
            "((mixed_json->'user'->>'id')::INTEGER) INCLUDE (id)",
            "(mixed_json->'user'->>'id')::INTEGER + 1 < 99",
        ),
        ("(mixed + id % 2) INCLUDE (id)", "mixed + id % 2 = 5000"),
        ("USING bloom (lower(mixed_email))", "lower(mixed_email) = 'user77@example.org'"),
        (
            "USING compact (split_part(mixed_email, '@', 1))",
            "split_part(mixed_email, '@', 1) = 'User9'",
        ),
    ],
)
def test_an_index_on_an_expression(many_files, index, condition):
    many_files.db.sql(f"CREATE INDEX i ON t {index}")
    try:
        assert files_read(many_files, f"SELECT id FROM t WHERE {condition}") <= 5
    finally:
        many_files.db.sql("DROP INDEX i")


def test_an_expression_index_follows_writes_renames_and_settings(twins):
    twins.run(
        "CREATE TABLE t AS SELECT i AS id, (i * 37 % 5000)::VARCHAR AS a FROM range(5000) r(i)"
    )
    twins.db.sql("ALTER TABLE t SET (file_rows = 500); CREATE INDEX half ON t (a::INTEGER / 2)")
    twins.run(
        "INSERT INTO t SELECT i, '15' FROM range(5000, 6000) r(i); DELETE FROM t WHERE id = 5001"
    )
    twins.run("ALTER TABLE t RENAME a TO b")
    query = "SELECT count(id) FROM t WHERE b::INTEGER / 2 = 7.5 OR b::INTEGER / 2 = 9"
    assert twins.check(query)[2].scans[0].files_read < 5
    twins.run("SET integer_division = true; INSERT INTO t SELECT i, '19' FROM range(900) r(i)")
    twins.check(query)
    twins.run("RESET integer_division")
    twins.db.sql("OPTIMIZE")
    twins.check(query)
    twins.db.sql("INSERT INTO t VALUES (-1, 'no number'); OPTIMIZE")
    assert twins.db.sql("SHOW INDEX ON t").fetchall()[0][-1] == 1.0
    assert twins.db.check() == []
    with pytest.raises(skipstone.ProgrammingError, match='"half"'):
        twins.db.sql("ALTER TABLE t ALTER b TYPE BLOB")
    assert twins.db.sql("ALTER TABLE t DROP b; SHOW INDEX ON t").fetchall() == []


@pytest.mark.parametrize("key", ["x::DATE", "v::DATE"])
def test_an_index_that_depends_on_the_time_zone_serves_only_its_own(twins, key):
    rows = "SELECT TIMESTAMPTZ '2020-01-01 00:00:00+00' + INTERVAL (n * 7 % 99) DAY AS x"
    twins.run("SET TimeZone = 'UTC'; CREATE TABLE t (x TIMESTAMPTZ, v VARIANT)")
    twins.db.sql(f"ALTER TABLE t SET (file_rows = 9); CREATE INDEX i ON t USING bloom ({key})")
    for zone, is_used in [("UTC", True), ("America/New_York", False), ("UTC", True)]:
        twins.run(f"SET TimeZone = '{zone}'")
        twins.run(f"INSERT INTO t SELECT x, x::VARIANT FROM ({rows} FROM range(99) r(n))")
        query = f"SELECT count(x) FROM t WHERE {key} = '2020-02-01'"
        twins.check(query)
        assert ("summary" in twins.db.sql(f"EXPLAIN {query}").fetchall()[0][1]) == is_used
    assert twins.db.check() == []


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("id + random()", "always give the same value"),
        ("sum(id)", "always give the same value"),
        ("day - current_date", "always give the same value"),
        ("age(ts)", "always give the same value"),
        ("1 + 1", "of the row's columns"),
        ("lower(code COLLATE NOCASE)", "always give the same value"),
        ("lower(nope)", 'no column "nope"'),
        ("lower(id)", "lower"),
        ("s.inner", "cannot be a key"),
        ("(SELECT 1)", "cannot hold a query"),
        ("id AS x", "AS"),
    ],
)
def test_an_expression_that_cannot_be_an_index_key(many_files, key, message):
    with pytest.raises(skipstone.DatabaseError, match=message):
        many_files.db.sql(f"CREATE INDEX i ON t ({key})")
