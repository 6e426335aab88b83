"""A DuckDB setting either has the effect that it has in DuckDB, or is refused."""

import duckdb
import pytest

import skipstone
from skipstone import NotSupportedError, ProgrammingError
from skipstone.engine.settings import ADVISORY, CHANGEABLE, FIXED

LISTED = """
    SELECT DISTINCT lower(unnest([name] || aliases))
    FROM (FROM duckdb_settings() UNION FROM duckdb_settings(deprecated = true))
"""


def value_of(db, name):
    return db.sql("SELECT current_setting(?)::VARCHAR", [name]).fetchone()[0]


def test_each_setting_of_duckdb_is_changeable_advisory_or_fixed():
    names = [name for (name,) in duckdb.connect().execute(LISTED).fetchall()]
    debugging = duckdb.connect().execute("SELECT name FROM duckdb_settings(debug = true)")
    names += CHANGEABLE & {name for (name,) in debugging.fetchall()} - {*names}
    assert sorted(names) == sorted([*CHANGEABLE, *ADVISORY, *FIXED])


def test_a_fixed_setting_takes_only_the_value_that_it_has(db):
    for name in FIXED:
        value = value_of(db, name)
        db.sql(f"SET {name} = {'NULL' if value is None else repr(value)}; RESET {name}")
        with pytest.raises(NotSupportedError, match=f'"{name}" cannot be changed'):
            db.sql(f"SET {name} = '{'false' if value in ('true', '1') else 'true'}'")
        assert value_of(db, name) == value


@pytest.mark.parametrize(
    "statement",
    [
        "SET GLOBAL enable_view_dependencies TO true",
        'SET SESSION "Enable_View_Dependencies" = (1 = 1)',
        "PRAGMA enable_view_dependencies = 1",
        "SET logging_sink = 'file'",
        "SET current_transaction_invalidation_policy = 'SYNTACTIC_ERRORS_DO_NOT_INVALIDATE'",
        "SET wal_autocheckpoint = '1GB'",
        "SET debug_force_commit_failure = true",
        "SET LOCAL use_indexes = false",
    ],
)
def test_an_unsupported_setting_is_refused_in_any_syntax(db, statement):
    with pytest.raises(NotSupportedError):
        db.sql(statement)


def test_a_setting_that_changes_nothing_is_accepted(db):
    db.sql("""
        SET enable_view_dependencies = off; PRAGMA enable_external_access = 1;
        SET checkpoint_threshold = '16MiB'; SET access_mode = 'AUTOMATIC';
        SET lock_configuration = DEFAULT; SET use_indexes = DEFAULT; SET allowed_paths = [];
        SET hive.exec.parallel = true; SET preserve_insertion_order = false;
        SET pandas_analyze_sample = 10; SET logging_sink = 'stdout'
    """)
    assert value_of(db, "preserve_insertion_order") == "true"
    with pytest.raises(ProgrammingError, match="threads"):
        db.sql("SET treads = 1")
    with pytest.raises(skipstone.Error, match="maybe"):
        db.sql("SET preserve_insertion_order = maybe")


@pytest.mark.parametrize(
    "script",
    [
        "SET SESSION TimeZone = 'Asia/Tokyo'; SET GLOBAL TimeZone = 'Europe/Oslo'",
        "SET GLOBAL TimeZone = 'Europe/Oslo'; SET TIME ZONE 'Asia/Tokyo'; RESET SESSION TimeZone",
        "SET SESSION integer_division = true; RESET GLOBAL integer_division",
        "SET VARIABLE zone = 'Asia/Tokyo'; SET TimeZone = getvariable('zone')",
        "SET null_order = 'NULLS_FIRST'; RESET default_null_order",
        "PRAGMA default_null_order = 'NULLS_FIRST'",
    ],
)
def test_a_setting_holds_for_every_kind_of_query(twins, script):
    twins.run("CREATE TABLE t AS FROM (VALUES (TIMESTAMPTZ '2020-01-01 00:00:00+00'), (NULL)) v(z)")
    twins.run(f"CREATE TEMP TABLE mine AS FROM t; {script}")
    for table in ("t", "mine"):
        twins.check(f"SELECT hour(z), 7 / 2 FROM {table} ORDER BY z", ordered=True, modes=["true"])


ROWS = """CREATE TABLE t AS
          SELECT i AS id, i % 3 AS d, i::VARCHAR AS s, ('POINT (1 ' || i || ')')::GEOMETRY AS g
          FROM range(300) r(i)"""
