"""The worksheet's chart of a scan: each layout as a row of files, with what is read marked."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from skipstone.plan.access_path import AccessPath, LayoutOption
from skipstone.plan.pruning.zone_pruning import LoadManifest, RowGroupSelection, select_blocks
from skipstone.read.reporting.scan_stats import Scan

WIDTH = 1000
_MAX_DRAWN_FILES = 160
_MIN_MARK = 3

Span = tuple[float, float]
"""A start and a width, on the chart's axis."""


class LayoutRow(NamedTuple):
    """One layout's row in the chart, on an axis that is `WIDTH` long.

    Attributes:
        remark: Why the layout was chosen or rejected.
        files_read: None for a layout that could not have served the query.
        bytes: The size of the needed columns in the row groups to be read.
        files: The span of each file, or one span for all if they are too many to draw.
        touched: The spans of the files that are opened.
        marks: The spans of the row groups that are read, with neighbours merged.
    """

    name: str
    order: str
    remark: str
    files_read: int | None
    files_total: int
    bytes: int
    files: list[Span]
    touched: list[Span]
    marks: list[Span]


class ScanChart(NamedTuple):
    """The chart of one table reference: the layout that was read, and the rejected ones."""

    scan: Scan
    chosen: LayoutRow
    rejected: list[LayoutRow]


def chart_of(access_path: AccessPath, load_manifest: LoadManifest) -> ScanChart:
    rejected = []
    for each in access_path.rejected:
        selections: Sequence[RowGroupSelection] | None = each.selections if each.is_costed else None
        if any(selection.scale > 1 for selection in each.selections):  # the planner took a sample
            selections = select_blocks(each.cubes, access_path.condition, load_manifest)
            selections += select_blocks(
                each.tail, access_path.condition, load_manifest, each.cubes.end_row
            )
        remark = each.rejection or ("it has more to read" if each.is_costed else "not considered")
        rejected.append(_layout_row(access_path, each, selections, remark))
    chosen = _layout_row(
        access_path, access_path.chosen, access_path.chosen.selections, access_path.reason
    )
    return ScanChart(Scan.of(access_path), chosen, rejected)


def _layout_row(
    access_path: AccessPath,
    candidate: LayoutOption,
    selections: Sequence[RowGroupSelection] | None,
    remark: str,
) -> LayoutRow:
    """Draw one layout. Files are equally wide, and a row group as wide as its share of one.

    Args:
        selections: The row groups that the query would read there, or None if unknown.
    """
    cubes, layout = [*candidate.cubes.cubes, *candidate.tail.cubes], candidate.layout
    first_files = dict(
        zip((c.id for c in cubes), accumulate((c.files for c in cubes), initial=0), strict=False)
    )
    total = sum(cube.files for cube in cubes)
    width, edges, numbers = WIDTH / max(total, 1), np.zeros(WIDTH + 1, int), list[int]()
    for each in selections or ():
        manifest, first = each.manifest, first_files.get(each.cube.id, 0)
        in_file = manifest.block_file[each.blocks]
        offsets, rows = np.array([(file.offset, file.rows) for file in manifest.files])[in_file].T
        ends = first + in_file + (manifest.block_ends[each.blocks] - offsets) / rows
        starts = ends - manifest.block_rows[each.blocks] / rows
        left = np.minimum(starts * width, WIDTH - _MIN_MARK).astype(int)
        np.add.at(edges, left, 1)  # +1 where a mark starts, -1 where it ends; summed below
        np.add.at(edges, np.clip(np.round(ends * width).astype(int), left + _MIN_MARK, WIDTH), -1)
        numbers += (first + number for number in each.file_numbers())
    changes = np.flatnonzero(np.diff(edges.cumsum() > 0, prepend=False)).tolist()
    is_drawn = total <= _MAX_DRAWN_FILES
    files: list[Span] = (
        [(round(at * width, 1), round(width, 1)) for at in range(total)]
        if is_drawn
        else [(0, WIDTH)]
    )
    return LayoutRow(
        layout.name,
        layout.order_text,
        remark,
        None if selections is None else len(numbers),
        total,
        sum(each.bytes(access_path.request.column_ids) for each in selections or ()),
        files,
        [files[number] for number in numbers] if is_drawn else [],
        [(start, end - start) for start, end in zip(changes[::2], changes[1::2], strict=True)],
    )
