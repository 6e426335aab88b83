"""Sorts rows that are too wide for DuckDB's sort, by dividing them into ranges of the order.

DuckDB spills a sort, but merges some 120,000 rows for each thread in memory. With rows of 10 KB,
that is over a gigabyte. So a sort that runs out of memory is divided into four ranges, each of
which is written out unsorted, and then sorted or divided in its turn.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

from skipstone.engine.cursor import EngineCursor
from skipstone.engine.error_translation import OutOfMemoryError
from skipstone.sql.quoting import literal
from skipstone.table.writer.cube_writer import CubeWriter

_RANGES = 4
_SAMPLE_ROWS = 1024

NewWriter = Callable[[], CubeWriter]
"""Returns a writer of the same layout, which keeps every column that the order uses."""


def write_sorted(
    cursor: EngineCursor,
    writer: CubeWriter,
    source: str,
    order: Sequence[str],
    rows: int,
    is_minor: bool,
    new_writer: NewWriter,
) -> None:
    """Add the rows of `source`, which may run several times, to the writer in this order."""
    part = writer.for_more_rows()
    try:
        part.write(cursor, source, order=order, rows=rows, is_minor=is_minor)
    except OutOfMemoryError:
        part.discard()
        if not order or cursor.in_transaction:  # the error has aborted the transaction
            raise
    except BaseException:
        part.discard()
        raise
    else:
        writer.append(part)
        return
    key = _sort_key(order)
    if not (limits := _limits(cursor, source, key)):  # all the rows are equal in the order
        write_sorted(cursor, writer, source, (), rows, is_minor, new_writer)
    for low, high in pairwise([None, *limits, None] if limits else ()):
        tests = (f"{key} {sign} unhex('{at}')" for sign, at in ((">", low), ("<=", high)) if at)
        unsorted = new_writer()
        unsorted.write(cursor, f"FROM ({source}) WHERE {' AND '.join(tests)}")
        if unsorted.files:
            write_sorted(
                cursor, writer, unsorted.query(), order, unsorted.rows, is_minor, new_writer
            )
        unsorted.discard()


def _sort_key(order: Sequence[str]) -> str:
    """Return SQL for a BLOB that compares as the terms do, each of which ends in NULLS LAST."""
    terms = (term.removesuffix(" NULLS LAST").rpartition(" ") for term in order)
    arguments = (f"{value}, {literal(f'{direction} NULLS LAST')}" for value, _, direction in terms)
    # The empty text makes the key a BLOB; for a short type alone it would be an integer.
    return f"create_sort_key({', '.join(arguments)}, '', 'ASC NULLS LAST')"


def _limits(cursor: EngineCursor, source: str, key: str) -> list[str]:
    """Return the upper limit of each range but the last, in hex. No range has all the keys."""
    keys = f"(SELECT {key} AS key FROM ({source}))"
    [(least, most)] = cursor.run(f"SELECT hex(min(key)), hex(max(key)) FROM {keys}")
    drawn = cursor.run(f"SELECT hex(key) FROM {keys} USING SAMPLE reservoir({_SAMPLE_ROWS} ROWS)")
    sample = sorted(each for (each,) in drawn)
    found = {sample[len(sample) * at // _RANGES] for at in range(1, _RANGES)} - {most}
    return sorted(found or {least} - {most})
