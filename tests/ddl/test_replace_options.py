"""Replacing a table to change its primary key, merge engine or layout keeps all the rest."""

import json
import sqlite3
from contextlib import closing

import pytest

from skipstone import IntegrityError, ProgrammingError

COLUMNS = """id INT NOT NULL, shop INT NOT NULL, day DATE, seq INT,
             hits INT DEFAULT 1 COMMENT 'it''s counted', note TEXT COLLATE NOCASE"""
CLAUSES = {
    "key": "PRIMARY KEY (id)",
    "partitions": "PARTITIONED BY (month(day))",
    "engine": "WITH (merge_engine = 'aggregation', 'fields.hits.aggregate-function' = 'sum')",
    "sequence": "WITH (sequence_field = 'seq')",
    "rest": "WITH (file_rows = 5000, retention = '30 days') COMMENT 'visits' STORED AS PARQUET",
}
NO_KEY = {"key": "", "engine": "", "sequence": ""}
ROWS = "VALUES (1, 1, '2024-05-01', 5, 2, 'a'), (2, 1, '2024-06-01', 5, 3, NULL)"


def create(db, name="t", **changed):
    db.sql(f"""CREATE TABLE {name} ({COLUMNS}) {" ".join((CLAUSES | changed).values())};
               INSERT INTO {name} {ROWS}""")


def definition(lake, name):
    with closing(sqlite3.connect(lake / "skipstone.db")) as catalog:
        found = catalog.execute("SELECT body FROM definitions WHERE removed IS NULL").fetchall()
    [table] = (each for (body,) in found if (each := json.loads(body))["name"] == name)
    return table | {"name": None, "generation": None}


@pytest.mark.plain_folder
@pytest.mark.parametrize(
    ("before", "change", "after"),
    [
        (NO_KEY, "ADD PRIMARY KEY (shop, id)", {"key": "PRIMARY KEY (shop, id)"}),
        ({}, "DROP PRIMARY KEY", NO_KEY),
        ({}, "SET PARTITIONED BY (shop)", {"partitions": "PARTITIONED BY (shop)"}),
        ({}, "RESET PARTITIONED BY", {"partitions": ""}),
        ({}, "SET ('sequence.field' = 'day')", {"sequence": "WITH (sequence_field = 'day')"}),
        ({}, "RESET (sequence_field)", {"sequence": ""}),
        ({}, "RESET (merge_engine)", {"engine": "", "sequence": ""}),
        ({}, "SET (merge_engine = 'first-row')", {"engine": "WITH (merge_engine = 'first-row')"}),
        (NO_KEY, "ADD CONSTRAINT pk PRIMARY KEY (id)", {"key": "PRIMARY KEY (id)"}),
        (NO_KEY, "CLUSTER BY (seq DESC)", {"order": "CLUSTER BY (seq DESC)"}),
        (NO_KEY | {"order": "CLUSTER BY (seq DESC)"}, "RESET PARTITIONED BY", {"partitions": ""}),
    ],
)
def test_alter_changes_nothing_else(db, lake, before, change, after):
    create(db, name := '"a ""t"', **before)
    create(db, "model", **before | after)
    db.sql(f"CREATE INDEX i ON {name} (hits); CREATE ROLE r; GRANT SELECT ON {name} TO r")
    db.sql(f"ALTER TABLE {name} {change}")
    assert definition(lake, 'a "t') == definition(lake, "model")
    assert sorted(db.sql(f"FROM {name}")) == sorted(db.sql("FROM model"))
    assert db.sql(f"SHOW INDEX ON {name}").fetchall() and db.sql("SHOW GRANTS TO r").fetchall()


def test_alter_rearranges_the_same_table_under_any_search_path(db):
    db.sql("CREATE TABLE t AS SELECT 1 AS a; CREATE SCHEMA s; USE s")
    db.sql("ALTER TABLE t ADD b INT DEFAULT 2 PRIMARY KEY")
    with pytest.raises(IntegrityError):
        db.sql("INSERT INTO main.t VALUES (5, 2)")


