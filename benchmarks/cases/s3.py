"""A lake in S3 and PostgreSQL against one on the local disk, each plain and encrypted."""

import statistics
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import servers
from harness import data
from harness.timing import rows_of, time_classes, timed_run
from harness.workload import COPIES, queries
from proxies import S3Proxy, in_sequence
from systems.skipstone import SkipstoneConnection

import skipstone
from cases.tpch import TABLES, texts_in
from skipstone.store.crypto.root_keys import write_key_file

LOCAL, LOCAL_ENCRYPTED, S3, S3_ENCRYPTED = "local", "local, encrypted", "S3", "S3, encrypted"

_DELAY_SECONDS = 0.02
_COLD_RUNS = 10
_SCAN_RUNS = 5
_SCAN = "SELECT max(COLUMNS(*)), count(*) FROM lineitem WHERE l_quantity + l_tax > 0"


class Lake(SkipstoneConnection):
    """It is read through a new connection, which has the writer's cache on disk."""

    def __init__(self, name: str, sources: Path, location: str | Path, **options: object) -> None:
        self.connect = partial(skipstone.connect, location, **options)
        with self.connect() as db:
            for table in TABLES:
                db.load(table, data.table(sources, 1, table))
            for index, column in COPIES.items():
                db.sql(f"CREATE INDEX {index} ON lineitem ({column})")
        super().__init__(name, self.connect())


class Lakes(ExitStack):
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
            Lake(LOCAL, sources, work / "plain"),
            Lake(LOCAL_ENCRYPTED, sources, work / "sealed", key=key),
            Lake(S3, sources, f"{bucket}/plain", catalog=postgres.new_url(), **remote),
            Lake(
                S3_ENCRYPTED,
                sources,
                f"{bucket}/sealed",
                catalog=postgres.new_url(),
                key=key,
                **remote,
            ),
        ]
        for lake in self.all:
            self.callback(lake.db.close)
        self._proxy.requests.clear()

    def warm_times(self, tpch: Path | None) -> tuple[dict[str, dict[str, float]], int]:
        """Milliseconds by lake and measure, and the requests that all of them took."""
        times = time_classes(self.all, 1, 100)
        scans = {
            "scan": [_SCAN],
            "TPC-H": texts_in(tpch) if tpch else [],
        }
        for measure, texts in scans.items():
            medians = [self._in_turns(sql, is_new=False) for sql in texts]
            for lake, each in zip(self.all, zip(*medians, strict=True), strict=bool(texts)):
                times[lake.name][measure] = sum(each)
        for lake, ms in zip(self.all, self._in_turns(_SCAN, is_new=True), strict=True):
            times[lake.name]["first scan"] = ms
        reads = [each for each in self._proxy.requests if "/data/" in each.path]
        return times, len(reads)

    def cold_lookups(self, lake: Lake) -> tuple[int, int, float]:
        """The most requests in sequence and the most bytes, and the median milliseconds."""
        found = []
        for number, query in enumerate(queries("b", 1, _COLD_RUNS)):
            with lake.connect(cache_dir=self._work / f"cold {lake.name} {number}") as db:
                self._proxy.requests.clear()
                ms, _ = timed_run(partial(_answer, db, query.sql("lineitem")))
                requests = self._proxy.requests
                found.append((in_sequence(requests), sum(each.bytes for each in requests), ms))
        chains, sizes, times = zip(*found, strict=True)
        return max(chains), max(sizes), statistics.median(times)

    def _in_turns(self, sql: str, is_new: bool) -> list[float]:
        """A new connection has nothing in memory."""
        runs = []
        for _ in range(_SCAN_RUNS):
            with ExitStack() as new:
                dbs = [new.enter_context(x.connect()) if is_new else x.db for x in self.all]
                timed = [timed_run(partial(_answer, db, sql)) for db in dbs]
            if any(rows_of(table) != rows_of(timed[0][1]) for _, table in timed):
                raise SystemExit(f"The lakes differ on {sql}")
            runs.append([ms for ms, _ in timed])
        return list(map(statistics.median, zip(*runs, strict=True)))


def _answer(db: skipstone.Connection, sql: str) -> object:
    return db.sql(sql).to_arrow_table()
