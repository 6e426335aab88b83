"""Chooses the cast for each text column of a load.

For a new column, the type must hold each value unchanged. Otherwise the column stays text, as do
numbers with leading zeros, and those with more digits than their type keeps.

For a column of an existing table, this module only undoes the file's way of writing numbers and
dates. write/lossless_cast.py then decides whether each value fits.

A column's *kinds* are the classes of value that occur in it, such as integer or date. `kinds in X`
tests that all of them are among X.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Mapping, Sequence

import pyarrow as pa

from skipstone.common.identifiers import fold_case
from skipstone.engine.cursor import EngineCursor
from skipstone.errors import DataError
from skipstone.interop.load.formats.base import FormatReader
from skipstone.interop.load.inference import dates, numbers
from skipstone.interop.load.inference.type_notices import report_outliers
from skipstone.interop.load.inference.value_profile import (
    ABSENT,
    ISO_DATES,
    MISSING,
    ZONED,
    ValueKinds,
    equal_numbers,
    is_present,
    profile_columns,
    trimmed,
)
from skipstone.interop.load.options import how_to_give
from skipstone.model.values.types import SqlType
from skipstone.sql.quoting import identifier
from skipstone.write.time_texts import with_offset_joined

_log = logging.getLogger("skipstone")

_FIRST_ROWS = 2048
# Spaces, and spellings of a number that has a more usual one: 1.10, +1.5, .5, 5. and 1e3.
_ODD_SPELLING = re.compile(r"^[ +]| $|^-?[0-9]*[.,]([0-9]+0)?$|^-?[.,]|^-?[0-9.]+[eE]")
_TEXTS = ("varchar", "enum", "blob")
_FRACTIONS = ("float", "double", "decimal")
_TYPES = (
    ("BIGINT", ValueKinds.INTEGER | ValueKinds.LONG_INTEGER),
    ("BOOLEAN", ValueKinds.BOOLEAN),
    ("DATE", ValueKinds.DATE),
    ("TIMESTAMP", ISO_DATES),
    ("TIMESTAMP_NS", ISO_DATES | ValueKinds.NANOSECONDS),
    ("TIMESTAMPTZ", ValueKinds.ZONED | ValueKinds.ZONED_APART),
    ("TIMESTAMPTZ_NS", ZONED),
    ("TIME", ValueKinds.TIME),
)

Conversions = dict[str, str]
"""The SQL that converts each column, by name. Its input is trimmed, and NULL if it is missing."""


class TextColumns:
    """The text columns of a load, with the kinds of value that each has.

    Making one reads the files to their end, unless they have no text column.

    Args:
        targets: The types of the table's columns that are to be filled, by the file's names.
    """

    def __init__(
        self,
        cursor: EngineCursor,
        reader: FormatReader,
        targets: Mapping[str, SqlType] | None = None,
    ) -> None:
        self._cursor, self._reader, self._targets = cursor, reader, targets or {}
        self._source = source = reader.rows(cursor, reader.inputs)
        texts = self._texts(reader.texts)
        first = profile_columns(cursor, f"FROM ({source}) LIMIT {_FIRST_ROWS}", texts)
        undecided = [name for name in texts if self._needs_all_rows(name, first[name].kinds)]
        whole = profile_columns(cursor, source, self._texts(undecided), first)
        if texts and not undecided:
            cursor.run(f"SELECT count({next(iter(texts.values()))}) FROM ({source})")
        self._profiles, self._known = first | whole, whole.keys()
        self.kinds = {name: profile.kinds for name, profile in self._profiles.items()}
        own = (self.kinds[name] for name in whole if name in reader.file_column_names)
        self.may_have_empty_rows = all(
            kinds & (ValueKinds.NULL | ValueKinds.EMPTY) for kinds in own
        )
        self._marks = numbers.DecimalMarks(
            self.kinds.values(),
            reader.delimiters,
            reader.options.decimal_separator,
            reader.has_lone_texts,
        )

    def inferred_conversions(self, names: Sequence[str]) -> Conversions:
        """Return the casts to the types that these new columns' values show."""
        reader, conversions = self._reader, Conversions()
        if reader.options.all_varchar:
            return conversions
        names = [name for name in names if not self._has_empty_strings(name)]
        for name, formats in self._date_formats(names, ()).items():
            has_times = ValueKinds.TIMESTAMP in self.kinds[name] and formats.type == "DATE"
            type_ = "TIMESTAMP" if has_times else formats.type
            if ValueKinds.NANOSECONDS in self.kinds[name] and not type_.endswith("_NS"):
                type_ = "TIMESTAMPTZ_NS" if type_ == "TIMESTAMPTZ" else "TIMESTAMP_NS"
            conversions[name] = f"CAST({formats.as_iso(identifier(name))} AS {type_})"
        labels = self._with_equal_numbers(names)
        for name in (name for name in names if name not in labels):
            kinds = self.kinds[name]
            is_free = name not in conversions and kinds in reader.texts[name].may_be
            if is_free and kinds not in ABSENT and (sql := self._typed(name, kinds)):
                conversions[name] = sql
        left = {
            n: reader.texts[n]
            for n in names
            if n not in conversions and n in reader.file_column_names
        }
        report_outliers(self._cursor, self._source, left, self.kinds)
        return {name: sql for name, sql in conversions.items() if self._may_get_type(name, sql)}

    def target_conversions(self) -> Conversions:
        """Return the conversions to text that SQL can cast to each target."""
        targets = {n: t for n, t in self._targets.items() if n in self.kinds and t.id not in _TEXTS}
        conversions = {name: identifier(name) for name in targets}
        days = [name for name, t in targets.items() if t.id.startswith(("date", "timestamp"))]
        for name, formats in self._date_formats(days, days).items():
            conversions[name] = formats.as_iso(identifier(name))
        for name in (name for name, type_ in targets.items() if _is_numeric(type_)):
            kinds = numbers.among_numbers(self.kinds[name])
            if mark := self._marks.mark_for(kinds, is_whole=targets[name].id not in _FRACTIONS):
                conversions[name] = numbers.plain_number(identifier(name), kinds, mark)
            elif numbers.is_ambiguous(kinds):
                raise DataError(f"{_ambiguity(name, kinds)}. {numbers.HOW_TO_SETTLE}.")
        return conversions

    def converted(self, source: str, names: Sequence[str], conversions: Conversions) -> str:
        """Return a query of these columns of `source`, with the conversions applied."""
        texts, missing = self._texts(conversions), ValueKinds.MISSING | ValueKinds.EMPTY
        gaps = {name: identifier(name) for name in texts if self._may_have(name, missing)}
        steps = (
            texts
            | {n: trimmed(f"({texts[n]})") for n in texts if self._may_have(n, ValueKinds.SPACED)},
            {name: f"CASE WHEN {is_present(c)} THEN {c} END" for name, c in gaps.items()},
            conversions,
        )
        for values in (steps[0], *filter(None, steps[1:])):
            items = (f"{values.get(n, identifier(n))} AS {identifier(n)}" for n in names)
            source = f"SELECT {', '.join(items)} FROM ({source})"
        return source

    def _may_get_type(self, name: str, conversion: str) -> bool:
        """Whether a column may be converted. One from `key=value` folders must keep them apart."""
        if name in self._reader.file_column_names:
            return True
        partitions = (each.partition.items() for each in self._reader.inputs)
        texts = {
            text for each in partitions for key, text in each if fold_case(key) == fold_case(name)
        }
        if texts & set(MISSING):
            return False
        return keeps_folders_apart(self._cursor, name, texts, conversion)

    def _may_have(self, name: str, kinds: ValueKinds) -> bool:
        """Whether a column has any of these kinds, or has rows that were not profiled."""
        return name not in self._known or bool(self.kinds[name] & kinds)

    def _needs_all_rows(self, name: str, first: ValueKinds) -> bool:
        """Whether the rows after the first ones can change how the column is read."""
        if target := self._targets.get(name):
            return _is_numeric(target) or target.id.startswith(("date", "timestamp"))
        return ValueKinds.TEXT not in first

    def _has_empty_strings(self, name: str) -> bool:
        """Whether a column has "" as a value, and so must stay text.

        That is not so in a file that quotes even its numbers, nor for the "" that marks a row of
        NULLs.
        """
        reader, kinds = self._reader, self.kinds[name]
        if ValueKinds.EMPTY not in kinds or ValueKinds.TEXT in kinds or reader.quotes_all:
            return False
        others = (
            f"{identifier(each)} IS NOT NULL" for each in reader.file_column_names if each != name
        )
        test = f"({reader.texts[name].sql}) = '' AND ({' OR '.join(others) or 'true'})"
        return bool(self._cursor.run(f"SELECT 1 FROM ({self._source}) WHERE {test} LIMIT 1"))

    def _with_equal_numbers(self, names: Sequence[str]) -> set[str]:
        """Return those columns that have two texts for one number, such as 1.1 and 1.10.

        They may be versions or codes, unless the user has given a decimal separator.
        """
        reader = self._reader
        marks = {
            name: mark
            for name in names
            if self._profiles[name].may_have_equal_numbers
            and not reader.texts[name].has_only_numbers
            if self.kinds[name] in reader.texts[name].may_be
            if (mark := self._marks.mark_for(self.kinds[name]))
        }
        if reader.options.decimal_separator or not marks:
            return set()
        texts, suspects = list(self._texts(marks).values()), list(marks)
        found = equal_numbers(self._cursor, self._source, texts, list(marks.values()))
        for at, one, other in found:
            _log.warning(
                'Column "%s" stays text: as numbers, %s and %s would be equal. '
                "If they are amounts, give %s.",
                suspects[at],
                one,
                other,
                how_to_give("decimal_separator", marks[suspects[at]]),
            )
        return {suspects[at] for at, _, _ in found}

    def _typed(self, name: str, kinds: ValueKinds) -> str | None:
        """Return SQL that casts a column to the type of its kinds, or None to keep it text."""
        column = identifier(name)
        if type_ := plain_type(kinds):
            is_apart = kinds & (ValueKinds.ZONED_APART | ValueKinds.ZONED_NANOSECONDS)
            return f"CAST({with_offset_joined(column) if is_apart else column} AS {type_})"
        if mark := self._marks.mark_for(kinds):
            plain = numbers.plain_number(column, kinds, mark)
            return f"CAST({plain} AS {numbers.type_for(kinds, mark)})"
        if numbers.is_ambiguous(kinds):
            _log.warning(
                "%s, so it stays text. %s.", _ambiguity(name, kinds), numbers.HOW_TO_SETTLE
            )
        return None

    def _date_formats(
        self, names: Collection[str], must_be: Collection[str]
    ) -> dict[str, dates.DateFormats]:
        """Return the formats, given or inferred, of those columns that hold dates.

        The columns in `must_be` are to fill dates or timestamps, so they get formats even if some
        value is no date.
        """
        cursor, source, reader = self._cursor, self._source, self._reader
        given = dates.given_formats(cursor, source, self._texts(names), reader.options)
        found = {name: each for name, each in given.items() if not each.failures}
        spelled = [
            name
            for name in names
            if name not in found and ValueKinds.SPELLED_DATE in (kinds := self.kinds[name])
            if name in must_be
            or kinds in (ABSENT | ISO_DATES | ValueKinds.SPELLED_DATE) & reader.texts[name].may_be
        ]
        found |= dates.infer_formats(cursor, source, self._texts(spelled), reader.options, must_be)
        for name in (name for name in must_be if name in given and given[name].failures):
            more = found[name].patterns if name in found else ()
            found[name] = given[name]._replace(patterns=[*given[name].patterns, *more])
        return found

    def _texts(self, names: Collection[str]) -> dict[str, str]:
        return {name: self._reader.texts[name].sql for name in names}


