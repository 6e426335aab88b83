"""The manual's example, dbt's portable functions, and its other commands."""

import datetime as dt
import re
from pathlib import Path

import pytest
import yaml
from dbt.tests.util import run_dbt, write_file
from projects import build, definition, indexes, rows, write_model

MANUAL = (Path(__file__).parents[2] / "docs" / "operations" / "tools.md").read_text()
PROFILE, MODEL = re.findall(r"(?ms)^```(?:yaml|jinja)\n(.*?)^```", MANUAL)
FUNCTIONS = {
    "dateadd('month', -1, \"date '2024-03-31'\")": dt.datetime(2024, 2, 29),
    "datediff(\"'2023-12-31'\", \"'2024-01-01'\", 'year')": 1,
    "datediff(\"'2024-05-04'\", \"'2024-05-05'\", 'week')": 1,
    "datediff(\"'2024-05-05'\", \"'2024-05-11'\", 'week')": 0,
    "last_day(\"date '2024-02-03'\", 'quarter')": dt.date(2024, 3, 31),
    "safe_cast(\"'x'\", 'int')": None,
    "split_part(\"'a-b-c'\", \"'-'\", -1)": "c",
    "listagg('i::text', \"'-'\", 'order by i desc')": "2-1-0",
    "listagg('i::text', \"'-'\", 'order by i desc', 2)": "2-1",
    "snapshot_string_as_time('2024-05-01 08:00')": dt.datetime(2024, 5, 1, 8),
}
UNIT_TEST = """
unit_tests:
  - name: doubles
    model: doubled
    given: [{input: "ref('numbers')", rows: [{n: 4}]}]
    expect: {rows: [{n: 8}]}
"""


class TestExample:
    @pytest.fixture(scope="class")
    def dbt_profile_data(self, lake):
        target = yaml.safe_load(PROFILE)["shop"]["outputs"]["dev"] | {"path": str(lake)}
        return {"test": {"target": "dev", "outputs": {"dev": target}}}

    @pytest.fixture(scope="class")
    def unique_schema(self):
        return "analytics"

    def test_merges_new_orders(self, project, db):
        write_model(project, "orders", MODEL)
        db.sql("CREATE TABLE main.raw_orders (id INT, customer INT, placed DATE, note TEXT)")
        db.sql("INSERT INTO main.raw_orders VALUES (1, 7, '2024-05-01', 'tea')")
        build("orders")
        db.sql("UPDATE main.raw_orders SET note = 'jam'")
        db.sql("INSERT INTO main.raw_orders VALUES (2, 8, '2024-06-01', 'oil')")
        build("orders")
        assert rows(db, "(SELECT id, note FROM orders)") == [(1, "jam"), (2, "oil")]
        assert indexes(db, "orders") == [("ngram", "note"), ("sorted", "customer")]
        assert len(db.sql("SHOW PARTITIONS orders").fetchall()) == 2


class TestCommands:
    def test_portable_functions(self, project, db):
        calls = [f"{{{{ dbt.{call} }}}} as c{at}" for at, call in enumerate(FUNCTIONS)]
        write_model(project, "functions", f"select {', '.join(calls)} from range(3) r(i)")
        build("functions")
        assert rows(db, "functions") == [tuple(FUNCTIONS.values())]

    def test_unit_tests_show_and_stored_failures(self, project, db):
        write_model(project, "numbers", "select 1 n", materialized="table")
        write_model(project, "doubled", "select n * 2 n from {{ ref('numbers') }}")
        write_file(UNIT_TEST, project.project_root, "models", "unit.yml")
        check = "{{ config(store_failures=true, severity='warn') }} from {{ ref('doubled') }}"
        (project.project_root / "tests").ensure(dir=True)
        write_file(check, project.project_root, "tests", "no_rows.sql")
        assert [each.status for each in build("numbers+")] == ["success", "pass", "success", "warn"]
        assert rows(db, f"{project.test_schema}_dbt_test__audit.no_rows") == [(2,)]
        [shown] = run_dbt(["show", "--select", "doubled", "--indirect-selection", "empty"])
        assert list(shown.agate_table.rows[0]) == [2]

    def test_a_column_of_nulls_is_no_change_of_type(self, project, db):
        config = {"materialized": "incremental", "on_schema_change": "sync_all_columns"}
        for note in ["'x'", "null"]:
            write_model(project, "sparse", f"select {note} as note", **config)
            build("sparse")
        assert '"note" VARCHAR' in definition(db, "sparse")
        assert rows(db, "sparse") == [("x",), (None,)]

    def test_an_empty_run_with_an_alias(self, project, db):
        write_model(project, "one", "select 1 n")
        write_model(project, "aliased", "select o.n from {{ ref('one') }} o")
        build("+aliased", "--empty")
        assert (rows(db, "one"), rows(db, "aliased")) == ([(1,)], [])
