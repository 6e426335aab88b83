"""A clock that tests move forward, to reach what happens after hours or days."""

import time

from skipstone.catalog.admin import read_leases

HOUR, DAY = 3600, 86_400


class MovingClock:
    """Replaces the process's clock with one that `advance` moves ahead of the true time."""

    def __init__(self, monkeypatch):
        self._ahead, true_time = 0, time.time_ns
        monkeypatch.setattr(time, "time_ns", lambda: true_time() + int(self._ahead * 1e9))
        monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9)
        # The files' times do not move, so an open transaction's would pass for leftovers.
        monkeypatch.setattr("skipstone.maintain.vacuum.vacuum.GRACE_SECONDS", 1000 * DAY)

    def advance(self, seconds):
        """Move the clock, and renew the leases of long reads, as their thread would have."""
        self._ahead += seconds
        read_leases.renew_all()