@pytest.mark.thorough
@pytest.mark.parametrize(
    "query", ["FROM t", "SELECT * FROM main.t", "SELECT * REPLACE (id::BIGINT AS id) FROM t"]
)
def test_a_row_with_an_older_sequence_is_still_discarded(db, query):
    create(db, engine="")
    db.sql(f"CREATE OR REPLACE TABLE t (PRIMARY KEY (id, shop)) AS {query}")
    db.sql("INSERT INTO t (id, shop, seq) VALUES (1, 1, 4), (3, 1, 0)")
    assert sorted(db.sql("SELECT id, seq, hits FROM t")) == [(1, 5, 2), (2, 5, 3), (3, 0, 1)]
    assert len(db.sql("SHOW PARTITIONS t").fetchall()) == 3


def test_each_value_of_a_partial_update_keeps_its_sequence(db):
    create(db, engine="WITH (merge_engine = 'partial-update')")
    db.sql("INSERT INTO t (id, shop, seq) VALUES (1, 1, 9); ALTER TABLE t RENAME id TO k")
    db.sql("CREATE OR REPLACE TABLE t (PRIMARY KEY (k, shop)) AS FROM t")
    db.sql("INSERT INTO t (k, shop, seq, note) VALUES (1, 1, 7, 'newer than a')")
    assert db.sql("SELECT seq, note FROM t WHERE k = 1").fetchall() == [(9, "newer than a")]


def test_rows_are_merged_only_if_that_is_asked_for(db):
    create(db)
    with pytest.raises(IntegrityError, match="shop: 1"):
        db.sql("CREATE OR REPLACE TABLE t (PRIMARY KEY (shop)) AS FROM t")
    db.sql("CREATE OR REPLACE TABLE t (PRIMARY KEY (shop) NOT ENFORCED) AS FROM t")
    assert db.sql("SELECT hits FROM t").fetchall() == [(5,)]


@pytest.mark.parametrize(
    ("rest", "way_out"),
    [
        ("(PRIMARY KEY (id)) AS SELECT * EXCLUDE (seq) FROM t", "sequence_field = ''"),
        ("(PRIMARY KEY (id)) AS SELECT * EXCLUDE (day) FROM t", r"PARTITIONED BY \(\)"),
        ("PARTITIONED BY () AS SELECT * EXCLUDE (id) FROM t", r"PRIMARY KEY \(\)"),
        ("CLUSTER BY (hits) AS FROM t", r"PRIMARY KEY \(\)"),
    ],
)
def test_what_cannot_be_kept_is_refused(db, rest, way_out):
    create(db)
    with pytest.raises(ProgrammingError, match=way_out):
        db.sql(f"CREATE OR REPLACE TABLE t {rest}")


def test_other_replacements_make_just_the_table_that_they_say(db, caplog):
    create(db)
    db.sql("CREATE TABLE u CLONE t; CREATE OR REPLACE TABLE u (PRIMARY KEY (id)) AS FROM t")
    with pytest.raises(IntegrityError):
        db.sql("INSERT INTO u FROM u")
    assert not caplog.text
    db.sql("CREATE OR REPLACE TABLE t AS FROM t; INSERT INTO t FROM t")
    assert db.sql("SELECT count(*) FROM t").fetchone() == (4,)
    assert "no longer has its PRIMARY KEY and PARTITIONED BY" in caplog.text


def test_a_default_that_no_longer_fits_is_dropped(db, caplog):
    db.sql("CREATE TABLE r (id INT, v TEXT DEFAULT 'dv', w TEXT DEFAULT '7', x TEXT DEFAULT 'a')")
    query = "SELECT id, v::INT AS v, w::INT AS w, [x] AS x FROM r"
    db.sql(
        f"CREATE OR REPLACE TABLE r (PRIMARY KEY (id)) AS {query}; INSERT INTO r (id) VALUES (2)"
    )
    assert db.sql("FROM r").fetchall() == [(2, None, 7, None)]
    assert [each.split('"')[1] for each in caplog.messages if "DEFAULT" in each] == ["v", "x"]
