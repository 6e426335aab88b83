"""Checks an xlsx archive before its cells are loaded.

Calamine, the library that reads the cells, builds a sheet as one rectangle in memory, takes a
formula with no result for an empty cell, and parses every number as a float. A streaming pass over
the XML first refuses a huge rectangle or such a formula, and notes the digits of long integers.
"""

from __future__ import annotations

import datetime as dt
import posixpath
import re
import zipfile
from array import array
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, NamedTuple
from xml.parsers import expat

from skipstone.errors import DataError, NotSupportedError

_WORKBOOK, _LINKS = "xl/workbook.xml", "xl/_rels/workbook.xml.rels"
_SHARED_STRINGS = "xl/sharedstrings.xml"
# A workbook may unpack to this size, or to this many times its own if that is more.
_ALLOWED_BYTES, _ALLOWED_RATIO = 64 << 20, 200
# The rectangle may have this many cells, or this many for each value if that is more.
_ALLOWED_CELLS, _CELLS_PER_VALUE = 5_000_000, 20
_SURE_DIGITS = 15
_REFERENCE = re.compile(r"\$?([A-Za-z]{1,3})\$?([0-9]+)")
_INTEGER = re.compile("-?[1-9][0-9]*")

Attributes = dict[str, str]


class Sheet(NamedTuple):
    """One sheet of a workbook. `part` is the path of its XML in the archive."""

    name: str
    part: str
    is_hidden: bool


class _HasValueError(Exception):
    """Ends a pass at the first value."""


