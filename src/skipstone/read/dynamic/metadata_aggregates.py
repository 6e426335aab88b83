"""Answers count(*), min and max from the catalog and the manifests, where those are exact.

Under a filter, the files whose rows all match can still be counted and not read. Where statistics
cannot give a min or max (an *extreme*), the scan may be pruned as for ORDER BY ... LIMIT 1.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from skipstone.model.schema.definitions import Column
from skipstone.model.state.snapshot import TableData
from skipstone.model.values.sort_keys import Key
from skipstone.plan.analysis.table_refs import MetadataAggregate, Order
from skipstone.read.dynamic.topk import is_ordered, prune_for_top_k
from skipstone.read.scan_plan import ScanPlan
from skipstone.sql.codegen.storage_encoding import fill_value
from skipstone.table.format.sort_key_arrays import from_sort_keys, stored_from_keys

_LABEL = "metadata"


def use_metadata_aggregates(scan_plan: ScanPlan, aggregate: MetadataAggregate) -> None:
    """Drop from the scan whatever the aggregates can take from metadata instead."""
    if scan_plan.request.predicate is not None:
        if not aggregate.extremes:
            _count_whole_files(scan_plan)
        elif not aggregate.counts:
            prune_for_top_k(scan_plan, aggregate.extremes, 1, "extremes")
        return
    # It stays an aggregate, so that the query still gives one row.
    scan_plan.count_sql = f"(count(*) * 0 + {scan_plan.access_path.table_data.live_rows})"
    if not aggregate.extremes:
        scan_plan.keep_only([], (_LABEL, "the catalog has the number of rows"))
        scan_plan.replacement_sql = scan_plan.scan_of([])
    elif rows := _rows_of_bounds(scan_plan, aggregate.extremes):
        scan_plan.keep_only([], (_LABEL, "the cubes' bounds are the least and greatest values"))
        scan_plan.extra_rows_sql = rows
    else:
        prune_for_top_k(scan_plan, aggregate.extremes, 1, "extremes")


def _count_whole_files(scan_plan: ScanPlan) -> None:
    """Count, and do not read, the files in which no row can fail the filter.

    This is done only in cubes that have no deleted row, and that are wanted from their first id on.
    """
    failure = scan_plan.binder.bind_failure(scan_plan.request.predicate)
    if failure is None:
        return
    to_scan, files, rows = [], 0, 0
    for selection in scan_plan.access_path.chosen.selections:
        cube, manifest = selection.cube, selection.manifest
        if (
            selection.first_row <= cube.first_row
            and not scan_plan.access_path.table_data.deleted.count_in(cube)
        ):
            numbers = manifest.block_file
            # All the blocks of the files from the first selected one to the last.
            near = slice(*numbers.searchsorted(numbers[selection.blocks[[0, -1]]] + [0, 1]))
            blocks = np.arange(near.start, near.stop)
            failing = numbers[near][failure.may_match(manifest.blocks.take(blocks))]
            is_counted = ~np.isin(numbers[near], failing)
            files += len(np.unique(numbers[near][is_counted]))
            rows += int(manifest.block_rows[near][is_counted].sum())
            selection = selection._replace(
                blocks=selection.blocks[~is_counted[selection.blocks - near.start]]
            )
        to_scan += [selection] if len(selection.blocks) else []
    if rows:
        scan_plan.count_sql = f"(count(*) + {rows})"
        scan_plan.keep_only(
            to_scan, (_LABEL, f"all {rows:,} rows of {files:,} files match, so are counted")
        )


def _rows_of_bounds(scan_plan: ScanPlan, extremes: Sequence[Order]) -> str | None:
    """Return a query of rows that hold the cubes' extreme values, and NULL in all other columns.

    min and max over those rows and the log give the answer. Return None unless the statistics are
    exact for every extreme.
    """
    if scan_plan.request.table.external:  # other writers' bounds need not be values that occur
        return None
    arrays, values = {}, {}
    keys: dict[Column, list[Key]] = {}
    for order in extremes:
        column = order.expr
        if not isinstance(column, Column) or not is_ordered(scan_plan, column.type):
            return None
        if (
            found := _extreme(
                scan_plan.access_path.table_data, column, order.direction == "DESCENDING"
            )
        ) is None:
            return None
        keys.setdefault(column, []).extend(found)
    for column, found in keys.items():
        is_known = np.arange(len(extremes)) < len(found)
        dtype = object if any(isinstance(key, bytes) for key in found) else np.int64
        if found:
            arrays[f"c{column.id}"] = from_sort_keys(
                np.resize(np.array(found, dtype), len(extremes)), is_known, column.type
            )
            values[column.id] = stored_from_keys(f"c{column.id}", column.type)
    if not arrays:
        return scan_plan.scan_of([])
    nulls = {each.id: fill_value(replace(each, fill=None)) for each in scan_plan.request.columns}
    name = scan_plan.context.scanner.keep_alive(scan_plan.context.cursor.register(pa.table(arrays)))
    return f"SELECT {scan_plan.request.projection.items(nulls | values, '0')} FROM {name}"


def _extreme(table_data: TableData, column: Column, is_max: bool) -> list[Key] | None:
    """Return the column's least or greatest sort key in the table's cubes, as a list of one.

    The list is empty if the cubes have no value. Return None if the key is unknown, may be that of
    a deleted row, or is a floating-point zero.
    """
    cubes, bounds = table_data.own_cubes.cubes, table_data.own_cubes.zone_map.stats(column.id)
    assert bounds is not None
    has_values = bounds.has_values & np.array([cube.rows > 0 for cube in cubes], bool)
    if not has_values.any():
        return []
    if not bounds.are_known[has_values].all():
        return None
    ends = bounds.high if is_max else bounds.low
    assert ends is not None
    positions = has_values.nonzero()[0]
    best = positions[ends[positions].argmax() if is_max else ends[positions].argmin()]
    key: Key = ends[best : best + 1].tolist()[0]
    may_have_sign = column.type.id in ("float", "double") and key == 0  # both zeros have this key
    return None if may_have_sign or table_data.deleted.count_in(cubes[best]) else [key]
