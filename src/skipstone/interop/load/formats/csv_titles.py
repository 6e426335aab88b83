"""Finds the header of a CSV file among its first records, below any titles and comments.

A line is skipped only if it can be neither the header nor a row. Where it could be, and yet reads
like a title, the caller refuses the file.

A *datum* is a cell that looks like a number, date, time or boolean. `expected` are the names of the
table's columns, and are empty if there is no table.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from itertools import dropwhile, pairwise
from operator import not_
from typing import NamedTuple

from skipstone.interop.load.column_matching import normalized_name
from skipstone.interop.load.inference.value_profile import MISSING, SPELLED_DATE

DATUM = re.compile(r"[+-]?[0-9.][0-9.,:/eETZ +-]*|true|false", re.IGNORECASE)
COLUMN_NAME = re.compile("[a-z_][a-z0-9_]*")
MAJORITY = 0.5

_TITLE_LINES = 10
# Above these, a line of words is likelier a header than a row.
_VALUE = re.compile(
    f"[$€£]?({DATUM.pattern})|[0-9]+[ -][a-z]{{3}}[ -][0-9]+|{'|'.join(map(re.escape, MISSING))}",
    re.IGNORECASE,
)
_NOT_MISSING = r"(?!(nan|inf|infinity|n[./]?a\.?|null|none)$)"
_NAME = re.compile(rf"{_NOT_MISSING}(?!#)(.*\W)?[^\W\d]", re.IGNORECASE)  # not 12kg, nor #REF!
_WORD = re.compile(rf"{_NOT_MISSING}[^\W\d]\D*$", re.IGNORECASE)
_DAY = re.compile("[0-9]{4}-[0-9]{2}(-[0-9]{2}( 00:00:00)?)?|[0-9]{1,2}/[0-9]{1,2}/[0-9]{2,4}")
_SPELLED_DATE = re.compile(f"{SPELLED_DATE}|[0-9]{{4}}-[0-9]{{2}}-[0-9]{{2}}[ T][0-9].*")
_NUMBER = re.compile("-?[0-9]*[.,]?[0-9]+")
_NO_VALUE = re.compile(
    "(?!(?-i:Na)$)"  # sodium
    "(?:[-\u2013\u2014]*|[?]|[-+]?inf(?:inity)?|na[nt]|n[.]a[.]|"
    f"{'|'.join(map(re.escape, MISSING))})",
    re.IGNORECASE,
)
_NAME_START = re.compile(r"[^\W\d]|% ")
_DIGITS = re.compile("[0-9]+")
_SPAN = re.compile("[0-9]+([-/][0-9]+|[+])")
_YEAR = re.compile("(19|20)[0-9]{2}")


class CsvRecord(NamedTuple):
    """A record of a CSV file that is not blank, split into its fields."""

    lines_above: int
    fields: list[str]
    text: bytes
    has_stray_quote: bool
    is_below_empty_row: bool = False
    """Whether the line above has only delimiters, which is how a spreadsheet saves an empty row."""


def count_titles(records: Sequence[CsvRecord], expected: Sequence[str]) -> int:
    """Return how many records are plainly titles or comments above the header."""
    for at in _candidates(records):
        above, header = records[:at], records[at]
        names = _filled(header)
        known = [name for name in names if names_any([name], expected)]
        # The title `Sales` may happen to name a column, above a line that names it too.
        naming = (e for e in above if names_any(e.fields, expected) and not _is_comment(e))
        if len(names) < 2 or any(
            len(_filled(e)) > 1 or not known or len(expected) < 2 for e in naming
        ):
            continue
        if known == names:
            if not any(_may_be_row(line, header) for line in above):
                return at
        elif _may_be_header(records, at, expected) and _are_titles(records, at):
            return at
    return 0


def doubtful_header(records: Sequence[CsvRecord], expected: Sequence[str]) -> CsvRecord | None:
    """Return a later record that may be the header, if the first one may be a title."""
    if len(records) < 2:
        return None
    first, second = records[:2]
    if names_any(first.fields, expected):
        is_lone = sum(map(bool, map(str.strip, first.fields))) == 1 < len(first.fields)
        return second if is_lone and names_any(second.fields, expected) else None
    if found := _below_lone_value(records):
        return found
    if _overlap(first, second) and (
        _starts_table(records) or _is_pivot_below_title(records) or _fills_gap(first, second)
    ):
        return second
    if all(map(COLUMN_NAME.fullmatch, map(str.strip, first.fields))):
        return None
    is_phrase = len(_filled(first)) > 1 and is_prose(first) and not is_prose(records[-1])
    has_datum = len(first.fields) > 1 and _has_datum(first)
    for at in _candidates(records):
        record, is_set_apart = records[at], _is_set_apart(records, at)
        if not _overlap(first, record):
            # The load would fail anyway, but at a row, with no word of a title.
            is_unique = all(len(each.fields) != len(first.fields) for each in records[at:])
            if is_unique and len(first.fields) > 1 and _may_be_header(records, at, expected):
                return record
            continue
        is_odd = is_phrase or _is_comment(first) or len(_filled(first)) < len(_filled(record))
        is_odd = is_odd or not all(map(str.strip, _filled(first)))
        if _heads_values(records, at) and (is_odd or has_datum or is_set_apart):
            return record
        is_below_two_values = len(first.fields) == 1 and at == 2
        if _has_names(record.fields) and (is_odd or is_below_two_values) and is_set_apart:
            return record
    is_remark = first.text.startswith(b"# ") or (is_phrase and (has_datum or _is_comment(first)))
    return second if is_remark and _overlap(first, second) and _has_names(second.fields) else None


def may_be_one_column(
    records: Sequence[CsvRecord], at: int, expected: Sequence[str], is_usual: bool
) -> bool:
    """Whether what seem titles above the header `at` may be the start of one column of texts.

    `Genres` above `Action|Drama` may be, and so may `Tags` above `red,blue` in a typed list. With
    the delimiter that `is_usual` for the kind of file, a blank line, a name of the table's or a
    column of numbers shows a header. With another delimiter, or below several single words, it
    takes both a blank line and numbers.
    """
    is_named = names_any(records[at].fields, expected)
    is_marked = records[at].lines_above > at or is_named
    are_words = all(len(e.fields) == 1 and e.fields[0].strip().isalpha() for e in records[:at])
    if at > 1 and are_words and not is_named:
        return not (is_marked and _stands_out(records, at, expected))
    would_be_quoted = is_usual and not is_prose(records[at]) and is_marked
    is_plain_header = (is_usual or is_marked) and _stands_out(records, at, expected)
    is_table = _is_comment(records[0]) or would_be_quoted or is_plain_header
    return all(len(title.fields) == 1 for title in records[:at]) and not is_table


def is_header(first: list[str], rest: list[list[str]], expected: Sequence[str]) -> bool | None:
    """Whether the first line is a header, or None if that is in doubt.

    It is if it names a column of the table, plainly heads a new pivot table, or has nothing that
    looks like a value. It is not if it has numbers or dates like those of the rows, wherever these
    have any. A line of words with none of the table's names may be a header with other names, or a
    faulty row.
    """
    if names_any(first, expected):
        return True
    if len(first) > 2 and _are_periods(first, rest):
        return None if expected or _may_be_amounts(first) else True
    typed = [cell for cell in _typed(first, rest) if cell not in MISSING]
    data = list(filter(DATUM.fullmatch, typed))
    has_date = any(map(_SPELLED_DATE.fullmatch, _typed(first, rest, _SPELLED_DATE)))
    if (data or has_date) and data == typed:
        return None if _may_label_columns(first, rest) else False
    return None if expected or has_date or _has_value(first, rest) else True


def _has_value(first: list[str], rest: list[list[str]]) -> bool:
    """Whether a line has a datum, a code, or above numbers as many missing values as names.

    Empty fields at the start are pandas' unnamed index.
    """
    cells = [cell.strip() for cell in first]
    if any(map(DATUM.fullmatch, cells)):
        return True
    unnamed = len(cells) - len(list(dropwhile(not_, cells)))
    above_values = _typed(cells[unnamed:], [row[unnamed:] for row in rest], _VALUE)
    missing = [cell for cell in above_values if _NO_VALUE.fullmatch(cell)]
    names = [cell for cell in above_values if _NAME.match(cell) and cell not in missing]
    return len(missing) >= max(len(names), 1) or _has_code(cells, rest, bool(names))


def _has_code(cells: list[str], rest: list[list[str]], has_name: bool) -> bool:
    """Whether a cell looks like the codes below it, as `A-100` and `$12` may.

    Numbered names, such as `gene1,gene2`, speak for a header, and so does a line that `has_name`
    above some numbers. With one of these signs, a code must differ from another only in its digits.
    With both, there is none.
    """
    for at, cell in enumerate(cells):
        stem = cell.rstrip("0123456789")
        is_numbered = {f"{stem}1", f"{stem}2"} <= set(cells)
        if (is_numbered and has_name) or not _DIGITS.search(cell):
            continue
        if _is_like_below(cell, at, rest):
            return True
        if is_numbered or has_name:
            continue
        below = [row[at].strip() for row in rest if at < len(row)]
        is_alike = _outline(cell) in map(_outline, below) or {*map(len, below)} == {len(cell)}
        is_no_name = not _NAME_START.match(cell) or len(_DIGITS.findall(cell)) > 2
        if (is_alike or is_no_name) and any(map(_DIGITS.search, below)):
            return True
    return False


def _outline(cell: str) -> str:
    """Return a text with `0` for each number and `a` for each word: `a-0` for `SKU-100`."""
    return re.sub(r"[^\W\d]+", "a", re.sub("[0-9][0-9.,]*", "0", cell))


def _is_like_below(cell: str, at: int, rows: list[list[str]]) -> bool:
    """Whether a column has a value that differs from the cell only in its digits."""
    shape = _DIGITS.sub("0", cell)
    return any(_DIGITS.sub("0", row[at].strip()) == shape for row in rows if at < len(row))


def _may_label_columns(first: list[str], rest: list[list[str]]) -> bool:
    """Whether a line of numbers may be names: years in a row, or spans such as `0-17`."""
    cells = [cell.strip() for cell in first]
    has_years = sum(map(bool, map(_YEAR.fullmatch, cells))) > 2 and not _may_be_amounts(cells)
    spans = [(at, cell) for at, cell in enumerate(cells) if _SPAN.fullmatch(cell)]
    has_span = bool(rest) and not all(_is_like_below(cell, at, rest) for at, cell in spans)
    return has_years or has_span or _numbers_columns(cells, rest)


def _may_be_amounts(fields: list[str]) -> bool:
    """Whether a line's years may be a row's numbers: one, two that fall, or some with gaps."""
    years = [int(cell) for cell in map(str.strip, fields) if _YEAR.fullmatch(cell)]
    steps = [later - year for year, later in pairwise(years)]
    return len(years) == 1 or steps == [-1] or any(abs(step) != 1 for step in steps)


def _numbers_columns(first: list[str], rest: list[list[str]]) -> bool:
    """Whether a line is `0,1,2` above fractions, as pandas writes for a frame with no names."""
    names = first[first[0] == "" :]  # after any unnamed index
    is_count = names == [str(at) for at in range(max(len(names), 2))]
    return is_count and bool(rest) and all("." in cell for cell in rest[0][-len(names) :])


def names_any(fields: list[str], expected: Sequence[str]) -> bool:
    """Whether some field is the name of one of the table's columns."""
    return not set(map(normalized_name, fields)).isdisjoint(map(normalized_name, expected))


