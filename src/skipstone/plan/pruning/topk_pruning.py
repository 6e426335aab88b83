"""Ranks blocks by their bounds, to find those that hold the first rows of ORDER BY ... LIMIT.

A *probe query* runs first on a few blocks, to find a value that the wanted rows do not come after.
The ranks only suggest where that query should look. Bounds know nothing of deleted rows or of the
filter, so the caller skips blocks only by what that query really finds.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from skipstone.model.values.zone_maps import Positions, StatsSubject
from skipstone.plan.pruning.zone_pruning import RowGroupSelection


class TopKOrder:
    """The selected blocks of a layout, ranked by where their values come in one order.

    Blocks are numbered from 0 across all the selections, leaving out those that have only NULLs.
    Each has the rank of its best bound and of its worst, and a lower rank comes earlier. In an
    ascending order, the best bound is the minimum.

    Attributes:
        count: The number of ranked blocks.
        unbounded: The selections that have no bounds for the subject, and so no ranks.
    """

    def __init__(
        self, selections: Sequence[RowGroupSelection], subject: StatsSubject, descends: bool
    ) -> None:
        self._selections: list[RowGroupSelection] = []
        self.unbounded: list[RowGroupSelection] = []
        ends = []
        for selection in selections:
            bounds = selection.manifest.blocks.stats(subject)
            if bounds is not None and bounds.low is not None and bounds.high is not None:
                blocks = selection.blocks[bounds.has_values[selection.blocks]]
                self._selections.append(selection._replace(blocks=blocks))
                ends.append((bounds.low[blocks], bounds.high[blocks]))
            else:
                self.unbounded.append(selection)
        self.count = sum(len(each.blocks) for each in self._selections)
        if self.count:
            ranks = np.unique(np.concatenate(ends, axis=1), return_inverse=True)[1].reshape(2, -1)
            self._best, self._worst = -ranks[::-1] if descends else ranks
            self._rows = np.concatenate([s.manifest.block_rows[s.blocks] for s in self._selections])

    def blocks_to_probe(self, rows: int) -> tuple[Positions, Positions]:
        """Return a few blocks that hold `rows` early rows, and all that may hold as early a row.

        The few are usually those that end first. Take blocks of 100 rows with the bounds 0..9,
        5..20 and 30..40. For 50 rows, the first block is enough, and the second may also have
        values up to 9. So the result is ([0], [0, 1]).

        Where many blocks overlap, that rules out little. The few are then the `rows` blocks that
        start first, each of which has at least one row at its best bound.
        """
        by_worst = self._worst.argsort(kind="stable")
        chosen = by_worst[: self._rows[by_worst].cumsum().searchsorted(rows) + 1]
        limit = self._worst[chosen[-1]]
        if np.count_nonzero(self._best <= limit) > rows:
            early = self.first(rows)
            if self._best[early[-1]] < limit:
                chosen, limit = early, self._best[early[-1]]
        return chosen, (self._best <= limit).nonzero()[0]

    def first(self, count: int) -> Positions:
        """Return the numbers of the `count` blocks whose best bounds come first."""
        return np.asarray(self._best.argsort(kind="stable")[:count])

    def selections(self, numbers: Positions) -> list[RowGroupSelection]:
        """Return the blocks with these numbers, as selections."""
        is_chosen = np.zeros(self.count, bool)
        is_chosen[numbers] = True
        masks = np.split(is_chosen, np.cumsum([len(each.blocks) for each in self._selections]))
        return [
            selection._replace(blocks=selection.blocks[mask])
            for selection, mask in zip(self._selections, masks, strict=False)
            if mask.any()
        ]
