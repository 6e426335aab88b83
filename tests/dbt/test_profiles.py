"""Profiles: several threads, a served lake, and secrets."""

import dataclasses
import inspect
from contextlib import closing
from pathlib import Path

import pytest
from dbt.tests.util import run_dbt, run_dbt_and_capture, write_file
from projects import build, grants, indexes, rows, write_model
from server_process import PASSWORD, Server, add_users

import skipstone
from dbt.adapters.skipstone.credentials import SkipstoneCredentials

SNAPSHOT = """{% snapshot past %}
{{ config(strategy='check', unique_key='id', check_cols='all') }} select * from {{ ref('people') }}
{% endsnapshot %}"""


class TestThreads:
    @pytest.fixture(scope="class")
    def dbt_profile_target(self, lake):
        return {"type": "skipstone", "path": str(lake), "threads": 6, "engine_threads": 1}

    def test_models_build_side_by_side(self, project, db):
        query = "select i id, current_setting('threads') threads from range(1000) r(i)"
        for number in range(12):
            write_model(project, f"m{number}", query, materialized="incremental")
        parts = " union all ".join(f"from {{{{ ref('m{number}') }}}}" for number in range(12))
        write_model(
            project,
            "total",
            f"select count(*) n, max(threads) t from ({parts})",
            materialized="table",
        )
        for runs in (1, 2):
            results = build("+total")
            assert len({result.thread_id for result in results}) > 1
            assert rows(db, "total") == [(12000 * runs, 1)]


class TestServedLake:
    @pytest.fixture(scope="class")
    def dbt_profile_target(self, lake):
        with skipstone.connect(lake) as db:
            add_users(db, "reader", admin="boss")
        with closing(Server(lake)) as server:
            login = {"user": "boss", "password": PASSWORD}
            yield {"type": "skipstone", "path": server.url, "threads": 2, **login}

    def test_every_materialization(self, project, db):
        query = "select * from {{ ref('people') }}"
        config = {"grants": {"select": ["reader"]}}
        indexed = {"indexes": [{"columns": "id", "unique": True}], **config}
        merged = {"unique_key": "id", "on_schema_change": "sync_all_columns", **indexed}
        write_model(project, "a_table", query, materialized="table", **indexed)
        write_model(project, "a_merge", query, materialized="incremental", **merged)
        write_model(project, "a_view", query, materialized="view", **config)
        write_model(project, "a_stored", query, materialized="materialized_view", **config)
        write_file(SNAPSHOT, project.project_root, "snapshots", "past.sql")
        for name in ["Ada", "Alan"]:
            write_file(f"id,name\n1,{name}\n", project.project_root, "seeds", "people.csv")
            assert len(build("people+")) == 6
        for model in ["a_table", "a_merge", "a_view", "a_stored"]:
            assert (rows(db, model), grants(db, model)) == ([(1, "Alan")], [("reader", "SELECT")])
        assert indexes(db, "a_table") == indexes(db, "a_merge") == [("sorted", "id")]
        past = rows(db, "(SELECT name, dbt_valid_to IS NULL FROM past)")
        assert past == [("Ada", False), ("Alan", True)]
        assert len(run_dbt(["docs", "generate"]).nodes) == 6

    def test_the_password_is_not_printed(self, project, logs_dir):
        _, printed = run_dbt_and_capture(["debug", "--connection"])
        logged = (Path(logs_dir) / "dbt.log").read_text()
        assert "boss" in printed and "boss" in logged
        assert "correct horse" not in printed + logged


def test_no_secret_is_shown():
    secrets = {
        "password": "hush",
        "key": "file:hush",
        "catalog": "postgresql://me:hush@127.0.0.1/lake",
        "storage_options": {"secret_access_key": "hush"},
    }
    credentials = SkipstoneCredentials(path="lake", **secrets)
    assert "hush" not in f"{credentials!r} {list(credentials.connection_info(with_aliases=True))}"


def test_a_profile_takes_every_option_of_connect():
    options = set(inspect.signature(skipstone.connect).parameters) - {"location", "threads"}
    assert options <= {each.name for each in dataclasses.fields(SkipstoneCredentials)}