def plain_type(kinds: ValueKinds) -> str | None:
    """Return the type for such values if a cast alone reads them, and at least one is there."""
    fitting = (type_ for type_, allowed in _TYPES if kinds in allowed | ABSENT)
    return None if kinds in ABSENT else next(fitting, None)


def keeps_folders_apart(
    cursor: EngineCursor, key: str, texts: Collection[str | None], conversion: str
) -> bool:
    """Whether a conversion of the column `key` gives each `key=text` folder a value of its own.

    A folder's name is a label: `v=1.10` is not `v=1.1`, even if that folder only comes later.
    """
    if any(text and _ODD_SPELLING.search(text) for text in texts):
        return False
    registered = cursor.register(pa.table({key: pa.array(list(texts), pa.string())}))
    counts = f"count(DISTINCT {conversion}) = count(DISTINCT {identifier(key)})"
    return bool(cursor.run(f"SELECT {counts} FROM {registered.name}")[0][0])


def _is_numeric(type_: SqlType) -> bool:
    return type_.id in _FRACTIONS or type_.id.endswith(("int", "integer"))


def _ambiguity(name: str, kinds: ValueKinds) -> str:
    example = "1.234" if ValueKinds.ONE_POINT in kinds else "1,234"
    return f'Column "{name}" has numbers such as {example}, which may be thousands or fractions'
