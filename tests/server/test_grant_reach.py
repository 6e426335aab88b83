"""A grant of SELECT covers only the versions from its own time on, however they are read."""

from contextlib import closing

import pytest
from server_process import Account

from skipstone import AccessError


@pytest.fixture(scope="module")
def account(server):
    with closing(Account(server, "ann")) as account:
        account.owner.sql("CREATE SCHEMA hers; GRANT CREATE ON SCHEMA hers TO ann")
        account.ann = account.connect("ann")
        yield account


@pytest.fixture
def owner(account):
    account.owner.sql("CREATE TABLE t WITH (write_only = true) AS SELECT 1 AS id, 'secret' AS ssn")
    yield account.owner
    account.owner.sql("""DROP TABLE t; DROP ROLE IF EXISTS a; DROP ROLE IF EXISTS b;
                         REVOKE SELECT ON SCHEMA main FROM ann;
                         REVOKE SELECT ON ACCOUNT FROM ann""")


@pytest.fixture
def ann(account):
    return account.ann


def write(owner):
    """Change the table, and return that version. The server's maintenance may commit others."""
    owner.sql("UPDATE t SET ssn = 'x'")
    return next(line[0] for line in owner.sql("SHOW HISTORY FOR t") if line[2] == "UPDATE")


def assert_reach(user, version):
    assert user.sql(f"FROM t AT (VERSION => {version})").fetchall()
    with pytest.raises(AccessError, match="granted at version"):
        user.sql(f"FROM t AT (VERSION => {version - 1})")


@pytest.mark.parametrize(
    "mask",
    [
        "UPDATE t SET ssn = 'x'",
        "CREATE OR REPLACE TABLE t AS SELECT id, 'x' AS ssn FROM t",
        "CREATE OR REPLACE TABLE s AS SELECT 1 id, 'x' ssn; CREATE OR REPLACE TABLE t CLONE s",
    ],
)
def test_no_version_before_the_grant_can_be_read(account, owner, ann, mask):
    before, time, *_ = owner.sql("SHOW HISTORY FOR t").fetchone()
    owner.sql(f"{mask}; GRANT SELECT ON t TO ann")
    granted = owner.version
    for sql in (
        f"FROM t AT (VERSION => {before})",
        f"FROM t AT (TIMESTAMP => '{time}')",
        f"FROM changes('t', {before})",
        f"FROM changes('t', 0, {before})",
        f"CREATE TABLE hers.old CLONE t AT (VERSION => {before})",
        f"CREATE TEMP TABLE c AS FROM t AT (VERSION => {before})",
        f"EXPLAIN FROM t AT (VERSION => {before})",
        f"RESTORE t TO VERSION {before}",
    ):
        with pytest.raises(AccessError):
            ann.sql(sql)
    ann.sql("CREATE OR REPLACE TABLE hers.c CLONE t")
    for source in ("changes('t', 0)", "changes('hers.c', 0)", f"t AT (VERSION => {granted})"):
        assert ann.sql(f"SELECT ssn FROM {source}").fetchall() == [("x",)]
    owner.sql("DELETE FROM t")
    assert ann.sql(f"FROM changes('t', {granted})").fetchall() == [(1, "x", "delete")]
    assert owner.sql(f"SELECT ssn FROM t AT (VERSION => {before})").fetchall() == [("secret",)]


@pytest.mark.parametrize("on", ["t", "SCHEMA main", "ACCOUNT", "ALL TABLES IN SCHEMA main"])
def test_granting_again_keeps_the_reach_and_revoking_ends_it(owner, ann, on):
    first, grant = write(owner), f"GRANT SELECT ON {on} TO ann"
    owner.sql(grant)
    second = write(owner)
    owner.sql(grant)
    assert_reach(ann, first)
    owner.sql(f"REVOKE SELECT ON {on} FROM ann; {grant}")
    assert_reach(ann, second)


