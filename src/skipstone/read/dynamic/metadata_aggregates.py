"""Takes count(*), min and max from the catalog and the manifests, as far as those are exact."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from skipstone.model.schema.definitions import Column
from skipstone.model.state.snapshot import TableData
from skipstone.model.values.sort_keys import Key
from skipstone.plan.analysis.table_refs import MetadataAggregate, Order
from skipstone.read.dynamic.topk import is_ordered, take_extremes
from skipstone.read.scan_plan import ScanPlan
from skipstone.sql.codegen.storage_encoding import filling
from skipstone.table.format.sort_key_arrays import stored_from_keys, values_of

_LABEL = "metadata"


def take_totals(access: ScanPlan, totals: MetadataAggregate) -> None:
    if access.use.predicate is not None:
        if not totals.extremes:
            _count_whole_files(access)
        elif not totals.counts:
            take_extremes(access, totals.extremes, 1, "extremes")
        return
    # It stays an aggregate, so that the query still gives one row.
    access.count = f"(count(*) * 0 + {access.access_path.table_data.live_rows})"
    if not totals.extremes:
        access.keep_only([], (_LABEL, "the catalog has the number of rows"))
        access.rows = access.some_rows([])
    elif rows := _rows_of_bounds(access, totals.extremes):
        access.keep_only([], (_LABEL, "the cubes' bounds are the least and greatest values"))
        access.more_rows = rows
    else:
        take_extremes(access, totals.extremes, 1, "extremes")


def _count_whole_files(access: ScanPlan) -> None:
    """Those in which no row is dead, and none can fail the filter."""
    failure = access.binder.bind_failure(access.use.predicate)
    if failure is None:
        return
    left, files, rows = [], 0, 0
    for selection in access.access_path.chosen.selections:
        cube, manifest = selection.cube, selection.manifest
        if (
            selection.first_row <= cube.first_row
            and not access.access_path.table_data.deleted.count_in(cube)
        ):
            numbers = manifest.block_file
            near = slice(*numbers.searchsorted(numbers[selection.blocks[[0, -1]]] + [0, 1]))
            blocks = np.arange(near.start, near.stop)
            failing = numbers[near][failure.may_match(manifest.blocks.take(blocks))]
            is_counted = ~np.isin(numbers[near], failing)
            files += len(np.unique(numbers[near][is_counted]))
            rows += int(manifest.block_rows[near][is_counted].sum())
            selection = selection._replace(
                blocks=selection.blocks[~is_counted[selection.blocks - near.start]]
            )
        left += [selection] if len(selection.blocks) else []
    if rows:
        access.count = f"(count(*) + {rows})"
        access.keep_only(
            left, (_LABEL, f"all {rows:,} rows of {files:,} files match, so are counted")
        )


def _rows_of_bounds(access: ScanPlan, extremes: Sequence[Order]) -> str | None:
    """A query of a row for each extreme, which is NULL in all other columns."""
    if access.use.table.external:  # other writers' bounds need not be values
        return None
    arrays, values = {}, {}
    keys: dict[Column, list[Key]] = {}
    for order in extremes:
        column = order.expr
        if not isinstance(column, Column) or not is_ordered(access, column.type):
            return None
        if (
            found := _extreme(
                access.access_path.table_data, column, order.direction == "DESCENDING"
            )
        ) is None:
            return None
        keys.setdefault(column, []).extend(found)
    for column, found in keys.items():
        is_known = np.arange(len(extremes)) < len(found)
        dtype = object if any(isinstance(key, bytes) for key in found) else np.int64
        if found:
            arrays[f"c{column.id}"] = values_of(
                np.resize(np.array(found, dtype), len(extremes)), is_known, column.type
            )
            values[column.id] = stored_from_keys(f"c{column.id}", column.type)
    if not arrays:
        return access.some_rows([])
    nulls = {each.id: filling(replace(each, fill=None)) for each in access.use.columns}
    name = access.run.scanner.hold(access.run.cursor.register(pa.table(arrays)))
    return f"SELECT {access.use.projection.items(nulls | values, '0')} FROM {name}"


def _extreme(table_data: TableData, column: Column, is_max: bool) -> list[Key] | None:
    """The key that is least, or greatest, in the table's cubes, if any is. None if not sure."""
    cubes, bounds = table_data.own.cubes, table_data.own.zones.bounds(column.id)
    assert bounds is not None
    has_values = bounds.has_values & np.array([cube.rows > 0 for cube in cubes], bool)
    if not has_values.any():
        return []
    if not bounds.are_known[has_values].all():
        return None
    ends = bounds.high if is_max else bounds.low
    assert ends is not None
    places = has_values.nonzero()[0]
    best = places[ends[places].argmax() if is_max else ends[places].argmin()]
    key: Key = ends[best : best + 1].tolist()[0]
    may_have_sign = column.type.id in ("float", "double") and key == 0  # both zeros have this key
    return None if may_have_sign or table_data.deleted.count_in(cubes[best]) else [key]
