"""Every way in refuses a user who lacks the grant, and the admin of another account."""

import random
import re
from contextlib import closing
from types import SimpleNamespace

import duckdb
import psycopg
import pytest
from adbc_driver_manager import dbapi
from server_process import Account

from skipstone import AccessError, Error, ProgrammingError

SECRET = "swordfish"
LAKE = f"""
    CREATE TABLE vault (id INT PRIMARY KEY, word TEXT) PARTITIONED BY (id);
    INSERT INTO vault VALUES (1, '{SECRET}'), (2, 'b'); CHECKPOINT;
    CREATE INDEX by_word ON vault (word);
    CREATE INDEX hives ON TABLE vault (word) AS 'compact' IN TABLE vault_index;
    CREATE INDEX totals ON TABLE vault (word) AS 'aggregate' IN TABLE vault_totals;
    CREATE VIEW vault_view AS FROM vault;
    CREATE MATERIALIZED VIEW vault_stored AS SELECT word, count(*) FROM vault GROUP BY ALL;
    CREATE TABLE vault_clone CLONE vault;
    CREATE TABLE vault_dropped CLONE vault; DROP TABLE vault_dropped;
    CREATE SCHEMA vault_schema; CREATE TABLE vault_schema.inside AS FROM vault;
    CREATE WAREHOUSE vault_house; CREATE ROLE vault_role;
    SELECT * FROM vault WHERE word = '{SECRET}';
    CREATE SCHEMA own; CREATE TABLE own.open (id INT, word TEXT);
    GRANT ALL ON SCHEMA own TO stranger, writer;
    GRANT INSERT, UPDATE, DELETE ON vault TO writer;
"""
READS = [
    "FROM vault",
    "SELECT count(*) FROM main.vault",
    "FROM own.open WHERE id IN (SELECT id FROM vault)",
    "WITH w AS (FROM vault) FROM w",
    "FROM vault_view",
    "FROM vault_stored",
    "SELECT word, count(*) FROM vault GROUP BY ALL",
    "FROM vault_index",
    "FROM vault_totals",
    "FROM vault_clone",
    "FROM vault_schema.inside",
    "FROM vault AT (VERSION => 2)",
    "FROM changes('vault', 0, 2)",
    "EXPLAIN FROM vault",
    "EXPLAIN ANALYZE FROM vault_view",
    "SUMMARIZE vault",
    "PIVOT vault ON word",
    "DESCRIBE vault_view",
    "SHOW FILES FROM vault",
    "SHOW LAYOUTS FROM vault",
    "SHOW PARTITIONS vault",
    "SHOW INDEX ON vault",
    "SHOW IDXPROPERTIES hives ON vault",
    "SHOW HISTORY FOR vault",
    "SHOW FILES FROM vault_stored",
    "SHOW CREATE TABLE vault",
    "DESCRIBE FORMATTED vault",
    "FROM (SHOW FILES FROM vault)",
    "CREATE TABLE own.copy AS FROM vault",
    "CREATE TABLE own.copy CLONE vault",
    "CREATE TABLE own.copy CLONE vault AT (VERSION => 2)",
    "CREATE TEMP TABLE copy AS FROM vault",
    "CREATE OR REPLACE TEMP VIEW seen AS FROM vault; FROM seen",
    "CREATE OR REPLACE VIEW own.seen AS FROM vault; FROM own.seen",
    "CREATE MATERIALIZED VIEW own.copy AS FROM vault",
    "CREATE MATERIALIZED VIEW own.copy AS FROM vault WITH NO DATA",
    "SET VARIABLE v = (SELECT max(word) FROM vault)",
    "INSERT INTO own.open FROM vault",
    "UPDATE own.open SET word = vault.word FROM vault",
    "MERGE INTO own.open USING vault ON true WHEN NOT MATCHED THEN INSERT",
    "INSERT INTO vault VALUES (1, 'x') ON CONFLICT DO UPDATE SET id = 1 RETURNING word",
    "UPDATE vault SET id = id RETURNING word",
    "DELETE FROM vault WHERE word LIKE 's%'",
]
CHANGES_OF_ROWS = [
    "INSERT INTO vault VALUES (3, 'c')",
    "INSERT OR REPLACE INTO vault VALUES (1, 'c')",
    "INSERT OVERWRITE TABLE vault VALUES (3, 'c')",
    "TRUNCATE vault",
]
OF_THE_CREATOR = [
    "ALTER TABLE vault RENAME TO mine",
    "ALTER TABLE vault DROP PARTITION (id = 1)",
    "DROP TABLE vault",
    "COMMENT ON TABLE vault IS 'mine'",
    "ALTER TABLE vault ADD UNIQUE (word)",
    "DROP VIEW vault_view",
    "DROP MATERIALIZED VIEW vault_stored",
    "DROP INDEX by_word ON vault",
    "DROP SCHEMA vault_schema CASCADE",
    "CREATE INDEX i ON vault (id)",
    "ALTER INDEX by_word ON vault REBUILD",
    "REFRESH MATERIALIZED VIEW vault_stored",
    "RESTORE TABLE vault TO VERSION 1",
    "UNDROP TABLE vault_dropped",
    "OPTIMIZE vault",
    "CACHE TABLE vault",
    "VACUUM vault RETAIN 0 SECONDS",
    "ADVISE vault",
    "GRANT SELECT ON vault TO stranger",
    "GRANT vault_role TO stranger",
    "USE WAREHOUSE vault_house",
    "ALTER WAREHOUSE vault_house SUSPEND",
]
WAYS_IN = READS + CHANGES_OF_ROWS + OF_THE_CREATOR
OF_AN_ADMIN = [
    "CREATE TABLE t (i INT)", "CREATE OR REPLACE TABLE vault (i INT)", "CREATE VIEW v AS SELECT 1",
    "CREATE SCHEMA s", "CREATE OR REPLACE TABLE own.open (i INT)", "CREATE WAREHOUSE w",
    "CREATE USER u PASSWORD 'x'", "ALTER USER boss PASSWORD 'x'", "DROP USER boss", "CREATE ROLE r",
    "GRANT admin TO stranger", "REVOKE admin FROM boss", "SHOW USERS", "SHOW GRANTS TO boss",
    "SHOW TUNING", "ALTER LAKE SET (auto_index = '2x')",
    "SHOW QUERIES", "SHOW USAGE", "SHOW KEYS", "CHECKPOINT", "OPTIMIZE", "VACUUM", "REKEY",
    "ROTATE KEYS",
]  # fmt: skip
OF_NO_REMOTE_USER = [
    "FROM '{outside}'",
    "FROM read_csv('{outside}')",
    "FROM read_text('/etc/passwd')",
    "FROM glob('/*')",
    "FROM '{file}'",
    "FROM '{folder}/*/*.parquet'",
    "FROM x: '{file}'",
    'FROM "{stem}".parquet',
    "DESCRIBE '{file}'",
    "PIVOT '{file}' ON word",
    "SUMMARIZE FROM ('{file}' JOIN range(1) ON true)",
    "FROM read_parquet('{file}')",
    "FROM system.main.\"READ_parquet\" /* */ ('{file}')",
    "FROM `read_blob`('{catalog}')",
    "CALL parquet_metadata('{file}')",
    "FROM read_parquet(?)",
    "FROM query('FROM read_' || 'parquet(''{file}'')')",
    "FROM query_table('{file}')",
    "FROM histogram('{file}', word)",
    "SELECT json_serialize_plan('FROM t')",
    "FROM 'http://127.0.0.1:9/a.parquet'",
    "FROM read_csv('s3://bucket/a.csv')",
    "CREATE VIEW own.v AS FROM '{file}'",
    'CREATE TEMP VIEW v AS FROM "{stem}".parquet',
    "CREATE TEMP TABLE t AS FROM '{file}'",
    "CREATE TABLE own.t (s TEXT DEFAULT current_setting('temp_directory'))",
    "CREATE TEMP MACRO parquet_scan(path) AS TABLE SELECT 1",
    "ATTACH '{catalog}'",
    "INSERT OVERWRITE DIRECTORY '{folder}' SELECT 1",
    "COPY own.open FROM '{outside}'",
    "COPY (SELECT 1) TO '{folder}/new.csv'",
    "LOAD DATA LOCAL INPATH '{outside}' INTO TABLE own.open",
    "CREATE EXTERNAL TABLE own.e FROM '{folder}'",
    "CREATE INDEX i ON TABLE own.open (id) AS 'compact' LOCATION '{folder}'",
    "PUBLISH TABLE own.open AS ICEBERG",
    "SET enable_external_access = true",
    "SET memory_limit = '1TB'",
    "PRAGMA threads = 99",
    "RESET lock_configuration",
    "SHOW allowed_directories",
    "FROM duckdb_settings()",
    "FROM pg_catalog.pg_settings",
    "FROM duckdb_views()",
    "SUMMARIZE FROM own.open, information_schema.views",
    "SELECT current_query()",
    "CALL enable_logging(storage_path = '{folder}')",
    "SELECT sleep_ms(100000)",
    "USE ACCOUNT default",
    "CREATE ACCOUNT mine",
    "DROP ACCOUNT {account} CASCADE",
    "CREATE USER u PASSWORD 'x' IN ACCOUNT default",
    "ROTATE ROOT KEY TO 'file:{outside}'",
]
NEVER_SUPPORTED = [
    "INSTALL httpfs",
    "LOAD httpfs",
    "DROP MACRO TABLE parquet_scan",
    "EXPORT DATABASE '{folder}'",
]
LISTINGS = [
    "SHOW TABLES", "SHOW ALL TABLES", "SHOW DATABASES", "SHOW INDEXES", "SHOW LAYOUTS",
    "SHOW MATERIALIZED VIEWS", "SHOW HISTORY", "SHOW WAREHOUSES", "SHOW GRANTS", "SHOW ACCOUNTS",
    "FROM information_schema.columns", "FROM information_schema.views",
    "FROM information_schema.schemata", "FROM pg_catalog.pg_class",
]  # fmt: skip


