"""Finds the header of a CSV file among its first records, below any titles and comments."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from itertools import dropwhile
from operator import not_
from typing import NamedTuple

from skipstone.errors import DataError
from skipstone.interop.looks import MISSING
from skipstone.interop.names import loose

DATUM = re.compile(r"[+-]?[0-9.][0-9.,:/eETZ +-]*|true|false", re.IGNORECASE)
COLUMN_NAME = re.compile("[a-z_][a-z0-9_]*")
MOST = 0.5

_TITLE_LINES = 10
_YEAR = re.compile("(19|20)[0-9]{2}")


class Record(NamedTuple):
    """A record that is not blank. `before` counts the lines above it."""

    before: int
    fields: list[str]
    text: bytes
    has_stray_quote: bool


def count_titles(records: Sequence[Record], expected: Sequence[str]) -> int:
    """Return how many records are plainly titles or comments above the header."""
    if not records or (expected and all(names_any([n], expected) for n in _filled(records[0]))):
        return 0
    return _titles_of_one_field(records, expected) or _titles_with_delimiters(records, expected)


def doubtful_header(records: Sequence[Record], expected: Sequence[str]) -> Record | None:
    """Return a later record that may be the header, if the first one reads like a title."""
    if len(records) < 2 or names_any(records[0].fields, expected):
        return None
    first, second = records[:2]
    if len(first.fields) != (width := usual_width(records[1:])):
        # The load would fail anyway, but at a row, with no word of a title.
        rows = [record for record in records[1:] if len(_filled(record)) == width]
        is_lone = all(len(record.fields) != len(first.fields) for record in records[1:])
        is_title = (
            is_lone and len(first.fields) > 1 and _is_prose(first) and len(_filled(first)) != width
        )
        return rows[0] if is_title and len(rows) > 1 and _has_names(rows[0].fields) else None
    if all(map(COLUMN_NAME.fullmatch, map(str.strip, first.fields))):
        return None
    is_prose = len(first.fields) > 1 and _is_prose(first) and not _is_prose(records[-1])
    has_datum = len(first.fields) > 1 and any(map(DATUM.fullmatch, map(str.strip, first.fields)))
    lines = [record.before for record in records]
    for at in _candidates(records):
        record, is_set_apart = records[at], _follows_only_gap(lines, at)
        if _heads_values(records, at):
            is_narrower = len(_filled(first)) < len(_filled(record))
            if is_prose or has_datum or is_set_apart or is_narrower or _is_comment(first):
                return record
        elif _has_names(record.fields) and is_set_apart and (is_prose or _is_comment(first)):
            return record
    is_remark = first.text.startswith(b"# ") or (_is_comment(first) and is_prose)
    is_padded = len(_filled(first)) == 1 and not COLUMN_NAME.fullmatch(first.fields[0])
    is_title = is_remark or (is_padded and len(_filled(second)) > 1)
    return second if is_title and _has_names(second.fields) else None


def is_header(first: list[str], rest: list[list[str]], expected: Sequence[str]) -> bool:
    """A line is a header unless it has numbers or dates wherever the rows below it have."""
    if names_any(first, expected) or (not expected and len(first) > 2 and _are_years(first, rest)):
        return True
    typed = [cell for cell in _typed(first, rest) if cell not in MISSING]
    if expected and not any(typed):
        raise DataError(
            f"The first line ({', '.join(first[:4])}) names none of the table's columns. Say "
            "whether it is a header: --header or --no-header, or (HEADER true | false) in COPY."
        )
    return not any(typed) or not all(DATUM.fullmatch(cell) for cell in typed if cell)


def names_any(fields: list[str], expected: Sequence[str]) -> bool:
    return not set(map(loose, fields)).isdisjoint(map(loose, expected))


def usual_width(records: Sequence[Record]) -> int:
    """Return the commonest number of fields, the smallest in a tie, or 0 for no records."""
    counts = Counter(len(record.fields) for record in records)
    return max(sorted(counts), key=counts.__getitem__, default=0)


def _titles_of_one_field(records: Sequence[Record], expected: Sequence[str]) -> int:
    """Lines of one field are a title only if a wider header and a row like it follow."""
    for i, (before, fields, *_) in enumerate(records[:_TITLE_LINES]):
        if names_any(fields, expected) and not any(map(str.strip, fields[1:])):
            return 0
        if any(map(str.strip, fields[1:])):
            rest = [record.fields for record in records[i + 1 :]]
            alike = [row for row in rest if len(row) == len(fields)]
            is_named = _has_names(fields[1:]) or _are_years(fields, alike)
            # A spreadsheet pads a title with empty cells, but so looks a row of missing values.
            is_padded = any(len(title.fields) > 1 for title in records[:i])
            may_be_none = is_padded or bool(COLUMN_NAME.fullmatch(records[0].fields[0]))
            stands_out = before > i or any(_typed(fields, alike)) or names_any(fields, expected)
            # The last may be cut off. Where the header is plain to see, others may be faulty.
            is_table = alike and len(alike) >= (len(rest) * MOST if stands_out else len(rest) - 1)
            if not (i and is_table and is_named and (stands_out or not may_be_none)):
                return 0
            return i + _titles_with_delimiters(records[i:], expected)
    return 0


def _titles_with_delimiters(records: Sequence[Record], expected: Sequence[str]) -> int:
    """Lines are titles if they cannot be the header, and a line below them plainly is."""
    lines = [record.before for record in records]
    for at in _candidates(records):
        above, header, rows = records[:at], records[at], records[at + 1 :]
        if any(names_any(title.fields, expected) for title in above[:1]):
            return 0
        names, width = _filled(header), usual_width(rows)
        if len(names) < 2 or (rows and width < len(names)):
            continue
        if expected and all(names_any([name], expected) for name in names):
            return at
        are_comments = all(map(_is_comment, above)) and not _is_comment(header)
        are_no_headers = all(
            len(title.fields) < len(names) or len(_filled(title)) > width for title in above
        )
        are_narrower = all(len(_filled(title)) < len(names) for title in above)
        if _heads_values(records, at):
            belonging = sum(_may_belong(title, width) for title in above)
            if belonging > (1 if _follows_only_gap(lines, at) else 0):
                return 0
            if are_comments or are_no_headers or are_narrower:
                return at
        elif rows and are_no_headers and _has_names(names):
            is_set_apart = are_comments or _follows_only_gap(lines, at)
            if is_set_apart and len(names) == width:
                return at
    return 0


def _may_belong(line: Record, width: int) -> bool:
    """Whether a line that seems a title may as well be the table's header, or one of its rows."""
    cells = _filled(line)
    if len(cells) < 2 or _is_prose(line._replace(fields=cells)):
        return False
    return len(line.fields) == width or (_has_names(cells) and not _is_comment(line))


