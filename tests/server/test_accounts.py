"""The lake's owner manages accounts, users and roles, and accounts are kept apart."""

import shutil
import sqlite3
from contextlib import closing

import pytest
from click.testing import CliRunner

import skipstone
from skipstone import AccessError, CorruptionError, NotSupportedError, ProgrammingError
from skipstone.cli.main import main
from skipstone.store.crypto.root_keys import write_key_file


def rows(db, sql):
    return db.sql(sql).fetchall()


def test_accounts_share_nothing(db, lake):
    script = """CREATE SCHEMA s{0}; CREATE TABLE t AS SELECT {0} AS n; CREATE ROLE r{0};
                CREATE WAREHOUSE w{0}; SELECT n AS of{0} FROM t"""
    db.sql(script.format(1) + "; CREATE TEMP TABLE mine AS SELECT 1; INSERT INTO t VALUES (1)")
    db.sql("CREATE ACCOUNT Other; USE ACCOUNT other;" + script.format(2))
    assert rows(db, "FROM t") == [(2,)] and db.version == 2
    assert rows(db, "SHOW TABLES") == [("t",)]
    assert rows(db, "SHOW ACCOUNTS") == [("default", False), ("Other", True)]
    for shown in ("DATABASES", "ROLES", "WAREHOUSES", "QUERIES", "HISTORY"):
        firsts = [str(value) for row in rows(db, f"SHOW {shown}") for value in row[:4:3]]
        assert not {"s1", "r1", "w1", "SELECT n AS of1 FROM t"} & {*firsts}
    db.sql("VACUUM RETAIN 0 SECONDS; USE ACCOUNT default; VACUUM RETAIN 0 SECONDS")
    assert rows(db, "FROM t") == [(1,), (1,)]
    with skipstone.connect(lake, account="other", read_only=True) as other:
        assert rows(other, "FROM t") == [(2,)] and other.check() == []


@pytest.mark.parametrize("catalog", ["sqlite", "postgres"])
def test_accounts_in_s3_with_keys(s3_lake, root_key, tmp_path, request, catalog):
    options = (
        {"catalog": request.getfixturevalue("postgres").new_url()} if catalog == "postgres" else {}
    )
    write_key_file(tmp_path / "new")
    with s3_lake.connect(key=root_key, **options) as db:
        db.sql("CREATE ACCOUNT a; USE ACCOUNT a; CREATE TABLE t AS SELECT 'the secret' AS s")
        keys = {row[2] for row in rows(db, "ROTATE KEYS; REKEY; SHOW KEYS")}
        with pytest.raises(ProgrammingError, match="whole lake's"):
            db.sql(f"ROTATE ROOT KEY TO 'file:{tmp_path / 'new'}'")
        db.sql(f"USE ACCOUNT default; ROTATE ROOT KEY TO 'file:{tmp_path / 'new'}'")
        assert keys.isdisjoint(row[2] for row in rows(db, "SHOW KEYS"))
        assert rows(db, "USE ACCOUNT a; FROM t") == [("the secret",)]
    assert not any(b"the secret" in s3_lake.get(key) for key in s3_lake.objects())
    with pytest.raises(AccessError, match="root key"):
        s3_lake.connect(key=root_key, account="a", **options)
    with s3_lake.connect(key=f"file:{tmp_path / 'new'}", account="a", **options) as db:
        assert rows(db, "FROM t") == [("the secret",)]
        db.sql("USE ACCOUNT default; DROP ACCOUNT a CASCADE")
    assert s3_lake.objects() == ["lake/skipstone.json"]
    assert not list(tmp_path.glob("catalog-*"))


def test_check_covers_every_account_and_a_lost_one_is_not_made_anew(db, lake):
    db.sql("CREATE ACCOUNT a; USE ACCOUNT a; CREATE TABLE t AS FROM range(9)")
    next(lake.glob("accounts/*/data/*/*.parquet")).unlink()
    result = CliRunner().invoke(main, ["check", str(lake)])
    assert result.exit_code == 1 and 'In account "a"' in result.stdout
    shutil.rmtree(lake / "accounts")
    with pytest.raises(CorruptionError, match="missing"):
        skipstone.connect(lake, account="a")