class WorkbookArchive:
    """The zip archive of an xlsx file, which is known to unpack to a bearable size."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._zip, self._name = zipfile.ZipFile(file), name
        parts = self._zip.infolist()
        packed = sum(each.compress_size for each in parts)
        self._allowed_bytes = max(_ALLOWED_BYTES, _ALLOWED_RATIO * min(packed, file.seek(0, 2)))
        self._check_bytes(sum(each.file_size for each in parts))
        if damaged := self._zip.testzip():  # which also finds a part that understates its size
            raise zipfile.BadZipFile(f'its part "{damaged}" is damaged')
        self._parts = {each.filename.lower().replace("\\", "/"): each for each in parts}

    def sheets(self) -> list[Sheet]:
        targets = {each["Id"]: each["Target"] for each in self._elements(_LINKS, "Relationship")}
        sheets = []
        for each in self._elements(_WORKBOOK, "sheet"):
            [target_id] = (value for key, value in each.items() if key.endswith(":id"))
            part = posixpath.normpath(posixpath.join("xl", targets[target_id])).lstrip("/")
            sheets.append(Sheet(each["name"], part, each.get("state", "visible") != "visible"))
        return sheets

    def has_values(self, sheet: Sheet) -> bool:
        def start(tag: str, _: Attributes) -> None:
            if _local(tag) in ("v", "is", "f"):  # a value, an inline string or a formula
                raise _HasValueError

        with suppress(_HasValueError):
            self._parse(sheet.part, start)
            return False
        return True

    def scan(self, sheet: Sheet) -> SheetScan:
        """Check that the sheet can be loaded, and find the cells that calamine gets wrong."""
        scan = SheetScan(f'"{self._name}", sheet "{sheet.name}"', self._string_lengths())
        self._parse(sheet.part, scan.start, scan.end, scan.text)
        self._check_bytes(scan.shared_bytes // 4)
        if scan.rows * scan.columns > max(_ALLOWED_CELLS, _CELLS_PER_VALUE * scan.values):
            raise NotSupportedError(
                f"{scan.where}: its {scan.values:,} values lie as far out as row {scan.rows:,} and "
                f"column {_letters(scan.columns)}. Delete the cells outside the table."
            )
        return scan

    def _check_bytes(self, size: int) -> None:
        if size > self._allowed_bytes:
            raise NotSupportedError(
                f'"{self._name}" unpacks to over {_ALLOWED_RATIO} times its size. Save it as CSV.'
            )

    def _string_lengths(self) -> array[int]:
        """Return the length of each shared string.

        Calamine copies such a string for each cell that has it.
        """
        lengths = array("q", [0])

        def end(tag: str) -> None:
            if _local(tag) == "si":
                lengths.append(0)

        def text(data: str) -> None:
            lengths[-1] += len(data)

        if _SHARED_STRINGS in self._parts:
            self._parse(_SHARED_STRINGS, None, end, text)
        return lengths

    def _elements(self, part: str, tag: str) -> list[Attributes]:
        found: list[Attributes] = []
        self._parse(part, lambda name, given: found.append(given) if _local(name) == tag else None)
        return found

    def _parse(
        self,
        part: str,
        start: Callable[[str, Attributes], None] | None,
        end: Callable[[str], None] | None = None,
        text: Callable[[str], None] | None = None,
    ) -> None:
        if part.lower() not in self._parts:
            raise zipfile.BadZipFile(f'it has no part "{part}"')
        parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = start, end
        parser.CharacterDataHandler = text
        with self._zip.open(self._parts[part.lower()]) as file:
            parser.ParseFile(file)


class SheetScan:
    """The handlers of one pass over a sheet's XML, and what they find.

    Attributes:
        rows: The last row that has a value. `columns` is the last such column.
        corrections: The true values of cells that calamine gets wrong, by row and column from 0.
        negatives: The cells with a formatted number below zero, which may be shown as a date.
    """

    def __init__(self, where: str, string_lengths: array[int]) -> None:
        self.where, self._string_lengths = where, string_lengths
        self.rows = self.columns = self.values = self.shared_bytes = 0
        self.corrections: dict[tuple[int, int], int | None] = {}
        self.negatives: set[tuple[int, int]] = set()
        self._row = self._column = 0
        self._type, self._value, self._tag = "", "", ""
        self._tags: set[str] = set()
        self._has_style = False

    def correct(self, number: int, first: int, row: list[Any]) -> None:
        """Mend calamine's row of that number, which starts at the column `first`."""
        for at, value in enumerate(row if self.corrections or self.negatives else ()):
            row[at] = self.corrections.get(cell := (number, first + at), value)
            if isinstance(value, dt.date | dt.time) and cell in self.negatives:
                raise DataError(
                    f"{self.where}, cell {_letters(first + at + 1)}{number + 1}: A negative number "
                    "is formatted as a date or time, which programs read differently. Make it text."
                )

    def start(self, tag: str, attributes: Attributes) -> None:
        self._tag = tag = _local(tag)
        if tag == "c":
            self._type, self._value, self._tags = attributes.get("t", "n"), "", set()
            self._column, self._has_style = self._column + 1, "s" in attributes
            if reference := _REFERENCE.fullmatch(attributes.get("r", "")):
                self._row, self._column = int(reference[2]), _column_number(reference[1])
            elif "r" in attributes:
                raise ValueError(f'"{attributes["r"][:20]}" is not the name of a cell')
        elif tag == "row":
            self._row, self._column = int(attributes.get("r", self._row + 1)), 0
        else:
            self._tags.add(tag)

    def text(self, data: str) -> None:
        if self._tag == "v":
            self._value += data

    def end(self, tag: str) -> None:
        self._tag = ""
        if not self._tags or _local(tag) != "c":
            return
        value, cell = self._value, (self._row - 1, self._column - 1)
        self.values += 1
        self.rows, self.columns = max(self.rows, self._row), max(self.columns, self._column)
        if "f" in self._tags and not value and "is" not in self._tags:
            if self._type != "str" or "v" not in self._tags:
                raise DataError(
                    f"{self.where}, cell {_letters(self._column)}{self._row}: The formula has no "
                    "saved result. Open the workbook in a spreadsheet program, and save it."
                )
            self.corrections[cell] = None  # ="" is how a formula leaves its cell blank
        elif self._type == "s" and value:
            self.shared_bytes += self._string_lengths[int(value)]
        elif self._type == "n" and len(value) > _SURE_DIGITS and _INTEGER.fullmatch(value):
            self.corrections[cell] = int(value)
        elif self._type == "n" and self._has_style and value.startswith("-"):
            self.negatives.add(cell)


def _local(tag: str) -> str:
    """Return a tag without its namespace prefix."""
    return tag.rpartition(":")[2] if ":" in tag else tag


def _column_number(letters: str) -> int:
    number = 0
    for letter in letters.upper():
        number = number * 26 + ord(letter) - ord("A") + 1
    return number


def _letters(column: int) -> str:
    """Return a column's name, such as "A" for 1 and "AA" for 27."""
    before, last = divmod(column - 1, 26)
    return (_letters(before) if before else "") + chr(ord("A") + last)
