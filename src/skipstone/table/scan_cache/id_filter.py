"""The condition that hides those rows of a cache file that were deleted after it was written."""

from __future__ import annotations

import numpy as np
from pyroaring import BitMap64

from skipstone.model.state.deletion_vectors import id_array
from skipstone.table.format.bitmap_sql import Blob, is_unset
from skipstone.table.scan_cache.cache_file import ID

_FEW_IDS = 24  # up to this many are tested one by one, with no bitmap
_COMPARISON_SECONDS, _BITMAP_SECONDS = 0.7e-9, 20e-9  # for each row


def id_not_among(ids: BitMap64, blob: Blob) -> str:
    """Return the condition that a row's id is none of these.

    An anti join would be quicker than the bitmap, but loses the order of the rows.
    """
    if len(ids) <= _FEW_IDS:
        return " AND ".join(f"{ID} <> {each}" for each in ids)
    first, last = ids.min(), ids.max()
    is_deleted = np.zeros(last - first + 1, bool)
    is_deleted[id_array(ids) - first] = True
    is_live = is_unset(is_deleted, f"({ID} - {first})", blob)
    return f"CASE WHEN {ID} BETWEEN {first} AND {last} THEN {is_live} ELSE true END"


def id_test_bytes(ids: BitMap64) -> int:
    """Return the size of the bitmap that `id_not_among` needs."""
    return 0 if len(ids) <= _FEW_IDS else (ids.max() - ids.min()) // 8


def id_test_seconds(ids: BitMap64) -> float:
    """Return about how long `id_not_among` takes for each row."""
    return len(ids) * _COMPARISON_SECONDS if len(ids) <= _FEW_IDS else _BITMAP_SECONDS
