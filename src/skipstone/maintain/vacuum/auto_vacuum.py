"""Runs VACUUM unasked, for the tables that have `auto_vacuum` on.

One round is due every `_ROUND_SECONDS` for the whole lake, whichever process does it. A writer does
one bounded step after each commit until the round is over. The maintenance job does all of it.
"""

from __future__ import annotations

import logging
import time
from contextlib import suppress

from skipstone.catalog.admin import leases
from skipstone.catalog.admin.read_leases import QUERY_GRACE_SECONDS
from skipstone.engine.engine import Engine
from skipstone.errors import ConflictError, Error
from skipstone.store.interrupts import is_interrupted
from skipstone.table.lake import Lake

_log = logging.getLogger("skipstone.maintenance")

# Each round may add an undo cube to a table, and time travel reads all those since its version.
_ROUND_SECONDS = 1800
_LOOK_SECONDS, _IDLE_LOOK_SECONDS = 60, 300
_STEP_ROWS = 2_000_000
_WORK, _PAUSE = "vacuum", "vacuum/pause"


def look_number() -> int:
    """Return a number that changes when an idle maintenance job should look for a round again."""
    return int(time.time() // _IDLE_LOOK_SECONDS)


class AutoVacuum:
    """One connection's share in the automatic VACUUM. A failure is only logged."""

    def __init__(self, lake: Lake, engine: Engine) -> None:
        self._lake, self._engine = lake, engine
        self._last_look = 0.0

    def after_write(self) -> None:
        """Do a step if a round is due. Most calls only read the clock."""
        if not 0 <= time.time() - self._last_look < _LOOK_SECONDS:
            self._work(is_whole=False)

    def finish_round(self) -> None:
        """Do all of a round, if one is due."""
        self._work(is_whole=True)

    def _work(self, is_whole: bool) -> None:
        self._last_look, database = time.time(), self._lake.catalog.database
        try:
            with suppress(ConflictError):
                if self._is_due():
                    with leases.lease(database, _WORK) as granted:
                        if granted:
                            self._vacuum(is_whole)
        except Error as error:
            if not is_interrupted():
                _log.warning("The automatic VACUUM was deferred: %s", error)

    def _is_due(self) -> bool:
        catalog = self._lake.catalog
        if not catalog.history.is_older_than(QUERY_GRACE_SECONDS):
            return False
        return not leases.is_paused(catalog.database, _PAUSE, _ROUND_SECONDS)

    def _vacuum(self, is_whole: bool) -> None:
        from skipstone.maintain.vacuum.vacuum import Vacuum  # most programs never get here

        vacuum = Vacuum(self._lake, self._engine, is_automatic=True)
        if is_whole:
            vacuum.run()
        if not is_whole and vacuum.step(_STEP_ROWS):
            self._last_look = 0
        else:
            leases.pause(self._lake.catalog.database, _PAUSE, _ROUND_SECONDS)
        if sizes := vacuum.deleted.values():
            _log.info("Vacuumed %s files of %s bytes.", f"{len(sizes):,}", f"{sum(sizes):,}")
