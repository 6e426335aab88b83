"""The SQL condition under which a row of a scan of several files is not dead."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Callable, Sequence

import numpy as np

from skipstone.model.cube import DataFile
from skipstone.table.sieve import Sifted

ALL_LIVE, ALL_DEAD = "true", "false"

_FEW_ROWS = 3


def inline_blob(data: bytes) -> str:
    return f"from_base64('{b64encode(data).decode()}')"


def live_in_file(file: DataFile, sifted: Sifted, blob: Callable[[bytes], str]) -> str:
    rows, dead = sifted
    if len(dead) == len(rows):
        return ALL_DEAD
    # The other rows cannot match, but a dead one might make an expression of the user's fail.
    within = f"file_row_number BETWEEN {rows[0]} AND {rows[-1]}"
    is_whole = len(rows) == file.rows
    if len(dead) <= _FEW_ROWS:
        tests = [within] * (not is_whole) + [f"file_row_number <> {at}" for at in dead.tolist()]
        return " AND ".join(tests) or ALL_LIVE
    is_dead = np.zeros(len(rows), bool)
    is_dead[dead - rows.start] = True
    bits = f"{blob(np.packbits(is_dead).tobytes())}::BIT"
    place = f"(file_row_number - {rows.start})" if rows.start else "file_row_number"
    is_live = f"get_bit({bits}, {place}::INTEGER) = 0"
    return is_live if is_whole else f"CASE WHEN {within} THEN {is_live} ELSE false END"


def live_in_files(tests: Sequence[str], first: int = 0) -> str:
    """Picks each file's own test by bisection."""
    if len(tests) == 1 or all(test == ALL_LIVE for test in tests):
        return tests[0]
    half = len(tests) // 2
    below, above = live_in_files(tests[:half], first), live_in_files(tests[half:], first + half)
    return f"CASE WHEN file_index < {first + half} THEN {below} ELSE {above} END"
