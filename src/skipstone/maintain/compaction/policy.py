"""Decides what compaction is due: flushes, merges, and the extension of indexes.

A copy has the table's rows up to a row id, its watermark, and the rest are its tail. To extend an
index is to add the tail to a copy, or to build missing summaries. A budget limits the work, except
when so many cubes pile up that writers stall: they then wait until the cubes are merged or copied.

These functions look only at the catalog's description of a table, and do no I/O. One size-tiered
rule picks the merges for every layout.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from skipstone.model.schema.definitions import Table
from skipstone.model.schema.partitions import PartitionFilter, matches_filter
from skipstone.model.state.cube import Cube, CubeSet
from skipstone.model.state.deletion_vectors import DeletedRows
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import TableData


@dataclass(frozen=True)
class CompactionThresholds:
    """The numbers at which compaction becomes due.

    The `keyed_` ones are for a table with a primary key. There, every cube slows each upsert and
    each lookup, so merges come sooner. And upserts never stop deleting rows, so the usual share of
    deleted rows would cause constant rewriting.

    A table's `file_rows` caps both `log_rows` (after scaling) and `tail_rows`.

    Attributes:
        log_entries, log_rows, log_bytes: The log is flushed when it reaches any of these. They are
            low since every new process replays the log, and a query that may match it reads all.
        keyed_log_scale: Multiplies `log_rows` and `log_bytes`.
        log_stall_fill: At this multiple of a full log, a writer waits for another's flush.
        tail_rows, tail_cubes: A copy is extended when its tail reaches either of these.
        merge_at, keyed_merge_at: The fewest adjacent cubes that are worth merging.
        size_ratio: A cube joins a merge if it has at most this many times the rows of the newer
            cubes in that merge.
        stall_at: Writers stall when a lookup has to read this many cubes of one partition: cubes
            that overlap in the first sort key, or those of a copy's tail.
        deleted_rows, deleted_share, keyed_deleted_share: A cube is rewritten when its deleted rows
            reach both this number and this share, or are all of its rows.
        cubes_per_deletion: With this many cubes, a writer counts each cube's deleted rows only at
            every second deleted row; with twice as many, at every third; and so on.
        rows_per_deletion, longest_period: Likewise for so many rows, up to this many times over.
        budget_floor, budget_per_row: A writer may rewrite the floor, or this many rows for each row
            that it changed, whichever is more.
        summary_scale: Multiplies a budget for summaries, which cost less than merges.
    """

    log_entries: int = 256
    log_rows: int = 8192
    log_bytes: int = 2 << 20
    keyed_log_scale: int = 8
    log_stall_fill: float = 2
    tail_rows: int = 8192
    tail_cubes: int = 4
    merge_at: int = 5
    keyed_merge_at: int = 3
    size_ratio: float = 1.05
    stall_at: int = 12
    deleted_rows: int = 1000
    deleted_share: float = 0.25
    keyed_deleted_share: float = 0.5
    cubes_per_deletion: int = 16
    rows_per_deletion: int = 20_000
    longest_period: int = 16
    budget_floor: int = 1_000_000
    budget_per_row: int = 8
    summary_scale: int = 4


THRESHOLDS = CompactionThresholds()
"""The thresholds in force. Tests replace this object, so always read it through the module."""


@dataclass(frozen=True)
class CompactionBudget:
    """How much one round of compaction may do, and how hard it looks for work.

    Attributes:
        max_rows: The most rows that may be rewritten for one layout.
        merge_at: The fewest cubes that are worth merging, or None for the usual threshold.
        cheap_rows: A cube of up to this many rows joins a merge however small the newer ones are.
        is_eager: Whether any log is flushed and any tail copied. A cube of up to `cheap_rows` is
            then also rewritten for a single deleted row, or for a dropped column.
        counts_deleted: Whether a cube may be rewritten just for its deleted rows.
    """

    max_rows: float = math.inf
    merge_at: int | None = None
    cheap_rows: float = 64
    is_eager: bool = False
    counts_deleted: bool = True


class CompactionPick(NamedTuple):
    """Adjacent cubes that are to be rewritten as one, with the reason to log for that."""

    cubes: Sequence[Cube]
    reason: str


FULL = CompactionBudget(merge_at=2, cheap_rows=math.inf, is_eager=True)
SMALL = CompactionBudget(THRESHOLDS.budget_floor)
STRATEGIES = {
    "minor": CompactionBudget(),
    "eager": CompactionBudget(merge_at=2, cheap_rows=THRESHOLDS.budget_floor, is_eager=True),
    "full": FULL,
}


def writer_budget(table_data: TableData, added: int, removed: int) -> CompactionBudget:
    """Return the budget of a writer that has just committed these added and removed rows.

    It is proportional to the write, above a floor, so a small write never pays for a huge merge.

    Looking for cubes with many deleted rows costs a count for each cube. So a table with 32 cubes,
    say, is examined only when its total of deleted rows passes a multiple of 3. One with
    many rows is not examined at each deleted row either.
    """
    own = table_data.own_cubes
    period = len(own.cubes) // THRESHOLDS.cubes_per_deletion + 1
    period += min(own.rows // THRESHOLDS.rows_per_deletion, THRESHOLDS.longest_period)
    deleted = table_data.deleted.count
    max_rows = max(THRESHOLDS.budget_floor, THRESHOLDS.budget_per_row * (added + removed))
    return CompactionBudget(
        max_rows, counts_deleted=deleted // period != (deleted - removed) // period
    )


def log_fill(table: Table, table_data: TableData) -> float:
    """Return how full the table's log is. A flush is due at 1.

    It is at least 1 if a cube was written after the log began, since such a cube can be neither
    copied nor merged until the log is flushed.
    """
    log, scale = table_data.log, THRESHOLDS.keyed_log_scale if table.primary_key else 1
    return max(
        len(log) / THRESHOLDS.log_entries,
        log.rows / min(THRESHOLDS.log_rows * scale, table.file_rows),
        log.bytes / (THRESHOLDS.log_bytes * scale),
        table_data.cubes_before_log is not table_data.own_cubes,
    )


def cubes_to_copy(
    copy: Layout, table_data: TableData, budget: CompactionBudget
) -> CompactionPick | None:
    """Return the table's cubes by which a copy should be extended, or None if none are due.

    The tail is due once it is large or scattered enough to slow a lookup, and always under an eager
    budget. The pick is as much of the tail's start as the budget allows.
    """
    watermark = table_data.cubes(copy.id).end_row
    tail, rows = (
        table_data.cubes_before_log.tail(watermark).cubes,
        table_data.cubes_before_log.end_row - watermark,
    )
    is_long = (
        rows >= min(THRESHOLDS.tail_rows, copy.table.file_rows)
        or len(tail) >= THRESHOLDS.tail_cubes
    )
    if not (is_long or budget.is_eager):
        return None
    count = end_row = 0
    for at, cube in enumerate(tail, 1):
        end_row = max(end_row, cube.end_row)
        if end_row - watermark > budget.max_rows:
            break
        if at == len(tail) or tail[at].first_row >= end_row:  # a watermark cannot cut a cube
            count = at
    return CompactionPick(tail[:count], f"it lacked {rows:,} rows") if count else None


def cubes_to_summarize(
    index: Layout, table_data: TableData, budget: CompactionBudget
) -> list[Cube]:
    """Return the table's cubes that lack a summary of this index, as far as the budget allows.

    The newest come first, since a writer's budget is sized for the cubes that it has just written.
    """
    known, found, rows = table_data.summaries.get(index.id, {}), [], 0
    for cube in reversed(table_data.own_cubes.cubes):
        is_due = cube.files and cube.id not in known and index.is_maintained(cube.partition)
        if is_due and rows + cube.rows <= budget.max_rows * THRESHOLDS.summary_scale:
            found.append(cube)
            rows += cube.rows
    return found


def cubes_to_merge(
    layout: Layout,
    table_data: TableData,
    budget: CompactionBudget,
    choice: PartitionFilter | None = None,
) -> list[CompactionPick]:
    """Return the merges that are due in a layout, as far as the budget allows.

    Args:
        choice: If given, only the partitions that have these values are considered.
    """
    found, rows = list[CompactionPick](), 0
    min_cubes = budget.merge_at or (
        THRESHOLDS.keyed_merge_at if layout.table.primary_key else THRESHOLDS.merge_at
    )
    for partition, cubes in table_data.mergeable_cubes(layout.id).partitions.items():
        may_be_due = len(cubes.cubes) >= min_cubes or budget.counts_deleted
        if may_be_due and (not choice or matches_filter(partition, choice)):
            for pick in _merges(layout, cubes, table_data.deleted, budget, min_cubes):
                rows += sum(map(table_data.deleted.live_in, pick.cubes))
                if rows > budget.max_rows:
                    return found
                found.append(pick)
    return found


def cubes_to_end_stall(layout: Layout, table_data: TableData) -> list[CompactionPick]:
    """Return a merge for each partition in which one lookup may have to read too many cubes.

    Writers stall until these merges are done, so no budget applies. If no cubes are of similar
    size, the smallest adjacent pair is merged.
    """
    found = []
    first_key = layout.keys[0].column_id if layout.keys else 0
    for cubes in _stalled_partitions(
        table_data.mergeable_cubes(layout.id), first_key, THRESHOLDS.stall_at
    ):
        windows = [
            each
            for min_cubes in (THRESHOLDS.merge_at, 2)
            for each in _size_tiers(
                cubes, min_cubes, math.inf, CompactionBudget(), THRESHOLDS.size_ratio
            )
        ]
        pairs = [cubes.cubes[at : at + 2] for at in range(len(cubes.cubes) - 1)]
        window = windows[0] if windows else min(pairs, key=lambda two: two[0].rows + two[1].rows)
        found.append(CompactionPick(window, f"{len(cubes.cubes)} runs had piled up"))
    return found


def is_far_behind(copy: Layout, table_data: TableData) -> bool:
    """Whether a copy's tail has so many cubes that writers stall. A lookup reads them all."""
    tail = table_data.cubes_before_log.tail(table_data.cubes(copy.id).end_row)
    return any(len(cubes.cubes) >= THRESHOLDS.stall_at for cubes in tail.partitions.values())


