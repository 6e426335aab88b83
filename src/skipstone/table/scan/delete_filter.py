"""Writes the SQL conditions that hide deleted rows, by their file_index and file_row_number.

Each file comes with a `FileRowFilter`: a range of positions to read, and the deleted positions in
that range. The conditions also leave out the rows outside the range. Those cannot match the query,
and a deleted one among them might make an expression of the user's fail.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from skipstone.model.state.cube import DataFile
from skipstone.sql.quoting import BUILTIN, literal_list
from skipstone.table.caches.delete_positions import NARROW_ROWS, FileRowFilter
from skipstone.table.format.bitmap_sql import Blob, is_unset

ALL_LIVE = "true"

# A few deleted rows are tested one by one, with no bitmap. A comparison is twenty times as quick
# as a bit test, but takes time to plan, so the limit rises with the rows that are read.
_FEWEST_COMPARISONS, _MOST_COMPARISONS, _ROWS_WORTH_A_COMPARISON = 3, 16, 16_384
_FEW_FILES = 32  # the most files that may share one bitmap
_MAX_RANGES = 16  # the most gaps between ranges that a condition leaves out


def needs_no_filter(file: DataFile, row_filter: FileRowFilter) -> bool:
    return len(row_filter.rows) == file.rows and not len(row_filter.deleted)


def live_in_files(files: Sequence[tuple[DataFile, FileRowFilter]], blob: Blob) -> str:
    """Return the condition for the rows to keep in one scan of these files, in this order."""
    if all(needs_no_filter(*each) for each in files):
        return ALL_LIVE
    if 1 < len(files) <= _FEW_FILES and all(len(each.rows) <= NARROW_ROWS for _, each in files):
        return _in_one_bitmap([each for _, each in files], blob)
    return _by_bisection([_live_in_file(*each, blob) for each in files])


def in_row_ranges(row_ranges: Sequence[range]) -> str:
    """Return a condition for these ranges of positions in one file. No ranges means all rows.

    To keep the condition short, the smallest gaps between many ranges are let through too.
    """
    if not row_ranges:
        return ALL_LIVE
    firsts, lasts = np.array([(each[0], each[-1]) for each in row_ranges]).T
    gaps = firsts[1:] - lasts[:-1] - 1
    cuts = np.sort(np.argsort(-gaps, kind="stable")[: min(_MAX_RANGES, np.count_nonzero(gaps))])
    ends = zip(firsts[np.append(0, cuts + 1)], lasts[np.append(cuts, -1)], strict=True)
    return f"({' OR '.join(f'file_row_number BETWEEN {first} AND {last}' for first, last in ends)})"


def _in_one_bitmap(files: Sequence[FileRowFilter], blob: Blob) -> str:
    """Return one test for all files, since a lookup would spend longer planning one for each.

    Each file has an equal section of the bitmap, whose last bit stands for all the rows outside the
    file's range.
    """
    section = max(len(each.rows) for each in files) + 1
    is_deleted = np.ones((len(files), section), bool)
    for bits, (rows, deleted) in zip(is_deleted, files, strict=True):
        bits[: len(rows)] = False
        bits[deleted - rows.start] = True
    start = f"{literal_list(each.rows.start for each in files)}[file_index::INTEGER + 1]"
    # The mask makes a negative offset large, so a row before the range gets the last bit too.
    position = f"{BUILTIN}least((file_row_number - {start}) & {2**31 - 1}, {section - 1})"
    return is_unset(is_deleted, f"(file_index::INTEGER * {section} + {position})", blob)


def _live_in_file(file: DataFile, row_filter: FileRowFilter, blob: Blob) -> str:
    rows, deleted = row_filter
    within = f"file_row_number BETWEEN {rows[0]} AND {rows[-1]}"
    is_whole = len(rows) == file.rows
    worthwhile = min(len(rows) // _ROWS_WORTH_A_COMPARISON, _MOST_COMPARISONS)
    if len(deleted) <= max(_FEWEST_COMPARISONS, worthwhile):
        tests = [within] * (not is_whole) + [f"file_row_number <> {at}" for at in deleted.tolist()]
        return " AND ".join(tests) or ALL_LIVE
    is_deleted = np.zeros(len(rows), bool)
    is_deleted[deleted - rows.start] = True
    position = f"(file_row_number - {rows.start})" if rows.start else "file_row_number"
    is_live = is_unset(is_deleted, position, blob)
    return is_live if is_whole else f"CASE WHEN {within} THEN {is_live} ELSE false END"


def _by_bisection(tests: Sequence[str], first: int = 0) -> str:
    """Return a binary tree of CASEs that picks each file's test by file_index."""
    if len(tests) == 1 or all(test == ALL_LIVE for test in tests):
        return tests[0]
    half = len(tests) // 2
    below, above = _by_bisection(tests[:half], first), _by_bisection(tests[half:], first + half)
    return f"CASE WHEN file_index < {first + half} THEN {below} ELSE {above} END"
