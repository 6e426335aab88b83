"""A setting has its meaning, or is refused."""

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


def test_each_setting_of_duckdb_is_in_one_class():
    names = [name for (name,) in duckdb.connect().execute(LISTED).fetchall()]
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
        "PRAGMA enable_profiling",
        "SET default_transaction_invalidation_policy = 'SYNTACTIC_ERRORS_DO_NOT_INVALIDATE'",
        "SET wal_autocheckpoint = '1GB'",
        "SET debug_force_external = true",
        "SET LOCAL use_indexes = false",
    ],
)
def test_no_spelling_is_accepted_and_ignored(db, statement):
    with pytest.raises(NotSupportedError):
        db.sql(statement)


def test_what_changes_nothing_is_accepted(db):
    db.sql("""
        SET enable_view_dependencies = off; PRAGMA enable_external_access = 1;
        SET checkpoint_threshold = '16MiB'; SET access_mode = 'AUTOMATIC';
        SET lock_configuration = DEFAULT; SET use_indexes = DEFAULT; SET allowed_paths = [];
        SET hive.exec.parallel = true; SET preserve_insertion_order = false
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