def _merges(
    layout: Layout, cubes: CubeSet, deleted: DeletedRows, budget: CompactionBudget, min_cubes: int
) -> Iterator[CompactionPick]:
    """Yield one partition's merges, then its rewrites for deleted rows and for dropped columns."""
    # Without a sort key, merging cubes that already fill a file lets queries skip nothing more.
    max_cube_rows = math.inf if layout.keys or budget is FULL else layout.table.file_rows - 1
    windows = (
        _size_tiers(cubes, min_cubes, max_cube_rows, budget, THRESHOLDS.size_ratio)
        if len(cubes.cubes) >= min_cubes
        else ()
    )
    reason = (
        "they were small, or of similar size" if budget.is_eager else "they were of similar size"
    )
    yield from (
        CompactionPick(window, "the merge is full" if budget is FULL else reason)
        for window in windows
    )
    merged = {cube.id for window in windows for cube in window}
    share = THRESHOLDS.keyed_deleted_share if layout.table.primary_key else THRESHOLDS.deleted_share
    for cube in cubes.cubes if deleted.count and budget.counts_deleted else ():
        if cube.id not in merged and (count := deleted.count_in(cube)):
            is_cheap = count == cube.rows or (budget.is_eager and cube.rows <= budget.cheap_rows)
            is_worth = is_cheap or count >= max(THRESHOLDS.deleted_rows, cube.rows * share)
            if is_worth and cube.rows - count <= budget.max_rows:
                merged.add(cube.id)
                yield CompactionPick([cube], f"{count:,} of its rows were deleted")
    for cube in cubes.cubes if budget.is_eager else ():
        is_cheap = cube.id not in merged and cube.rows <= budget.cheap_rows
        if is_cheap and layout.has_dropped_column(cube):
            yield CompactionPick([cube], "it held a dropped column")


