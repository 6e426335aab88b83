"""The time to load a CSV file, against DuckDB's when it infers types from the whole file."""

import shutil
import statistics
from pathlib import Path

from harness.timing import timed_run
from systems.duckdb import open_duckdb

import skipstone

_RUNS = 3


def time_csv_loads(source: Path, folder: Path) -> tuple[float, float]:
    """Return the median seconds of Skipstone and of DuckDB, each loading a durable table."""
    path, lake, times = folder / "lineitem.csv", folder / "lake", []
    open_duckdb().execute(f"COPY (FROM {str(source)!r}) TO {str(path)!r}")
    load = f"CREATE TABLE t AS FROM read_csv({str(path)!r}, sample_size = -1); CHECKPOINT"
    for _ in range(_RUNS):
        with skipstone.connect(lake) as db, open_duckdb(str(lake / "peer.duckdb")) as duck:
            runs = (lambda: db.load("t", path)), (lambda: duck.execute(load))
            times.append([timed_run(run)[0] / 1000 for run in runs])
            digest = "SELECT sum(hash(t)) FROM t"
            if db.sql(digest).fetchall() != duck.execute(digest).fetchall():
                raise SystemExit("Skipstone and DuckDB have loaded different rows.")
        shutil.rmtree(lake)
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    return ours, theirs