def usual_width(records: Sequence[CsvRecord]) -> int:
    """Return the commonest number of fields, the smallest in a tie, or 0 for no records."""
    counts = Counter(len(record.fields) for record in records)
    return max(sorted(counts), key=counts.__getitem__, default=0)


def _may_be_header(records: Sequence[CsvRecord], at: int, expected: Sequence[str]) -> bool:
    """Whether a record after the first has names, and rows of its width follow."""
    header, rest = records[at], records[at + 1 :]
    alike = [row.fields for row in rest if _overlap(header, row)]
    if not (alike and (_has_names(header.fields[1:]) or _are_periods(header.fields, alike))):
        return False
    # A spreadsheet pads a title with empty cells, but so looks a header with unnamed columns.
    is_padded = any(len(_filled(line)) < len(line.fields) for line in records[:at])
    is_heading = header.is_below_empty_row and " " in records[0].fields[0].strip()
    if is_padded and not (is_heading and _names_values(header.fields, alike)):
        return False
    if header.lines_above > at or _stands_out(records, at, expected):
        return len(alike) >= len(rest) * MAJORITY  # the others may be faulty rows
    is_below_name = bool(COLUMN_NAME.fullmatch(records[0].fields[0]))
    return not is_below_name and len(alike) >= len(rest) - 1  # one may be cut off


