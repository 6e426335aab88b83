"""Turns what the compaction policy finds due into jobs: flushes, merges and index builds.

Each public function returns the jobs of one kind that a layout needs at one version, and does none
of the work. A copy's tail is the part of the table that the copy lacks, and to extend the copy is
to add those rows. Writers stall when too many cubes have piled up.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from skipstone.common.formatting import counted
from skipstone.maintain.compaction import policy
from skipstone.maintain.compaction.cube_builder import CubeBuilder
from skipstone.maintain.compaction.policy import CompactionBudget, CompactionPick
from skipstone.model.schema.partitions import PartitionFilter, partition_name
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import TableData


class CompactionJob(NamedTuple):
    """One flush, merge or index build that is ready to run.

    Attributes:
        rows: About how many rows it processes.
        report: What to log once it has been committed.
    """

    run: Callable[[CubeBuilder], None]
    rows: int
    report: str


JobPlanner = Callable[[Layout, TableData], list[CompactionJob]]
"""One of the functions below, with any further arguments bound."""


def flush(layout: Layout, table_data: TableData, due_at: float = 0) -> list[CompactionJob]:
    """Return the job that flushes the log, unless it is empty or its fill is below `due_at`.

    A fill of 1 is a full log.
    """
    log, fill = table_data.log, policy.log_fill(layout.table, table_data)
    if not log or fill < due_at:
        return []
    reason = "the log was due" if fill >= 1 else "all of it was asked for"
    report = f"flushed {counted(log.rows, 'row')} of {counted(len(log), 'write')}, since {reason}"
    return [CompactionJob(partial(CubeBuilder.flush, table=layout.table), log.rows, report)]


def extend(layout: Layout, table_data: TableData, budget: CompactionBudget) -> list[CompactionJob]:
    """Return the job that extends a copy, or builds the missing summaries of an index, if due."""
    if layout.is_summary:
        cubes = policy.cubes_to_summarize(layout, table_data, budget)
        rows = sum(cube.rows for cube in cubes)
        run = partial(CubeBuilder.summarize, index=layout, cubes=cubes)
        return (
            [CompactionJob(run, rows, f"summarized {rows:,} rows, since they were new")]
            if cubes
            else []
        )
    pick = policy.cubes_to_copy(layout, table_data, budget) if layout.is_copy else None
    if pick is None:
        return []
    rows = sum(cube.rows for cube in pick.cubes)
    run = partial(CubeBuilder.extend, copy=layout, tail=pick.cubes)
    return [CompactionJob(run, rows, f"extended the copy, since {pick.reason}")]


def merge(
    layout: Layout,
    table_data: TableData,
    budget: CompactionBudget,
    choice: PartitionFilter | None = None,
) -> list[CompactionJob]:
    """Return the merges that are due. A copy spans all partitions, so it ignores `choice`."""
    pick = policy.cubes_to_merge(layout, table_data, budget, None if layout.is_copy else choice)
    return [_merge_job(layout, table_data, each) for each in pick]


def end_stall(layout: Layout, table_data: TableData) -> list[CompactionJob]:
    """Return the jobs that a writer must run, or wait for, before it goes on."""
    if layout.is_copy and policy.is_far_behind(layout, table_data):
        return extend(layout, table_data, CompactionBudget())
    return [
        _merge_job(layout, table_data, each)
        for each in policy.cubes_to_end_stall(layout, table_data)
    ]


def rebuild(copy: Layout, table_data: TableData) -> list[CompactionJob]:
    """Return the job that rebuilds a copy as one cube, if that would change anything.

    That is so if the copy has several cubes, a tail, deleted rows or a dropped column.
    """
    cubes = table_data.cubes(copy.id)
    is_whole = len(cubes.cubes) <= 1 and cubes.end_row == table_data.cubes_before_log.end_row
    if is_whole and not any(
        table_data.deleted.count_in(cube) or copy.has_dropped_column(cube) for cube in cubes.cubes
    ):
        return []
    report = "rebuilt the copy as one run, since the merge is full"
    return [CompactionJob(partial(CubeBuilder.rebuild, copy=copy), table_data.live_rows, report)]


def _merge_job(layout: Layout, table_data: TableData, pick: CompactionPick) -> CompactionJob:
    cubes, rows = pick.cubes, sum(map(table_data.deleted.live_in, pick.cubes))
    partition = partition_name(layout.table, cubes[0].partition)
    report = (
        f"merged {counted(len(cubes), 'run')}{partition and f' of {partition}'} with "
        f"{sum(cube.rows for cube in cubes):,} rows into one with {rows:,}, since {pick.reason}"
    )
    return CompactionJob(partial(CubeBuilder.merge, layout=layout, cubes=cubes), rows, report)
