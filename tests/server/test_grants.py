"""A grant allows just its own privilege, and a view reveals only its own rows."""

from contextlib import closing

import pytest
from server_process import PASSWORD, Account
from work_as_time import time_by_work

from skipstone import AccessError, ProgrammingError

PEOPLE = """
    CREATE TABLE people AS SELECT i AS id, i % 3 AS team, 'secret ' || i AS pay FROM range(9) r(i);
    CREATE TABLE teams AS SELECT 1 AS team;
"""


@pytest.fixture
def account(server):
    with closing(Account(server, "ann")) as account:
        account.owner.sql(PEOPLE)
        yield account


def rows(db, sql):
    return sorted(db.sql(sql).fetchall())


def test_each_privilege_allows_its_own_until_it_is_revoked(account):
    ann, owner = account.connect("ann"), account.owner
    statements = {
        "SELECT": "FROM people",
        "INSERT": "INSERT INTO people VALUES (9, 0, '')",
        "UPDATE": "UPDATE people SET pay = '' WHERE id = 9",
        "DELETE": "DELETE FROM people WHERE id = 9",
    }
    owner.sql("CREATE ROLE staff; GRANT staff TO ann")
    for privilege, sql in statements.items():
        with pytest.raises(AccessError):
            ann.sql(sql)
        owner.sql(f"GRANT {privilege} ON people TO staff")
        assert ann.sql(sql).fetchall()
    merge = "MERGE INTO people USING (SELECT 1 id) USING (id) WHEN MATCHED THEN "
    owner.sql("REVOKE DELETE ON people FROM staff; CREATE TABLE copy CLONE people")
    assert ann.sql(merge + "UPDATE SET team = 1").rowcount == 1
    for sql in (merge + "DELETE", "INSERT OVERWRITE TABLE people FROM people", "FROM copy"):
        with pytest.raises(AccessError):
            ann.sql(sql)
    owner.sql("ALTER TABLE people RENAME TO folk; CREATE TABLE people AS SELECT 1")
    assert len(rows(ann, "BEGIN; FROM folk AT (VERSION => 1)")) == 9
    owner.sql("REVOKE staff FROM ann")
    with pytest.raises(AccessError):
        ann.sql("FROM folk")


def test_a_user_owns_what_she_creates(account):
    ann = account.connect("ann")
    account.owner.sql("GRANT CREATE ON ACCOUNT TO ann; GRANT SELECT ON people TO ann")
    with ann.transaction():
        ann.sql("CREATE SCHEMA s; USE s; CREATE TABLE t CLONE people; DELETE FROM t WHERE id > 0")
        ann.write("frames", [{"a": 1}])
    ann.sql("""CREATE INDEX i ON t (pay); CREATE MATERIALIZED VIEW m AS SELECT count(*) FROM t;
               REFRESH MATERIALIZED VIEW m; DROP MATERIALIZED VIEW m; ALTER TABLE t ADD c INT;
               OPTIMIZE t; DROP TABLE frames; UNDROP TABLE frames; DROP INDEX i""")
    ann.sql("CREATE OR REPLACE TABLE s.t AS SELECT 5")
    assert rows(ann, "FROM t, frames") == [(5, 1)]
    ann.sql("USE main; DROP SCHEMA s CASCADE")
    with pytest.raises(AccessError, match="admin"):
        ann.sql("GRANT SELECT ON people TO ann")


def test_a_grant_on_a_schema_holds_for_later_tables(account):
    ann = account.connect("ann")
    account.owner.sql("CREATE SCHEMA s; GRANT SELECT ON SCHEMA s TO ann")
    assert rows(ann, "SHOW DATABASES") == [("default",), ("s",)]
    account.owner.sql("CREATE TABLE s.people AS SELECT 1; CREATE VIEW s.v AS FROM s.people")
    assert rows(ann, "SUMMARIZE s.v") and rows(ann, "USE s; FROM people") == [(1,)]