def _names_values(fields: list[str], rows: list[list[str]]) -> bool:
    """Whether a line heads a pivot table, or has a name above each column of numbers or dates."""
    names = set(filter(None, _typed(fields, rows, _VALUE)))
    are_names = all(_NAME.match(name) and not _VALUE.fullmatch(name) for name in names)
    return (are_names and bool(names)) or _are_periods(fields, rows)


def _stands_out(records: Sequence[CsvRecord], at: int, expected: Sequence[str]) -> bool:
    """Whether a record heads a column of numbers or dates, or has a name of the table's."""
    header = records[at]
    alike = [row.fields for row in records[at + 1 :] if _overlap(header, row)]
    return any(_typed(header.fields, alike, _VALUE)) or names_any(header.fields, expected)


def _are_titles(records: Sequence[CsvRecord], at: int) -> bool:
    """Whether every line above a header is of one of the three kinds that are skipped.

    - It has one value: `Trips`, or `Trips in May,,` as a spreadsheet saves it.
    - It is a comment. The last one must differ in width, since `#id,name` may be the header.
    - It has a date, a number or a phrase, differs in width, and a blank line ends the titles.
    """
    *_, last = above = records[:at]
    header = records[at]

    def is_title(line: CsvRecord) -> bool:
        if len(_filled(line)) == 1:
            return True
        if _is_comment(line):
            return not _overlap(line, header) or (line is not last and _is_comment(last))
        is_narrower = len(_filled(above[0])) == 1 and len(_filled(line)) < len(_filled(header))
        return (
            _is_set_apart(records, at)
            and (is_narrower or not _overlap(line, header))
            and (_has_datum(line) or (is_prose(line) and not is_prose(header)))
        )

    return all(map(is_title, above))


