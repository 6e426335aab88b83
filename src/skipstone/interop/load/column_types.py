"""Gives text columns their types, or makes them ready for those of a table.

A column gets a type only if that type holds each of its values unchanged. Otherwise it stays
text: so do numbers with leading zeros, and those with more digits than their type keeps.
For a table's column, this only undoes a file's spelling; write/lossless_cast.py decides what fits.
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
    ANY,
    ISO_DATES,
    MISSING,
    MIXED_SCALES,
    ZONED,
    ValueKinds,
    is_present,
    profile_columns,
    trimmed,
)
from skipstone.model.values.types import SqlType
from skipstone.sql.quoting import identifier
from skipstone.write.time_texts import with_offset_joined

_log = logging.getLogger("skipstone")

_FIRST_ROWS = 2048
# Spaces, and spellings of a number that has a shorter one: 1.10, +1.5 and 1e3.
_PADDED = re.compile(r"^[ +]| $|^-?[0-9]*[.,][0-9]+0$|^-?[0-9.]+[eE]")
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
"""SQL for some columns, by name. It reads the column, without spaces and missing values."""


class TextColumns:
    """Making one reads the files to their end. `targets` are the types to fill, by name."""

    def __init__(
        self,
        cursor: EngineCursor,
        reading: FormatReader,
        targets: Mapping[str, SqlType] | None = None,
    ) -> None:
        self._cursor, self._reading, self._targets = cursor, reading, targets or {}
        self._source = source = reading.rows(cursor, reading.inputs)
        texts = self._texts(reading.texts)
        first = profile_columns(cursor, f"FROM ({source}) LIMIT {_FIRST_ROWS}", texts)
        open_ = [name for name in texts if self._is_open(name, first[name])]
        whole = profile_columns(cursor, source, self._texts(open_), first)
        if texts and not open_:
            cursor.run(f"SELECT count({next(iter(texts.values()))}) FROM ({source})")
        self.kinds, self._known = first | whole, whole.keys()
        own = (looks for name, looks in whole.items() if name in reading.file_column_names)
        self.may_have_empty_rows = all(
            looks & (ValueKinds.NULL | ValueKinds.EMPTY) for looks in own
        )
        self._marks = numbers.DecimalMarks(
            self.kinds.values(), reading.delimiters, reading.options.decimal_separator
        )

    def inferred_conversions(self, names: Sequence[str]) -> Conversions:
        """To the type that each column's values show."""
        reading, conversions = self._reading, Conversions()
        if reading.options.all_varchar:
            return conversions
        names = [name for name in names if not self._has_empty_strings(name)]
        for name, spelling in self._spellings(names, ()).items():
            has_times = ValueKinds.TIMESTAMP in self.kinds[name] and spelling.type == "DATE"
            type_ = "TIMESTAMP" if has_times else spelling.type
            if ValueKinds.NANOSECONDS in self.kinds[name] and not type_.endswith("_NS"):
                type_ = "TIMESTAMPTZ_NS" if type_ == "TIMESTAMPTZ" else "TIMESTAMP_NS"
            conversions[name] = f"CAST({spelling.as_iso(identifier(name))} AS {type_})"
        for name in (name for name in names if not self._has_equal_numbers(name)):
            looks = self.kinds[name]
            is_free = name not in conversions and looks in reading.texts[name].may_be
            if is_free and looks not in ABSENT and (sql := self._typed(name, looks)):
                conversions[name] = sql
        left = {
            n: reading.texts[n]
            for n in names
            if n not in conversions and n in reading.file_column_names
        }
        report_outliers(self._cursor, self._source, left, self.kinds)
        return {name: sql for name, sql in conversions.items() if self._may_get_type(name, sql)}

    def target_conversions(self) -> Conversions:
        """To text that casts to each column's target."""
        targets = {n: t for n, t in self._targets.items() if n in self.kinds and t.id not in _TEXTS}
        conversions = {name: identifier(name) for name in targets}
        days = [name for name, t in targets.items() if t.id.startswith(("date", "timestamp"))]
        for name, spelling in self._spellings(days, days).items():
            conversions[name] = spelling.as_iso(identifier(name))
        for name in (name for name, type_ in targets.items() if _is_numeric(type_)):
            looks = numbers.among_numbers(self.kinds[name])
            if mark := self._marks.mark_for(looks, is_whole=targets[name].id not in _FRACTIONS):
                conversions[name] = numbers.plain_number(identifier(name), looks, mark)
            elif numbers.is_ambiguous(looks):
                raise DataError(f"{_doubt(name, looks)}. {numbers.HOW_TO_SETTLE}.")
        return conversions

    def converted(self, source: str, names: Sequence[str], conversions: Conversions) -> str:
        """`source` has these columns, and perhaps others, which are left out."""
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
        if name in self._reading.file_column_names:
            return True
        partitions = (each.partition.items() for each in self._reading.inputs)
        texts = {
            text for each in partitions for key, text in each if fold_case(key) == fold_case(name)
        }
        if texts & set(MISSING):
            return False
        return keeps_folders_apart(self._cursor, name, texts, conversion)

    def _may_have(self, name: str, looks: ValueKinds) -> bool:
        return name not in self._known or bool(self.kinds[name] & looks)

    def _is_open(self, name: str, first: ValueKinds) -> bool:
        """Whether the rest of the file can change how the column is read."""
        if target := self._targets.get(name):
            return _is_numeric(target) or target.id.startswith(("date", "timestamp"))
        return ValueKinds.TEXT not in first

    def _has_empty_strings(self, name: str) -> bool:
        """Not where even numbers have quotes, nor as the "" that marks a row of NULLs."""
        reading, looks = self._reading, self.kinds[name]
        if ValueKinds.EMPTY not in looks or ValueKinds.TEXT in looks or reading.quotes_all:
            return False
        others = (
            f"{identifier(each)} IS NOT NULL" for each in reading.file_column_names if each != name
        )
        test = f"({reading.texts[name].sql}) = '' AND ({' OR '.join(others) or 'true'})"
        return bool(self._cursor.run(f"SELECT 1 FROM ({self._source}) WHERE {test} LIMIT 1"))

    def _has_equal_numbers(self, name: str) -> bool:
        """Whether a column has two texts for one fraction, such as the versions 1.1 and 1.10."""
        column, looks = self._reading.texts[name], self.kinds[name]
        if not (MIXED_SCALES in looks in numbers.PLAIN_NUMBERS and column.may_be == ANY):
            return False
        texts = f"SELECT DISTINCT trim({column.sql}) AS text FROM ({self._source})"
        fractions = f"FROM ({texts}) WHERE regexp_full_match(text, '.*[.]0*[1-9][0-9]*')"
        pairs = f"SELECT min(text), max(text) FROM ({fractions}) GROUP BY rtrim(text, '0')"
        found = self._cursor.run(f"{pairs} HAVING count(*) > 1 ORDER BY 1 LIMIT 1")
        for pair in found:
            _log.warning(
                'Column "%s" stays text: as numbers, %s and %s would be equal.', name, *pair
            )
        return bool(found)

    def _typed(self, name: str, looks: ValueKinds) -> str | None:
        column = identifier(name)
        if type_ := plain_type(looks):
            is_apart = looks & (ValueKinds.ZONED_APART | ValueKinds.ZONED_NANOSECONDS)
            return f"CAST({with_offset_joined(column) if is_apart else column} AS {type_})"
        if mark := self._marks.mark_for(looks):
            plain = numbers.plain_number(column, looks, mark)
            return f"CAST({plain} AS {numbers.type_for(looks, mark)})"
        if numbers.is_ambiguous(looks):
            _log.warning("%s, so it stays text. %s.", _doubt(name, looks), numbers.HOW_TO_SETTLE)
        return None

    def _spellings(
        self, names: Collection[str], must_be: Collection[str]
    ) -> dict[str, dates.DateFormats]:
        cursor, source, reading = self._cursor, self._source, self._reading
        given = dates.given_formats(cursor, source, self._texts(names), reading.options)
        found = {name: each for name, each in given.items() if not each.failures}
        spelled = [
            name
            for name in names
            if name not in found and ValueKinds.SPELLED_DATE in (looks := self.kinds[name])
            if name in must_be
            or looks in (ABSENT | ISO_DATES | ValueKinds.SPELLED_DATE) & reading.texts[name].may_be
        ]
        found |= dates.infer_formats(cursor, source, self._texts(spelled), reading.options, must_be)
        for name in (name for name in must_be if name in given and given[name].failures):
            more = found[name].patterns if name in found else ()
            found[name] = given[name]._replace(patterns=[*given[name].patterns, *more])
        return found

    def _texts(self, names: Collection[str]) -> dict[str, str]:
        return {name: self._reading.texts[name].sql for name in names}


