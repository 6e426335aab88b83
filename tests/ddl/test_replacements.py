"""A replaced table's name keeps its history and grants, and changes() never misleads."""

import random
from collections import Counter

import pytest
from seeds import seeds

import skipstone
from skipstone import ConflictError, NotSupportedError, ProgrammingError

SWAP = "CREATE OR REPLACE TABLE prod CLONE audit"


@pytest.fixture
def db(db):
    db.sql("""CREATE TABLE prod AS SELECT i AS id, 'N' || i AS name, i * 2 AS n FROM range(9) r(i);
              CREATE ROLE r; GRANT SELECT ON prod TO r""")
    return db


def rows(db, sql):
    return sorted(db.sql(sql).fetchall())


def granted(db):
    return [row[-1] for row in rows(db, "SHOW GRANTS TO r")]


def follow(db, held, version, columns="id, name"):
    held = Counter(held)
    for *row, change in db.sql(f"SELECT {columns}, _change FROM changes('prod', {version})"):
        held[tuple(row)] += 1 if change == "insert" else -1
    assert min(held.values(), default=0) >= 0
    return sorted(held.elements())


@pytest.mark.parametrize(
    "swap",
    [
        f"CREATE TABLE audit CLONE prod; DELETE FROM audit WHERE id > 2; {SWAP}",
        f"CREATE TABLE audit AS SELECT 'x' AS name, 7::BIGINT AS id; {SWAP}; DROP TABLE audit",
        f"""BEGIN; CREATE TABLE audit CLONE prod; INSERT INTO audit VALUES (9, '', 0); {SWAP};
            DELETE FROM prod WHERE id IN (0, 9); COMMIT""",
        "DELETE FROM prod; CREATE OR REPLACE TABLE prod CLONE prod AT (VERSION => 1)",
    ],
)
def test_a_clone_takes_over_the_history_and_the_grants(db, swap):
    db.sql("UPDATE prod SET name = 'new' WHERE id = 1")
    version, held = db.version, rows(db, "SELECT id, name FROM prod")
    db.sql(swap)
    assert follow(db, held, version) == rows(db, "SELECT id, name FROM prod") != held
    assert granted(db) == ["main.prod"]
    db.sql(f"RESTORE prod TO VERSION {version}; VACUUM RETAIN 0 SECONDS")
    assert (rows(db, "SELECT id, name FROM prod"), db.check()) == (held, [])


def test_indexes_follow_their_columns_there_and_back(db):
    def check(indexes):
        shown = {row[0]: row[2] for row in db.sql("SHOW INDEX ON prod")}
        assert (shown, db.check()) == (indexes, [])
        for condition, index in (("lower(name) = 'n3'", "low"), ("id = 3", "by_id")):
            result = db.sql(f"SELECT name FROM prod WHERE {condition}")
            assert (result.fetchall(), result.scans[0].source) == ([("N3",)], index)
        assert rows(db, "SELECT id FROM prod WHERE name = 'N4'") == [(4,)]

    db.sql("""CREATE INDEX low ON prod (lower(name)); CREATE INDEX by_n ON prod (n);
              CREATE INDEX by_id ON prod (id DESC) INCLUDE (name);
              CREATE INDEX names ON prod USING bloom (name); SET use_indexes = 'always'""")
    version, kept = db.version, {"low": "lower(name)", "by_id": "id DESC", "names": "name"}
    db.sql(f"""CREATE TABLE audit AS SELECT name, 'z' AS other, id FROM prod;
               CREATE INDEX theirs ON audit (lower(other)); {SWAP}""")
    check(kept | {"theirs": "lower(other)"})
    db.sql(f"RESTORE prod TO VERSION {version}")
    check(kept)


def test_a_column_added_later_is_not_confused_with_one_in_the_files(db):
    db.sql(f"""CREATE TABLE audit AS SELECT 1 AS id; {SWAP}; RESTORE prod TO VERSION 1;
               ALTER TABLE prod DROP name; ALTER TABLE prod ADD name TEXT""")
    assert rows(db, "SELECT count(name) FROM prod") == [(0,)]


@pytest.mark.parametrize("own", ["", "ALTER TABLE prod SET (retention = '30 days')"])
def test_the_retention_of_the_source_does_not_shorten_the_history(db, own):
    db.sql(f"{own}; CREATE TABLE audit WITH (retention = '0 seconds') AS FROM prod LIMIT 1")
    db.sql(f"{SWAP}; VACUUM")
    assert len(rows(db, "FROM prod AT (VERSION => 1)")) == 9


def test_views_follow_and_keep_their_grants(db):
    db.sql("CREATE MATERIALIZED VIEW m AS SELECT sum(n) FROM prod; GRANT SELECT ON m TO r")
    db.sql(f"CREATE TABLE audit AS SELECT 5 AS n; {SWAP}")
    assert rows(db, "FROM m") == [(5,)]
    db.sql("CREATE OR REPLACE MATERIALIZED VIEW m AS SELECT sum(-n) FROM prod")
    assert (rows(db, "FROM m"), granted(db)) == ([(-5,)], ["main.m", "main.prod"])
    with pytest.raises(ProgrammingError, match='"m" needs'):
        db.sql(f"ALTER TABLE audit RENAME n TO k; {SWAP}")


