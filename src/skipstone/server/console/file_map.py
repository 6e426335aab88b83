"""The plot of a layout's files, each as the box of its min and max values on two columns.

It shows how well the layout is clustered: a query opens the files whose boxes its filter touches.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from skipstone.engine.cursor import EngineCursor
from skipstone.model.schema.definitions import Column
from skipstone.model.state.cube import Manifest
from skipstone.model.values.sort_keys import TypeFamily, sort_key_codec
from skipstone.model.values.zone_maps import UNKNOWN_STATS, ColumnStats, ColumnStatsArray
from skipstone.sql.codegen.storage_encoding import decode
from skipstone.table.format.sort_key_arrays import from_sort_keys, stored_from_keys

WIDTH, HEIGHT = 640, 380
MAX_BOXES = 1500
_MIN_SIDE = 2


class Box(NamedTuple):
    """One file's rectangle. `run` numbers the file's cube, and chooses its colour."""

    x: float
    y: float
    width: float
    height: float
    run: int
    title: str


class Axis(NamedTuple):
    """The range of each drawn file on one column.

    Attributes:
        low: Each file's minimum, from 0 to 1 along the axis. A file with no statistics spans it
            all.
        high: Each file's maximum, likewise.
        texts: Each file's minimum and maximum, as text.
        first: The label of the axis's start.
        last: The label of its end.
    """

    low: NDArray[np.float64]
    high: NDArray[np.float64]
    texts: list[tuple[str | None, str | None]]
    first: str | None
    last: str | None


class FileMap(NamedTuple):
    """The whole plot. `files` counts all the files, which may be more than are drawn."""

    boxes: list[Box]
    x: Axis
    y: Axis
    files: int


def draw_file_map(
    cursor: EngineCursor, manifests: Sequence[Manifest], x: Column, y: Column
) -> FileMap:
    """Plot the files of these cubes or, if there are over `MAX_BOXES`, an even sample."""
    files = [(run, m, at) for run, m in enumerate(manifests) for at in range(len(m.files))]
    drawn = files[:: -(-len(files) // MAX_BOXES) or 1]  # the step is the quotient, rounded up
    across, up = (_axis(cursor, [_stats(m, at, c) for _, m, at in drawn], c) for c in (x, y))
    boxes = []
    for i, (run, manifest, at) in enumerate(drawn):
        left, width = _side(across.low[i], across.high[i], WIDTH)
        top, height = _side(1 - up.high[i], 1 - up.low[i], HEIGHT)
        ranges = (f"{c.name}: {_range(*a.texts[i])}" for c, a in ((x, across), (y, up)))
        title = "\n".join([f"{manifest.files[at].rows:,} rows", *ranges])
        boxes.append(Box(left, top, width, height, run, title))
    return FileMap(boxes, across, up, len(files))


def _stats(manifest: Manifest, file: int, column: Column) -> ColumnStats:
    """Return a column's statistics for one file, combined from those of its row groups."""
    bounds = manifest.blocks.stats(column.id)
    if bounds is None or bounds.low is None or bounds.high is None:
        return UNKNOWN_STATS
    own = slice(*np.searchsorted(manifest.block_file, [file, file + 1]))
    part = ColumnStatsArray(
        bounds.low[own], bounds.high[own], bounds.has_nulls[own], bounds.has_values[own]
    )
    if not part.has_values.any() or (part.are_known != part.has_values).any():
        return UNKNOWN_STATS
    return ColumnStats(min(bounds.low[own].tolist()), max(bounds.high[own].tolist()), False, True)


def _axis(cursor: EngineCursor, column_stats: list[ColumnStats], column: Column) -> Axis:
    bounds, count = ColumnStatsArray.from_stats(column_stats), len(column_stats)
    if bounds.low is None or bounds.high is None:
        return Axis(np.zeros(count), np.ones(count), [(None, None)] * count, None, None)
    known, type_ = bounds.are_known, column.type
    registered = cursor.register(
        pa.table(
            [from_sort_keys(each, known, type_) for each in (bounds.low, bounds.high)],
            ["low", "high"],
        )
    )
    low, high = (
        f"TRY(CAST({decode(stored_from_keys(e, type_), type_)} AS VARCHAR))"
        for e in ("low", "high")
    )
    texts = cursor.run(f"SELECT left({low}, 40), left({high}, 40) FROM {registered.name}")
    positions = _positions(np.concatenate([bounds.low[known], bounds.high[known]]), column)
    starts, ends = np.zeros(count), np.ones(count)
    starts[known], ends[known] = np.split(positions, 2)
    first, last = np.where(known, starts, 2).argmin(), np.where(known, ends, -1).argmax()
    return Axis(starts, ends, texts, texts[first][0], texts[last][1])


def _positions(keys: NDArray[Any], column: Column) -> NDArray[np.float64]:
    """Return the positions along an axis, from 0 to 1, of values encoded as sort keys.

    Text is positioned by the first bytes after the prefix that all the keys share.
    """
    space = sort_key_codec(column.type)
    if keys.dtype.hasobject:
        pairs = enumerate(zip(min(keys), max(keys), strict=False))
        start = next((at for at, (least, most) in pairs if least != most), len(min(keys)))
        keys = np.array([int.from_bytes(key[start : start + 7].ljust(7, b"\0")) for key in keys])
    elif space and space.family is TypeFamily.FLOAT:
        # A float's sort key is the bits of its magnitude as an integer, with the float's sign.
        keys = np.copysign(np.abs(keys).view(np.float64), keys)
    halves = keys.astype(np.float64) / 2  # whose differences cannot overflow
    finite = halves[np.isfinite(halves)]
    if len(finite) == 0 or finite.min() == finite.max():
        return np.full(len(keys), 0.5)
    shares = (halves - finite.min()) / (finite.max() - finite.min())
    return np.asarray(np.nan_to_num(shares, nan=1).clip(0, 1))


def _side(start: float, end: float, length: int) -> tuple[float, float]:
    """Return the start and the length of a box's side in pixels, large enough to be seen."""
    size = max(_MIN_SIDE, (end - start) * length)
    return round(min(start * length, length - size), 1), round(size, 1)


def _range(low: str | None, high: str | None) -> str:
    return "no bounds" if low is None and high is None else f"{low or ''} to {high or ''}"