def _candidates(records: Sequence[Record]) -> range:
    """The positions, after the first, at which the header may be. Comments can be many."""
    comments = next((at for at, record in enumerate(records) if not _is_comment(record)), 0)
    return range(max(comments, 1), min(len(records), comments + _TITLE_LINES))


def _heads_values(records: Sequence[Record], at: int) -> bool:
    """Whether a record has only names, over some column of numbers or dates that starts there."""
    fields, rows = records[at].fields, [record.fields for record in records[at + 1 :]]
    if not (rows and _has_names(fields[1:])) or DATUM.fullmatch(fields[0].strip()):
        return False
    typed = _typed(fields, rows)
    return any(typed) and not any(cell in MISSING for cell in typed if cell)


def _follows_only_gap(lines: Sequence[int], at: int) -> bool:
    """Whether there is a blank line above a record, and none below it."""
    return lines[at] > lines[at - 1] + 1 and list(lines[at + 1 : at + 2]) == [lines[at] + 1]


def _is_comment(record: Record) -> bool:
    return record.text.startswith(b"#")


def _is_prose(record: Record) -> bool:
    """Whether each delimiter has a space after it, as in "March 1, 2024"."""
    return all(cell.startswith(" ") for cell in record.fields[1:])


def _has_names(fields: list[str]) -> bool:
    names = list(dropwhile(not_, map(str.strip, reversed(fields))))
    return all(names) and not any(map(DATUM.fullmatch, names))


def _filled(record: Record) -> list[str]:
    """Return the fields, without the empty ones at the end."""
    return list(dropwhile(lambda cell: not cell.strip(), reversed(record.fields)))[::-1]


def _typed(first: list[str], rest: list[list[str]]) -> list[str]:
    """The first line's cells in those columns that hold only numbers or dates below it."""
    if not rest:
        return [cell for cell in map(str.strip, first) if DATUM.fullmatch(cell)]
    columns = [
        (cell, [row[i].strip() for row in rest if i < len(row) and row[i].strip()])
        for i, cell in enumerate(map(str.strip, first))
    ]
    return [cell for cell, below in columns if below and all(map(DATUM.fullmatch, below))]


def _are_years(first: list[str], rest: list[list[str]]) -> bool:
    """As in a pivot table: names that are rising years, over values that are no years."""
    years = _typed(first, rest)
    below = [row[first.index(years[0])] for row in rest if years and years[0] in first[: len(row)]]
    are_years = all(map(_YEAR.fullmatch, years)) and years == sorted(set(years))
    return bool(below) and are_years and not any(map(_YEAR.fullmatch, below))
