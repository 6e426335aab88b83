"""JSON and JSON Lines. DuckDB finds the structure; plain values are typed as those of CSV are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from skipstone.engine.link import Columns, Link
from skipstone.errors import DataError, NotSupportedError
from skipstone.interop.inputs import BOM, Input, head_text
from skipstone.interop.looks import NUMERIC, TEMPORAL
from skipstone.interop.names import column_for
from skipstone.interop.reading import Reading, Text
from skipstone.interop.records import JSON_LINES, Kind, Records
from skipstone.model.keys import decimal_size
from skipstone.model.names import fold
from skipstone.model.types import DECIMAL_DIGITS, VARCHAR, SqlType
from skipstone.sql.quoting import exact_path, identifier, literal, literal_list, with_parts

_JSON = SqlType("varchar", "JSON")
# Left to itself, DuckDB samples, guesses between day and month, and takes many keys for a map.
_DETECTING = (
    "sample_size = -1, maximum_sample_files = -1, union_by_name = true, dateformat = 'iso', "
    "timestampformat = 'iso'"
)
_NO_MAPS = "map_inference_threshold = -1, field_appearance_threshold = 0"
_FROM_STRINGS = ("varchar", "uuid", "date", "time")
_LONG_INTEGER = r"[:,\[]-?[0-9]{16,}[,\]}]"
_EXACT_DIGITS = 15


class JsonReading(Reading):
    def look_at_heads(self) -> None:
        self._given = list(self.inputs)
        for each in self.inputs:
            head_text(each, 4096)

    def _own_columns(self, link: Link) -> Columns:
        keys = self._keys(link)
        self._arguments = _DETECTING
        try:
            found = self._detect(link)
        except NotSupportedError:  # such as for keys that differ only in case
            types = [column.type for column in self.expected]
            if not types or any(each.has_structs and _needs_digits(each) for each in types):
                raise
            self._arguments += ", maximum_depth = 1"
            found = self._detect(link)
        if keys and [name for name, _ in found] == ["json"] and keys != {"json"}:
            self._arguments += f", {_NO_MAPS}"
            found = self._detect(link)
        if {name for name, _ in found} != keys:  # no objects, or keys that cannot be names
            return found
        columns = [(name, self._type_to_read(link, name, type_)) for name, type_ in found]
        listed = ", ".join(f"{literal(name)}: {literal(type_)}" for name, type_ in columns)
        self._arguments = f"records = true, columns = {{{listed}}}"
        return self._detect(link)

    def records(self, link: Link, at: int) -> Records | None:
        source = self._given[at]
        first_line = source.head(4096).removeprefix(BOM).lstrip().partition(b"\n")[0].strip()
        if first_line.startswith(b"[") or first_line == b"{":
            return None
        records = Records(source, JSON_LINES)
        lines = (
            f"read_ndjson_objects({_files([records.copy_of_sound()], None)}, ignore_errors = true)"
        )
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

    @property
    def _objects(self) -> str:
        reads = (f"FROM read_json_objects({files})" for files, _ in _by_compression(self.inputs))
        return f"({' UNION ALL '.join(reads)})"

    def _keys(self, link: Link) -> set[str]:
        keys = "if(json_type(json) = 'OBJECT', json_keys(json), [NULL])"
        found = {key for (key,) in link.run(f"SELECT DISTINCT unnest({keys}) FROM {self._objects}")}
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

    def _type_to_read(self, link: Link, name: str, found: SqlType) -> str:
        column, sql = column_for(name, self.expected), identifier(name)
        if column and _hides_fields(found, column.type) and not _needs_digits(column.type):
            return "JSON"
        if column:
            if (type_ := _for_target(found, column.type)) == "VARCHAR":
                self.texts[name] = Text(sql)
            return type_
        if found.children:
            has_doubles = any(part.id == "double" for part in found.walk())
            return "JSON" if has_doubles and self._has_long_integers(link, name) else _nested(found)
        if found == _JSON:  # values of several kinds, or only nulls
            self.texts[name] = Text(f"{sql} ->> '$'", NUMERIC)
        elif found.id == "double" or found.id.startswith(_FROM_STRINGS):
            self.texts[name] = Text(sql, NUMERIC if found.id == "double" else TEMPORAL)
            return "VARCHAR"
        return found.text

    def _has_long_integers(self, link: Link, name: str) -> bool:
        pointer = literal("/" + name.replace("~", "~0").replace("/", "~1"))
        test = f"regexp_matches(json_extract(json, {pointer}), {literal(_LONG_INTEGER)})"
        return bool(link.run(f"SELECT 1 FROM {self._objects} WHERE {test} LIMIT 1"))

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


def _nested(found: SqlType) -> str:
    """Inside a list or an object a string stays text, since DuckDB takes 1-2-3 for a date."""
    if found.children:
        return with_parts(found, [_nested(child) for _, child in found.children])
    return "VARCHAR" if found.id.startswith(_FROM_STRINGS) and found != _JSON else found.text


def _hides_fields(found: SqlType, target: SqlType) -> bool:
    """Whether the detected type does not say how the file spells the fields of some struct."""
    structs_in_maps = any(part.id == "map" and part.has_structs for part in target.walk())
    return structs_in_maps or (found == _JSON and target.has_structs)


def _needs_digits(target: SqlType) -> bool:
    """Whether it has a long decimal. A value that is read as JSON keeps a DOUBLE's digits only."""
    decimals = (part for part in target.walk() if part.id == "decimal")
    return any(decimal_size(each.text)[0] > _EXACT_DIGITS for each in decimals)


def _for_target(found: SqlType, target: SqlType) -> str:
    """Text wherever that can be checked against the target, with all the keys that were found."""
    if target == _JSON or target.id == "variant":
        return "JSON"
    if target.id == "decimal" and (size := decimal_size(target.text))[0] > _EXACT_DIGITS:
        return f"DECIMAL({DECIMAL_DIGITS},{size[1] + DECIMAL_DIGITS - size[0]})"
    if not target.children:
        return "VARCHAR"
    if found.id == "list" and target.id in ("list", "array"):
        return f"{_for_target(found.children[0][1], target.children[0][1])}[]"
    if found.id == target.id == "struct":
        wanted = {fold(name): child for name, child in target.children}
        parts = (_for_target(child, wanted.get(fold(n), VARCHAR)) for n, child in found.children)
        return with_parts(found, list(parts))
    return target.text


def _by_compression(inputs: Sequence[Input]) -> Iterator[tuple[str, list[Input]]]:
    for compression, group in groupby(inputs, lambda each: each.compression):
        alike = list(group)
        yield _files([each.path for each in alike], compression), alike


def _files(paths: Sequence[str], compression: str | None) -> str:
    listed, packed = literal_list(map(exact_path, paths)), literal(compression or "uncompressed")
    return f"{listed}, compression = {packed}, hive_partitioning = false"
