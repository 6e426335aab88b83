"""When to flush, to extend a copy, and to merge. One size-tiered rule serves every layout."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from skipstone.model.schema.definitions import Table
from skipstone.model.schema.partitions import Choice, is_chosen
from skipstone.model.state.cube import Cube, CubeSet
from skipstone.model.state.deletion_vectors import DeletedRows
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import TableData

_MERGE_AT = 5
_KEYED_MERGE_AT = 3  # every run costs each upsert and each lookup, and soon has dead rows
CROWDED_AT = 12

# Every new process replays the log, and every query that it may match reads all of it.
_LOG_ENTRIES = 256
_LOG_ROWS = 8192
_LOG_BYTES = 2 << 20
_KEYED_LOG_SCALE = 8
_TAIL_ROWS = 8192
_TAIL_CUBES = 4
_SIMILAR = 1.05
_DELETED_ROWS = 1000
_DELETED_SHARE = 0.25
_KEYED_DELETED_SHARE = 0.5  # upserts never stop killing rows, so a lower share would rewrite often
_CUBES_PER_DELETION = 16
_BUDGET_FLOOR = 1_000_000
_BUDGET_PER_ROW = 8
_SUMMARY_SCALE = 4  # a summary takes less work than a merge, whose inputs may be partly dead


@dataclass(frozen=True)
class CompactionBudget:
    """At most `max_rows` are rewritten for a layout, in merges of `merge_at` cubes or more, if set.

    A cube of up to `cheap_rows` joins a merge whatever the size of the newer ones. If `is_eager`,
    it is also rewritten for any dead row or dropped column, and any log is flushed and any tail
    copied. Unless it `counts_dead`, no cube is rewritten for its dead rows alone.
    """

    max_rows: float = math.inf
    merge_at: int | None = None
    cheap_rows: float = 64
    is_eager: bool = False
    counts_deleted: bool = True


class CompactionPick(NamedTuple):
    cubes: Sequence[Cube]
    reason: str


FULL = CompactionBudget(merge_at=2, cheap_rows=math.inf, is_eager=True)
SMALL = CompactionBudget(_BUDGET_FLOOR)
STRATEGIES = {
    "minor": CompactionBudget(),
    "eager": CompactionBudget(merge_at=2, cheap_rows=_BUDGET_FLOOR, is_eager=True),
    "full": FULL,
}


def writers_share(table_data: TableData, added: int, removed: int) -> CompactionBudget:
    """Among many cubes, counting the dead rows of each is worth it only every so many deaths."""
    period, deleted = len(table_data.own.cubes) // _CUBES_PER_DELETION + 1, table_data.deleted.count
    max_rows = max(_BUDGET_FLOOR, _BUDGET_PER_ROW * (added + removed))
    return CompactionBudget(
        max_rows, counts_deleted=deleted // period != (deleted - removed) // period
    )


def log_fill(table: Table, table_data: TableData) -> float:
    """From 1 on, a flush is due. A cube after the log cannot be copied or merged until then."""
    log, scale = table_data.log, _KEYED_LOG_SCALE if table.key else 1
    return max(
        len(log) / _LOG_ENTRIES,
        log.rows / min(_LOG_ROWS * scale, table.file_rows),
        log.bytes / (_LOG_BYTES * scale),
        table_data.base is not table_data.own,
    )


def cubes_to_copy(
    copy: Layout, table_data: TableData, effort: CompactionBudget
) -> CompactionPick | None:
    """The start of the tail, once the tail is large or scattered enough to slow a lookup."""
    watermark = table_data.cubes(copy.id).end_row
    tail, rows = table_data.base.tail(watermark).cubes, table_data.base.end_row - watermark
    is_long = rows >= min(_TAIL_ROWS, copy.table.file_rows) or len(tail) >= _TAIL_CUBES
    if not (is_long or effort.is_eager):
        return None
    count = end_row = 0
    for at, cube in enumerate(tail, 1):
        end_row = max(end_row, cube.end_row)
        if end_row - watermark > effort.max_rows:
            break
        if at == len(tail) or tail[at].first_row >= end_row:  # no partition's cube lies across
            count = at
    return CompactionPick(tail[:count], f"it lacked {rows:,} rows") if count else None


def cubes_to_summarize(
    index: Layout, table_data: TableData, effort: CompactionBudget
) -> list[Cube]:
    """The newest first, since a writer's share is measured by those."""
    known, found, rows = table_data.summaries.get(index.id, {}), [], 0
    for cube in reversed(table_data.own.cubes):
        is_due = cube.files and cube.id not in known and index.is_kept_up(cube.partition)
        if is_due and rows + cube.rows <= effort.max_rows * _SUMMARY_SCALE:
            found.append(cube)
            rows += cube.rows
    return found


