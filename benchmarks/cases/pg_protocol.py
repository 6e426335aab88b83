"""The same psycopg clients against `skipstone serve` and against PostgreSQL, in turns.

The table has 20 million sales of 100 shops. Both systems have its key, and an index on the shop
that includes the amount.
"""

import random
import statistics
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from multiprocessing import get_context
from pathlib import Path

import psycopg
import servers
from psycopg.conninfo import make_conninfo
from server_process import Server, add_users

import skipstone

ROWS, SHOPS, COPIED_ROWS = 20_000_000, 100, 1_000_000
CLIENTS, WARM_UPS, ROUNDS, SECONDS = 4, 3, 3, 8

_COLUMNS = "id BIGINT, shop INT, cents INT, sold TIMESTAMP, memo TEXT"
_SALES = f"""SELECT i, hash(i) % {SHOPS}, hash(i, 1) % 50000,
    TIMESTAMP '2025-01-01' + to_seconds(i), 'receipt ' || hash(i, 2) % 900000
    FROM range({ROWS}) AS r(i)"""
_DESIGN = (
    "ALTER TABLE sales ADD PRIMARY KEY (id)",
    "CREATE INDEX by_shop ON sales (shop) INCLUDE (cents)",
)
_LOOKUP = "SELECT * FROM sales WHERE id = %s"
_TOTAL = "SELECT count(*), sum(cents) FROM sales WHERE shop = %s"


@contextmanager
def systems(work: Path) -> Iterator[dict[str, str]]:
    """Load both systems, check that they agree, and yield the connection string of each."""
    with ExitStack() as stack:
        with skipstone.connect(work / "lake") as db:
            db.sql(f"CREATE TABLE sales ({_COLUMNS}); INSERT INTO sales {_SALES}")
            db.sql(f"COPY sales TO '{work}/sales.csv' (HEADER false); {'; '.join(_DESIGN)}")
            add_users(db, "reader")
            db.sql("GRANT SELECT ON sales TO reader")
        postgres = stack.enter_context(closing(servers.Postgres()))
        theirs = make_conninfo(postgres.new_url().partition("?")[0], sslmode="disable")
        with psycopg.connect(theirs, autocommit=True) as db, open(work / "sales.csv", "rb") as file:
            db.execute(f"CREATE TABLE sales ({_COLUMNS})")
            with db.cursor().copy("COPY sales FROM STDIN (FORMAT csv)") as copy:
                while data := file.read(1 << 20):
                    copy.write(data)
            for each in (*_DESIGN, "VACUUM ANALYZE", "ALTER SYSTEM SET shared_buffers = '4GB'"):
                db.execute(each)
            db.execute("CHECKPOINT")
        postgres.crash_and_restart()
        server = stack.enter_context(closing(Server(work / "lake")))
        found = {"Skipstone": make_conninfo(**server.pg_login("reader")), "PostgreSQL": theirs}
        if len(set(map(_answers, found.values()))) > 1:
            raise SystemExit("Skipstone and PostgreSQL differ.")
        yield found


def rates(systems: dict[str, str], totals_in_ten: int) -> dict[str, tuple[float, float]]:
    """Return each system's requests a second: in the first round, and as a median once warm."""
    found: dict[str, list[float]] = {name: [] for name in systems}
    with ProcessPoolExecutor(CLIENTS, get_context("spawn")) as pool:
        for _ in range(WARM_UPS + ROUNDS):
            for name, login in systems.items():
                clients = [pool.submit(_client, login, totals_in_ten) for _ in range(CLIENTS)]
                found[name].append(sum(each.result() for each in clients))
    return {name: (each[0], statistics.median(each[WARM_UPS:])) for name, each in found.items()}


def copy_seconds(systems: dict[str, str], file: Path) -> dict[str, float]:
    """Return the median time in which psql writes a million rows to a file."""
    command = f"COPY (SELECT * FROM sales WHERE id < {COPIED_ROWS}) TO STDOUT"
    found: dict[str, list[float]] = {name: [] for name in systems}
    for _ in range(1 + 2 * ROUNDS):
        outputs = set()
        for name, login in systems.items():
            script = ["psql", "-XAt", login, "-c", "\\timing", "-o", file, "-c", command]
            said = subprocess.run(script, check=True, capture_output=True, text=True).stdout
            found[name].append(float(said.partition("Time: ")[2].split()[0]) / 1000)
            outputs.add(hash(frozenset(file.read_bytes().splitlines())))
        if len(outputs) > 1:
            raise SystemExit("Skipstone and PostgreSQL differ on COPY.")
    return {name: statistics.median(each[1:]) for name, each in found.items()}


def _answers(login: str) -> tuple:
    with psycopg.connect(login, autocommit=True) as db:
        return tuple(db.execute(sql, [n]).fetchone() for sql in (_LOOKUP, _TOTAL) for n in (7, 99))


def _client(login: str, totals_in_ten: int) -> float:
    with psycopg.connect(login, autocommit=True) as db, db.cursor() as cursor:
        draw, count, started = random.Random(), 0, time.perf_counter()
        while (seconds := time.perf_counter() - started) < SECONDS:
            is_total = (count := count + 1) % 10 < totals_in_ten
            value = draw.randrange(SHOPS if is_total else ROWS)
            [_] = cursor.execute(_TOTAL if is_total else _LOOKUP, [value]).fetchall()
    return count / seconds
