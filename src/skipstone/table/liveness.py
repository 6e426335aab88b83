"""The SQL condition under which a row of a scan of several files is not dead."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Callable, Sequence

import numpy as np

from skipstone.table.sieve import Bits

ALL_LIVE, ALL_DEAD = "true", "false"

_FEW_ROWS = 3


def inline_blob(data: bytes) -> str:
    return f"from_base64('{b64encode(data).decode()}')"


def live_in_file(dead: Bits, rows: int, wanted: range, blob: Callable[[bytes], str]) -> str:
    """Of the file's `rows`, only those at the `wanted` positions can match the query."""
    start, stop = wanted.start // 8 * 8, wanted.stop
    dead = dead[start // 8 : (stop + 7) // 8]
    count = int(np.bitwise_count(dead).sum())
    if count >= stop - start and np.unpackbits(dead, count=stop - start).all():
        return ALL_DEAD
    # The other rows go too, lest a dead one make an expression of the user's fail.
    tests = [] if stop - start == rows else [f"file_row_number BETWEEN {start} AND {stop - 1}"]
    if count <= _FEW_ROWS:
        places = (np.unpackbits(dead).nonzero()[0] + start).tolist()
        return " AND ".join(tests + [f"file_row_number <> {at}" for at in places]) or ALL_LIVE
    place = f"CAST(file_row_number - {start} AS INTEGER)"
    is_live = f"get_bit(CAST({blob(dead.tobytes())} AS BIT), {place}) = 0"
    return f"CASE WHEN {tests[0]} THEN {is_live} ELSE false END" if tests else is_live


def live_in_files(tests: Sequence[str], first: int = 0) -> str:
    """Picks each file's own test by bisection."""
    if len(tests) == 1 or all(test == ALL_LIVE for test in tests):
        return tests[0]
    half = len(tests) // 2
    below, above = live_in_files(tests[:half], first), live_in_files(tests[half:], first + half)
    return f"CASE WHEN file_index < {first + half} THEN {below} ELSE {above} END"