@pytest.mark.parametrize("kind", ["VIEW", "MATERIALIZED VIEW"])
def test_a_view_gives_its_rows_and_no_more(account, kind):
    ann, owner = account.connect("ann"), account.owner
    owner.sql(f"""CREATE {kind} v AS FROM people SEMI JOIN teams USING (team) WHERE pay LIKE 's%';
                  GRANT SELECT ON v TO ann;
                  CREATE SCHEMA hers; GRANT CREATE ON SCHEMA hers TO ann""")
    assert rows(ann, "SELECT id FROM v") == [(1,), (4,), (7,)]
    owner.sql("DELETE FROM people WHERE id = 7")
    result = ann.sql("SELECT v.id, (SELECT count(*) FROM main.v) FROM v WHERE id > ?", [1])
    assert result.fetchall() == [(4, 2)] and result.scans == []
    assert [row[0] for row in rows(ann, "DESCRIBE v")] == ["id", "pay", "team"]
    assert "teams" not in str(rows(ann, "FROM information_schema.views"))
    ann.sql("""USE hers; CREATE TABLE teams AS SELECT 0 AS team; CREATE VIEW over_it AS FROM v;
               CREATE TEMP TABLE teams AS SELECT 2 AS team""")
    for source in ("v", "over_it"):
        probe = "CAST(if(team = 1, '1', pay) AS INT) = 1 AND if(id = 0, error(pay), true)"
        assert rows(
            ann, f"WITH teams AS (SELECT 0 team) SELECT id FROM {source} WHERE {probe}"
        ) == [(1,), (4,)]
    for sql in (
        "EXPLAIN FROM v",
        "SUMMARIZE v",
        "CREATE MATERIALIZED VIEW m AS FROM v",
        "DROP VIEW v",
    ):
        with pytest.raises(AccessError):
            ann.sql(sql)


def test_an_admins_view_lends_no_privileges_to_a_users_view_in_it(account):
    ann = account.connect("ann")
    account.owner.sql("CREATE SCHEMA hers; GRANT CREATE ON ACCOUNT TO ann")
    ann.sql("USE hers; CREATE TABLE people AS SELECT 'hers' AS pay; CREATE VIEW v AS FROM people")
    account.owner.sql("CREATE VIEW report AS FROM hers.v, teams; GRANT SELECT ON report TO ann")
    assert rows(ann, "FROM report") == [("hers", 1)]
    for sql in ("CREATE VIEW main.v AS FROM people", "DROP TABLE people; FROM report"):
        with pytest.raises(AccessError):
            ann.sql(sql)


def test_a_view_stops_working_when_its_creator_loses_privileges(account):
    ann = account.connect("ann")
    account.owner.sql("GRANT CREATE ON SCHEMA main TO ann; GRANT SELECT ON people TO ann")
    ann.sql("CREATE VIEW v AS FROM people; CREATE MATERIALIZED VIEW m AS FROM people ORDER BY 1")
    account.owner.sql("REVOKE SELECT ON people FROM ann; INSERT INTO people FROM people")
    for sql in ("FROM v", "FROM m", "REFRESH MATERIALIZED VIEW m", "SHOW FILES FROM m"):
        with pytest.raises((AccessError, ProgrammingError)):
            ann.sql(sql)
    assert rows(ann, "DROP VIEW v; DROP MATERIALIZED VIEW m; SHOW TABLES") == []


def test_a_materialized_view_serves_those_who_may_read_its_tables(account):
    ann, query = account.connect("ann"), "SELECT team, count(*) FROM people GROUP BY team"
    account.owner.sql(f"CREATE MATERIALIZED VIEW m AS {query}; GRANT SELECT ON people TO ann")
    result = ann.sql(f"SET use_indexes = 'always'; {query}")
    assert sorted(result) == [(0, 3), (1, 3), (2, 3)] and result.scans[0].source == "m"
    assert rows(ann, "SHOW TABLES") == [("people",)]
    ann.sql("CREATE TEMP TABLE t AS FROM people")
    account.owner.sql("GRANT INSERT ON people TO ann")
    ann.sql("INSERT INTO people SELECT i, 0, '' FROM range(9000) r(i)")
    assert rows(ann, query)[0] == (0, 9003)


def test_an_external_table_that_the_owner_has_made(account, tmp_path):
    (tmp_path / "files").mkdir()
    account.owner.sql(f"""COPY people TO '{tmp_path}/files/a.parquet';
                          CREATE EXTERNAL TABLE e FROM '{tmp_path}/files';
                          GRANT SELECT ON e TO ann""")
    assert rows(account.connect("ann"), "SELECT pay FROM e WHERE id = 3") == [("secret 3",)]


