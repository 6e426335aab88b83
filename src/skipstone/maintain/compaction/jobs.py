"""The pieces of maintenance that a layout needs at a version, each with what to say of it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from skipstone.common.formatting import counted
from skipstone.maintain.compaction import policy
from skipstone.maintain.compaction.cube_builder import CubeBuilder
from skipstone.maintain.compaction.policy import CompactionBudget, CompactionPick
from skipstone.model.schema.partitions import Choice, partition_name
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import TableData


class CompactionJob(NamedTuple):
    """It writes about `rows` rows."""

    run: Callable[[CubeBuilder], None]
    rows: int
    report: str


Plan = Callable[[Layout, TableData], list[CompactionJob]]


def flush(layout: Layout, table_data: TableData, due_at: float = 0) -> list[CompactionJob]:
    log, fill = table_data.log, policy.log_fill(layout.table, table_data)
    if not log or fill < due_at:
        return []
    reason = "the log was due" if fill >= 1 else "all of it was asked for"
    report = f"flushed {counted(log.rows, 'row')} of {counted(len(log), 'write')}, since {reason}"
    return [CompactionJob(partial(CubeBuilder.flush, table=layout.table), log.rows, report)]


def extend(layout: Layout, table_data: TableData, effort: CompactionBudget) -> list[CompactionJob]:
    if layout.is_summary:
        cubes = policy.cubes_to_summarize(layout, table_data, effort)
        rows = sum(cube.rows for cube in cubes)
        run = partial(CubeBuilder.summarize, index=layout, cubes=cubes)
        return (
            [CompactionJob(run, rows, f"summed up {rows:,} rows, since they were new")]
            if cubes
            else []
        )
    due = policy.cubes_to_copy(layout, table_data, effort) if layout.is_copy else None
    if due is None:
        return []
    rows = sum(cube.rows for cube in due.cubes)
    run = partial(CubeBuilder.extend, copy=layout, tail=due.cubes)
    return [CompactionJob(run, rows, f"extended the copy, since {due.reason}")]


def merge(
    layout: Layout, table_data: TableData, effort: CompactionBudget, choice: Choice | None = None
) -> list[CompactionJob]:
    due = policy.cubes_to_merge(layout, table_data, effort, None if layout.is_copy else choice)
    return [_merging(layout, table_data, each) for each in due]


def relieve(layout: Layout, table_data: TableData) -> list[CompactionJob]:
    """What a writer must do, or wait for, before it goes on."""
    if layout.is_copy and policy.is_far_behind(layout, table_data):
        return extend(layout, table_data, CompactionBudget())
    return [
        _merging(layout, table_data, each) for each in policy.cubes_to_thin_out(layout, table_data)
    ]


def rebuild(copy: Layout, table_data: TableData) -> list[CompactionJob]:
    """Unless the copy is one cube with just the live rows and columns of the table's cubes."""
    cubes = table_data.cubes(copy.id)
    is_whole = len(cubes.cubes) <= 1 and cubes.end_row == table_data.base.end_row
    if is_whole and not any(
        table_data.deleted.count_in(cube) or copy.has_dropped_column(cube) for cube in cubes.cubes
    ):
        return []
    report = "rebuilt the copy as one run, since the merge is full"
    return [CompactionJob(partial(CubeBuilder.rebuild, copy=copy), table_data.live_rows, report)]


def _merging(layout: Layout, table_data: TableData, due: CompactionPick) -> CompactionJob:
    cubes, rows = due.cubes, sum(map(table_data.deleted.live_in, due.cubes))
    place = partition_name(layout.table, cubes[0].partition)
    report = (
        f"merged {counted(len(cubes), 'run')}{place and f' of {place}'} with "
        f"{sum(cube.rows for cube in cubes):,} rows into one with {rows:,}, since {due.reason}"
    )
    return CompactionJob(partial(CubeBuilder.merge, layout=layout, cubes=cubes), rows, report)
