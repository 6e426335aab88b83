"""Counts the time that scans lose for want of the scan cache, to tell when filling it pays.

All times are estimates, in seconds of one core.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from pyroaring import BitMap64

from skipstone.model.state.cube import Cube
from skipstone.plan.pruning.zone_pruning import RowGroupSelection
from skipstone.table.scan_cache.cache_file import CacheFile
from skipstone.table.scan_cache.id_filter import id_test_seconds

_LOST_PER_VALUE, _LOST_PER_SCAN = 3.3e-9, 3e-4
_SCANS_WORTH_A_FILL = 10  # a fill takes as long as this many scans of the same values lose
_WEIGHT_OF_A_REPEAT = 4  # a query that has run before will most likely run again
_UPDATE_PER_BYTE = 1e-9
_MAX_LAYOUTS, _MAX_FILES = 4096, 50_000  # those that are gone would otherwise pile up
# A program that is shorter than this, or scans less, would end before it gained anything.
_LEAST_RUNNING, _LEAST_LOST = 2.0, 0.15


@dataclass(eq=False)
class LayoutDemand:
    """What the scans of one layout have lacked since its last fill.

    Attributes:
        rows: The number of rows of each data file that was not in the cache, by the file's path.
        lost: The time lost by reading those files.
        filtering: The time lost by filtering out rows that were deleted after a fill.
        filtered_bytes: The size of each cache file that has such rows, by its path.
    """

    table_id: str
    layout_id: str
    column_ids: set[int] = field(default_factory=set)
    rows: dict[str, int] = field(default_factory=dict)
    lost: float = 0.0
    filtering: float = 0.0
    filtered_bytes: dict[str, int] = field(default_factory=dict)
    total_rows: int = 0

    @property
    def fill_seconds(self) -> float:
        one_scan = self.total_rows * len(self.column_ids) * _LOST_PER_VALUE + _LOST_PER_SCAN
        return _SCANS_WORTH_A_FILL * one_scan

    def fill_pays(self, factor: int = 1) -> bool:
        """Whether the time lost is `factor` times that which justifies a fill."""
        return self.lost >= factor * self.fill_seconds

    def update_pays(self, factor: int) -> bool:
        """The same, for deleting rows from the cache files."""
        return self.filtering > factor * sum(self.filtered_bytes.values()) * _UPDATE_PER_BYTE


class Demand:
    """The demand of one process for one lake's layouts. Threads may share it.

    The methods that count a scan return whether a fill has come to pay.
    """

    def __init__(self) -> None:
        self._layouts: dict[str, LayoutDemand] = {}
        self._failures: dict[str, int] = {}
        self._lost, self._first_miss = 0.0, 0.0
        self._is_lasting = False
        self._lock = threading.Lock()

    def add_miss(
        self, selection: RowGroupSelection, column_ids: Iterable[int], is_repeat: bool
    ) -> bool:
        """Count a scan of these blocks from their data files, by a query that may be a repeat."""
        if selection.manifest.files[0].external:  # other programs may rewrite those
            return False
        ids, files = set(column_ids), selection.files()
        lost = selection.rows() * len(ids) * _LOST_PER_VALUE + _LOST_PER_SCAN
        with self._lock:
            demand = self._of(selection.cube)
            demand.column_ids |= ids
            demand.total_rows += sum(each.rows for each in files if each.path not in demand.rows)
            demand.rows |= {each.path: each.rows for each in files}
            demand.lost += lost * (_WEIGHT_OF_A_REPEAT if is_repeat else 1)
        return self._count(demand, lost)

    def add_filtering(self, file: CacheFile, cube: Cube, rows: int, deleted: BitMap64) -> bool:
        """Count a scan of a cache file that has to leave out these ids."""
        with self._lock:
            demand = self._of(cube)
            demand.filtered_bytes[file.path] = file.bytes
            demand.filtering += (lost := rows * id_test_seconds(deleted))
        return self._count(demand, lost)

    def take_due(self) -> LayoutDemand | None:
        """Remove and return the demand whose fill pays most, if any pays."""
        with self._lock:
            due = filter(self._pays, self._layouts.values())
            best = max(
                due, key=lambda each: (each.lost + each.filtering) / each.fill_seconds, default=None
            )
            return best and self._layouts.pop(best.layout_id)

    def note_outcome(self, demand: LayoutDemand, is_met: bool) -> None:
        """Make the layout's next fill wait twice as long, after each one that was in vain."""
        self._failures[demand.layout_id] = (
            0 if is_met else self._failures.get(demand.layout_id, 0) + 1
        )

    def _of(self, cube: Cube) -> LayoutDemand:
        known = self._layouts.get(cube.layout_id)
        if known is None or len(known.rows) > _MAX_FILES:
            if len(self._layouts) >= _MAX_LAYOUTS:
                del self._layouts[next(iter(self._layouts))]
            self._layouts[cube.layout_id] = LayoutDemand(cube.table_id, cube.layout_id)
        return self._layouts[cube.layout_id]

    def _pays(self, demand: LayoutDemand) -> bool:
        factor = 1 << self._failures.get(demand.layout_id, 0)
        return demand.fill_pays(factor) or demand.update_pays(factor)

    def _count(self, demand: LayoutDemand, lost: float) -> bool:
        if not self._is_lasting:
            self._first_miss = self._first_miss or time.monotonic()
            self._lost += lost
            has_run_long = time.monotonic() - self._first_miss >= _LEAST_RUNNING
            self._is_lasting = has_run_long and self._lost >= _LEAST_LOST
        return self._is_lasting and self._pays(demand)
