"""A server's worker processes act as one, in sessions, limits and metrics, and if one dies."""

import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from urllib.request import urlopen

import psycopg
import pyarrow as pa
import pytest
from pyarrow import flight
from server_process import PASSWORD, Account, Server

import skipstone
from skipstone.server.flight import messages

RUNAWAY = "SELECT max(hash(range)) FROM range(10_000_000_000_000)"


@pytest.fixture(scope="module")
def account(tmp_path_factory):
    lake = tmp_path_factory.mktemp("workers") / "lake"
    options = "--workers", "2", "--concurrency", "1"
    with closing(Server(lake, *options)) as server, closing(Account(server)) as account:
        yield account


def one_on_each_worker(account):
    by_worker = {}
    while len(by_worker) < 2:
        pg = account.psycopg()
        by_worker[pg.info.backend_pid >> 20] = pg
    return by_worker[0], by_worker[1]


def metric(account, name):
    with urlopen(f"{account.server.console}/metrics") as page:
        return float(re.search(rf"(?m)^{re.escape(name)} (\S+)", page.read().decode())[1])


def test_an_accounts_limit_and_the_metrics_hold_across_workers(account):
    first, second = one_on_each_worker(account)
    before = metric(account, 'skipstone_requests_total{outcome="cancelled"}')
    with ThreadPoolExecutor(2) as pool:
        runaway = pool.submit(second.execute, RUNAWAY)
        while not metric(account, "skipstone_requests_running"):
            time.sleep(0.02)
        waiting = pool.submit(first.execute, "SELECT 1")
        while not metric(account, "skipstone_requests_waiting"):
            assert not waiting.done()
        second.cancel_safe()
        assert waiting.result().fetchone() == (1,)
        assert isinstance(runaway.exception(), psycopg.errors.QueryCanceled)
    assert metric(account, 'skipstone_requests_total{outcome="cancelled"}') == before + 1
    assert metric(account, "process_resident_memory_bytes") > account.server.resident_bytes() * 0.8


def test_a_token_works_on_a_connection_to_any_worker(account):
    own_connection = [("grpc.use_local_subchannel_pool", 1)]
    clients = [flight.connect(account.server.url, generic_options=own_connection) for _ in range(4)]
    token = clients[0].authenticate_basic_token(f"{account.name}/boss", PASSWORD)
    options = flight.FlightCallOptions(headers=[token])

    def command(name, **fields):
        return flight.FlightDescriptor.for_command(messages.pack(name, **fields))

    def put(client, descriptor, table):
        writer, responses = client.do_put(descriptor, table.schema, options)
        with writer:
            writer.write_table(table)
            writer.done_writing()
            responses.read()

    put(
        clients[0],
        command("CommandStatementUpdate", query="CREATE TEMP TABLE t (a INT)"),
        pa.table({}),
    )
    append = {"if_not_exist": 2, "if_exists": 2}
    for number, client in enumerate(clients):
        ingest = command("CommandStatementIngest", table="t", table_definition_options=append)
        put(client, ingest, pa.table({"a": [number]}))
        put(client, command("CommandStatementUpdate", query="UPDATE t SET a = a"), pa.table({}))
        info = client.get_flight_info(command("CommandStatementQuery", query="FROM t"), options)
        assert client.do_get(info.endpoints[0].ticket, options).read_all().num_rows == number + 1
        with pytest.raises(flight.FlightServerError, match="nowhere"):
            client.get_flight_info(command("CommandStatementQuery", query="FROM nowhere"), options)
        for wrong in (b"Bearer 0.x", b"Bearer 1.x"):
            with pytest.raises(flight.FlightUnauthenticatedError):
                client.list_actions(flight.FlightCallOptions(headers=[(b"authorization", wrong)]))
    for client in clients:
        client.close()


@pytest.mark.thorough
def test_a_worker_that_dies_is_replaced_and_loses_no_commit(account):
    account.owner.sql("CREATE TABLE done (n INT)")
    server, acknowledged, is_over = account.server, [], threading.Event()

    def write(connect, numbers):
        while not is_over.is_set():
            with suppress(psycopg.Error, skipstone.Error), connect(f"{account.name}/boss") as db:
                while not is_over.is_set():
                    db.execute(f"INSERT INTO done VALUES ({(n := next(numbers))})")
                    acknowledged.append(n)

    with ThreadPoolExecutor(4) as pool:
        ways = [server.psycopg, server.connect] * 2
        writers = [
            pool.submit(write, way, iter(range(at, 10**9, 4))) for at, way in enumerate(ways)
        ]
        try:
            for victim in server.children("serve_worker"):
                count = len(acknowledged)
                while len(acknowledged) < count + 200:
                    time.sleep(0.05)
                os.kill(victim, signal.SIGKILL)
                while victim in (alive := server.children("serve_worker")) or len(alive) < 2:
                    time.sleep(0.05)
                one_on_each_worker(account)
        finally:
            is_over.set()
    assert [each.result() for each in writers] == [None] * 4
    stored = [n for (n,) in account.owner.sql("FROM done").fetchall()]
    assert len(stored) == len(set(stored)) and set(acknowledged) <= set(stored)
    assert metric(account, 'skipstone_requests_total{outcome="ok"}') >= len(acknowledged)


@pytest.mark.thorough
def test_no_process_outlives_a_killed_server(lake):
    server = Server(lake)
    server.process.kill()
    with pytest.raises(AssertionError):
        server.close()  # which returns only once no process holds its standard error