MEANINGS = {
    "error_on_division_by_zero = false": "id // d IS NULL",
    "scalar_subquery_error_on_multiple_rows = false": "id = (SELECT id FROM t ORDER BY id DESC)",
    "old_implicit_casting = true": "length(id) = 1 OR s > 290 OR id BETWEEN s[:2] AND '12'",
    "regex_match_operator_semantics = 'full'": "s ~ '1.'",
    "json_geometry_format = 'geojson'": "to_json(g) LIKE '%coordinates%7%'",
    "legacy_disable_null_type = true": "id < 9",
    "ignore_unknown_crs = true": "g::GEOMETRY('none') IS NOT NULL",
    "enable_geoparquet_conversion = false": "g::VARCHAR LIKE '%7)'",
    "enable_caching_operators = false": "id < 9",
    "debug_force_external = true": "id < 9",
    "temp_file_encryption = true": "id < 9",
    "enable_logging = true": "id < 9",
}


@pytest.mark.parametrize("setting", MEANINGS)
def test_a_setting_has_its_meaning_for_reads_and_writes(twins, setting):
    twins.run(f"SET {setting}; {ROWS}")
    twins.db.sql("CREATE INDEX by_text ON t (s); CHECKPOINT")
    twins.check(f"SELECT id, g::VARCHAR FROM t WHERE {MEANINGS[setting]}")
    twins.run("INSERT INTO t VALUES (-1, 1, '-1', 'POINT (0 0)')")
    twins.run(f"DELETE FROM t WHERE {MEANINGS[setting]}")
    twins.db.sql("OPTIMIZE")
    twins.check("SELECT id, g::VARCHAR FROM t", modes=["true"])


def test_views_and_indexes_follow_settings_that_change_results(twins):
    twins.run(ROWS)
    matching = "SELECT d, count(*) AS n FROM t WHERE s ~ '1.' GROUP BY d"
    twins.db.sql(f"CREATE MATERIALIZED VIEW m AS {matching}; CREATE INDEX i ON t ((s ~ '1.'))")
    for value in ("partial", "full", "partial"):
        twins.run(f"SET regex_match_operator_semantics = '{value}'")
        twins.check(matching)
    dividing = "SELECT d, sum(id // d) AS n FROM t GROUP BY d"
    twins.run("SET error_on_division_by_zero = false")
    twins.db.sql(f"CREATE MATERIALIZED VIEW quotients AS {dividing}")
    twins.check(dividing)
    twins.db.sql("RESET error_on_division_by_zero; SET use_indexes = 'always'")
    for query in (dividing, "FROM quotients"):
        with pytest.raises(skipstone.Error, match="zero"):
            twins.db.sql(query).fetchall()


def test_old_casting_lets_no_value_change_in_a_write(db):
    db.sql("SET old_implicit_casting = true; CREATE TABLE t (a INT, b STRUCT(c INT))")
    for row in ({"a": 1.5}, {"a": "1.5"}, {"b": {"c": 1.5}}, {"b": {"c": "1.5"}}):
        with pytest.raises(skipstone.DataError):
            db.write("t", [row])


@pytest.mark.plain_folder
def test_where_files_are_looked_for(twins, tmp_path, monkeypatch):
    for at, name in enumerate(["one/a.csv", "two/a.csv", "two/b.csv", "here/b.csv"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"n\n{at}\n")
    monkeypatch.chdir(tmp_path / "here")
    twins.run(f"SET home_directory = '{tmp_path}'; CREATE TABLE t (n BIGINT)")
    twins.run(f"SET file_search_path = '{tmp_path}/one,{tmp_path}/two'")
    for path in ("a.csv", "a*.csv", "b.csv", "~/two/b.csv"):
        twins.check(f"FROM '{path}' UNION ALL FROM read_csv('{path}')", modes=["true"])
        twins.run(f"COPY t FROM '{path}'")
    twins.check("FROM t", modes=["true"])
    twins.db.sql("COPY (SELECT 1 AS n) TO '~/out.csv'")
    assert (tmp_path / "out.csv").read_text() == "n\n1\n"


def test_warnings_as_errors_leaves_the_connection_usable(db):
    db.sql("SET enable_logging = true; SET warnings_as_errors = true; RESET warnings_as_errors")
    with pytest.raises(NotSupportedError, match="old_implicit_casting"):
        db.sql("SET old_implicit_casting = true; SET warnings_as_errors = true")
    assert db.sql("SELECT length(12)").fetchall() == [(2,)]