@lru_cache(maxsize=64)  # every small write calls this, mostly with the same cubes
def _size_tiers(
    cubes: CubeSet,
    min_cubes: int,
    max_cube_rows: float,
    budget: CompactionBudget,
    size_ratio: float,
) -> Sequence[Sequence[Cube]]:
    """Return the groups of at least `min_cubes` adjacent cubes of similar size, newest first.

    A group grows from its newest cube backwards, while the next cube has at most `size_ratio` times
    the rows of the group so far, or at most the budget's `cheap_rows`. Of cubes with 9000, 2000,
    1000 and 1000 rows, oldest first, the last three form a group. No group has more than the
    budget's `max_rows`, or a cube of more than `max_cube_rows`.
    """
    windows, end = [], len(cubes.cubes)
    while end >= min_cubes:
        start, rows = end, 0
        while start > 0:
            older = cubes.cubes[start - 1].rows
            outweighs = rows and older > max(rows * size_ratio, budget.cheap_rows)
            if older > max_cube_rows or rows + older > budget.max_rows or outweighs:
                break
            start, rows = start - 1, rows + older
        if is_enough := end - start >= min_cubes:
            windows.append(cubes.cubes[start:end])
        end = start if is_enough else end - 1
    return windows


@lru_cache(maxsize=64)
def _stalled_partitions(cubes: CubeSet, column_id: int, stall_at: int) -> Sequence[CubeSet]:
    """Return the partitions in which one value of the column can be in `stall_at` cubes or more.

    A `column_id` of 0 stands for a layout with no sort key, which never stalls.
    """
    partitions = cubes.partitions.values() if column_id else ()
    many = (each for each in partitions if len(each.cubes) >= stall_at)
    return [each for each in many if _overlap_depth(each, column_id) >= stall_at]


def _overlap_depth(cubes: CubeSet, column_id: int) -> int:
    """Return the greatest number of cubes whose min/max ranges of the column share a value."""
    bounds = CubeSet(cube for cube in cubes.cubes if cube.rows).zone_map.stats(column_id)
    if bounds is None or bounds.low is None or bounds.high is None:
        return len(cubes.cubes)
    lows, highs = np.sort(bounds.low), np.sort(bounds.high)
    return int((lows.searchsorted(lows, "right") - highs.searchsorted(lows)).max())