def test_a_new_password_or_a_drop_ends_the_logins(account):
    ann, boss = account.connect("ann"), account.connect()
    ann.sql("ALTER USER ann PASSWORD 'another'")
    with pytest.raises(AccessError, match="wrong"):
        ann.sql("SELECT 1")
    ann = account.connect("ann", password="another")
    boss.sql(f"DROP USER ann; CREATE USER ann PASSWORD '{PASSWORD}'")
    with pytest.raises(AccessError, match="wrong"):
        ann.sql("SELECT 1")


def test_no_user_changes_what_the_view_of_another_reads(account):
    ann, owner = account.connect("ann"), account.owner
    owner.sql("""
        CREATE SCHEMA open; GRANT CREATE ON ACCOUNT TO ann;
        CREATE VIEW open.ours AS SELECT id FROM people WHERE team IN (FROM teams);
        GRANT SELECT ON open.ours TO ann""")
    ann.sql("CREATE TABLE open.mine AS SELECT 2 AS team; CREATE TABLE team AS SELECT 0")
    for sql in ("CREATE VIEW open.Teams AS SELECT 2", "ALTER TABLE open.mine RENAME TO teams"):
        with pytest.raises(AccessError, match="a view of another reads"):
            ann.sql(sql)
    assert rows(ann, "FROM open.ours") == [(1,), (4,), (7,)]
    owner.sql("DROP TABLE teams; CREATE VIEW over_hers AS FROM open.mine")
    with pytest.raises(AccessError, match="a view of another reads"):
        ann.write("teams", [{"team": 2}])
    ann.sql("DROP TABLE open.mine; CREATE TABLE open.mine AS SELECT 5")
    assert rows(owner, "FROM over_hers") == [(5,)]
    with pytest.raises(AccessError, match="server's files"):
        ann.sql('CREATE TABLE "a.csv" (i INT); CREATE VIEW planted AS FROM "a.csv"')


def test_no_time_zone_changes_the_rows_of_a_definer_rights_view(account):
    ann = account.connect("ann")
    account.owner.sql("""
        CREATE TABLE events AS SELECT 1 AS id, TIMESTAMPTZ '2020-01-02 00:00' AS at_;
        CREATE VIEW early AS SELECT id FROM events WHERE at_ < '2020-01-02';
        CREATE VIEW ids AS SELECT id FROM events; GRANT SELECT ON early, ids TO ann""")
    assert rows(ann, "FROM early") == []
    assert rows(ann, "SET TimeZone = 'Pacific/Niue'; FROM ids") == [(1,)]
    with pytest.raises(AccessError, match="RESET TimeZone"):
        ann.sql("FROM early")
    assert rows(ann, "RESET TimeZone; FROM early") == []


def test_what_others_put_in_the_place_or_schema_of_a_user_is_theirs(account):
    ann, owner = account.connect("ann"), account.owner
    owner.sql("GRANT CREATE ON ACCOUNT TO ann")
    ann.sql("CREATE SCHEMA hers; CREATE TABLE hers.report (i INT)")
    owned = {row[-1] for row in rows(ann, "SHOW GRANTS") if row[2] == "OWNER"}
    assert owned == {"hers", "hers.report"}
    owner.sql("CREATE OR REPLACE TABLE hers.report AS FROM people")
    for sql in ("FROM hers.report", "DROP SCHEMA hers CASCADE"):
        with pytest.raises(AccessError):
            ann.sql(sql)


def test_ordinary_names_are_not_taken_for_forbidden_ones(account):
    ann = account.connect("ann")
    account.owner.sql("GRANT CREATE ON ACCOUNT TO ann; GRANT INSERT ON teams TO ann")
    ann.sql("""
        CREATE TABLE main.stats (teams INT, home_directory TEXT); CREATE INDEX i ON stats (teams);
        INSERT INTO stats (teams) VALUES (1); CREATE VIEW v AS SELECT teams FROM stats""")
    assert rows(ann, "WITH query (a) AS (FROM v) FROM query") == [(1,)]
    chained = "SELECT (view).stats() FROM (SELECT 1 AS view)"
    for sql in ("SHOW temp_directory", "FROM (SHOW 'allowed_directories')", chained):
        with pytest.raises(AccessError):
            ann.sql(sql)
    for sql in ("SELECT people.id FROM typo people", "SELECT typo(1) AS people"):
        with pytest.raises(ProgrammingError, match="typo"):
            ann.sql(sql)