def test_a_swap_in_a_transaction_conflicts_with_a_write(db, lake):
    db.sql(f"BEGIN; CREATE TABLE audit CLONE prod; {SWAP}")
    with skipstone.connect(lake) as other:
        other.sql("INSERT INTO prod VALUES (9, '', 0)")
    with pytest.raises(ConflictError):
        db.sql("COMMIT")


@pytest.mark.thorough
@pytest.mark.plain_folder
def test_the_shared_files_outlive_their_source_and_its_key(tmp_path, root_key):
    with skipstone.connect(tmp_path / "encrypted", key=root_key) as db:
        db.sql(f"CREATE TABLE prod AS SELECT 1; CREATE TABLE audit AS SELECT 2; {SWAP}")
        db.sql("DROP TABLE audit; ROTATE KEYS; REKEY prod; VACUUM audit RETAIN 0 SECONDS; REKEY")
        assert "dropped" not in [row[0] for row in db.sql("SHOW KEYS")]
    with skipstone.connect(tmp_path / "encrypted", key=root_key) as db:
        assert rows(db, "FROM prod, prod old AT (VERSION => 1)") == [(2, 1)]


def test_an_external_table_takes_over_the_grants(db, tmp_path):
    first, second = tmp_path / "a.parquet", tmp_path / "b.parquet"
    db.sql(f"COPY (SELECT 'a' AS name, 1 AS id) TO '{first}'; COPY (SELECT 2 AS id) TO '{second}'")
    db.sql(f"CREATE INDEX i ON prod (id); CREATE OR REPLACE EXTERNAL TABLE prod FROM '{first}'")
    external = db.version
    assert rows(db, "FROM prod WHERE id = 1") == [("a", 1)]
    first.unlink()
    with db.transaction():
        db.sql(f"CREATE OR REPLACE EXTERNAL TABLE prod FROM '{second}'")
        assert rows(db, "FROM prod") == [(2,)]
    assert (granted(db), db.check()) == (["main.prod"], [])
    with pytest.raises(NotSupportedError, match="is external"):
        db.sql("FROM changes('prod', 1)")
    db.sql("RESTORE prod TO VERSION 1")
    assert len(rows(db, "FROM prod")) == 9
    with pytest.raises(NotSupportedError, match="was external"):
        db.sql(f"FROM changes('prod', {external})")


RENAMES = "ALTER TABLE prod RENAME TO old; ALTER TABLE audit RENAME TO prod"


@pytest.mark.parametrize(
    "swap",
    [
        "DROP TABLE prod; CREATE TABLE prod AS FROM audit",
        RENAMES,
        f"BEGIN; {RENAMES}; DROP TABLE old; COMMIT",
    ],
)
def test_changes_refuses_a_version_at_which_the_name_was_another_table(db, swap):
    db.sql(f"CREATE TABLE audit AS FROM prod LIMIT 1; {swap}")
    for versions in ("1", "2", "2, 2", "0, 2"):
        with pytest.raises(ProgrammingError, match="was another table"):
            db.sql(f"FROM changes('prod', {versions})")
    assert follow(db, [], 0) == [(0, "N0")]


@pytest.mark.parametrize("loss", ["DROP TABLE prod", "ALTER TABLE prod RENAME TO old"])
def test_changes_refuses_another_tables_version_also_after_vacuum(db, loss):
    db.sql(f"{loss}; VACUUM RETAIN 0 SECONDS; CREATE TABLE prod AS SELECT 1 AS id")
    with pytest.raises(ProgrammingError, match="whether another was"):
        db.sql("FROM changes('prod', 1)")
    assert rows(db, "FROM changes('prod', 2)") == [(1, "insert")]


def test_changes_follows_a_table_to_a_name_that_was_free(db):
    db.sql("CREATE TABLE new (i INT); DROP TABLE new")
    db.sql("DELETE FROM prod WHERE id = 1; ALTER TABLE prod RENAME TO new")
    assert rows(db, "SELECT id, _change FROM changes('new', 1)") == [(1, "delete")]


@pytest.mark.parametrize("seed", seeds(12, quick=0))
def test_applying_changes_gives_the_current_rows_or_is_refused(db, seed):
    draw, seen = random.Random(seed), {}
    db.sql("CREATE INDEX i ON prod (id); CREATE TABLE audit CLONE prod")
    for step in range(12):
        seen[db.version] = rows(db, "SELECT id, name FROM prod")
        one, other = draw.sample(["prod", "audit"], 2)
        statements = [
            f"INSERT INTO {one} (id, name) VALUES ({step}, 's{step}')",
            f"DELETE FROM {one} WHERE id % 4 = {step % 4}",
            f"CREATE OR REPLACE TABLE {one} CLONE {other}",
            f"DROP TABLE audit; CREATE TABLE audit AS SELECT name, id FROM prod; {SWAP}",
            f"BEGIN; {RENAMES}; ALTER TABLE old RENAME TO audit; COMMIT",
            f"OPTIMIZE {one}",
        ]
        db.sql(draw.choices(statements, [3, 3, 3, 2, 1, 1])[0])
    for version, held in seen.items():
        try:
            assert follow(db, held, version) == rows(db, "SELECT id, name FROM prod")
        except ProgrammingError as error:
            assert "was another table" in str(error)
    assert db.check() == []
