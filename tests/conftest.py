import os
from contextlib import closing
from functools import cache

import pytest
import servers
from many_files_table import ROWS
from oracle import Twins
from s3_lake import Cloud
from server_process import Account, Server, make_certificate
from shared_workers import Workers

import skipstone
from skipstone.store.crypto.root_keys import write_key_file

# With SKIPSTONE_BACKEND=s3,postgres,key, or some of those, each lake of a test is such a one.
# With pgbouncer, the catalog is in PostgreSQL, behind that pooler.
# With warehouse among them, all that can run on workers does; with nodes, Ray has two.
# With server, it is an account of a server, to which the test logs in as an admin.
BACKEND = set(filter(None, os.environ.get("SKIPSTONE_BACKEND", "").split(",")))
BUCKETS = pytest.StashKey()

servers.stay_on_loopback()


@pytest.fixture(scope="session")
def moto():
    with closing(servers.Moto()) as server:
        yield server


def require(program, name):
    if program is None:
        assert "CI" not in os.environ, f"{name} is not installed"
        pytest.skip(f"{name} is not installed")


@pytest.fixture(scope="session")
def postgres():
    require(servers.postgres_programs(), "PostgreSQL")
    with closing(servers.Postgres()) as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    require(servers.pgbouncer_program(), "PgBouncer")
    with closing(servers.PgBouncer(postgres)) as server:
        yield server


@pytest.fixture(scope="session")
def workers(tmp_path_factory):
    with closing(Workers(tmp_path_factory.mktemp("workers"), "nodes" in BACKEND)) as workers:
        yield workers


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """It uses TLS. Each test that needs it has accounts of its own there."""
    folder = tmp_path_factory.mktemp("server")
    with closing(Server(folder / "lake", certificate=make_certificate(folder))) as server:
        yield server


@pytest.fixture
def account(server):
    with closing(Account(server)) as account:
        yield account


@pytest.fixture
def cloud(moto, tmp_path):
    with closing(Cloud(moto, tmp_path)) as cloud:
        yield cloud


@pytest.fixture
def root_key(tmp_path):
    write_key_file(tmp_path / "key")
    return f"file:{tmp_path / 'key'}"


@pytest.fixture(autouse=True)
def _backend(request, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    if not BACKEND:
        return
    if request.node.get_closest_marker("plain_folder"):
        pytest.skip("it uses the lake's folder as plain files")
    connect, fixture = skipstone.connect, request.getfixturevalue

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

    def connect_so(at, **rest):
        if "server" in BACKEND:
            return account_of(str(at)).connect("boss", **rest)
        db = connect(**{k: v for k, v in settings(str(at)).items() if v} | rest)
        return workers.use(db) if workers and not rest.get("read_only") else db

    workers = fixture("workers") if "warehouse" in BACKEND else None
    monkeypatch.setattr(skipstone, "connect", connect_so)


@pytest.fixture
def lake(tmp_path):
    return tmp_path / "lake"


@pytest.fixture
def db(lake):
    with skipstone.connect(lake) as connection:
        yield connection


@pytest.fixture
def parquet_files(request, lake, db):
    """Lists those that the lake's place holds now."""

    def in_bucket():
        moto = request.getfixturevalue("moto")
        bucket = request.node.stash[BUCKETS][str(lake)]
        return {f"s3://{bucket}/{key}" for key in moto.keys(bucket) if key.endswith(".parquet")}

    return in_bucket if "s3" in BACKEND else lambda: set(map(str, lake.rglob("*.parquet")))


@pytest.fixture
def twins(db):
    return Twins(db)


@pytest.fixture(scope="module")
def hundred(tmp_path_factory):
    with skipstone.connect(tmp_path_factory.mktemp("hundred") / "lake") as db:
        twins = Twins(db)
        twins.duck.execute(f"CREATE TABLE t AS {ROWS}")
        db.sql(f"CREATE TABLE t WITH (file_rows = 1000) AS {ROWS}")
        assert 100 <= len(db.sql("SHOW FILES FROM t").fetchall()) <= 150
        yield twins


@pytest.fixture
def save(tmp_path):
    def save(text, name="rows.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save
