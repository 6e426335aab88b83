"""The server's Prometheus metrics. Anyone may read them, so none names an account.

Each worker counts in files of the folder PROMETHEUS_MULTIPROC_DIR, and `exposition` adds those up.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from prometheus_client import Counter, Gauge, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from skipstone.server.workers import Worker

_COMMON: dict[str, Any] = {"namespace": "skipstone", "registry": None}
_SUMMED: dict[str, Any] = {"multiprocess_mode": "livesum", **_COMMON}

REQUESTS = Counter("requests", "Requests that needed DuckDB.", ["outcome"], **_COMMON)
REQUESTS_BY_OUTCOME = {e: REQUESTS.labels(e) for e in ("ok", "error", "timeout", "cancelled")}
REQUEST_SECONDS = Histogram(
    "request_seconds",
    "The running time of requests.",
    buckets=(0.002, 0.01, 0.05, 0.25, 1, 5, 30, 300),
    **_COMMON,
)
RUNNING = Gauge("requests_running", "Requests that are running now.", **_SUMMED)
WAITING = Gauge("requests_waiting", "Requests that are waiting to start.", **_SUMMED)
SESSIONS = Gauge("sessions", "Logins that have not ended.", **_SUMMED)
LOGINS = Counter("logins", "Attempts to log in.", ["outcome"], **_COMMON)
MAINTENANCE = Counter("maintenance_commits", "Flushes, merges and refreshes.", **_COMMON)


def exposition(worker: Worker) -> bytes:
    """Return the metrics of the whole server, in Prometheus's text format."""
    return generate_latest(_AllWorkers(worker))


class _AllWorkers(Collector):
    """Skipstone's own metrics, and the usual ones of a process, summed over the workers."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def collect(self) -> Iterator[Metric]:
        yield from MultiProcessCollector(None, self._worker.folder).collect()  # type: ignore[no-untyped-call]
        by_name: dict[str, list[Metric]] = defaultdict(list)
        for id_ in self._worker.process_ids():
            for metric in ProcessCollector(pid=id_.__int__, registry=None).collect():
                by_name[metric.name].append(metric)
        for name, (first, *others) in by_name.items():
            values = (each.samples[0].value for each in (first, *others))
            total = min(values) if name == "process_start_time_seconds" else sum(values)
            first.samples = [first.samples[0]._replace(value=total)]
            yield first
