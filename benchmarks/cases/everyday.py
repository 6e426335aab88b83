"""An application's statements, one at a time, on Skipstone and on databases with B-trees or ART.

The data is 3 million payments with random UUIDs, of 300,000 accounts. All systems have the same
keys and indexes. They take turns at each statement, which has new values each time.
"""

import datetime as dt
import random
import sqlite3
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from hashlib import md5
from pathlib import Path
from typing import NamedTuple
from uuid import UUID

import psycopg
import servers
from harness.timing import timed_run
from systems.duckdb import open_duckdb

import skipstone

PAYMENTS, ACCOUNTS = 3_000_000, 300_000
FIRST_RUNS, RUNS = 100, 600

_TABLES = {
    "payments": (
        "id UUID PRIMARY KEY, account INT, paid TIMESTAMP, state TEXT, cents INT, memo TEXT",
        f"""SELECT md5(i::TEXT)::UUID AS id, (hash(i) % {ACCOUNTS})::INTEGER AS account,
                   TIMESTAMP '2025-01-01' + to_seconds(10 * i) AS paid,
                   ['open', 'settled', 'refunded'][1 + i % 3] AS state,
                   (hash(i, 1) % 50000)::INTEGER AS cents, 'invoice ' || hash(i, 2) % 900000 AS memo
            FROM range({PAYMENTS}) AS r(i)""",
    ),
    "accounts": (
        "id INTEGER PRIMARY KEY, handle TEXT, region TEXT, logins INTEGER",
        f"""SELECT i::INTEGER AS id, md5('h' || i)[:14] AS handle, 'r' || i % 40 AS region,
                   0 AS logins FROM range({ACCOUNTS}) AS r(i)""",
    ),
}
_INDEXES = (
    "CREATE INDEX by_account ON payments (account)",
    "CREATE INDEX by_handle ON accounts (handle)",
)

System = Callable[[str, list], list]
"""Runs a statement with these parameters, and returns its rows as tuples."""


class Statement(NamedTuple):
    """A statement, and what draws its parameters."""

    name: str
    sql: str
    draw: Callable[[random.Random], list]


def _payment(rng: random.Random) -> list:
    return [UUID(md5(str(rng.randrange(PAYMENTS)).encode()).hexdigest())]


def _account(rng: random.Random) -> list:
    return [rng.randrange(ACCOUNTS)]


def _handle(rng: random.Random) -> list:
    return [md5(f"h{rng.randrange(ACCOUNTS)}".encode()).hexdigest()[:14]]


LOOKUPS = (
    Statement("a row by its UUID", "SELECT * FROM payments WHERE id = ?", _payment),
    Statement("a row by its integer key", "SELECT * FROM accounts WHERE id = ?", _account),
    Statement("a row by a text index", "SELECT * FROM accounts WHERE handle = ?", _handle),
    Statement(
        "20 rows by `IN`",
        f"SELECT * FROM payments WHERE id IN ({', '.join('?' * 20)})",
        lambda rng: [each for _ in range(20) for each in _payment(rng)],
    ),
    Statement(
        "an account's latest 5",
        "SELECT * FROM payments WHERE account = ? ORDER BY paid DESC LIMIT 5",
        _account,
    ),
    Statement(
        "an account's totals",
        "SELECT count(*), sum(cents) FROM payments WHERE account = ?",
        _account,
    ),
    Statement(
        "a join from one row",
        "SELECT p.* FROM accounts AS a JOIN payments AS p ON p.account = a.id WHERE handle = ?",
        _handle,
    ),
)
WRITES = (
    Statement(
        "`INSERT`",
        "INSERT INTO accounts VALUES (?, 'new', 'r0', 0)",
        lambda rng: [rng.randrange(ACCOUNTS, 2**31)],
    ),
    Statement(
        "`UPDATE` to a constant", "UPDATE payments SET state = 'held' WHERE id = ?", _payment
    ),
    Statement(
        "`UPDATE` by an expression",
        "UPDATE accounts SET logins = logins + 1 WHERE id = ?",
        _account,
    ),
    Statement("`DELETE`", "DELETE FROM payments WHERE id = ?", _payment),
    Statement(
        "`ON CONFLICT DO UPDATE`",
        "INSERT INTO accounts VALUES (?, '', 'r9', 0) "
        "ON CONFLICT DO UPDATE SET region = excluded.region",
        _account,
    ),
)


