"""Reads JSON and JSON Lines.

DuckDB only cuts a file into the texts of its rows. Its own detection would round numbers and merge
keys, so the structure is found here, and DuckDB is told how to take each row apart.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from skipstone.common.identifiers import distinct
from skipstone.engine.cursor import Columns, EngineCursor
from skipstone.engine.error_translation import JsonValueTooLongError
from skipstone.errors import DataError
from skipstone.interop.load.column_matching import column_for
from skipstone.interop.load.formats import json_extraction
from skipstone.interop.load.formats.base import FormatReader
from skipstone.interop.load.formats.json_extraction import Extraction, Members, extract, first_of
from skipstone.interop.load.formats.json_sampling import profile_rows
from skipstone.interop.load.formats.json_structure import (
    FRACTION,
    MIXED,
    NUMBERS,
    OBJECT,
    STRING,
    Structure,
    structure_of,
    too_many_keys,
)
from skipstone.interop.load.formats.record_offsets import JSON_LINES, RecordKind, Records
from skipstone.interop.load.inference.value_profile import (
    NUMERIC,
    TEMPORAL,
    UntypedColumn,
    ValueKinds,
    profile_columns,
)
from skipstone.interop.load.input_files import BOM, InputFile, head_text
from skipstone.interop.load.line_chunks import CHUNK_BYTES, MAX_LINE_BYTES, line_chunks
from skipstone.model.values.types import SqlType
from skipstone.sql.codegen.json_numbers import long_numbers, marked, unmarked
from skipstone.sql.lexer.size_limits import MAX_COLUMNS
from skipstone.sql.quoting import exact_path, identifier, literal, literal_list

_TOO_LONG = f"is longer than {MAX_LINE_BYTES >> 20} MB, the most that a row can have"
_NO_OBJECT = "It is not a JSON object"
_UNNAMED = "column0"


class _Key(NamedTuple):
    """A key of the rows. `json` is the SQL of its value, and `target` the type to fill, if any."""

    json: str
    found: Structure
    target: SqlType | None


class _RowPlan(NamedTuple):
    """The keys of the rows, by column, with the SQL that extracts each.

    `fault` is SQL for the reason why a row cannot be taken apart.
    """

    members: str
    keys: dict[str, _Key]
    extractions: dict[str, Extraction]
    fault: str

    def parsed(self, values: str, with_digits: bool = False) -> str:
        """Return the rows of `values`, with the column `members` that the keys' SQL reads."""
        if with_digits:
            values = f"(SELECT * REPLACE ({marked('json')} AS json) FROM {values})"
        return f"(SELECT *, {self.members} AS members FROM {values})"