def test_usage_is_by_account(db):
    db.sql(
        "CREATE ACCOUNT a; USE ACCOUNT a; CREATE TABLE t AS SELECT hash(range) h FROM range(99999)"
    )
    scanned = db.sql("SET query_history = false; SELECT sum(h) FROM t").scans[0].bytes_read
    [own] = db.sql("SHOW USAGE").to_arrow_table().to_pylist()
    assert own["compute_seconds"] > 0 and own["bytes_scanned"] == scanned
    assert own["bytes_stored"] == rows(db, "SHOW FILES FROM t")[0][5]
    both = [(row[0], *row[4:]) for row in rows(db, "USE ACCOUNT default; SHOW USAGE")]
    assert both == [("default", 0, 0), ("a", scanned, own["bytes_stored"])]


def test_users_roles_and_grants(db, lake):
    db.sql("""CREATE TABLE t (i INT); CREATE VIEW v AS FROM t; CREATE WAREHOUSE w; CREATE ACCOUNT a;
              CREATE USER ann PASSWORD 'tea for two'; CREATE USER bo WITH PASSWORD 'x' IN ACCOUNT a;
              CREATE ROLE inner_role; CREATE ROLE outer_role; GRANT inner_role TO ROLE outer_role;
              GRANT ROLE outer_role TO inner_role, USER ann; GRANT USAGE ON WAREHOUSE w TO ann;
              GRANT ALL ON ALL TABLES IN SCHEMA main TO inner_role; ALTER TABLE t RENAME TO u;
              REVOKE UPDATE, DELETE ON u FROM inner_role; GRANT CREATE ON SCHEMA default TO ann""")
    assert rows(db, "SHOW USERS") == [("ann", "outer_role, inner_role")]
    assert [row[::2] for row in rows(db, "SHOW GRANTS TO ann") if row[2] != "ROLE"] == [
        ("ann", "CREATE", "main"), ("ann", "USAGE", "w"), ("inner_role", "INSERT", "main.u"),
        ("inner_role", "SELECT", "main.u"), ("inner_role", "SELECT", "main.v"),
    ]  # fmt: skip
    with closing(sqlite3.connect(lake / "skipstone.db")) as catalog:
        dump = "".join(catalog.iterdump())
    assert "$argon2id$" in dump and "tea for two" not in dump
    db.sql("DROP ROLE outer_role; DROP ROLE IF EXISTS outer_role")
    assert rows(db, "SHOW USERS") == [("ann", "")]
    assert rows(db, "USE ACCOUNT a; SHOW USERS") == [("bo", "")]


def test_what_is_refused(db):
    db.sql("""CREATE TABLE t (i INT); CREATE VIEW v AS FROM t; CREATE ROLE r; CREATE ROLE twin;
              CREATE USER twin PASSWORD 'x'; CREATE ACCOUNT a; CREATE ACCOUNT IF NOT EXISTS A;
              USE ACCOUNT a; CREATE SCHEMA s; USE ACCOUNT default""")
    for sql, message in {
        "CREATE ACCOUNT A": "already exists",
        "CREATE ACCOUNT default": "already exists",
        'CREATE ACCOUNT "a/b"': 'no "/"',
        "USE ACCOUNT defualt": 'Did you mean "default"',
        "DROP ACCOUNT default": "Neither the default",
        "DROP ACCOUNT a": "CASCADE deletes",
        "CREATE USER u": "expected PASSWORD",
        "CREATE USER u PASSWORD ''": "from 1 to",
        "CREATE ROLE admin": "already exists",
        "DROP ROLE admin": "cannot be dropped",
        "GRANT SELECT ON nothing TO r": "does not exist",
        "GRANT SELECT ON t TO nobody": "does not exist",
        "GRANT SELECT ON t TO twin": "USER or ROLE",
        "GRANT INSERT ON v TO r": "no privilege INSERT",
        "GRANT SELEC ON t TO r": "one of SELECT",
        "GRANT SELECT (i) ON t TO r": "all columns",
        "GRANT SELECT ON t TO r WITH GRANT OPTION": "Only the role admin",
        "BEGIN; GRANT SELECT ON t TO r": "inside a transaction",
        "BEGIN; USE ACCOUNT a": "transaction is open",
    }.items():
        with pytest.raises((ProgrammingError, NotSupportedError), match=message):
            db.sql(sql)
        db.rollback()
    assert rows(db, "SHOW GRANTS") == []
