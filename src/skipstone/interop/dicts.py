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
    if not rows or not all(isinstance(row, Mapping) for row in rows):
        raise InterfaceError("A list of rows must hold dicts, and at least one.")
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
    if kinds and kinds <= {dict, list, tuple}:
        nulls = pa.array([value is None for value in values])
        offsets = pa.array(
            accumulate((len(value or ()) for value in values), initial=0), pa.int32()
        )
        items = [item for value in values for item in value or ()]
        if dict not in kinds:
            return pa.ListArray.from_arrays(
                offsets, _array(items, next(iter(children), None)), mask=nulls
            )
        if kinds == {dict} and target and target.id == "map":
            mapped = [item for value in values for item in (value or {}).values()]
            entries = _array(items, children[0]), _array(mapped, children[1])
            if not items:
                entries = pa.array([], pa.string()), pa.array([], pa.null())
            return pa.MapArray.from_arrays(offsets, *entries, mask=nulls)
        if kinds == {dict}:
            types = {fold(name): child for name, child in target.children} if target else {}
            names = _keys(values)
            fields = [_array([(v or {}).get(n) for v in values], types.get(fold(n))) for n in names]
            return pa.StructArray.from_arrays(fields, names, mask=nulls)
    if kinds == {uuid.UUID}:
        return converted(lambda value: value.bytes, pa.uuid())
    if kinds == {int} and max(abs(value or 0) for value in values) >= 2**63:
        return converted(str) if target else pa.array(values, pa.decimal128(38, 0))
    if any(issubclass(kind, dt.datetime) for kind in kinds):
        if len({getattr(value, "tzinfo", None) is None for value in values if value}) > 1:
            raise ValueError("some have a time zone, and some have none")
        return converted(_as_datetime)
    return pa.array(values)


def _as_datetime(value: dt.date) -> dt.datetime:
    return value if isinstance(value, dt.datetime) else dt.datetime.combine(value, dt.time())