def cubes_to_merge(
    layout: Layout, table_data: TableData, effort: CompactionBudget, choice: Choice | None = None
) -> list[CompactionPick]:
    found, rows = list[CompactionPick](), 0
    least = effort.merge_at or (_KEYED_MERGE_AT if layout.table.key else _MERGE_AT)
    for partition, cubes in table_data.settled(layout.id).partitions.items():
        may_be_due = len(cubes.cubes) >= least or effort.counts_deleted
        if may_be_due and (not choice or is_chosen(partition, choice)):
            for due in _merges(layout, cubes, table_data.deleted, effort, least):
                rows += sum(map(table_data.deleted.live_in, due.cubes))
                if rows > effort.max_rows:
                    return found
                found.append(due)
    return found


def cubes_to_thin_out(layout: Layout, table_data: TableData) -> list[CompactionPick]:
    """Back-pressure: where a lookup meets too many runs, a writer merges whatever that costs."""
    found = []
    for cubes in _crowded(
        table_data.settled(layout.id), layout.keys[0].column_id if layout.keys else 0
    ):
        windows = [
            each
            for least in (_MERGE_AT, 2)
            for each in _tiers(cubes, least, math.inf, CompactionBudget())
        ]
        pairs = [cubes.cubes[at : at + 2] for at in range(len(cubes.cubes) - 1)]
        window = windows[0] if windows else min(pairs, key=lambda two: two[0].rows + two[1].rows)
        found.append(CompactionPick(window, f"{len(cubes.cubes)} runs had piled up"))
    return found


def is_far_behind(copy: Layout, table_data: TableData) -> bool:
    """Back-pressure for a copy: every lookup reads all the runs of its tail."""
    tail = table_data.base.tail(table_data.cubes(copy.id).end_row)
    return any(len(cubes.cubes) >= CROWDED_AT for cubes in tail.partitions.values())


def _merges(
    layout: Layout, cubes: CubeSet, deleted: DeletedRows, effort: CompactionBudget, least: int
) -> Iterator[CompactionPick]:
    # With no order to improve, a cube that fills a file is as good as it will get.
    largest = math.inf if layout.keys or effort is FULL else layout.table.file_rows - 1
    windows = _tiers(cubes, least, largest, effort) if len(cubes.cubes) >= least else ()
    reason = (
        "they were small, or of similar size" if effort.is_eager else "they were of similar size"
    )
    yield from (
        CompactionPick(window, "the merge is full" if effort is FULL else reason)
        for window in windows
    )
    merged = {cube.id for window in windows for cube in window}
    share = _KEYED_DELETED_SHARE if layout.table.key else _DELETED_SHARE
    for cube in cubes.cubes if deleted.count and effort.counts_deleted else ():
        if cube.id not in merged and (count := deleted.count_in(cube)):
            is_cheap = count == cube.rows or (effort.is_eager and cube.rows <= effort.cheap_rows)
            is_worth = is_cheap or count >= max(_DELETED_ROWS, cube.rows * share)
            if is_worth and cube.rows - count <= effort.max_rows:
                merged.add(cube.id)
                yield CompactionPick([cube], f"{count:,} of its rows were dead")
    for cube in cubes.cubes if effort.is_eager else ():
        is_cheap = cube.id not in merged and cube.rows <= effort.cheap_rows
        if is_cheap and layout.has_dropped_column(cube):
            yield CompactionPick([cube], "it held a dropped column")


@lru_cache(maxsize=64)  # every small write asks
def _tiers(
    cubes: CubeSet, least: int, largest: float, effort: CompactionBudget
) -> Sequence[Sequence[Cube]]:
    """Neighbours of which each older one is no larger than the newer ones together."""
    windows, end = [], len(cubes.cubes)
    while end >= least:
        start, rows = end, 0
        while start > 0:
            older = cubes.cubes[start - 1].rows
            outweighs = rows and older > max(rows * _SIMILAR, effort.cheap_rows)
            if older > largest or rows + older > effort.max_rows or outweighs:
                break
            start, rows = start - 1, rows + older
        if is_enough := end - start >= least:
            windows.append(cubes.cubes[start:end])
        end = start if is_enough else end - 1
    return windows


@lru_cache(maxsize=64)
def _crowded(cubes: CubeSet, column_id: int) -> Sequence[CubeSet]:
    """The partitions in which one value of the column can be in too many cubes."""
    partitions = cubes.partitions.values() if column_id else ()
    many = (each for each in partitions if len(each.cubes) >= CROWDED_AT)
    return [each for each in many if _depth(each, column_id) >= CROWDED_AT]


def _depth(cubes: CubeSet, column_id: int) -> int:
    bounds = CubeSet(cube for cube in cubes.cubes if cube.rows).zones.bounds(column_id)
    if bounds is None or bounds.low is None or bounds.high is None:
        return len(cubes.cubes)
    lows, highs = np.sort(bounds.low), np.sort(bounds.high)
    return int((lows.searchsorted(lows, "right") - highs.searchsorted(lows)).max())
