"""Queries through `skipstone serve`: their latency, large results, and many clients at once."""

import random
import statistics
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace

from harness.timing import time_classes
from harness.workload import Query
from server_process import Server, add_users, make_certificate
from systems.base import PreparedQuery
from systems.skipstone import Skipstone, SkipstoneConnection

import skipstone

_ACCOUNTS = "one", "two"
_PROCESSES, _THREADS = 4, 8
_ROWS = 1_000_000
_REQUESTS_PER_LOGIN = 500
_RUNAWAY_SECONDS = 45
_RUNAWAY = "SELECT max(hash(range)) FROM range(10_000_000_000_000)"


class AdbcClient:
    """Queries of `lineitem` through the ADBC driver for Flight SQL.

    Args:
        binds: Whether to pass literals as parameters, so that each class is prepared only once.
            Otherwise the driver prepares each query.
    """

    def __init__(self, name: str, cursor, binds: bool) -> None:
        self.name, self._cursor, self._binds = name, cursor, binds

    def prepare(self, query: Query) -> PreparedQuery:
        sql, values = query.sql("lineitem"), None
        if self._binds:
            values = list(dict.fromkeys([query.low, query.high]))
            test = "= ?" if len(values) == 1 else "BETWEEN ? AND ?"
            sql = f"SELECT {query.select} FROM lineitem WHERE {query.column} {test}"
        return lambda: self._cursor.execute(sql, values).fetch_arrow_table()


def time_lookups(lake: Skipstone, folder: Path, runs: int) -> dict[str, dict[str, float]]:
    """Return the times of the classes a to d in this process, and through each kind of client.

    The clients connect over TLS, as the user "reader", who is created here and is not an admin.
    """
    add_users(lake.db, "reader")
    lake.db.sql("GRANT SELECT ON lineitem TO reader")
    with ExitStack() as stack:
        enter = stack.enter_context
        server = enter(closing(Server(folder, certificate=make_certificate(folder.parent))))
        adbc = enter(server.adbc("reader"))
        systems = [
            lake,
            SkipstoneConnection("`skipstone.connect`", enter(server.connect("reader"))),
            AdbcClient("ADBC, with parameters", enter(adbc.cursor()), binds=True),
            AdbcClient("ADBC, with literals", enter(adbc.cursor()), binds=False),
        ]
        return time_classes(systems, 1, runs)


def stream(folder: Path, copies: int) -> tuple[int, float, int]:
    """Stream `lineitem`, repeated `copies` times, from a new server, as the user "reader".

    Returns the result's bytes, the seconds, and the server's peak resident bytes.
    """
    with closing(Server(folder)) as server, server.adbc("reader") as adbc, adbc.cursor() as cursor:
        started = time.perf_counter()
        cursor.execute(" UNION ALL ".join(["FROM lineitem"] * copies))
        size = sum(batch.nbytes for batch in cursor.fetch_record_batch())
        return size, time.perf_counter() - started, server.resident_bytes("VmHWM")


def crowd(folder: Path, seconds: float) -> SimpleNamespace:
    """Run 32 clients in two accounts against one server. Half of them use ADBC.

    After a third of the time, a runaway query starts, and runs until the server's limit stops it.

    Returns:
        An object with the number of `requests`, the list of `errors`, and the server's median
        `memory` in each fifth of the run. Its `medians` and `tails` (99th percentiles) are pairs of
        milliseconds: without the runaway, and beside it.
    """
    with skipstone.connect(folder) as db:
        for account in _ACCOUNTS:
            db.sql(f"CREATE ACCOUNT {account}; USE ACCOUNT {account}")
            add_users(db, "client")
            db.sql(f"""
                CREATE TABLE stock (PRIMARY KEY (id)) AS
                SELECT range AS id, range * 7919 % {_ROWS} AS code, 0 AS n FROM range({_ROWS});
                CREATE INDEX by_code ON stock (code); CREATE TABLE events (client INT, step INT);
                GRANT ALL ON SCHEMA main TO client""")
    with (
        closing(Server(folder, "--query-seconds", str(_RUNAWAY_SECONDS))) as server,
        ProcessPoolExecutor(_PROCESSES, get_context("spawn")) as pool,
    ):
        started, memory = time.time(), []
        futures = [
            pool.submit(_run_clients, server.url, at, started + seconds) for at in range(_PROCESSES)
        ]
        threading.Timer(seconds / 3, _run_runaway, [server]).start()
        while time.time() < started + seconds:
            memory.append(server.resident_bytes())
            time.sleep(0.5)
        results = [each for future in futures for each in future.result()]
    requests = [(at - started, ms) for times, _ in results for at, ms in times]
    is_beside = [0 <= at - seconds / 3 < _RUNAWAY_SECONDS for at, _ in requests]
    times = [
        [ms for (_, ms), b in zip(requests, is_beside, strict=True) if b == side]
        for side in (False, True)
    ]
    fifth = len(memory) // 5
    return SimpleNamespace(
        requests=len(requests),
        errors=[error for _, errors in results for error in errors],
        memory=[statistics.median(memory[at * fifth : (at + 1) * fifth]) for at in range(5)],
        medians=list(map(statistics.median, times)),
        tails=[statistics.quantiles(each, n=100)[-1] for each in times],
    )


def _run_runaway(server: Server) -> None:
    with server.connect(f"{_ACCOUNTS[0]}/client") as db, suppress(skipstone.OperationalError):
        db.sql(_RUNAWAY)


def _run_clients(url: str, process: int, until: float) -> list:
    numbers = range(process * _THREADS, (process + 1) * _THREADS)
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(lambda number: _run_client(url, number, until), numbers))


def _run_client(url: str, number: int, until: float) -> tuple[list, list[str]]:
    """Send requests until the time `until`. Return their starts and milliseconds, and the errors.

    Of ten requests, on average six look up, one counts, two insert and one upserts. A wrong answer
    counts as an error.
    """
    server = SimpleNamespace(url=url, ca=None)  # Stands in for the `Server` of the parent process.
    draw = random.Random(number)
    times, errors, events = [], [], 0
    connect = Server.adbc if number % 4 > 1 else Server.connect
    while time.time() < until:
        with connect(server, f"{_ACCOUNTS[number % 2]}/client") as db, db.cursor() as cursor:
            for _ in range(_REQUESTS_PER_LOGIN):
                if (now := time.time()) > until:
                    break
                kind, id_ = draw.randrange(10), draw.randrange(_ROWS)
                code = id_ * 7919 % _ROWS
                if kind == 0:
                    sql = "SELECT count(*) FROM events WHERE client = ?"
                    values, expected = [number], [(events,)]
                elif kind < 3:
                    events += 1
                    sql = "INSERT INTO events VALUES (?, ?)"
                    values, expected = [number, events], None
                elif kind == 3:
                    sql = "INSERT OR REPLACE INTO stock VALUES (?, ?, 1)"
                    values, expected = [id_, code], None
                else:
                    sql = "SELECT id FROM stock WHERE code = ?"
                    values, expected = [code], [(id_,)]
                try:
                    cursor.execute(sql, values)
                    if expected and (found := cursor.fetchall()) != expected:
                        errors.append(f"{sql} {values} gave {found}")
                except Exception as error:
                    errors.append(repr(error))
                times.append((now, (time.time() - now) * 1000))
    return times, errors
