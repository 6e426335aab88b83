"""A lake in S3 and PostgreSQL against one on the local disk, each with and without encryption.

S3 is moto on loopback, behind a proxy that delays and records each request.
"""

import statistics
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import servers
from harness import data
from harness.timing import sorted_rows, time_classes, timed_run
from harness.workload import COPIES, queries
from proxies import S3Proxy, in_sequence
from systems.skipstone import SkipstoneConnection

import skipstone
from cases.tpch import TABLES, read_queries
from skipstone.store.crypto.root_keys import write_key_file

LOCAL, LOCAL_ENCRYPTED, S3, S3_ENCRYPTED = "local", "local, encrypted", "S3", "S3, encrypted"

_DELAY_SECONDS = 0.02
_COLD_RUNS = 10
_SCAN_RUNS = 5
_SCAN = "SELECT max(COLUMNS(*)), count(*) FROM lineitem WHERE l_quantity + l_tax > 0"


class TpchLake(SkipstoneConnection):
    """A lake with all of TPC-H at SF1, and the sorted copies of `lineitem`.

    Queries use a second connection. It has nothing in memory at first, but shares the disk cache
    that the load filled.
    """

    def __init__(self, name: str, sources: Path, location: str | Path, **options: object) -> None:
        self.connect = partial(skipstone.connect, location, **options)
        with self.connect() as db:
            for table in TABLES:
                db.load(table, data.table(sources, 1, table))
            for index, column in COPIES.items():
                db.sql(f"CREATE INDEX {index} ON lineitem ({column})")
        super().__init__(name, self.connect())


class StorageComparison(ExitStack):
    """The four lakes and their servers, as a context manager that closes them all."""

    def __init__(self, sources: Path, work: Path) -> None:
        super().__init__()
        servers.stay_on_loopback()
        self._work = work
        moto, postgres = (
            self.enter_context(closing(s())) for s in (servers.Moto, servers.Postgres)
        )
        self._proxy = self.enter_context(closing(S3Proxy(moto.port, _DELAY_SECONDS)))
        write_key_file(work / "key")
        key, bucket = f"file:{work / 'key'}", f"s3://{moto.new_bucket()}"
        remote = {"storage_options": moto.options(self._proxy.url), "cache_dir": work / "cache"}
        self.all = [
            TpchLake(LOCAL, sources, work / "plain"),
            TpchLake(LOCAL_ENCRYPTED, sources, work / "encrypted", key=key),
            TpchLake(S3, sources, f"{bucket}/plain", catalog=postgres.new_url(), **remote),
            TpchLake(
                S3_ENCRYPTED,
                sources,
                f"{bucket}/encrypted",
                catalog=postgres.new_url(),
                key=key,
                **remote,
            ),
        ]
        for lake in self.all:
            self.callback(lake.db.close)
        self._proxy.requests.clear()

    def warm_times(self, tpch: Path | None) -> tuple[dict[str, dict[str, float]], int]:
        """Return milliseconds by lake and measure, and the number of S3 requests for data files.

        Args:
            tpch: The folder of TPC-H's queries, which are left out if it is None.
        """
        times = time_classes(self.all, 1, 100)
        scans = {
            "scan": [_SCAN],
            "TPC-H": read_queries(tpch) if tpch else [],
        }
        for measure, texts in scans.items():
            medians = [self._time_in_turns(sql, reconnect=False) for sql in texts]
            for lake, each in zip(self.all, zip(*medians, strict=True), strict=bool(texts)):
                times[lake.name][measure] = sum(each)
        for lake, ms in zip(self.all, self._time_in_turns(_SCAN, reconnect=True), strict=True):
            times[lake.name]["first scan"] = ms
        reads = [each for each in self._proxy.requests if "/data/" in each.path]
        return times, len(reads)

    def cold_lookups(self, lake: TpchLake) -> tuple[int, int, float]:
        """Time lookups of class b, each with a new connection and an empty cache.

        Returns the most requests in sequence and the most bytes of any lookup, and the median
        milliseconds.
        """
        found = []
        for number, query in enumerate(queries("b", 1, _COLD_RUNS)):
            with lake.connect(cache_dir=self._work / f"cold {lake.name} {number}") as db:
                self._proxy.requests.clear()
                ms, _ = timed_run(partial(_run_query, db, query.sql("lineitem")))
                requests = self._proxy.requests
                found.append((in_sequence(requests), sum(each.bytes for each in requests), ms))
        chains, sizes, times = zip(*found, strict=True)
        return max(chains), max(sizes), statistics.median(times)

    def _time_in_turns(self, sql: str, reconnect: bool) -> list[float]:
        """Return each lake's median milliseconds for `sql`. The answers must agree.

        With `reconnect`, each run has a new connection, and so finds nothing cached in memory.
        """
        runs = []
        for _ in range(_SCAN_RUNS):
            with ExitStack() as new:
                dbs = [new.enter_context(x.connect()) if reconnect else x.db for x in self.all]
                timed = [timed_run(partial(_run_query, db, sql)) for db in dbs]
            if any(sorted_rows(table) != sorted_rows(timed[0][1]) for _, table in timed):
                raise SystemExit(f"The lakes differ on {sql}")
            runs.append([ms for ms, _ in timed])
        return list(map(statistics.median, zip(*runs, strict=True)))


def _run_query(db: skipstone.Connection, sql: str) -> object:
    return db.sql(sql).to_arrow_table()
