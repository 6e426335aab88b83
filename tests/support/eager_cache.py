"""Makes the scan cache fill at the first chance, so that small tests exercise it."""

from skipstone.store.background import BackgroundThread
from skipstone.table.scan_cache import demand, log_tables


def fill_eagerly(monkeypatch, waits=True):
    """Start a fill for each scan that the cache lacks. The query `waits` for it, or not."""
    for name in ("_LEAST_RUNNING", "_LEAST_LOST", "_UPDATE_PER_BYTE"):
        monkeypatch.setattr(demand, name, 0)
    monkeypatch.setattr(demand, "_SCANS_WORTH_A_FILL", 1e-9)
    monkeypatch.setattr(log_tables, "_LEAST_CACHED_ROWS", 1)
    start = BackgroundThread.start

    def start_and_wait(thread, work):
        start(thread, work)
        if thread._running:
            thread._running[0].join()

    if waits:
        monkeypatch.setattr(BackgroundThread, "start", start_and_wait)