class JsonReader(FormatReader):
    """The reader of files that hold an array of objects, or objects one after another."""

    def inspect_files(self) -> None:
        self._given = list(self.inputs)
        self._causes: dict[int, dict[int, str]] = {}
        for each in self.inputs:
            ending = _ending(each) if head_text(each, 4096).lstrip().startswith("[") else b""
            if ending and not ending.endswith(b"]"):  # after a comma, DuckDB would not notice
                raise DataError(f'The file "{each.name}" is cut off: its array is never closed.')
            if ending == b",]":
                raise DataError(f'The array in "{each.name}" has a comma after its last value.')

    def _own_columns(self, cursor: EngineCursor) -> Columns:
        values, file = _values(self.inputs), self.inputs[0].name
        try:
            root, representative, with_long_numbers = profile_rows(cursor, values, file)
        except JsonValueTooLongError:
            raise DataError(f'A value in "{file}" {_TOO_LONG}, or is never closed.') from None
        if not root.count and self.expected:
            self.inputs = []
            return [(column.name, column.type) for column in self.expected]
        if not root.count or (root.kinds == {OBJECT} and not root.fields):
            raise DataError(f'The file "{file}" is empty{", but for {}" * bool(root.count)}.')
        self._plan = plan = self._plan_for(root)
        self._keep_as_json(self._check_rows(cursor, representative))
        for name, key in plan.keys.items():
            if text := _text_of(identifier(name), key):
                self.texts[name] = text
                if self.options.decimal_separator == "," and FRACTION in key.found.kinds:
                    self._spell_numbers_with_commas(name)
        self._keep_long_numbers(cursor, with_long_numbers)
        [(call, names, _), *_] = self._calls(cursor, self.inputs)
        return list(zip(names, (t for _, t in cursor.columns(f"FROM {call}") or ()), strict=False))

    def _plan_for(self, root: Structure) -> _RowPlan:
        """Return the plan for rows of this structure. If none is an object, each is one value."""
        members = Members("json", root)
        found = [(k[0], members.value("members", k), each) for k, each in members.by_name.values()]
        errors: list[str | None] = [
            f"if(starts_with(json, '{{'), {members.error}, {literal(_NO_OBJECT)})"
        ]
        if OBJECT not in root.kinds:
            found, errors = [("json", "json_extract(json, '$')", root)], []
        unnamed = distinct([*(name for name, _, _ in found), _UNNAMED])[-1]
        keys, extractions = {}, {}
        for name, json, values in found:
            column = column_for(name := name or unnamed, self.expected)
            keys[name] = _Key(json, values, column.type if column else None)
            extractions[name] = each = extract(*keys[name])
            if column and each.error:
                errors.append(literal(f'Column "{column.name}": ') + f" || {each.error}")
        if sum(each.fields for each in extractions.values()) > MAX_COLUMNS:
            raise too_many_keys(self.inputs[0].name)
        return _RowPlan(members.listed, keys, extractions, first_of(errors) or "NULL")

    def _check_rows(self, cursor: EngineCursor, values: str) -> list[str]:
        """Raise at the first bad row. Return the new columns that must stay JSON.

        Those have an object in which two keys would become one field.
        """
        plan = self._plan
        errors = {n: e.error for n, e in plan.extractions.items() if not plan.keys[n].target}
        errors = {name: fault for name, fault in errors.items() if fault}
        counts = ", ".join(f"count({each})" for each in (plan.fault, *errors.values()))
        [(faulty, *found)] = cursor.run(f"SELECT {counts} FROM {plan.parsed(values)}")
        for each in self.inputs if faulty else ():
            causes = f"SELECT row_number() OVER (), {plan.fault} AS cause"
            rows = f"{causes} FROM {plan.parsed(_values([each]))}"
            for row, cause in cursor.run(f"FROM ({rows}) WHERE cause IS NOT NULL LIMIT 1"):
                raise DataError(f'"{each.name}", row {row}: {cause}.')
        return [name for name, count in zip(errors, found, strict=True) if count]

    def _keep_as_json(self, names: Sequence[str]) -> None:
        for name in names:
            json, found, _ = self._plan.keys[name]
            self._plan.extractions[name] = json_extraction.as_json(json, found)

    def _spell_numbers_with_commas(self, name: str) -> None:
        """Give a column's JSON numbers its strings' decimal comma, so that 1.234 is no thousand."""
        json, _, target = self._plan.keys[name]
        text, extraction = self.texts[name], self._plan.extractions[name]
        if target is None:
            commas = ValueKinds.COMMA_FRACTION | ValueKinds.ONE_COMMA
            sql = _with_decimal_comma(identifier(name), text.sql)
            self.texts[name] = text._replace(sql=sql, may_be=text.may_be | commas)
        elif target.id not in ("varchar", "enum", "blob"):
            value = _with_decimal_comma(unmarked(json), extraction.value)
            self._plan.extractions[name] = extraction._replace(value=value)

    def _keep_long_numbers(self, cursor: EngineCursor, long: str) -> None:
        """Change the extraction of each column in which a number would be rounded.

        A new column becomes text, or JSON if it is nested. `long` is an item of FROM with the rows
        that may have such a number.
        """
        plan = self._plan
        keys = {
            name: key
            for name, key in plan.keys.items()
            if name not in self.texts and json_extraction.has_numbers(key.found)
            if not key.target or key.target.children or key.target.id == "variant"
        }
        if not (keys and cursor.run(f"SELECT 1 FROM {long} LIMIT 1")):
            return
        texts = {name: f"c{at}" for at, name in enumerate(keys)}
        items = ", ".join(f"unnest({long_numbers(keys[n].json)}) AS {c}" for n, c in texts.items())
        numbers = f"SELECT {items} FROM {plan.parsed(long, with_digits=True)}"
        first = profile_columns(cursor, f"{numbers} LIMIT 2048", texts)
        for name, (kinds, *_) in profile_columns(cursor, numbers, texts, first).items():
            json, found, target = keys[name]
            has_fractions = any(FRACTION in each.kinds for each in found.walk())
            if ValueKinds.TEXT not in kinds and not (
                ValueKinds.LONG_INTEGER in kinds and has_fractions
            ):
                continue
            if target and target.id == "variant":
                if ValueKinds.TEXT in kinds:
                    raise DataError(
                        f'"{self.inputs[0].name}" has a number under "{name}" that a VARIANT would '
                        "round. Load it into a JSON column."
                    )
            elif target:  # a struct may get new fields, and a list of floats needs its check
                for each in (each for each in found.walk() if each.kinds & NUMBERS):
                    each.kinds |= {MIXED}  # so that the numbers are taken as they are spelled
                plan.extractions[name] = extract(json, found, target)
            elif found.kinds <= NUMBERS:
                plan.extractions[name] = json_extraction.as_text(json, found)
                self.texts[name] = UntypedColumn(identifier(name), NUMERIC, has_only_numbers=True)
            else:
                self._keep_as_json([name])

    def records(self, cursor: EngineCursor, at: int) -> Records | None:
        source = self._given[at]
        first_line = source.head(4096).removeprefix(BOM).lstrip().partition(b"\n")[0].strip()
        if first_line.startswith(b"[") or first_line == b"{":
            return None
        deque(line_chunks(source.name, source.chunks(), "", None), maxlen=0)  # refuses a long line
        records = Records(source, JSON_LINES)
        read = f"read_ndjson_objects({_files([records.copy_of_valid()], None)}, ignore_errors=true)"
        lines = f"(SELECT if(starts_with(json, '{{'), json, NULL) AS json FROM {read})"
        root, _ = structure_of(cursor, lines, source.name)
        plan = self._plan_for(root)
        cause = f"if(json IS NULL, {literal(_NO_OBJECT)}, {plan.fault})"
        causes = cursor.arrow(f"SELECT {cause} FROM {plan.parsed(lines)}").column(0)
        faulty = records.valid[np.asarray(causes.is_valid(), bool)]
        records.kinds[faulty] = RecordKind.UNREADABLE
        self._causes[at] = dict(zip(faulty.tolist(), causes.drop_null().to_pylist(), strict=True))
        return records

    def as_json(self, cursor: EngineCursor, at: int) -> str:
        compact = f"SELECT json({marked('json')}) AS json FROM {_values([self.inputs[at]])}"
        return f"SELECT {unmarked('json')} AS json FROM ({compact})"

    def rejection_cause(self, records: Records, at: int, number: int) -> str:
        return self._causes[at].get(number, _NO_OBJECT)

    def use_copy(self, at: int, path: str) -> None:
        self.inputs[at] = replace(self.inputs[at], path=path, compression=None)

    def _calls(
        self, cursor: EngineCursor, inputs: Sequence[InputFile]
    ) -> Iterator[tuple[str, Sequence[str], Sequence[InputFile]]]:
        for files, alike in _by_compression(inputs):
            extractions = self._plan.extractions
            # Only where folders need it, since workers cannot divide a call that numbers its files.
            index = ", file_index" if any(each.partition for each in alike) else ""
            values = f"(SELECT json{index} FROM read_json_objects({files}))"
            rows = self._plan.parsed(values, any(e.needs_digits for e in extractions.values()))
            items = ", ".join(f"{e.value} AS c{at}" for at, e in enumerate(extractions.values()))
            yield f"(SELECT {items}{index} FROM {rows})", list(extractions), alike