@contextmanager
def systems(work: Path) -> Iterator[dict[str, System]]:
    """Load the data into each system. PostgreSQL is left out if it is not installed."""
    with ExitStack() as stack:
        lake = stack.enter_context(skipstone.connect(work / "lake"))
        duck = stack.enter_context(open_duckdb(str(work / "duck.db")))
        for run in (lake.sql, duck.execute):
            for name, (columns, rows) in _TABLES.items():
                run(f"CREATE TABLE {name} ({columns}); INSERT INTO {name} {rows}")
            run(f"{'; '.join(_INDEXES)}; CHECKPOINT")
        found: dict[str, System] = {
            "Skipstone": lambda sql, params: lake.sql(sql, params).fetchall(),
            "DuckDB": lambda sql, params: duck.execute(sql, params).fetchall(),
            "SQLite": _sqlite(stack, work, duck),
        }
        if servers.postgres_programs():
            found["PostgreSQL"] = _postgres(stack, work, duck)
        yield found


def race(systems: dict[str, System], statement: Statement, seed: int) -> dict[str, list[float]]:
    """Return each system's milliseconds for each run. Stop if their answers differ."""
    rng, times = random.Random(f"{statement.name}{seed}"), {name: [] for name in systems}
    for _ in range(RUNS):
        params, answers = statement.draw(rng), set()
        for name, run in systems.items():
            ms, rows = timed_run(lambda: run(statement.sql, params))  # noqa: B023
            times[name].append(ms)
            answers.add(tuple(sorted(tuple(map(str, row)) for row in rows)))
        if len(answers) > 1:
            raise SystemExit(f"The systems differ on {statement.sql} with {params}.")
    return times


def steady(times: list[float]) -> float:
    return statistics.median(times[RUNS // 2 :])


def _sqlite(stack: ExitStack, work: Path, source) -> System:
    sqlite3.register_adapter(UUID, str)
    sqlite3.register_adapter(dt.datetime, str)
    db = stack.enter_context(closing(sqlite3.connect(work / "sqlite.db")))
    db.execute("PRAGMA mmap_size = 2000000000")
    for name, (columns, _) in _TABLES.items():
        db.execute(f"CREATE TABLE {name} ({columns.replace('UUID', 'TEXT')}) WITHOUT ROWID")
        result = source.execute(f"FROM {name} ORDER BY id")
        marks = ", ".join("?" * len(result.description))
        while rows := result.fetchmany(100_000):
            db.executemany(f"INSERT INTO {name} VALUES ({marks})", rows)
    db.executescript(f"{'; '.join(_INDEXES)}; ANALYZE")
    return lambda sql, params: db.execute(sql, params).fetchall()


def _postgres(stack: ExitStack, work: Path, source) -> System:
    url = stack.enter_context(closing(servers.Postgres())).new_url().partition("?")[0]
    db = stack.enter_context(psycopg.connect(url, autocommit=True, sslmode="disable"))
    for name, (columns, _) in _TABLES.items():
        source.execute(f"COPY (FROM {name} ORDER BY id) TO '{work / name}.csv' (HEADER false)")
        db.execute(f"CREATE TABLE {name} ({columns})")
        with db.cursor().copy(f"COPY {name} FROM STDIN (FORMAT csv)") as copy:
            copy.write((work / f"{name}.csv").read_bytes())
    for statement in (*_INDEXES, "VACUUM ANALYZE"):
        db.execute(statement)
    return lambda sql, params: db.execute(sql.replace("?", "%s"), params).fetchall()
