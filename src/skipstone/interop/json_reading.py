"""JSON and JSON Lines. DuckDB finds the structure; plain values are typed as those of CSV are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from skipstone.engine.link import Columns, Link
from skipstone.errors import DataError
from skipstone.interop.inputs import BOM, Input, Spool, head_text
from skipstone.interop.looks import NUMERIC, TEMPORAL
from skipstone.interop.names import column_for
from skipstone.interop.reading import Reading, Text
from skipstone.interop.records import JSON_LINES, Kind, Records
from skipstone.model.keys import decimal_size
from skipstone.model.names import fold
from skipstone.model.types import VARCHAR, SqlType
from skipstone.sql.quoting import exact_path, identifier, literal, literal_list

_JSON = SqlType("varchar", "JSON")
# Left to itself, DuckDB samples, guesses between day and month, and takes many keys for a map.
_DETECTING = (
    "sample_size = -1, maximum_sample_files = -1, union_by_name = true, dateformat = 'iso', "
    "timestampformat = 'iso'"
)
_NO_MAPS = "map_inference_threshold = -1, field_appearance_threshold = 0"
_FOUND_BY_DUCKDB = frozenset({
    "list", "array", "struct", "boolean", "tinyint", "smallint", "integer", "bigint", "utinyint",
    "usmallint", "uinteger", "ubigint", "float", "double", "varchar",
})  # fmt: skip
_EXACT_DIGITS = 15
_WIDEST_DECIMAL = 38


class JsonReading(Reading):
    def look_at_heads(self) -> None:
        self._given = list(self.inputs)
        for each in self.inputs:
            head_text(each, 4096)

    def _own_columns(self, link: Link) -> Columns:
        keys = self._keys(link)
        self._arguments = _DETECTING
        found = self._detect(link)
        if keys and [name for name, _ in found] == ["json"] and keys != {"json"}:
            self._arguments += f", {_NO_MAPS}"
            found = self._detect(link)
        if {name for name, _ in found} != keys:  # no objects, or keys that cannot be names
            return found
        columns = [(name, self._type_to_read(name, type_)) for name, type_ in found]
        listed = ", ".join(f"{literal(name)}: {literal(type_.text)}" for name, type_ in columns)
        self._arguments = f"records = true, columns = {{{listed}}}"
        return columns

    def records(self, link: Link, at: int, spool: Spool) -> Records | None:
        source = self._given[at]
        first_line = source.head(4096).removeprefix(BOM).lstrip().partition(b"\n")[0].strip()
        if first_line.startswith(b"[") or first_line == b"{":
            return None
        records = Records(source.plain(spool).path, JSON_LINES)
        with spool.new_file() as copy:
            records.write(copy, records.kinds == Kind.SOUND)
        lines = f"read_ndjson_objects({_files([copy.name], None)}, ignore_errors = true)"
        tests = link.arrow(f"SELECT coalesce(json_type(json) <> 'OBJECT', true) FROM {lines}")
        records.kinds[records.sound[np.asarray(tests.column(0), bool)]] = Kind.UNREADABLE
        return records

    def as_json(self, link: Link, at: int) -> str:
        [(files, _)] = _by_compression([self.inputs[at]])
        return f"SELECT json(json) AS json FROM read_json_objects({files})"

    def fault(self, records: Records, at: int, number: int) -> str:
        return "It is not a JSON object"

    def use_copy(self, at: int, path: str) -> None:
        self.inputs[at] = replace(self.inputs[at], path=path, compression=None)

    def _keys(self, link: Link) -> set[str]:
        objects = " UNION ALL ".join(
            f"FROM read_json_objects({files})" for files, _ in _by_compression(self.inputs)
        )
        keys = "if(json_type(json) = 'OBJECT', json_keys(json), [NULL])"
        found = {key for (key,) in link.run(f"SELECT DISTINCT unnest({keys}) FROM ({objects})")}
        if None in found and len(found) > 1:
            raise DataError(f'Only some of the values in "{self.inputs[0].name}" are objects.')
        if not found and not self.expected:
            raise DataError(f'The file "{self.inputs[0].name}" is empty.')
        if not found:
            self.inputs = []
        return found - {None}

    def _detect(self, link: Link) -> Columns:
        if not self.inputs:
            return [(column.name, column.type) for column in self.expected]
        calls = (f"FROM {call}" for call, _ in self._reads(self.inputs))
        return link.columns(" UNION ALL BY NAME ".join(calls)) or []

    def _type_to_read(self, name: str, found: SqlType) -> SqlType:
        column, sql = column_for(name, self.expected), identifier(name)
        if column and (exact := _exact_type(column.type)):
            return exact
        if column and column.type.children:
            return found
        if found == _JSON and not column:  # values of several kinds, or only nulls
            self.texts[name] = Text(f"{sql} ->> '$'", NUMERIC)
            return found
        if column or found.id == "double":
            self.texts[name] = Text(sql, NUMERIC)
        elif found.id.startswith(("varchar", "uuid", "date", "time")):
            self.texts[name] = Text(sql, TEMPORAL)
        return VARCHAR if name in self.texts else found

    def _reads(self, inputs: Sequence[Input]) -> Iterator[tuple[str, list[Input]]]:
        for files, alike in _by_compression(inputs):
            yield f"read_json({files}, {self._arguments})", alike

    def _calls(
        self, link: Link, inputs: Sequence[Input]
    ) -> Iterator[tuple[str, Sequence[str], Sequence[Input]]]:
        own = {fold(name): name for name in self.own_names}
        for call, alike in self._reads(inputs):
            names = [own.get(fold(name), name) for name, _ in link.columns(f"FROM {call}") or ()]
            yield call, names, alike


def _exact_type(target: SqlType) -> SqlType | None:
    """Where only a reading that knows the column's type keeps the value."""
    if target.text == "JSON" or target.id == "variant":
        return _JSON
    if target.id == "decimal":
        digits, scale = decimal_size(target.text)
        wide = f"DECIMAL({_WIDEST_DECIMAL},{scale + _WIDEST_DECIMAL - digits})"
        return SqlType("decimal", wide) if digits > _EXACT_DIGITS else None
    is_plain = all(part.id in _FOUND_BY_DUCKDB and part.text != "JSON" for part in target.walk())
    return target if target.children and not is_plain else None


def _by_compression(inputs: Sequence[Input]) -> Iterator[tuple[str, list[Input]]]:
    for compression, group in groupby(inputs, lambda each: each.compression):
        alike = list(group)
        yield _files([each.path for each in alike], compression), alike


def _files(paths: Sequence[str], compression: str | None) -> str:
    listed, packed = literal_list(map(exact_path, paths)), literal(compression or "uncompressed")
    return f"{listed}, compression = {packed}, hive_partitioning = false"
