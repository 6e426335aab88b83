"""A list of dicts as Arrow, with no value changed on the way.

Left to guess, Arrow takes its columns from the first row, cuts the time off datetimes that follow a
date, and gives every dict the keys of all the others.
"""

from __future__ import annotations

import datetime as dt
import json
import uuid
from collections.abc import Mapping, Sequence
from itertools import accumulate, chain
from typing import Any

import pyarrow as pa

from skipstone.errors import DataError, InterfaceError
from skipstone.model.definitions import Column
from skipstone.model.names import fold
from skipstone.model.types import SqlType


def table_of(rows: Sequence[Any], columns: Sequence[Column] = ()) -> pa.Table:
    """`columns` are those of the table that the rows are for, if there is one."""
    check_rows(rows)
    types = {fold(column.name): column.type for column in columns}
    arrays = {}
    for name in _keys(rows):
        try:
            arrays[name] = _array([row.get(name) for row in rows], types.get(fold(name)))
        except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
            raise DataError(f'The values of "{name}" do not form a column: {error}') from None
    if not arrays:
        raise DataError("The rows have no columns.")
    return pa.table(arrays)


def check_rows(rows: Sequence[Any]) -> None:
    if not rows or not all(isinstance(row, Mapping) for row in rows):
        raise InterfaceError("A list of rows must hold dicts, and at least one.")


def in_one_spelling(dicts: Sequence[Any]) -> Sequence[Any]:
    """Return the dicts with each key as it is first spelled, since SQL's names ignore case."""
    keys, firsts = _keys(dicts), dict[str, str]()
    spellings = {key: firsts.setdefault(fold(key), key) for key in keys}
    if len(firsts) == len(keys):
        return dicts

    def respelled(each: Mapping[str, Any]) -> dict[str, Any]:
        found = {}
        for key, value in each.items():
            if spellings[key] in found:
                raise DataError(f'A dict has the key "{key}" twice, in different letter case.')
            found[spellings[key]] = value
        return found

    return [each and respelled(each) for each in dicts]


def _keys(dicts: Sequence[Mapping[Any, Any] | None]) -> list[str]:
    keys = list(dict.fromkeys(chain.from_iterable(each or () for each in dicts)))
    if not all(isinstance(key, str) and key for key in keys):
        raise DataError("The keys of a row or a struct must be text, and not empty.")
    return keys


def _array(values: list[Any], target: SqlType | None) -> pa.Array:
    kinds = set(map(type, values)) - {type(None)}
    children = [child for _, child in target.children] if target else []

    def converted(convert: Any, type_: pa.DataType | None = None) -> pa.Array:
        return pa.array([None if value is None else convert(value) for value in values], type_)

    if target and target.text in ("JSON", "VARIANT") and (kinds - {str} or target.id == "variant"):
        return converted(json.dumps, pa.string()).cast(pa.json_())
    if kinds and kinds <= {list, tuple}:
        items = _array(_items(values), children[0] if children else None)
        return pa.ListArray.from_arrays(_offsets(values), items, mask=_nulls(values))
    if kinds == {dict}:
        return (
            _maps(values, *children) if target and target.id == "map" else _structs(values, target)
        )
    if kinds == {uuid.UUID}:
        return converted(lambda value: value.bytes, pa.uuid())
    if kinds == {int} and max(abs(value or 0) for value in values) >= 2**63:
        return converted(str) if target else pa.array(values, pa.decimal128(38, 0))
    if any(issubclass(kind, dt.datetime) for kind in kinds):
        if len({getattr(value, "tzinfo", None) is None for value in values if value}) > 1:
            raise ValueError("some have a time zone, and some have none")
        if any(getattr(value, "nanosecond", 0) > 0 for value in values):  # those of pandas
            zone = "UTC" if any(getattr(value, "tzinfo", None) for value in values) else None
            return converted(_as_datetime, pa.timestamp("ns", zone))
        return converted(_as_datetime)
    if dt.time in kinds and any(getattr(value, "tzinfo", None) for value in values):
        return converted(str)  # Arrow's times have no offset
    if any(issubclass(kind, dt.timedelta) for kind in kinds) and any(
        getattr(value, "nanoseconds", 0) > 0 for value in values
    ):
        raise ValueError("one has nanoseconds, and an INTERVAL keeps microseconds")
    return pa.array(values)


def _maps(dicts: list[Any], key_type: SqlType, value_type: SqlType) -> pa.Array:
    keys = _items(dicts)
    values = _items([each and each.values() for each in dicts])
    # Arrow allows no map whose keys have no type.
    key_array = _array(keys, key_type) if keys else pa.array([], pa.string())
    value_array = _array(values, value_type) if keys else pa.array([], pa.null())
    return pa.MapArray.from_arrays(_offsets(dicts), key_array, value_array, mask=_nulls(dicts))


def _structs(dicts: Sequence[Any], target: SqlType | None) -> pa.Array:
    types = {fold(name): child for name, child in target.children} if target else {}
    dicts = in_one_spelling(dicts) if types else dicts
    names = _keys(dicts)
    fields = [_array([(each or {}).get(n) for each in dicts], types.get(fold(n))) for n in names]
    return pa.StructArray.from_arrays(fields, names, mask=_nulls(dicts))


def _items(collections: list[Any]) -> list[Any]:
    return [item for each in collections for item in each or ()]


def _offsets(collections: list[Any]) -> pa.Array:
    return pa.array(accumulate((len(each or ()) for each in collections), initial=0), pa.int32())


def _nulls(values: Sequence[Any]) -> pa.Array:
    return pa.array([value is None for value in values])


def _as_datetime(value: dt.date) -> dt.datetime:
    return value if isinstance(value, dt.datetime) else dt.datetime.combine(value, dt.time())