def test_a_dropped_column_is_not_read_in_the_past(account):
    ann, owner = account.connect("ann"), account.owner
    before = owner.version
    owner.sql("ALTER TABLE people DROP pay; GRANT SELECT, CREATE ON SCHEMA main TO ann")
    then = f"people AT (VERSION => {before})"
    for sql in (
        f"FROM {then}",
        f"FROM changes('people', 0, {before})",
        f"CREATE TABLE c CLONE {then}",
    ):
        with pytest.raises(AccessError, match="a column that was dropped"):
            ann.sql(sql)
    assert len(rows(ann, f"FROM people AT (VERSION => {before + 1})")) == 9
    assert "pay" in account.connect("boss").sql(f"FROM {then}").columns


def test_a_view_of_the_advisors_does_not_keep_a_user_from_dropping_a_schema(account, monkeypatch):
    time_by_work(monkeypatch)
    ann, owner = account.connect("ann"), account.owner
    owner.sql("GRANT CREATE ON ACCOUNT TO ann")
    ann.sql("CREATE SCHEMA s; CREATE TABLE s.t AS SELECT i % 9 AS k, i FROM range(50000) r(i)")
    owner.sql("SELECT k, sum(i) FROM s.t GROUP BY k; ADVISE APPLY")
    assert len(rows(owner, "SHOW MATERIALIZED VIEWS")) == 1
    ann.sql("DROP SCHEMA s CASCADE")
    assert rows(owner, "SHOW MATERIALIZED VIEWS") == []


def test_sequences_types_and_macros_are_under_grants(account):
    ann, owner = account.connect("ann"), account.owner
    owner.sql("""CREATE SEQUENCE s; CREATE TYPE e AS ENUM ('a'); CREATE MACRO twice(x) AS x * 2;
        CREATE MACRO pays() AS TABLE SELECT pay FROM people; CREATE VIEW v AS SELECT twice(2) AS n;
        CREATE MACRO peek(path VARCHAR) AS TABLE SELECT current_setting('threads');
        CREATE TABLE t (id INT DEFAULT nextval('s'), n INT UNIQUE);
        GRANT SELECT, INSERT ON t TO ann; GRANT SELECT ON v TO ann;
        CREATE SCHEMA own; GRANT CREATE ON SCHEMA own TO ann""")
    assert rows(ann, "INSERT INTO t (n) VALUES (1) RETURNING id") == [(1,)]
    assert rows(ann, "FROM v") == [(4,)]
    for sql in ("CREATE TABLE own.c LIKE t", "CREATE VIEW own.v AS SELECT setval('main.s', 9)"):
        with pytest.raises(AccessError, match="USAGE"):
            ann.sql(sql)
    for name, sql in {
        "SEQUENCE s": "SELECT nextval('s')",
        "TYPE e": "SELECT 'a'::e",
        "MACRO twice": "PREPARE p AS SELECT twice(1); EXECUTE p",
    }.items():
        with pytest.raises(ProgrammingError, match="not exist"):
            rows(ann, sql)
        owner.sql(f"GRANT USAGE ON {name} TO ann")
        assert rows(ann, sql)
    owner.sql("GRANT USAGE ON MACRO pays, peek TO ann")
    for sql in (
        "FROM pays()",
        "FROM peek('temp_directory')",
        "FROM (SHOW QUERIES)",
        "SHOW CREATE VIEW v; SHOW CREATE TABLE people",
        "PREPARE d AS DELETE FROM t; EXECUTE d",
        "FROM t INSERT INTO teams SELECT n",
        "CREATE MACRO own.m() AS 1",
        "CREATE SEQUENCE q",
        "DROP SEQUENCE s CASCADE",
        "COMMENT ON TABLE t IS 'mine'",
        "CREATE TABLE own.c (n INT REFERENCES main.t (n))",
        "CREATE TABLE own.c LIKE people",
        "CREATE TABLE own.mine (id SERIAL); ALTER TABLE own.mine SWAP WITH t",
    ):
        with pytest.raises((AccessError, ProgrammingError), match=r"needs|cannot|not exist"):
            rows(ann, sql)
    assert rows(ann, "INSERT INTO own.mine DEFAULT VALUES RETURNING id") == [(1,)]
