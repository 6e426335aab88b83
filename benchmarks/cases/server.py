"""A lake through `skipstone serve`, against the same lake in the process."""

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
_REQUESTS_A_LOGIN = 500
_RUNAWAY_SECONDS = 45
_RUNAWAY = "SELECT max(hash(range)) FROM range(10_000_000_000_000)"


class Adbc:
    """With `binds`, a class is prepared once. Otherwise the driver prepares each query."""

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
    """As a user who is no admin, over TLS."""
    add_users(lake.db, "reader")
    lake.db.sql("GRANT SELECT ON lineitem TO reader")
    with ExitStack() as stack:
        enter = stack.enter_context
        server = enter(closing(Server(folder, certificate=make_certificate(folder.parent))))
        adbc = enter(server.adbc("reader"))
        systems = [
            lake,
            SkipstoneConnection("`skipstone.connect`", enter(server.connect("reader"))),
            Adbc("ADBC, with parameters", enter(adbc.cursor()), binds=True),
            Adbc("ADBC, with literals", enter(adbc.cursor()), binds=False),
        ]
        return time_classes(systems, 1, runs)


def stream(folder: Path, copies: int) -> tuple[int, float, int]:
    """The bytes and seconds of `lineitem` so many times over, and the server's peak memory."""
    with closing(Server(folder)) as server, server.adbc("reader") as adbc, adbc.cursor() as cursor:
        started = time.perf_counter()
        cursor.execute(" UNION ALL ".join(["FROM lineitem"] * copies))
        size = sum(batch.nbytes for batch in cursor.fetch_record_batch())
        return size, time.perf_counter() - started, server.resident_bytes("VmHWM")


def crowd(folder: Path, seconds: float) -> SimpleNamespace:
    """32 clients, half of them ADBC. From a third of the time on, a runaway runs to its limit."""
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
        parts = [
            pool.submit(_clients, server.url, at, started + seconds) for at in range(_PROCESSES)
        ]
        threading.Timer(seconds / 3, _run_away, [server]).start()
        while time.time() < started + seconds:
            memory.append(server.resident_bytes())
            time.sleep(0.5)
        results = [each for part in parts for each in part.result()]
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


def _run_away(server: Server) -> None:
    with server.connect(f"{_ACCOUNTS[0]}/client") as db, suppress(skipstone.OperationalError):
        db.sql(_RUNAWAY)


def _clients(url: str, process: int, until: float) -> list:
    numbers = range(process * _THREADS, (process + 1) * _THREADS)
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(lambda number: _client(url, number, until), numbers))


def _client(url: str, number: int, until: float) -> tuple[list, list[str]]:
    """Of ten requests, six look up, one counts, two insert and one upserts. All are checked."""
    server, draw, times, errors, events = (
        SimpleNamespace(url=url, ca=None),
        random.Random(number),
        [],
        [],
        0,
    )
    connect = Server.adbc if number % 4 > 1 else Server.connect
    while time.time() < until:
        with connect(server, f"{_ACCOUNTS[number % 2]}/client") as db, db.cursor() as cursor:
            for _ in range(_REQUESTS_A_LOGIN):
                if (now := time.time()) > until:
                    break
                kind, id_ = draw.randrange(10), draw.randrange(_ROWS)
                sql, values, expected = (
                    "SELECT id FROM stock WHERE code = ?",
                    [id_ * 7919 % _ROWS],
                    [(id_,)],
                )
                if kind == 0:
                    sql, values, expected = (
                        "SELECT count(*) FROM events WHERE client = ?",
                        [number],
                        [(events,)],
                    )
                elif kind < 3:
                    sql, values, expected = (
                        "INSERT INTO events VALUES (?, ?)",
                        [number, events := events + 1],
                        None,
                    )
                elif kind == 3:
                    sql, values, expected = (
                        "INSERT OR REPLACE INTO stock VALUES (?, ?, 1)",
                        [id_, *values],
                        None,
                    )
                try:
                    cursor.execute(sql, values)
                    if expected and (found := cursor.fetchall()) != expected:
                        errors.append(f"{sql} {values} gave {found}")
                except Exception as error:
                    errors.append(repr(error))
                times.append((now, (time.time() - now) * 1000))
    return times, errors