def plain_type(looks: ValueKinds) -> str | None:
    """One that a cast alone gives, if there is a value to tell it by."""
    fitting = (type_ for type_, allowed in _TYPES if looks in allowed | ABSENT)
    return None if looks in ABSENT else next(fitting, None)


def keeps_folders_apart(
    cursor: EngineCursor, key: str, texts: Collection[str | None], conversion: str
) -> bool:
    """Whether a conversion of the column `key` gives each `key=text` folder a value of its own.

    A folder's name is a label: `v=1.10` is not `v=1.1`, even if that folder only comes later.
    """
    if any(text and _PADDED.search(text) for text in texts):
        return False
    registered = cursor.register(pa.table({key: pa.array(list(texts), pa.string())}))
    counts = f"count(DISTINCT {conversion}) = count(DISTINCT {identifier(key)})"
    return bool(cursor.run(f"SELECT {counts} FROM {registered.name}")[0][0])


def _is_numeric(type_: SqlType) -> bool:
    return type_.id in _FRACTIONS or type_.id.endswith(("int", "integer"))


def _doubt(name: str, looks: ValueKinds) -> str:
    example = "1.234" if ValueKinds.ONE_POINT in looks else "1,234"
    return f'Column "{name}" has numbers such as {example}, which may be thousands or fractions'
