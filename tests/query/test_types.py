"""Every type comes back exactly: from the table, from a copy, and after a merge."""

import pytest

import skipstone

AS_TEXT = "SELECT id, CAST(COLUMNS(*) AS VARCHAR), typeof(COLUMNS(*)) FROM t"
# DuckDB's data frame changes or refuses their extremes.
NOT_AS_IN_DUCKDB = (
    "hugeint",
    "uhugeint",
    "bignum",
    "time",
    "time_ns",
    "time_tz",
    "timestamptz_array",
    "interval",
    "dec_18_6",
    "dec38_10",
)


def test_the_extremes_of_all_duckdbs_types(twins, lake):
    rows = "SELECT row_number() OVER () AS id, * FROM test_all_types()"
    twins.run(f"CREATE TABLE t AS {rows}")
    twins.db.sql("CREATE INDEX by_id ON t (id)")
    twins.run(f"INSERT INTO t {rows}")
    twins.check(AS_TEXT)
    twins.db.sql("OPTIMIZE")
    with skipstone.connect(lake) as twins.db:
        twins.check(AS_TEXT)
        twins.check("DESCRIBE t", ordered=True)
        twins.check(AS_TEXT + " WHERE id = 99")


def test_results_have_duckdbs_values_in_every_form(twins):
    twins.run("CREATE TABLE t AS FROM test_all_types()")
    for name, *_ in twins.duck.sql("DESCRIBE t").fetchall():
        query = f'SELECT "{name}" FROM t'
        ours, theirs = twins.db.sql(query), twins.duck.sql(query)
        for form in ("fetchall", "df", "to_arrow_table"):
            if form == "to_arrow_table" and name in ("uhugeint", "time_tz", "bit", "bignum"):
                theirs = twins.duck.sql(f'SELECT "{name}"::VARCHAR AS "{name}" FROM t')
            if form == "df" and name in NOT_AS_IN_DUCKDB:
                continue
            assert _read(ours, form) == _read(theirs, form), (name, form)


def _read(result, form):
    try:
        value = getattr(result, form)()
    except Exception:
        return "this form cannot hold the value"
    if form == "to_arrow_table":
        return value.schema, str(value.column(0))
    if form == "fetchall":
        return repr(value)
    column = value.iloc[:, 0]
    # pandas cannot print the extreme timestamps.
    return column.dtype, repr((column.array.asi8 if column.dtype.kind == "M" else column).tolist())


@pytest.mark.parametrize(
    "value",
    [
        "[INTERVAL '-1 year 2 days -3.000004 seconds', NULL]",
        "MAP {170141183460469231731687303715884105727::HUGEINT: [TIMETZ '01:02:03+04:30']}",
        """{"odd ""name": -1::HUGEINT, "b": {'c': [NULL::INTERVAL], 'd': NULL::STRUCT(e BIT)}}""",
        "[union_value(a := NULL::HUGEINT)::UNION(a HUGEINT, tag INTERVAL), NULL]",
        "[[1::UHUGEINT, NULL]::UHUGEINT[2], NULL]",
        "(1::HUGEINT, ('x', TIMESTAMP_S '2020-01-01'))",
        "'POINT (1 2)'::GEOMETRY('OGC:CRS84')",
        """' {"b" : 1.50}'::JSON""",
        """'{"user": {"plan": "pro"}, "n": [1, "x"]}'::JSON::VARIANT""",
        "'it''s {0}'::ENUM('it''s {0}', 'b')",
        "'Kiwi' COLLATE NOCASE.NOACCENT",
        "NULL",
        "[]",
    ],
)
def test_nested_and_unusual_values(twins, value):
    twins.run(f"CREATE TABLE t AS SELECT 1 AS id, {value} AS v, 'after' AS s")
    twins.db.sql("CREATE INDEX by_s ON t (s)")
    twins.run("INSERT INTO t VALUES (2, NULL, 'later')")
    twins.check(AS_TEXT)
    twins.check("SELECT id FROM t WHERE v IS NULL")
    twins.check("SELECT id FROM t WHERE v IS NOT NULL AND s = 'after'")


def test_a_columns_collation_holds(twins):
    twins.run("CREATE TABLE t (s VARCHAR COLLATE NOCASE); INSERT INTO t VALUES ('KIWI'), ('pear')")
    assert twins.check("SELECT s FROM t WHERE s = 'kiwi'")[0].fetchall() == [("KIWI",)]


def test_what_parquet_cannot_hold_is_refused(db):
    with pytest.raises(skipstone.NotSupportedError, match=r'"v" cannot be stored'):
        db.sql("CREATE TABLE t (v VARIANT[])")
    db.sql("CREATE TABLE t (v VARIANT)")
    with pytest.raises(skipstone.DataError, match="INTERVAL"):
        db.sql("INSERT INTO t VALUES (INTERVAL 1 DAY)")
    assert db.sql("FROM t").fetchall() == []
