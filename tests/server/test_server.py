"""A server starts and stops cleanly, limits each statement, and slows failed logins."""

import os
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from urllib.request import urlopen

import pytest
from click.testing import CliRunner
from server_process import Account, Server, add_users

from skipstone import AccessError, OperationalError
from skipstone.cli.main import main

ENDLESS = "SELECT max(hash(range)) FROM range(10_000_000_000_000)"
LIMITS = [
    "--query-seconds",
    "2",
    "--query-memory",
    "100MB",
    "--memory-limit",
    "1GB",
    "--concurrency",
    "1",
]


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    with closing(Server(tmp_path_factory.mktemp("strict") / "lake", *LIMITS)) as server:
        yield server


def metric(server, name):
    with urlopen(f"{server.console}/metrics") as response:
        found = re.search(rf"^skipstone_{re.escape(name)} (.*)", response.read().decode(), re.M)
    return float(found[1]) if found else 0


def wait_until(holds):
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_lake_with_no_user_says_how_to_make_one(strict):
    assert "CREATE USER" in strict.log and strict.url.startswith("grpc://127.0.0.1:")
    with urlopen(f"{strict.console}/healthz") as response:
        assert response.read() == b"ok\n"


def test_what_cannot_be_served(strict, lake, save):
    taken, junk = strict.url.rpartition(":")[2], str(save("no certificate"))
    for options, status, message in [
        (["--host", "192.0.2.1"], 1, "needs TLS"),
        (["--tls-cert", junk], 2, "go together"),
        (["--tls-cert", junk, "--tls-key", junk], 1, "in PEM"),
        (["--query-memory", "lots"], 1, "is a size"),
    ]:
        result = CliRunner().invoke(main, ["serve", str(lake), *options])
        assert (result.exit_code, lake.exists()) == (status, False) and message in result.stderr
    with pytest.raises(AssertionError, match=r"Cannot listen on .*already in use"):
        Server(lake, "--port", taken)


@pytest.mark.thorough
def test_a_runaway_query_is_stopped_and_holds_up_only_its_account(strict):
    with (
        closing(Account(strict)) as one,
        closing(Account(strict)) as other,
        ThreadPoolExecutor() as pool,
    ):
        first, second, neighbour = one.connect(), one.connect(), other.connect()
        runaway = pool.submit(first.sql, f"CREATE TABLE t AS {ENDLESS}")
        wait_until(lambda: metric(strict, "requests_running") == 1)
        assert neighbour.sql("SELECT 1").fetchall() == [(1,)]
        waiting = pool.submit(second.sql, "SHOW TABLES")
        wait_until(lambda: metric(strict, "requests_waiting") == 1)
        assert not runaway.done()
        with pytest.raises(OperationalError, match="limit of 2 s"):
            runaway.result()
        assert waiting.result().fetchall() == []
        assert metric(strict, 'requests_total{outcome="timeout"}') == 1
        assert first.sql("SHOW USAGE").fetchone()[3] > 1.9


@pytest.mark.thorough
def test_no_statement_takes_the_servers_memory(strict):
    def answers():
        with suppress(OperationalError):
            return db.sql("SELECT count(DISTINCT range) FROM range(500_000)").fetchone() == (
                500_000,
            )
        return False

    with closing(Account(strict)) as account:
        db = account.connect()
        for sql in (
            "SELECT len(list(range)) FROM range(100_000_000)",
            "SELECT sum(length(repeat('x', 2_000_000_000 + range))) FROM range(2000)",
            "SELECT sum(length(repeat('x', 2_000_000 + range))) FROM range(2000)",
        ):
            with pytest.raises(OperationalError, match=r"Out of memory|limit of 2 s"):
                db.sql(sql)
            wait_until(answers)  # the allocator may take a moment to give the memory back
    assert strict.resident_bytes("VmHWM") < 1.4e9
    wait_until(lambda: strict.resident_bytes() < 7e8)  # the closed session's memory comes back


@pytest.mark.thorough
def test_failed_logins_are_slowed_and_all_alike(strict):
    with closing(Account(strict)) as account:
        started, messages = time.monotonic(), set()
        for login in [
            "nobody",
            "nowhere/boss",
            f"{account.name}/nobody",
            *[f"{account.name}/boss"] * 3,
        ]:
            with pytest.raises(AccessError) as caught:
                strict.connect(login, password="guess")
            messages.add(str(caught.value))
        assert account.connect().version == 0
        assert len(messages) == 1 and time.monotonic() - started > 0.25 + 0.5 + 1


