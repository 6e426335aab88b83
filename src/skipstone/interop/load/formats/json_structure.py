"""The structure of JSON values: which kinds and keys occur at each path, over all the rows."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow.compute as pc

from skipstone.common.identifiers import fold_case
from skipstone.engine.cursor import EngineCursor
from skipstone.errors import NotSupportedError
from skipstone.sql.codegen.json_numbers import MARK, STRING_PATTERN
from skipstone.sql.lexer.size_limits import MAX_COLUMNS
from skipstone.sql.quoting import literal

OBJECT, ARRAY, STRING, BOOLEAN = "OBJECT", "ARRAY", "VARCHAR", "BOOLEAN"
INTEGER, FRACTION, MIXED = "BIGINT", "DOUBLE", "JSON"
NUMBERS = frozenset({INTEGER, FRACTION})

_MAX_DEPTH = 32  # no column can nest deeper, so deeper values stay JSON
_MAX_PATHS = 500_000
# As in DuckDB, objects are maps if they have this many keys with values of one kind, or if the
# average key is in less than this share of them.
_MAP_KEYS, _MAP_SHARE = 200, 0.1


class Structure:
    """What the rows have at one path, such as `$.user.tags[*]`.

    Attributes:
        count: The number of values, nulls included.
        objects: How many of them are objects.
        kinds: The kinds of those that are not null.
        fields: The structure under each key of the objects, as the key is spelled.
        items: The structure of the items of the arrays.
        overflow: The structure under all keys together. It replaces `fields` once there are more
            keys than a table can have columns.
        position: For a field, the latest position at which its key came in an object.
    """

    __slots__ = ("count", "fields", "items", "kinds", "objects", "overflow", "position")

    def __init__(self) -> None:
        self.count = self.objects = self.position = 0
        self.kinds: frozenset[str] = frozenset()
        self.fields: dict[str, Structure] = {}
        self.items: Structure | None = None
        self.overflow: Structure | None = None

    def add(self, described: Any, count: int, depth: int = 0) -> None:
        """Take in `count` values, for which DuckDB's json_structure gives `described`."""
        self.count += count
        if isinstance(described, str):
            kind = INTEGER if described.endswith("INT") else described
        elif depth > _MAX_DEPTH:
            kind = MIXED
        elif isinstance(described, list):
            kind, self.items = ARRAY, self.items or Structure()
            self.items.add(described[0], count, depth + 1)
        else:
            kind, self.objects = OBJECT, self.objects + count
            described.pop(MARK, None)  # which `_filled` has put in an empty object
            for position, (key, value) in enumerate(described.items()):
                field = self.fields.get(key) or self._new_field(key)
                field.position = max(field.position, position)
                field.add(value, count, depth + 1)
        if kind not in self.kinds and kind != "NULL":
            self.kinds |= {kind}

    def _new_field(self, key: str) -> Structure:
        if len(self.fields) >= MAX_COLUMNS:
            self.overflow, self.fields = self.values(), {}
        return self.overflow or self.fields.setdefault(key, Structure())

    def values(self) -> Structure:
        """Return the structure under all the keys together."""
        return self.overflow or merged(self.fields.values())

    def by_name(self) -> dict[str, tuple[list[str], Structure]]:
        """Return the spellings and the structure of each key, by its name without case."""
        keys: dict[str, list[str]] = {}
        for key in self.fields:
            keys.setdefault(fold_case(key), []).append(key)
        return {name: (k, merged(self.fields[each] for each in k)) for name, k in keys.items()}

    @property
    def is_map(self) -> bool:
        """Whether the keys are data, and not the names of fields."""
        fields = self.fields.values()
        present = sum(each.count for each in fields)
        if not fields or present < _MAP_SHARE * self.objects * len(fields):
            return True
        kinds = frozenset[str]().union(*(each.kinds for each in fields))
        return len(fields) >= _MAP_KEYS and (len(kinds) <= 1 or kinds == NUMBERS)

    def walk(self) -> Iterator[Structure]:
        """Yield this structure and every one inside it."""
        yield self
        for each in filter(None, (*self.fields.values(), self.items, self.overflow)):
            yield from each.walk()


def merged(parts: Iterable[Structure]) -> Structure:
    """Return the structure of the values at several paths together."""
    if len(parts := list(parts)) == 1:
        return parts[0]
    whole, fields = Structure(), dict[str, list[Structure]]()
    for part in parts:
        whole.count += part.count
        whole.objects += part.objects
        whole.kinds |= part.kinds
        for key, field in part.fields.items():
            fields.setdefault(key, []).append(field)
    if items := [part.items for part in parts if part.items]:
        whole.items = merged(items)
    if len(fields) > MAX_COLUMNS or any(part.overflow for part in parts):
        whole.overflow = merged(part.values() for part in parts)
    else:
        whole.fields = {key: merged(each) for key, each in fields.items()}
    return whole


def structure_of(cursor: EngineCursor, values: str, file: str) -> tuple[Structure, int]:
    """Return the structure of the column `json` in `values`, and how often it is SQL's NULL.

    `values` is an item of FROM. Raise NotSupportedError as soon as there are too many keys.
    """
    root, nulls, unchecked = Structure(), 0, 0
    for batch in cursor.batches(f"SELECT json_structure({_filled('json')}) FROM {values}"):
        nulls += batch.column(0).null_count
        for each in pc.value_counts(batch.column(0).drop_null()).to_pylist():
            try:
                root.add(json.loads(each["values"]), each["counts"])
            except RecursionError:
                raise NotSupportedError(f'The values in "{file}" nest too deeply.') from None
            if root.overflow:
                raise too_many_keys(file)
            if (unchecked := unchecked + len(each["values"])) > 10 * _MAX_PATHS:
                if sum(1 for _ in root.walk()) > _MAX_PATHS:
                    raise too_many_keys(file)
                unchecked = 0
    return root, nulls


def _filled(json: str) -> str:
    """Return SQL for the JSON with the key MARK in each empty object.

    DuckDB would describe an empty object as a value of mixed kinds.
    """
    empty, filled = r"\{\s*\}", f'{{"{MARK}":null}}'
    up_to_empty, after = literal(f'((?:{STRING_PATTERN}|[^"])*?){empty}'), literal(rf"\1{filled}")
    # With one at the end, no match starts inside a string.
    replaced = (
        f"left(regexp_replace({json} || '{{}}', {up_to_empty}, {after}, 'g'), -{len(filled)})"
    )
    return f"if(regexp_matches({json}, {literal(empty)}), {replaced}, CAST({json} AS VARCHAR))"


def too_many_keys(file: str) -> NotSupportedError:
    return NotSupportedError(
        f'"{file}" has too many different keys: a table can have at most {MAX_COLUMNS:,} columns '
        "and fields. To keep each object as one JSON value, insert from read_json_objects(...)."
    )