@pytest.fixture(scope="module")
def world(server, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside") / "rows.csv"
    outside.write_text(f"id,word\n1,{SECRET}\n")
    with closing(Account(server, "stranger", "writer")) as own, closing(Account(server)) as other:
        other.owner.sql("CREATE SCHEMA own; CREATE TABLE own.open (id INT, word TEXT)")
        foreigner = other.connect()
        before = {sql: refusal(foreigner, sql, ProgrammingError) for sql in WAYS_IN}
        own.owner.sql(LAKE)
        file = own.owner.sql("SHOW FILES FROM vault").fetchone()[3]
        folder = file.rsplit("/", 2)[0]
        names = {"file": file, "stem": file.removesuffix(".parquet"), "folder": folder}
        names |= {"catalog": f"{folder}/../skipstone.db", "outside": outside, "account": own.name}
        users = {name: own.connect(name) for name in ("stranger", "writer", "boss")}
        users["foreigner"] = foreigner
        yield SimpleNamespace(own=own, other=other, before=before, names=names, **users)
        assert own.owner.sql("FROM vault ORDER BY id").fetchall() == [(1, SECRET), (2, "b")]


def refusal(db, sql, kind):
    with pytest.raises(kind) as caught:
        db.sql(sql).fetchall()
    assert SECRET not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("sql", WAYS_IN)
def test_without_the_grant_and_from_another_account(world, sql):
    assert "needs" in refusal(world.stranger, sql, AccessError)
    if sql not in CHANGES_OF_ROWS:
        refusal(world.writer, sql, AccessError)
    # Word for word what it was told when no account had these names.
    assert refusal(world.foreigner, sql, ProgrammingError) == world.before[sql]


@pytest.mark.parametrize("sql", READS)
def test_the_reads_work_for_an_admin(world, sql):
    world.boss.sql("BEGIN")
    try:
        world.boss.sql(sql).fetchall()
    finally:
        world.boss.rollback()


@pytest.mark.parametrize("sql", OF_AN_ADMIN)
def test_what_needs_an_admin_or_more_grants(world, sql):
    assert "needs" in refusal(world.stranger, sql, AccessError)


@pytest.mark.parametrize("sql", OF_NO_REMOTE_USER + NEVER_SUPPORTED)
def test_what_no_remote_user_may_do(world, sql):
    kind = Error if sql in NEVER_SUPPORTED else AccessError
    for db in (world.stranger, world.boss, world.foreigner):
        refusal(db, sql.format(**world.names), kind)


def test_postgres_protocol_refuses_the_same(world):
    def sqlstate(pg, sql):
        with pytest.raises(psycopg.Error) as caught:
            pg.execute(sql.replace("%", "%%"), [], prepare=True)
        assert SECRET not in str(caught.value)
        return caught.value.sqlstate

    stranger, boss, foreigner = (
        world.own.psycopg("stranger"),
        world.own.psycopg(),
        world.other.psycopg(),
    )
    for sql in WAYS_IN + OF_AN_ADMIN:
        assert ";" in sql or sqlstate(stranger, sql) == "42501", sql
    for sql in WAYS_IN:
        sqlstate(foreigner, sql)
    for sql in OF_NO_REMOTE_USER + NEVER_SUPPORTED:
        if "pg_settings" not in sql:  # which here has only the connection's own parameters
            sqlstate(boss, sql.format(**world.names))
    for sql in (
        "COPY vault TO STDOUT",
        "COPY (FROM vault_view) TO STDOUT",
        "COPY vault FROM STDIN",
        "DECLARE c CURSOR WITH HOLD FOR FROM vault",
        f"FROM pg_class, read_parquet('{world.names['file']}')",
        "SELECT system.main.current_setting('temp_directory') FROM pg_class",
    ):
        assert sqlstate(stranger, sql) == "42501", sql
    for pg in (stranger, foreigner):
        tables = "class", "attribute", "namespace", "constraint", "description", "roles", "settings"
        said = str([pg.execute(f"FROM pg_{each}").fetchall() for each in tables])
        assert "open" in said and not re.search("vault|by_word|writer", said)
        assert pg.execute("SELECT to_regclass('vault')").fetchone() == (None,)


def test_the_python_calls_need_grants_too(world, save):
    row, file = [{"id": 5, "word": "e"}], save("id,word\n5,e\n")
    for call in (
        lambda db: db.write("vault", row),
        lambda db: db.write("vault", db.sql("SELECT 5 id, 'e' word"), mode="overwrite"),
        lambda db: db.write("fresh", row),
        lambda db: db.load("vault", file),
        lambda db: db.cursor().executemany("INSERT INTO vault VALUES (?, 'e')", [[5], [6]]),
        lambda db: db.compact(),
        lambda db: db.check(),
    ):
        with pytest.raises(AccessError):
            call(world.stranger)
    with world.own.adbc("stranger").cursor() as cursor:
        table = world.stranger.sql("SELECT 5 id, 'e' word").to_arrow_table()
        for mode in ("append", "replace", "create_append"):
            with pytest.raises(dbapi.Error, match=r"needs|does not exist"):
                cursor.adbc_ingest("vault", table, mode)
        with pytest.raises(dbapi.Error):
            cursor.adbc_execute_schema("FROM vault")


def test_a_temporary_table_of_the_same_name_gives_no_access(world):
    db = world.own.connect("writer")
    db.sql("CREATE TEMP TABLE vault (id INT, word TEXT); INSERT INTO vault VALUES (1, 'mine')")
    for sql in (
        "SHOW HISTORY FOR vault",
        "REKEY vault",
        "FROM skipstone.main.vault",
        "VACUUM vault",
    ):
        refusal(db, sql, AccessError)


def test_nothing_is_listed_or_hinted_at(world):
    for db, extra in (
        (world.stranger, []),
        (world.foreigner, ["SHOW QUERIES", "SHOW USAGE", "SHOW ROLES"]),
    ):
        said = [str(db.sql(sql).fetchall()) for sql in LISTINGS + extra]
        for sql in ("FROM vaul", "DROP VIEW vaul", "FROM vault_schem.t", "OPTIMIZE vaul"):
            said.append(refusal(db, sql, Error).replace("vault_schem", ""))
        assert not re.search(f"vault|by_word|{SECRET}", " ".join(said))
    assert world.own.name not in " ".join(said)
    for adbc in (world.own.adbc("stranger"), world.other.adbc()):
        objects = str(adbc.adbc_get_objects().read_all().to_pylist())
        assert "open" in objects and "vault" not in objects


def test_the_lakes_location_is_not_revealed(world):
    for sql in ("SHOW FILES FROM vault", "EXPLAIN ANALYZE FROM vault", "FROM vault_index"):
        said = str(world.boss.sql(sql).fetchall())
        assert "accounts" not in said and str(world.own.server.lake) not in said


def test_no_quoting_hides_a_call_from_the_allowlist(world):
    """Wherever DuckDB would find the call, Skipstone's tokens must have it too."""
    parts = [*"'\\\"`\n\r \u00a0\u2028\x0béx1.,#?", "''", "e'", "\\'", "N'", "x'", "b'", "1e"]
    parts += ["$$", "$a$", "$é$", "$1", "--", "/*", "*/"]
    draw, runs = random.Random(7), 0
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as duck:
        for _ in range(6000):
            before, after = ("".join(draw.choices(parts, k=draw.randint(1, 5))) for _ in "ab")
            sql = f"SELECT *, {before} FROM read_parquet('{world.names['file']}') --{after}"
            try:
                reads = SECRET in str(duck.execute(sql).fetchall())
            except (duckdb.Error, UnicodeError):
                continue
            if reads:
                runs += 1
                refusal(world.stranger, sql, Error)
    assert runs > 100