@pytest.mark.thorough
def test_two_servers_maintain_one_lake_and_stop_cleanly(db, lake):
    add_users(db, admin="boss")
    db.sql("CREATE TABLE t (i BIGINT) WITH (write_only = true)")
    with closing(Server(lake)) as one, closing(Server(lake, "--token-hours", "0.0003")) as other:
        first, plain, stateful = one.connect("boss"), other.connect("boss"), other.connect("boss")
        stateful.sql("BEGIN; INSERT INTO t VALUES (-1)")
        expiry = time.monotonic() + 1.1
        for writer in (first, plain) * 4:
            writer.sql("INSERT INTO t FROM range(200_000)")
        wait_until(lambda: db.sql("SHOW LAYOUTS").fetchone()[3] < 5)
        time.sleep(max(0, expiry - time.monotonic()))
        assert plain.sql("SELECT count(*) FROM t").fetchone() == (1_600_000,)
        with pytest.raises(OperationalError, match="login has ended"):
            stateful.sql("COMMIT")
        first.sql("BEGIN; INSERT INTO t SELECT -1 FROM range(200_000)")
    assert one.log.endswith("Stopped.\n") and "merged" in (one.log + other.log).lower()
    assert db.sql("SELECT min(i) FROM t").fetchone() == (0,) and db.check() == []


@pytest.mark.thorough
def test_sigterm_ends_a_runaway_and_a_stalled_stream(db, lake):
    add_users(db, admin="boss")
    with ThreadPoolExecutor() as pool, closing(Server(lake)) as server:
        stalled = server.connect("boss").sql("FROM range(10_000_000_000)")
        runaway = pool.submit(server.connect("boss").sql, ENDLESS)
        wait_until(lambda: metric(server, "requests_running") == 1)
    for late in (runaway.result, stalled.to_arrow_table):
        with pytest.raises(OperationalError):
            late()


@pytest.mark.thorough
def test_an_encrypted_lake_in_s3_and_postgresql(s3_lake, postgres, root_key):
    options = {"catalog": postgres.new_url(), "key": root_key}
    settings = {f"AWS_{name.upper()}": value for name, value in s3_lake.moto.options().items()}
    settings["AWS_ENDPOINT_URL"] = settings.pop("AWS_ENDPOINT")
    with s3_lake.connect(**options) as db:
        db.sql("CREATE TABLE t AS SELECT 1; CREATE ACCOUNT a")
        data_file = db.sql("SHOW FILES FROM t").fetchone()[3]
        db.sql("USE ACCOUNT a")
        add_users(db, admin="boss")
    arguments = [*(f"--{name}={value}" for name, value in options.items()), "--query-memory=100MB"]
    with (
        closing(Server(s3_lake.url, *arguments, env=settings)) as server,
        server.connect("a/boss") as db,
    ):
        db.sql("CREATE TABLE t AS SELECT range i, md5(range::TEXT) s FROM range(1_500_000)")
        db.sql("CREATE INDEX by_s ON t (s); DELETE FROM t WHERE i = 7")
        result = db.sql("SELECT i FROM t WHERE s IN (md5('7'), md5('8'))")
        assert result.fetchall() == [(8,)] and result.scans[0].source == "by_s"
        with pytest.raises(AccessError):
            db.sql(f"FROM '{data_file}'")


@pytest.mark.thorough
def test_a_warehouse_needs_the_usage_privilege(db, lake):
    add_users(db, "ann")
    db.sql("CREATE TABLE t AS FROM range(99); CREATE WAREHOUSE w; GRANT ALL ON ACCOUNT TO ann")
    with closing(Server(lake)) as server, server.connect("ann") as ann:
        ann.sql("USE WAREHOUSE w; SET distribute = 'always'; CREATE TABLE u AS FROM t")
        ann.sql("CREATE INDEX i ON u (range)")
        assert "worker" in ann.sql("EXPLAIN ANALYZE SELECT sum(range) FROM u").fetchone()[1]
        assert ann.sql("SELECT sum(range) FROM u JOIN t USING (range)").fetchone() == (4851,)
        db.sql("REVOKE USAGE ON ACCOUNT FROM ann")
        with pytest.raises(AccessError, match="USAGE"):
            ann.sql("FROM t")
        assert ann.sql("RESET warehouse; SELECT count(*) FROM t").fetchone() == (99,)


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's ids of threads")
def test_the_server_stops_whichever_thread_catches_the_signal(lake):
    with closing(Server(lake)) as server:
        threads = map(int, os.listdir(f"/proc/{server.process.pid}/task"))
        _, *others = sorted(threads, key=lambda id_: id_ != server.process.pid)
        time.sleep(0.3)  # by when the main thread is waiting
        os.kill(others[0], signal.SIGTERM)
        assert server.process.wait(10) == 0