def test_a_chain_of_roles_reaches_from_its_latest_grant_and_the_best_chain_counts(owner, ann):
    owner.sql("CREATE ROLE a; CREATE ROLE b; GRANT SELECT ON t TO b; GRANT a TO ann")
    versions = []
    for grant in ("b TO a", "b TO ann", "SELECT ON t TO a", "SELECT ON t TO ann"):
        versions.append(write(owner))
        owner.sql(f"GRANT {grant}")
    for version, revoke in zip(versions, ("b FROM a", "b FROM ann", "a FROM ann"), strict=False):
        assert_reach(ann, version)
        owner.sql(f"REVOKE {revoke}")
    assert_reach(ann, versions[-1])


def test_admins_and_owners_reach_all(owner, ann):
    version = owner.version
    write(owner)
    owner.sql("GRANT admin TO ann")
    assert ann.sql(f"FROM t AT (VERSION => {version})").fetchall()
    ann.sql("CREATE OR REPLACE TABLE t AS FROM t")
    owner.sql("REVOKE admin FROM ann")
    assert ann.sql(f"FROM t AT (VERSION => {version})").fetchall()


def test_a_transaction_is_no_way_to_the_past(owner, ann):
    owner.sql("GRANT SELECT ON t TO ann")
    ann.sql("CREATE VIEW hers.v AS FROM main.t")
    for sql in ("FROM t", "FROM hers.v", "CREATE TABLE hers.early CLONE t"):
        owner.sql("REVOKE SELECT ON t FROM ann")
        ann.sql("BEGIN")
        write(owner)
        owner.sql("GRANT SELECT ON t TO ann")
        with pytest.raises(AccessError, match="creator" if "hers.v" in sql else "Begin another"):
            ann.sql(sql)
        ann.sql(f"ROLLBACK; {sql}")


def test_a_dropped_column_stays_hidden_whatever_takes_its_place(owner, ann):
    owner.sql("GRANT SELECT ON t TO ann")
    past = f"FROM t AT (VERSION => {owner.version})"
    swap = "DROP TABLE IF EXISTS s; CREATE TABLE s AS SELECT {}; CREATE OR REPLACE TABLE t CLONE s"
    owner.sql(swap.format("'x' AS ssn, 1 AS id"))
    assert ann.sql(past).fetchall() == [(1, "secret")]
    for change in (
        "ALTER TABLE t DROP ssn; ALTER TABLE t ADD ssn TEXT",
        swap.format("1 AS id, 'x' AS other, 'x' AS ssn"),
        swap.format("1 AS id, 'x' AS ssn"),
    ):
        owner.sql(change)
        with pytest.raises(AccessError, match="column that was dropped"):
            ann.sql(past)


def test_no_report_has_a_deleted_value(owner, ann):
    owner.sql("""
        CREATE OR REPLACE TABLE t PARTITIONED BY (ssn) WITH (write_only = true)
            AS FROM t UNION ALL SELECT 2, 'x';
        CREATE INDEX i ON TABLE t (ssn) AS 'COMPACT' IN TABLE keys;
        DELETE FROM t WHERE id = 1; GRANT SELECT ON t TO ann""")
    assert "secret" in str(owner.sql("SHOW FILES FROM t").fetchall())
    for sql in ("SHOW FILES FROM t", "SHOW PARTITIONS t", "FROM keys", "EXPLAIN ANALYZE FROM t"):
        assert "secret" not in str(ann.sql(sql).fetchall())


@pytest.mark.parametrize("verb", ["EXPLAIN", "EXPLAIN ANALYZE"])
def test_no_plan_has_the_bound_of_a_deleted_row(owner, ann, verb):
    owner.sql("""CREATE OR REPLACE TABLE t AS SELECT i id, if(i, i, -987654) n FROM range(9) r(i);
                 DELETE FROM t WHERE id = 0; GRANT SELECT ON t TO ann""")
    sql = f"{verb} FROM t JOIN (SELECT id - 1000000 n FROM t UNION ALL SELECT id FROM t) USING (n)"
    assert "987654" in owner.sql(sql).fetchall()[1][1]
    plan = ann.sql(sql).fetchall()[1][1]
    assert "987654" not in plan and "? rows" not in plan
