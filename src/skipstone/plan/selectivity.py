"""Estimates of selectivity, from zone maps.

A zone map has the min/max statistics of cubes or blocks. The estimates only decide whether a probe
query is worth running: a small query that runs first, and whose result prunes a scan. So a bad
estimate costs time and never changes an answer.
"""

from __future__ import annotations

import numpy as np

from skipstone.model.values.sort_keys import TypeFamily, sort_key_codec
from skipstone.model.values.zone_maps import StatsSubject, ZoneMap
from skipstone.plan.access_path import AccessPath
from skipstone.plan.expr.predicates import conjuncts
from skipstone.plan.pruning.pruning_predicates import InRanges, conjuncts_of
from skipstone.plan.pruning.zone_pruning import LoadManifest

_EVENLY_SPREAD = (TypeFamily.NUMBER, TypeFamily.MOMENT, TypeFamily.INSTANT)
_SAMPLED_ZONES = 64


def is_selective(
    access_path: AccessPath, subject: StatsSubject, load_manifest: LoadManifest
) -> bool:
    """Whether one value of `subject` is likely to rule out most rows, in some usable layout.

    A layout is judged by the bounds of its cubes, and by those of its largest cube's blocks.
    """
    for candidate in (access_path.chosen, *access_path.rejected):
        cubes = candidate.cubes
        if cubes.rows and candidate.layout.column_ids.issuperset(access_path.request.column_ids):
            blocks = load_manifest(max(cubes.cubes, key=lambda cube: cube.rows)).blocks
            if _is_selective_in(cubes.zone_map, subject) or _is_selective_in(blocks, subject):
                return True
    return False


def _is_selective_in(zones: ZoneMap, subject: StatsSubject) -> bool:
    """Whether a median value lies within the bounds of at most half of a sample of the zones."""
    bounds = zones.stats(subject) if zones.count > 1 else None
    if bounds is None or bounds.low is None or bounds.high is None:
        return False
    low, high = (ends[:: zones.count // _SAMPLED_ZONES + 1] for ends in (bounds.low, bounds.high))
    middle = np.sort(np.concatenate([low, high]))[len(low) : len(low) + 1]
    return bool(np.mean((low <= middle) & (middle <= high)) <= 0.5)


def estimate_matching_rows(access_path: AccessPath) -> float | None:
    """Estimate how many rows pass the filter, taking values to be spread evenly in each block.

    For example, `x BETWEEN 10 AND 19` counts for 100 rows of a block that has 1,000 rows and the
    bounds 0..99. Return None unless the filter is an AND of single ranges on columns of numbers or
    times, and the blocks have bounds for them.
    """
    parts = list(conjuncts_of(access_path.condition)) if access_path.condition else []
    columns = access_path.request.table.columns_by_id
    ranges: dict[int, tuple[int, int]] = {}
    for part in parts:
        if not (isinstance(part, InRanges) and isinstance(id_ := part.subject, int)):
            return None
        codec = sort_key_codec(columns[id_].type) if id_ in columns else None
        if not (codec and codec.has_integer_keys and codec.family in _EVENLY_SPREAD):
            return None
        lows, highs = (each.to_pylist() for each in part.ends())
        if len(lows) != 1:
            return None
        low, high = ranges.get(id_, (lows[0], highs[0]))
        ranges[id_] = max(low, lows[0]), min(high, highs[0])
    if len(parts) != len(list(conjuncts(access_path.request.predicate))):
        return None
    rows = 0.0
    for selection in access_path.chosen.selections:
        counts = selection.manifest.block_rows[selection.blocks].astype(float)
        for column_id, (low, high) in ranges.items():
            bounds = selection.manifest.blocks.stats(column_id)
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
