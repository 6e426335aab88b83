"""A guess at how many rows pass a filter. It only ever decides whether a look is worth taking."""

from __future__ import annotations

import numpy as np

from skipstone.model.keys import Family, key_space
from skipstone.plan.conditions import Within, conjuncts_of
from skipstone.plan.predicates import conjuncts
from skipstone.plan.routing import Route

_EVEN = (Family.NUMBER, Family.MOMENT, Family.INSTANT)


def rows_in_ranges(route: Route) -> float | None:
    """If the filter is all ranges of numbers or times, taken to be spread evenly in a block."""
    parts = list(conjuncts_of(route.condition)) if route.condition else []
    columns = route.use.table.columns_by_id
    ranges: dict[int, tuple[int, int]] = {}
    for part in parts:
        if not (isinstance(part, Within) and isinstance(id_ := part.subject, int)):
            return None
        space = key_space(columns[id_].type) if id_ in columns else None
        if not (space and space.has_numbers and space.family in _EVEN):
            return None
        lows, highs = (each.to_pylist() for each in part.ends())
        if len(lows) != 1:
            return None
        low, high = ranges.get(id_, (lows[0], highs[0]))
        ranges[id_] = max(low, lows[0]), min(high, highs[0])
    if len(parts) != len(list(conjuncts(route.use.predicate))):
        return None
    rows = 0.0
    for selection in route.chosen.selections:
        counts = selection.manifest.block_rows[selection.blocks].astype(float)
        for column_id, (low, high) in ranges.items():
            bounds = selection.manifest.blocks.bounds(column_id)
            if bounds is None or bounds.low is None or bounds.high is None:
                return None
            first, last = (
                ends[selection.blocks].astype(float) for ends in (bounds.low, bounds.high)
            )
            counts *= np.clip(
                (np.minimum(last, high) - np.maximum(first, low) + 1) / (abs(last - first) + 1),
                0,
                1,
            )
        rows += counts.sum()
    return rows