def _may_be_row(line: CsvRecord, header: CsvRecord) -> bool:
    """Whether a line may be a row that stands above its header, as in a file that was sorted."""
    is_phrase = line.text.startswith(b"# ") or (is_prose(line) and not is_prose(header))
    return len(_filled(line)) > 1 and _overlap(line, header) and not is_phrase


def _overlap(one: CsvRecord, other: CsvRecord) -> bool:
    """Whether two records are equally wide, apart from empty fields at the end of either."""
    return len(_filled(one)) <= len(other.fields) and len(_filled(other)) <= len(one.fields)


def _candidates(records: Sequence[CsvRecord]) -> range:
    """Return the positions after the first at which the header may be.

    Any number of comments may come before it, but only a few titles. It may itself start with `#`.
    """
    comments = next((at for at, record in enumerate(records) if not _is_comment(record)), 0)
    return range(max(comments - 1, 1), min(len(records), comments + _TITLE_LINES))


def _starts_table(records: Sequence[CsvRecord]) -> bool:
    """Whether the second record has names, and something else shows it to be a header.

    That is a blank line above it, or words above several columns of numbers. One word above
    numbers is too common in a row, as in `Ann,absent`.
    """
    first, second, *rest = records
    if not _has_names(second.fields[1:]) or _has_datum(second):
        return False
    if len(_filled(second)) < 2:
        return len(_filled(first)) == 1 and _is_set_apart(records, 1)
    typed = _typed(second.fields, [row.fields for row in rest], _VALUE)
    is_several = len(set(typed)) > 1 or len(typed) == len(second.fields)
    return _is_set_apart(records, 1) or (is_several and all(map(_WORD.match, typed)))


