"""`skipstone demo`: makes a table, and times queries on it with and without indexes.

The demo first creates indexes that were chosen in advance, and then lets the advisor choose.
"""

from __future__ import annotations

import shlex
import statistics
import time
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table

from skipstone.cli.output import note
from skipstone.cli.progress import progress_bar
from skipstone.cli.script import duration_text
from skipstone.client.connection import Connection
from skipstone.errors import InternalError, ProgrammingError
from skipstone.read.reporting.explain import size_text
from skipstone.read.reporting.scan_stats import Scan

_RUNS = 7
_ADVISE = "ADVISE trips BUDGET '4x' APPLY"
_TRIPS = """
    CREATE TABLE trips AS SELECT
        i AS trip_id,
        TIMESTAMP '2025-01-01' + to_seconds(i * 31536000 // $rows) AS started,
        CAST(hash(i, 'rider') % 400000 AS INTEGER) AS rider_id,
        'BK-' || lpad(CAST(hash(i, 'bike') % 20000 AS VARCHAR), 5, '0') AS bike,
        round(52.3 + hash(i, 'lat') % 40000 / 100000, 5) AS lat,
        round(13.1 + hash(i, 'lon') % 60000 / 100000, 5) AS lon,
        CAST(1 + hash(i, 'fare') % 2500 / 100 AS DECIMAL(6, 2)) AS fare
    FROM range($rows) AS numbers(i)
"""


@dataclass(frozen=True)
class DemoQuery:
    """One query of the demo, with the CREATE INDEX that speeds it up, if it needs one."""

    title: str
    query: str
    index: str | None


@dataclass(frozen=True)
class _Measurement:
    """A query's rows, what its scan read, and its median time."""

    rows: object
    scan: Scan
    seconds: float


_QUERIES = (
    DemoQuery(
        "one rider's trips",
        "SELECT * FROM trips WHERE rider_id = 271828 ORDER BY trip_id",
        "CREATE INDEX by_rider ON trips (rider_id)",
    ),
    DemoQuery(
        "one bike's takings",
        "SELECT count(*), sum(fare) FROM trips WHERE bike = 'BK-04242'",
        "CREATE INDEX by_bike ON trips (bike) INCLUDE (fare)",
    ),
    DemoQuery(
        "trips from one area",
        "SELECT count(*), sum(fare) FROM trips "
        "WHERE lat BETWEEN 52.51 AND 52.52 AND lon BETWEEN 13.42 AND 13.43",
        "CREATE INDEX by_place ON trips USING kdtree (lat, lon) INCLUDE (fare)",
    ),
    DemoQuery(
        "one day's takings",
        "SELECT sum(fare) FROM trips WHERE started >= '2025-07-14' AND started < '2025-07-15'",
        None,
    ),
)


def run_demo(db: Connection, folder: str | None, rows: int) -> None:
    """Run the demo. `folder` is where the lake is kept, or None if it is temporary."""
    if ("trips",) in db.sql("SHOW TABLES").fetchall():
        raise ProgrammingError(
            f'The lake "{folder}" already has a table "trips". Name a new folder.'
        )
    note(f"Making a table of {rows:,} invented bike trips, stored in order of time.")
    with progress_bar(db, "trips"):
        db.sql(_TRIPS, {"rows": rows})
    size = sum(row[-1] for row in db.sql("SHOW FILES FROM trips"))
    note(f"It takes {size_text(size)}. That order serves a query by time, which needs no index.")
    note("Each index is a copy of its rows in another order.\n")

    before = [_measure(db, demo.query) for demo in _QUERIES]
    for index in (demo.index for demo in _QUERIES if demo.index):
        started = time.perf_counter()
        with progress_bar(db, index):
            added = db.sql(index).fetchall()[0][-1]
        took = duration_text(time.perf_counter() - started)
        note(f"{index};\n    adds {size_text(added)} in {took}")
    console = Console(highlight=False, markup=False)
    console.print()
    for demo in _QUERIES:
        console.print(f"-- {demo.title}\n{demo.query};", soft_wrap=True)
    console.print(_compared(db, before))

    note("Now those indexes are dropped, and the advisor designs its own from the same queries.\n")
    for demo in (each for each in _QUERIES if each.index):
        db.sql(f"DROP INDEX {(demo.index or '').split()[2]} ON trips")
    console.print(f"{_ADVISE};")
    with progress_bar(db, _ADVISE):
        advice = db.sql(_ADVISE).fetchall()
    for statement, size, _, speedup in advice:
        remark = f"-- about {size_text(size)}, for a gain of about {speedup}x"
        console.print(f"{remark}\n{statement};", soft_wrap=True)
    console.print(_compared(db, before))
    note(
        f"No query names an index, and every answer stayed the same. Times are medians of {_RUNS}."
    )
    if folder:
        note(f"To explore the lake: skipstone sql {shlex.quote(folder)}")


def _compared(db: Connection, before: list[_Measurement]) -> Table:
    """Time the queries again, check that their answers are unchanged, and tabulate the gains."""
    table = Table("query", box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1))
    table.add_column("source", overflow="fold")
    for heading in ("files\nbefore", "files\nafter", "time\nbefore", "time\nafter", "gain"):
        table.add_column(heading, justify="right", no_wrap=True)
    for demo, old in zip(_QUERIES, before, strict=True):
        new = _measure(db, demo.query)
        if old.rows != new.rows:
            raise InternalError(f"An index changed the answer to: {demo.query}")
        files = (f"{each.scan.files_read}/{each.scan.files_total}" for each in (old, new))
        times = map(duration_text, (old.seconds, new.seconds))
        is_helped = new.scan.source != old.scan.source
        gain = f"{old.seconds / new.seconds:.1f}x" if is_helped else "none"
        table.add_row(demo.title, new.scan.source, *files, *times, gain)
    return table


def _measure(db: Connection, query: str) -> _Measurement:
    times = []
    for _ in range(_RUNS):
        started = time.perf_counter()
        result = db.sql(query)
        times.append(time.perf_counter() - started)
    return _Measurement(result.fetchall(), result.scans[0], statistics.median(times))