def _text_of(column: str, key: _Key) -> UntypedColumn | None:
    """Return how to infer a column whose strings may spell dates, or stand among numbers."""
    kinds, target = key.found.kinds, key.target
    if target:
        is_plain = not (target.children or target.text == "JSON" or target.id == "variant")
        return UntypedColumn(column) if is_plain and STRING in kinds else None
    if kinds == {STRING}:
        return UntypedColumn(column, TEMPORAL)
    is_mixed = len(kinds) != 1 and kinds != NUMBERS
    return UntypedColumn(json_extraction.unquoted(column), NUMERIC) if is_mixed else None


def _with_decimal_comma(json: str, text: str) -> str:
    """Return SQL for the text of a JSON value, with a comma for the point if it is no string."""
    return f"""if(starts_with({json}, '"'), {text}, replace({text}, '.', ','))"""


def _ending(source: InputFile) -> bytes:
    """Return the last two bytes of a file that are not spaces."""
    last = b""
    with source.open() as file:
        if not source.compression:
            file.seek(max(0, file.seek(0, os.SEEK_END) - CHUNK_BYTES))
        for chunk in iter(partial(file.read, CHUNK_BYTES), b""):
            text = chunk.rstrip()
            last = (last + text[:-1].rstrip()[-1:] + text[-1:])[-2:]
    return last


def _values(inputs: Sequence[InputFile]) -> str:
    """Return an item of FROM with the text of each row, in the column `json`."""
    reads = (f"FROM read_json_objects({files})" for files, _ in _by_compression(inputs))
    return f"({' UNION ALL '.join(reads)})"


def _by_compression(inputs: Sequence[InputFile]) -> Iterator[tuple[str, list[InputFile]]]:
    """Yield each run of files with one compression, after the arguments that read it."""
    for compression, group in groupby(inputs, lambda each: each.compression):
        alike = list(group)
        yield _files([each.path for each in alike], compression), alike


def _files(paths: Sequence[str], compression: str | None) -> str:
    listed, packed = literal_list(map(exact_path, paths)), literal(compression or "uncompressed")
    return f"{listed}, compression = {packed}, hive_partitioning = false"
