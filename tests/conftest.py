"""The fixtures that all tests share. Their helpers are in tests/support.

Most tests need only `db`, a connection to a new lake, or `twins`, which also checks each answer
against plain DuckDB. The servers (`moto`, `postgres`, `workers`, `server`) start on first use,
listen on loopback, and last for the whole run.

SKIPSTONE_BACKEND runs the same tests on other kinds of lake. It is a list such as
`s3,postgres,key`:

    s3          The files are in a bucket of `moto`.
    postgres    The catalog is in PostgreSQL.
    pgbouncer   The catalog is in PostgreSQL, behind that pooler.
    key         The lake is encrypted.
    cached      Each scan that the scan cache lacks fills it, before the query goes on.
    warehouse   All that can run on workers does.
    nodes       The workers' Ray cluster has two nodes.
    server      The lake is an account of a server, and the test logs in as its admin.

Mark a test `plain_folder` if it uses the lake's folder as ordinary files. It is skipped under any
of these backends.
"""

import os
from contextlib import closing
from functools import cache

import pytest
import servers
from eager_cache import fill_eagerly
from many_files_table import ROWS
from oracle import Twins
from s3_lake import S3Lake
from server_process import Account, Server, make_certificate
from shared_workers import Workers

import skipstone
from skipstone.store.crypto.root_keys import write_key_file

BACKEND = set(filter(None, os.environ.get("SKIPSTONE_BACKEND", "").split(",")))
BUCKETS = pytest.StashKey()  # under the s3 backend, a test's buckets by the folder they replace

servers.stay_on_loopback()


@pytest.fixture(scope="session", autouse=True)
def _cache_of_servers(tmp_path_factory):
    """Keep the processes that outlast a test from using the developer's own cache."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def moto():
    """A local stand-in for S3 and KMS."""
    with closing(servers.Moto()) as server:
        yield server


def require(program, name):
    """Skip the test if the program was not found. In CI, fail instead."""
    if program is None:
        assert "CI" not in os.environ, f"{name} is not installed"
        pytest.skip(f"{name} is not installed")


@pytest.fixture(scope="session")
def postgres():
    """A PostgreSQL server. `new_url()` gives a test a catalog of its own."""
    require(servers.postgres_programs(), "PostgreSQL")
    with closing(servers.Postgres()) as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    """A connection pooler in front of `postgres`."""
    require(servers.pgbouncer_program(), "PgBouncer")
    with closing(servers.PgBouncer(postgres)) as server:
        yield server


@pytest.fixture(scope="session")
def workers(tmp_path_factory):
    """Running Ray workers. `workers.use(db)` makes a connection distribute its work to them."""
    with closing(Workers(tmp_path_factory.mktemp("workers"), "nodes" in BACKEND)) as workers:
        yield workers


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A `skipstone serve` process with TLS. Tests share it, each in accounts of its own."""
    folder = tmp_path_factory.mktemp("server")
    with closing(Server(folder / "lake", certificate=make_certificate(folder))) as server:
        yield server


@pytest.fixture
def account(server):
    """A new account on `server`. `account.connect()` logs in as its admin."""
    with closing(Account(server)) as account:
        yield account


@pytest.fixture
def s3_lake(moto, tmp_path):
    """The location of a lake in a new bucket, behind a proxy that can inject faults."""
    with closing(S3Lake(moto, tmp_path)) as s3_lake:
        yield s3_lake


@pytest.fixture
def root_key(tmp_path):
    """A new root encryption key, as the `key` argument of `connect`."""
    write_key_file(tmp_path / "key")
    return f"file:{tmp_path / 'key'}"


@pytest.fixture(autouse=True)
def _backend(request, monkeypatch, tmp_path):
    """Isolate the test's cache, and make `skipstone.connect` follow SKIPSTONE_BACKEND.

    Within a test, the same folder always leads to the same lake.
    """
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    if not BACKEND:
        return
    if request.node.get_closest_marker("plain_folder"):
        pytest.skip("it uses the lake's folder as plain files")
    connect, fixture = skipstone.connect, request.getfixturevalue
    if "cached" in BACKEND:
        fill_eagerly(monkeypatch)

    @cache
    def settings(folder):
        found = {"location": folder, "key": fixture("root_key") if "key" in BACKEND else None}
        if "s3" in BACKEND:
            bucket = request.node.stash.setdefault(BUCKETS, {})[folder] = fixture(
                "moto"
            ).new_bucket()
            found["location"] = f"s3://{bucket}/lake"
            found |= {"storage_options": fixture("moto").options()}
            found["catalog"] = f"sqlite:///{folder}.db"
        if "pgbouncer" in BACKEND:
            found["catalog"] = fixture("postgres").new_url(fixture("pgbouncer").port)
        return found | ({"catalog": fixture("postgres").new_url()} if "postgres" in BACKEND else {})

    @cache
    def account_of(folder):
        request.addfinalizer((account := Account(fixture("server"))).close)
        return account

    def connect_to_backend(at, **rest):
        if "server" in BACKEND:
            return account_of(str(at)).connect("boss", **rest)
        db = connect(**{k: v for k, v in settings(str(at)).items() if v} | rest)
        return workers.use(db) if workers and not rest.get("read_only") else db

    workers = fixture("workers") if "warehouse" in BACKEND else None
    monkeypatch.setattr(skipstone, "connect", connect_to_backend)


@pytest.fixture
def lake(tmp_path):
    """The folder for the test's lake. It does not exist until something connects to it."""
    return tmp_path / "lake"


@pytest.fixture
def db(lake):
    """A connection to the new, empty lake in `lake`."""
    with skipstone.connect(lake) as connection:
        yield connection


@pytest.fixture
def parquet_files(request, lake, db):
    """A function that returns the paths of the Parquet files now in the lake's storage."""

    def in_bucket():
        moto = request.getfixturevalue("moto")
        bucket = request.node.stash[BUCKETS][str(lake)]
        return {f"s3://{bucket}/{key}" for key in moto.keys(bucket) if key.endswith(".parquet")}

    return in_bucket if "s3" in BACKEND else lambda: set(map(str, lake.rglob("*.parquet")))


@pytest.fixture
def twins(db):
    """`db` paired with a plain DuckDB database, whose answers are the expected ones."""
    return Twins(db)


@pytest.fixture(scope="module")
def many_files(tmp_path_factory):
    """`Twins` with a table `t` of over 100 files. The tests of a module share it."""
    with skipstone.connect(tmp_path_factory.mktemp("many_files") / "lake") as db:
        twins = Twins(db)
        twins.duck.execute(f"CREATE TABLE t AS {ROWS}")
        db.sql(f"CREATE TABLE t WITH (file_rows = 1000) AS {ROWS}")
        assert 100 <= len(db.sql("SHOW FILES FROM t").fetchall()) <= 150
        yield twins


@pytest.fixture
def save(tmp_path):
    """A function that writes text or bytes to a file under `tmp_path`, and returns its path."""

    def save(text, name="rows.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save
