"""The time to load and to index against DuckDB's COPY, and the peak memory of a statement."""

import multiprocessing
import shutil
import statistics
from pathlib import Path

from harness.timing import timed_run
from systems.duckdb import open_duckdb

import skipstone

_RUNS = 5


def time_builds(source: Path, folder: Path) -> dict[str, float]:
    """Return the median seconds of "load", "plain COPY", "index" and "sorted COPY".

    Skipstone's times include fsync and the commit. DuckDB's COPY does neither.
    """
    times: dict[str, list[float]] = {}
    rows = f"FROM read_parquet({str(source)!r})"
    for _ in range(_RUNS):
        with skipstone.connect(folder / "lake") as db, open_duckdb() as duck:
            plain, ordered = str(folder / "plain.parquet"), str(folder / "sorted.parquet")
            steps = {
                "load": (db.sql, f"CREATE TABLE lineitem AS FROM {str(source)!r}"),
                "plain COPY": (duck.execute, f"COPY ({rows}) TO {plain!r}"),
                "index": (db.sql, "CREATE INDEX by_part ON lineitem (l_partkey)"),
                "sorted COPY": (duck.execute, f"COPY ({rows} ORDER BY l_partkey) TO {ordered!r}"),
            }
            for name, (run, sql) in steps.items():
                times.setdefault(name, []).append(timed_run(lambda: run(sql))[0] / 1000)  # noqa: B023
        shutil.rmtree(folder)
    return {name: statistics.median(each) for name, each in times.items()}


def peak_memory(lake: Path, memory_limit: str, sql: str) -> tuple[float, float]:
    """Run `sql` in a new process, and return the peak resident bytes and the seconds."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_run_and_measure, (lake, memory_limit, sql))


def _run_and_measure(lake: Path, memory_limit: str, sql: str) -> tuple[float, float]:
    with skipstone.connect(lake, memory_limit=memory_limit) as db:
        ms, _ = timed_run(lambda: db.sql(sql))
    return peak_resident_bytes(), ms / 1000


def peak_resident_bytes() -> int:
    """Return this process's peak resident size. Linux only.

    Unlike ru_maxrss, this figure does not inherit the parent's peak.
    """
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024
