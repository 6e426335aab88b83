"""Descriptions, the catalog of `dbt docs generate`, and grants."""

import json

import pytest
from dbt.tests.util import get_artifact, run_dbt, write_file
from projects import build, failure, grants, write_model

KINDS = {"table": "BASE TABLE", "view": "VIEW", "materialized_view": "MATERIALIZED VIEW"}
TEXT = 'It\'s "quoted"; -- \\ $$\non two lines'


class TestDocs:
    def test_descriptions_reach_the_catalog(self, project):
        columns = [{"name": "the id", "description": TEXT}]
        described = [
            {"name": f"a_{kind}", "description": TEXT, "columns": columns} for kind in KINDS
        ]
        write_file(json.dumps({"models": described}), project.project_root, "models", "schema.yml")
        persist = {"relation": True, "columns": True}
        for kind in KINDS:
            query = 'select 1.5 "the id"'
            write_model(project, f"a_{kind}", query, materialized=kind, persist_docs=persist)
        run_dbt(["run"])
        run_dbt(["docs", "generate"])
        nodes = get_artifact(project.project_root, "target", "catalog.json")["nodes"]
        for kind, type_ in KINDS.items():
            node = nodes[f"model.test.a_{kind}"]
            assert (node["metadata"]["type"], node["metadata"]["comment"]) == (type_, TEXT)
            column = {"name": "the id", "type": "DECIMAL(2,1)", "index": 1, "comment": TEXT}
            assert node["columns"] == {"the id": column}


class TestGrants:
    @pytest.fixture(scope="class", autouse=True)
    def roles(self, db):
        db.sql('CREATE ROLE red; CREATE ROLE "select"')

    @pytest.mark.parametrize("kind", [*KINDS, "incremental"])
    def test_grants_follow_the_config(self, project, db, kind):
        for role in ["red", "select"]:
            config = {"materialized": kind, "grants": {"select": [role]}}
            write_model(project, f"a_{kind}", "select 1 id", **config)
            build(f"a_{kind}")
            assert grants(db, f"a_{kind}") == [(role, "SELECT")]

    def test_a_snapshot_has_grants(self, project, db):
        for privilege in ["select", "insert"]:
            text = f"""{{% snapshot past %}}
                {{{{ config(strategy='check', unique_key='id', check_cols='all',
                    grants={{'{privilege}': ['red']}}) }}}} select 1 id
            {{% endsnapshot %}}"""
            write_file(text, project.project_root, "snapshots", "past.sql")
            build("past")
            assert grants(db, "past") == [("red", privilege.upper())]

    def test_a_name_that_needs_quotes(self, project, db):
        for roles in [["red"], []]:
            config = {"alias": 'a "b".c', "grants": {"select": roles}}
            write_model(project, "odd", "select 1 id", materialized="table", **config)
            build("odd")
            shown = db.sql("SELECT grantee FROM (SHOW GRANTS) WHERE object LIKE '%.c%'")
            assert [role for (role,) in shown] == roles

    def test_an_unknown_grantee_fails_the_model(self, project):
        write_model(project, "lost", "select 1 id", grants={"select": ["nobody"]})
        assert "nobody" in failure("lost")
