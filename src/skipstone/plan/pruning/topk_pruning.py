"""Which blocks of a layout hold the first rows of an order, as far as their bounds tell."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from skipstone.model.values.zone_maps import Positions, Subject
from skipstone.plan.pruning.zone_pruning import RowGroupSelection


class TopKOrder:
    """The selected blocks that have values, numbered across the selections.

    Each has the rank of its `best` end and of its `worst`. A lower rank comes earlier. The
    `unbounded` selections have no ranks.
    """

    def __init__(
        self, selections: Sequence[RowGroupSelection], subject: Subject, descends: bool
    ) -> None:
        self._selections, self.unbounded, ends = (
            list[RowGroupSelection](),
            list[RowGroupSelection](),
            [],
        )
        for selection in selections:
            bounds = selection.manifest.blocks.bounds(subject)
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

    def sure_of(self, rows: int) -> tuple[Positions, Positions]:
        """A few blocks that have so many rows early in the order, and all that may have earlier.

        They are whole blocks that end early or, where blocks overlap, a block for each row.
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
        return np.asarray(self._best.argsort(kind="stable")[:count])

    def selections(self, numbers: Positions) -> list[RowGroupSelection]:
        is_chosen = np.zeros(self.count, bool)
        is_chosen[numbers] = True
        parts = np.split(is_chosen, np.cumsum([len(each.blocks) for each in self._selections]))
        return [
            selection._replace(blocks=selection.blocks[own])
            for selection, own in zip(self._selections, parts, strict=False)
            if own.any()
        ]
