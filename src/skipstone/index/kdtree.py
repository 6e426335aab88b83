"""The `kdtree` layout: orders rows by the cells of a k-d tree over several key columns.

The rows are halved at the median of one key, then each half at the median of the key that is widest
there, and so on. Unlike a Z-order's fixed grid, the cuts follow the data, so correlated keys still
give full, tight cells. Each second half is laid out as the mirror image of the first, so that a
block which spills over from one cell into the next still has narrow min/max ranges.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from skipstone.index.handler import Curve, IndexSpec, Keys
from skipstone.index.ranks import Ranks, check_key_count

_RANK_BITS = 12
_MAX_DEPTH = 14
_SAMPLES_PER_CELL = 8


class KdTree:
    """A copy handler that fits a k-d tree to a sample, and orders the rows by their cells."""

    kind = "kdtree"
    options = ()

    def check(self, spec: IndexSpec) -> None:
        check_key_count(self.kind, spec)

    def curve(self, spec: IndexSpec, sample: Callable[[], Keys]) -> Curve:
        sampled = sample()
        ranks = Ranks(spec, sampled, _RANK_BITS)
        tree = _Tree(np.array(ranks(sampled), dtype=np.int64))
        return lambda keys: tree.cells(np.array(ranks(keys), dtype=np.int64)).astype(np.uint64)


class _Tree:
    """A full binary tree of median cuts, stored level by level.

    Points are the ranks of rows' keys, shaped (keys, rows). For each of its nodes, a level has the
    axis that is cut, the rank at which it is cut, and whether the upper half comes first.
    """

    def __init__(self, points: NDArray[np.int64]) -> None:
        width, count = points.shape
        depth = min(_MAX_DEPTH, (count // _SAMPLES_PER_CELL).bit_length())
        self._levels: list[tuple[NDArray[np.intp], NDArray[np.int64], NDArray[np.bool_]]] = []
        cell = np.zeros(count, dtype=np.int64)
        mirrored = np.zeros((1, width), dtype=bool)
        for level in range(depth):
            nodes = np.arange(1 << level)
            axis = _widest_axis(points, cell, len(nodes))
            cut = _median_cut(points[axis[cell], np.arange(count)], cell, len(nodes))
            self._levels.append((axis, cut, mirrored[nodes, axis]))
            cell = self._descend(points, cell, level)
            mirrored = mirrored.repeat(2, axis=0)
            # Each second child runs backwards along every axis except the one just cut.
            mirrored[2 * nodes + 1] ^= np.arange(width) != axis[:, None]

    def cells(self, points: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the number of the leaf that each point falls in."""
        cell = np.zeros(points.shape[1], dtype=np.int64)
        for level in range(len(self._levels)):
            cell = self._descend(points, cell, level)
        return cell

    def _descend(
        self, points: NDArray[np.int64], cell: NDArray[np.int64], level: int
    ) -> NDArray[np.int64]:
        """Given each point's cell at this level, return its cell at the next."""
        axis, cut, mirrored = self._levels[level]
        above = points[axis[cell], np.arange(len(cell))] >= cut[cell]
        child: NDArray[np.int64] = 2 * cell + (above ^ mirrored[cell])
        return child


def _widest_axis(
    points: NDArray[np.int64], cell: NDArray[np.int64], cells: int
) -> NDArray[np.intp]:
    """Return, for each cell, the axis on which its points span the most ranks."""
    low = np.full((len(points), cells), 1 << _RANK_BITS)
    high = np.zeros_like(low)
    for axis, ranks in enumerate(points):
        np.minimum.at(low[axis], cell, ranks)
        np.maximum.at(high[axis], cell, ranks)
    widest: NDArray[np.intp] = (high - low).argmax(axis=0)
    return widest


def _median_cut(ranks: NDArray[np.int64], cell: NDArray[np.int64], cells: int) -> NDArray[np.int64]:
    """Return, for each cell, the least rank of its upper half.

    Points that tie with the median all go to the side that leaves the halves more even.
    """
    floors = np.arange(cells + 1) << _RANK_BITS
    ordered = np.sort((cell << _RANK_BITS) + ranks)
    edges = ordered.searchsorted(floors)
    middle = (edges[:-1] + edges[1:]) // 2
    median = ordered[np.minimum(middle, len(ordered) - 1)]
    ties_from, ties_to = ordered.searchsorted(median), ordered.searchsorted(median, "right")
    cut: NDArray[np.int64] = median - floors[:-1] + (ties_to - middle < middle - ties_from)
    return cut