def _below_lone_value(records: Sequence[CsvRecord]) -> CsvRecord | None:
    """Return the first wider record, if the first has one value and then empty fields.

    As a header, `Trips,,` would leave all other columns unnamed. But `5,,` is a row if a number
    stands below the 5. And `,,total` is a header: pandas writes that above an index and a column.
    """
    first, *rest = records
    *before, value = _filled(first) or [""]
    if any(map(str.strip, before)) or first.fields[-1].strip():
        return None
    wider = (each for each in rest if len(_filled(each)) > 1 and _overlap(first, each))
    found = next(wider, None)
    is_row = found and all(DATUM.fullmatch(e.strip()) for e in (value, found.fields[len(before)]))
    return None if is_row else found


def _fills_gap(first: CsvRecord, second: CsvRecord) -> bool:
    """Whether the first record has an empty field after a value, and the second has only names.

    `Staff,,2024` may be a title of two cells. Empty fields at the start are pandas' unnamed index.
    """
    cells = list(dropwhile(not_, map(str.strip, first.fields[: len(_filled(second))])))
    return not all(cells) and _has_names(second.fields)


def _is_pivot_below_title(records: Sequence[CsvRecord]) -> bool:
    """Whether the first record ends in an empty field, and the second heads a pivot table."""
    first, second, *rest = (record.fields for record in records)
    is_padded = len(second) > 2 and not first[-1].strip() and all(map(str.strip, second))
    return is_padded and _are_periods(second, rest)


def _heads_values(records: Sequence[CsvRecord], at: int) -> bool:
    """Whether a record has only names, over some column of numbers or dates that starts there."""
    fields, rows = records[at].fields, [record.fields for record in records[at + 1 :]]
    if not (rows and _has_names(fields[1:])) or DATUM.fullmatch(fields[0].strip()):
        return False
    typed = _typed(fields, rows, _VALUE)
    return any(typed) and not any(_VALUE.fullmatch(cell) for cell in typed if cell)


def _is_set_apart(records: Sequence[CsvRecord], at: int) -> bool:
    """Whether there is a blank line above a record, and none below it."""
    above, line, *below = (record.lines_above for record in records[at - 1 : at + 2])
    return line > above + len(records[at - 1].text.splitlines()) and below == [line + 1]


def _has_datum(record: CsvRecord) -> bool:
    return any(map(DATUM.fullmatch, map(str.strip, record.fields)))


def _is_comment(record: CsvRecord) -> bool:
    return record.text.startswith(b"#")


def is_prose(record: CsvRecord) -> bool:
    """Whether each delimiter has a space after it, as in "March 1, 2024"."""
    return all(cell.startswith(" ") for cell in _filled(record)[1:])


def _has_names(fields: list[str]) -> bool:
    """Whether no field is a datum, and none is empty except at the end."""
    names = list(dropwhile(not_, map(str.strip, reversed(fields))))
    return all(names) and not any(map(DATUM.fullmatch, names))


def _filled(record: CsvRecord) -> list[str]:
    """Return the fields, without the empty ones at the end."""
    return list(dropwhile(lambda cell: not cell.strip(), reversed(record.fields)))[::-1]


def _typed(first: list[str], rest: list[list[str]], value: re.Pattern[str] = DATUM) -> list[str]:
    """Return the first line's cells in the columns that hold only such values below it."""
    if not rest:
        return [cell for cell in map(str.strip, first) if DATUM.fullmatch(cell)]
    columns = [
        (cell, {row[i].strip() for row in rest if i < len(row)} - {""})
        for i, cell in enumerate(map(str.strip, first))
    ]
    return [
        cell
        for cell, below in columns
        if below.difference(MISSING) and all(map(value.fullmatch, below))
    ]


def _are_periods(first: list[str], rest: list[list[str]]) -> bool:
    """Whether a line has years in order over other values, or several days over plain numbers.

    Such a line is the header of a pivot table.
    """
    names = _typed(first, rest)
    below = [row[first.index(names[0])] for row in rest if names and names[0] in first[: len(row)]]
    if len(names) > 1 and all(map(_DAY.fullmatch, names)):
        return bool(below) and all(map(_NUMBER.fullmatch, filter(None, below)))
    is_ordered = sorted(set(names)) in (names, names[::-1])
    are_years = all(map(_YEAR.fullmatch, names)) and is_ordered
    return bool(below) and are_years and not any(map(_YEAR.fullmatch, below))
