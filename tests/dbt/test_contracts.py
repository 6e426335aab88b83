"""Contracts: the columns that a model must have, and its constraints."""

import pytest
from projects import build, definition, failure, rows, write_model

SCHEMA = """
models:
  - name: teams
    config: {contract: {enforced: true}}
    columns:
      - {name: id, data_type: int, constraints: [{type: primary_key}]}
  - name: members
    config: {contract: {enforced: true}, on_schema_change: fail}
    constraints:
      - {type: check, name: paid, expression: pay > 0}
    columns:
      - {name: email, data_type: text, constraints: [{type: not_null}, {type: unique}]}
      - {name: pay, data_type: "decimal(6, 2)"}
      - name: team
        data_type: int
        constraints: [{type: foreign_key, to: "ref('teams')", to_columns: [id]}]
"""
MEMBERS = "select id team, {} email, {} pay from {{{{ ref('teams') }}}}"
GOOD = MEMBERS.format("'a'", "1::decimal(6, 2)")


class TestContracts:
    @pytest.fixture(scope="class")
    def models(self):
        table = "{{ config(materialized='table') }}"
        return {
            "schema.yml": SCHEMA,
            "teams.sql": f"{table} select 1 id",
            "members.sql": table + GOOD,
        }

    def test_constraints_are_created_and_survive_a_rebuild(self, project, db):
        for _ in range(2):
            build("+members")
            assert rows(db, "members") == [("a", 1, 1)]
            assert 'PRIMARY KEY ("id")' in definition(db, "teams")
            for part in ["VARCHAR NOT NULL", 'UNIQUE ("email")', '"paid" CHECK', "NOT ENFORCED"]:
                assert definition(db, "members").count(part) == 1

    @pytest.mark.parametrize(
        ("kind", "query", "message"),
        [
            ("table", MEMBERS.format("'b'", "1::decimal(7, 2)"), "data type mismatch"),
            ("view", MEMBERS.format("'b'", "1"), "data type mismatch"),
            ("table", MEMBERS.format("null::text", "1::decimal(6, 2)"), "NULL"),
            ("table", MEMBERS.format("'b'", "0::decimal(6, 2)"), "paid"),
            ("table", f"{GOOD} union all {GOOD}", "email"),
            ("incremental", GOOD, "email"),
        ],
        ids=["type", "type in a view", "not null", "check", "unique", "unique in an increment"],
    )
    def test_a_breach_leaves_the_old_table(self, project, db, kind, query, message):
        if ("members",) not in db.sql("SHOW TABLES").fetchall():
            build("+members")
        write_model(project, "members", query, materialized=kind)
        assert message in failure("members")
        assert rows(db, "members") == [("a", 1, 1)]
