"""The server's Prometheus metrics. Anyone may read them, so none names an account."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

_COMMON: dict[str, Any] = {"namespace": "skipstone", "registry": REGISTRY}

REQUESTS = Counter("requests", "Requests that needed DuckDB.", ["outcome"], **_COMMON)
REQUEST_SECONDS = Histogram(
    "request_seconds",
    "The running time of requests.",
    buckets=(0.002, 0.01, 0.05, 0.25, 1, 5, 30, 300),
    **_COMMON,
)
RUNNING = Gauge("requests_running", "Requests that are running now.", **_COMMON)
WAITING = Gauge("requests_waiting", "Requests that are waiting to start.", **_COMMON)
SESSIONS = Gauge("sessions", "Logins that have not ended.", **_COMMON)
LOGINS = Counter("logins", "Attempts to log in.", ["outcome"], **_COMMON)
MAINTENANCE = Counter("maintenance_commits", "Flushes, merges and refreshes.", **_COMMON)
