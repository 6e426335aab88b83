"""Writes to a table with a UNIQUE and a FOREIGN KEY, on Skipstone and on a DuckDB file."""

import random
import statistics
from contextlib import closing
from functools import partial
from pathlib import Path

from harness.timing import timed_run
from systems.duckdb import open_duckdb

import skipstone

_TEAMS, _FIRST_RUNS, _RUNS = 100_000, 100, 600
_TABLES = f"""
    CREATE TABLE teams (id INTEGER PRIMARY KEY); INSERT INTO teams FROM range({_TEAMS});
    CREATE TABLE members (id BIGINT, login TEXT UNIQUE, team INTEGER REFERENCES teams (id))"""
_LOAD = f"INSERT INTO members SELECT i, md5(i::TEXT)[:20], hash(i) % {_TEAMS} FROM range(?) r(i)"


def time_writes(rows: int, work: Path) -> tuple[list[float], list[float]]:
    """Return the milliseconds of a bulk load, and the medians of later one-row inserts.

    Each list has Skipstone's figure, and then DuckDB's.
    """
    work.mkdir(parents=True, exist_ok=True)
    rng, loads, inserts = random.Random(rows), [], []
    with (
        skipstone.connect(work / "lake") as ours,
        closing(open_duckdb(work / "peer.duckdb")) as theirs,
    ):
        for db in (ours, theirs):
            db.execute(_TABLES)
            loads.append(timed_run(partial(db.execute, _LOAD, [rows]))[0])
        for number in range(_FIRST_RUNS + _RUNS):
            row = [rows + number, rng.randbytes(10).hex(), rng.randrange(_TEAMS)]
            sql = "INSERT INTO members VALUES (?, ?, ?)"
            inserts.append([timed_run(partial(db.execute, sql, row))[0] for db in (ours, theirs)])
    return loads, list(map(statistics.median, zip(*inserts[_FIRST_RUNS:], strict=True)))
