"""What a rebuild keeps, whether it succeeds or fails."""

import pytest
from dbt.tests.util import write_file
from projects import build, definition, failure, grants, indexes, rows, write_model

import skipstone


class TestRebuilds:
    @pytest.mark.parametrize("kind", ["table", "incremental", "seed"])
    def test_keeps_indexes_history_grants_and_publication(self, project, db, kind):
        name = f"kept_{kind}"
        if kind == "seed":
            write_file("id,city,gone\n1,Oslo,0\n", project.project_root, "seeds", f"{name}.csv")
        else:
            write_model(project, name, "select 1 id, 'Oslo' city, 0 gone", materialized=kind)
        build(name)
        db.sql(f"""
            CREATE INDEX by_city ON {name} USING bloom (city);
            CREATE UNIQUE INDEX "one ""id"" each" ON {name} (id);
            CREATE UNIQUE INDEX by_gone ON {name} (gone);
            CREATE ROLE {name}; GRANT SELECT ON {name} TO {name}; PUBLISH TABLE {name} AS ICEBERG
        """)
        version = db.version

        if kind == "seed":
            write_file("new,city,id\n9,Lima,2\n", project.project_root, "seeds", f"{name}.csv")
        else:
            write_model(project, name, "select 9 as new, 'Lima' city, 2 id", materialized=kind)
        build(name, "--full-refresh")

        assert rows(db, name) == [(9, "Lima", 2)]
        assert indexes(db, name) == [("bloom", "city"), ("sorted", "id")]
        assert db.sql(f"SELECT min(coverage) FROM (SHOW INDEXES ON {name})").fetchone() == (1,)
        with pytest.raises(skipstone.IntegrityError):
            db.sql(f"INSERT INTO {name} (id) VALUES (2)")
        assert rows(db, f"{name} AT (VERSION => {version})") == [(1, "Oslo", 0)]
        assert grants(db, name) == [(name, "SELECT")]
        db.sql(f"PUBLISH TABLE {name} AS ICEBERG")
        published = 'SELECT snapshots FROM (SHOW PUBLICATIONS) WHERE "table" = ?'
        assert db.sql(published, [name]).fetchall() == [(2,)]

    def test_a_failure_changes_nothing(self, project, db):
        write_model(
            project, "safe", "select 1 id", materialized="table", indexes=[{"columns": "id"}]
        )
        build("safe")
        before = db.version, definition(db, "safe")
        outside = {"sql": "select 1", "transaction": False}
        for query, config in [
            ("select error('broken') id", {}),
            ("select 2 id", {"post_hook": "select error('broken')", "pre_hook": outside}),
            ("select 2 id", {"post_hook": "select error('broken')", "materialized": "view"}),
        ]:
            write_model(project, "safe", query, **{"materialized": "table"} | config)
            assert "broken" in failure("safe")
            assert (db.version, definition(db, "safe")) == before

    def test_each_change_of_kind_is_one_commit(self, project, db):
        kinds = ["view", "table", "materialized_view", "incremental", "view", "materialized_view"]
        for number, kind in enumerate(kinds):
            write_model(project, "shifting", f"select {number} id", materialized=kind)
            version = db.version
            build("shifting")
            assert (rows(db, "shifting"), db.version) == ([(number,)], version + 1)


class TestConfig:
    def test_keys_partitions_and_properties(self, project, db):
        write_model(
            project,
            "trips",
            """select 1 "the id", 'Oslo' city, timestamp '2024-05-01' "order" """,
            materialized="table",
            primary_key="the id",
            partition_by=["city", "month(order)"],
            properties={"file_rows": 5000},
        )
        build("trips")
        assert 'PRIMARY KEY ("the id")' in definition(db, "trips")
        assert "'file_rows' = 5000" in definition(db, "trips")
        assert db.sql("SHOW PARTITIONS trips").fetchone()[0] == "city=Oslo/order_month=2024-05"

        write_model(project, "trips", "select 1 a, 2 b", materialized="table", cluster_by="b")
        build("trips")
        assert 'CLUSTER BY ("b")' in definition(db, "trips")
        assert "PARTITIONED" not in definition(db, "trips")

    @pytest.mark.parametrize("kind", ["table", "incremental"])
    def test_indexes_follow_the_config(self, project, db, kind):
        name, query = f"indexed_{kind}", "select i id, 'N' || i as name from range(3) r(i)"
        unique = {"columns": ["id"], "unique": True}
        bloom = {"columns": ["name"], "type": "bloom", "properties": {"fpp": 0.001}}
        lowered = {"expressions": ["lower(name)"], "include": ["id"]}
        config = {"materialized": kind, "unique_key": "id"}
        write_model(project, name, query, **config, indexes=[unique, bloom])
        build(name)
        db.sql(f"CREATE INDEX mine ON {name} USING bitmap (id)")
        assert indexes(db, name) == [("bitmap", "id"), ("bloom", "name"), ("sorted", "id")]

        write_model(project, name, query, **config, indexes=[unique, lowered])
        build(name)
        assert [each for each, _ in indexes(db, name)] == ["bitmap", "sorted", "sorted"]
        assert '"lower"("name")' in definition(db, name)
        assert definition(db, name).count("CREATE UNIQUE INDEX") == 1

    def test_a_new_index_covers_the_rows_of_a_rebuild(self, project, db):
        query = "select i id, i % 1000 as shop from range(200000) r(i)"
        write_model(project, "large", query, materialized="table")
        build("large")
        write_model(project, "large", query, materialized="table", indexes=[{"columns": "shop"}])
        build("large")
        assert db.sql("SELECT coverage FROM (SHOW INDEXES ON large)").fetchall() == [(1,)]

    @pytest.mark.parametrize(
        ("config", "message"),
        [
            ({"indexes": [{"column": "id"}]}, "An index is a mapping with some of"),
            ({"primary_key": 1}, "primary_key is a string or a list"),
            ({"cluster_by": "id) AS SELECT 1; --"}, "id) AS SELECT 1; --"),
        ],
    )
    def test_a_wrong_config_builds_nothing(self, project, db, config, message):
        write_model(project, "wrong", "select 1 id", materialized="table", **config)
        assert message in failure("wrong")
        assert ("wrong",) not in db.sql("SHOW TABLES").fetchall()


class TestMaterializedViews:
    def test_is_refreshed_until_its_definition_changes(self, project, db):
        def view(query, **config):
            write_model(project, "totals", query, materialized="materialized_view", **config)

        def last_statement():
            path = next((project.project_root / "target" / "run").visit("totals.sql"))
            return path.read().split()[0]

        write_model(project, "sales", "select 1 shop, 5 price", materialized="table")
        query = "select shop, sum(price) total from {{ ref('sales') }} group by all -- by shop"
        view(query, cluster_by="shop")
        build("+totals")
        write_model(project, "sales", "select 1 shop, 7 price", materialized="table")
        build("+totals")
        assert (rows(db, "totals"), last_statement()) == ([(1, 7)], "refresh")
        shown = db.sql("SELECT name, refresh, pending_rows FROM (SHOW MATERIALIZED VIEWS)")
        assert shown.fetchall() == [("totals", "incremental", 0)]

        view(query)
        build("totals")
        assert last_statement() == "create"

        counted = query.replace("sum", "count")
        view(counted, on_configuration_change="fail")
        assert "has changed" in failure("totals")
        view(counted, on_configuration_change="continue")
        build("totals")
        assert rows(db, "totals") == [(1, 7)]
        build("totals", "--full-refresh")
        assert rows(db, "totals") == [(1, 1)]
