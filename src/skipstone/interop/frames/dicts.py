"""Converts a list of dicts, or a column of Python objects, to Arrow with no value changed.

Left to guess, Arrow takes its columns from the first row, cuts the time off datetimes that follow a
date, and gives every dict the keys of all the others.

NaN is a missing value, as in pandas. Only inside a list or dict is it a float among floats.

Here a `target` is the SQL type to fill, or None if that is unknown. `kinds` are the Python types of
the values that are not None, and a *mark* is a value that means missing, such as NaN or NaT.
"""

from __future__ import annotations

import datetime as dt
import json
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import accumulate, chain
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa

from skipstone.common.identifiers import fold_case
from skipstone.errors import DataError, InterfaceError
from skipstone.interop.frames.extension_types import wide_integers, zoned_times
from skipstone.interop.frames.time_zones import HOW_TO_KEEP_ZONES
from skipstone.model.schema.definitions import Column
from skipstone.model.values.types import DECIMAL_DIGITS, SqlType
from skipstone.write.lossless_cast import lacks_zone

_MANY_KEYS = 200
_GUESSED_SCALE = 9  # the first values do not show how many digits the later ones will have
# The types whose every value is a mark, by name, so that pandas need not be imported.
_MARKS = ("NaTType", "NAType", "MaskedConstant")
_NEVER_MISSING = {str, int, bool, bytes, list, dict, dt.date, dt.datetime}
# Python's types that can share an array, and how the ids of the SQL types for them start.
_FAMILIES: dict[str, tuple[tuple[type, ...], tuple[str, ...]]] = {
    "boolean": ((bool, np.bool_), ("boolean",)),
    "duration": ((dt.timedelta, np.timedelta64), ("interval",)),
    "number": ((int, float, Decimal, np.number), ("double", "float", "decimal", "int")),
    "text": ((str,), ("varchar", "enum", "bit", "bignum")),
    "bytes": ((bytes, bytearray, memoryview), ("blob", "geometry")),
    "timestamp": ((dt.date, np.datetime64), ("date", "timestamp")),
    "time": ((dt.time,), ("time",)),
    "uuid": ((uuid.UUID,), ("uuid",)),
    "list": ((list, tuple, np.ndarray), ("list", "array")),
    "dict": ((Mapping,), ("struct", "map")),
}


def table_of(rows: Sequence[Any], columns: Sequence[Column] = ()) -> pa.Table:
    """Return the dicts as an Arrow table. `columns` are those of the table to fill, if any."""
    check_rows(rows)
    types = {fold_case(column.name): column.type for column in columns}
    arrays = {
        name: column_of(name, [row.get(name) for row in rows], types.get(fold_case(name)))
        for name in _keys(rows)
    }
    if not arrays:
        raise DataError("The rows have no columns.")
    return pa.table(arrays)


def column_of(name: object, values: list[Any], target: SqlType | None) -> pa.Array:
    """Return Python objects as an array, for a column of the target type, if one is known."""
    if not (kinds := _kinds(values)) <= _NEVER_MISSING:
        values = _without_marks(values, kinds)
        if not target and all(issubclass(kind, float) for kind in kinds):
            return pa.array(values, pa.float64())  # also if all are NaN, as in a data frame
    try:
        return _array(values, target)
    except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
        raise DataError(f'The values of "{name}" do not form a column: {error}') from None


def is_missing(value: Any) -> bool:
    """Whether it is one of the marks that pandas and NumPy use for a missing value."""
    if isinstance(value, float | np.floating | np.datetime64 | np.timedelta64):
        return bool(value != value)
    if isinstance(value, Decimal):
        return value.is_nan()
    return type(value).__name__ in _MARKS


def check_rows(rows: Sequence[Any]) -> None:
    if not rows or not all(isinstance(row, Mapping) for row in rows):
        raise InterfaceError("A list of rows must hold dicts, and at least one.")


def in_one_case(dicts: Sequence[Any]) -> Sequence[Any]:
    """Return the dicts with each key as it is first spelled, since SQL's names ignore case."""
    keys, firsts = _keys(dicts), dict[str, str]()
    spellings = {key: firsts.setdefault(fold_case(key), key) for key in keys}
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
    """Return the values, at any depth of nesting, as an array that suits the target type."""
    children = [child for _, child in target.children] if target else []
    kinds = _kinds(values)
    are_numbers = _families({kind for kind in kinds if kind.__name__ not in _MARKS}) == {"number"}
    holds_nan = target.id in ("float", "double") if target else are_numbers
    if not kinds <= _NEVER_MISSING:
        values = _without_marks(values, {k for k in kinds if not (holds_nan and _is_float(k))})
        kinds = _kinds(values)
    families = _families(kinds)
    if target and target.text in ("JSON", "VARIANT") and (kinds - {str} or target.id == "variant"):
        return _converted(values, _json, pa.string()).cast(pa.json_())
    if target and target.id == "union" and kinds:
        return _unions(values, target)
    if target and target.id == "bit" and families == {"bytes"}:
        return _converted(values, _bits)
    if families == {"list"}:
        return _lists(values, kinds, children[0] if children else None)
    if families == {"dict"}:
        if target and target.id == "map":
            return _maps(values, *children)
        if not target and _is_sparse(values):
            with suppress(pa.ArrowException, TypeError):  # its values have several types
                return _maps(values, None, None)
        has_names = target or all(isinstance(key, str) for key in _items(values))
        return _structs(values, target) if has_names else _maps(values, None, None)
    try:
        if len(families) > 1:
            names = " and ".join(sorted(kind.__name__ for kind in kinds))
            raise TypeError(f"they are of the types {names}. Give them one type, such as str.")
        return _scalars(values, kinds, target)
    except (pa.ArrowException, OverflowError, TypeError):
        if not target or families & {"list", "dict", "bytes", "duration"}:
            raise
        if families == {"number", "text"} and target.id not in ("varchar", "enum"):
            _converted(values, float)  # fails for a word among the numbers, and shows it
        return _converted(values, str)  # the column's type decides on each, as for a CSV file


def _scalars(values: list[Any], kinds: set[type], target: SqlType | None) -> pa.Array:
    """Return values that are not nested as an array. `kinds` are their Python types."""
    is_text = target is not None and target.id == "varchar"
    if is_text and _families(kinds) == {"number"} and (len(kinds) > 1 or Decimal in kinds):
        return _converted(values, str)  # one type for all would turn 250 into 250.0
    if len(kinds) > 1 and _families(kinds) == {"number"}:
        values = [value.item() if isinstance(value, np.generic) else value for value in values]
        kinds = _kinds(values)
    if kinds == {uuid.UUID}:
        return _converted(values, lambda value: value.bytes, pa.uuid())
    if kinds == {np.datetime64}:  # Arrow reads days only from an array
        times = np.array(values, "datetime64")
        pairs = zip(values, times, strict=True)
        if any(old is not None and new.astype(old.dtype) != old for old, new in pairs):
            raise ValueError(f"one is beyond the range of {times.dtype}, which another needs")
        return pa.array(times, from_pandas=True)
    if kinds and all(issubclass(kind, PurePath) for kind in kinds):
        return _converted(values, str)
    if kinds == {int} and max(abs(value or 0) for value in values) >= 2**63:
        return _converted(values, str) if target else wide_integers(values)
    if any(issubclass(kind, dt.datetime) for kind in kinds):
        if len({getattr(value, "tzinfo", None) is None for value in values if value}) > 1:
            raise ValueError("some have a time zone, and some have none")
        if any(not dt.MINYEAR <= getattr(value, "year", 1) <= dt.MAXYEAR for value in values):
            raise TypeError("a pandas Timestamp is outside the years 1 to 9999")  # Arrow gives 1970
        zoned = (v for v in values if getattr(v, "tzinfo", None) and v.utcoffset())
        if target and lacks_zone(target) and (example := next(zoned, None)):
            raise ValueError(
                f"{target.text} cannot hold the zone of {example}. {HOW_TO_KEEP_ZONES}"
            )
        if target and lacks_zone(target):  # the offset is 0, whatever the name of the zone
            values = [v.replace(tzinfo=None) if getattr(v, "tzinfo", None) else v for v in values]
        if any(getattr(value, "nanosecond", 0) > 0 for value in values):  # those of pandas
            zone = "UTC" if any(getattr(value, "tzinfo", None) for value in values) else None
            return _converted(values, _as_datetime, pa.timestamp("ns", zone))
        return _converted(values, _as_datetime)
    if dt.time in kinds and any(getattr(value, "tzinfo", None) for value in values):
        return _converted(values, _with_offset) if target else zoned_times(values)
    if _families(kinds) == {"duration"} and any(map(_has_nanoseconds, values)):
        raise ValueError("one has nanoseconds, and an INTERVAL keeps microseconds")
    if kinds and (name := next(iter(kinds)).__name__) in ("Period", "Interval"):  # of pandas
        raise TypeError(f"SQL has no type for a pandas {name}. Convert them with str.")
    array = pa.array(values)
    if pa.types.is_decimal256(array.type):
        raise OverflowError(f"a DECIMAL has at most {DECIMAL_DIGITS} digits")
    if pa.types.is_decimal(array.type) and not target:
        room = DECIMAL_DIGITS - (array.type.precision - array.type.scale)
        scale = max(array.type.scale, min(room, _GUESSED_SCALE))
        return array.cast(pa.decimal128(DECIMAL_DIGITS, scale))
    return array


def _lists(lists: list[Any], kinds: set[type], item_type: SqlType | None) -> pa.Array:
    arrays = [each for each in lists if each is not None] if kinds == {np.ndarray} else []
    shapes = {(each.dtype, each.ndim) for each in arrays}
    holds_nan = item_type is None or item_type.id in ("float", "double")
    if len(shapes) == 1 and arrays[0].ndim == 1 and arrays[0].dtype.kind in "iuf" and holds_nan:
        items = pa.array(np.concatenate(arrays))  # such as embeddings, which are large
    else:
        items = _array(_items(lists), item_type)
    return pa.ListArray.from_arrays(_offsets(lists), items, mask=_nulls(lists))


def _unions(values: list[Any], union: SqlType) -> pa.Array:
    """Return an array of a union, in which each value has the first member of its own kind."""

    def member_for(kind: type) -> int:
        is_whole = issubclass(kind, int | np.integer) and kind is not bool
        wanted = ["int"] * is_whole + ["timestamp"] * issubclass(kind, dt.datetime)
        wanted += ["bignum"] * is_whole + ["decimal"] * (is_whole or kind is Decimal)
        for word in (*wanted, *_FAMILIES.get(_family(kind), ((), ()))[1]):
            for at, (_, member) in enumerate(union.children):
                if member.id.startswith(word) if word != "int" else _is_integer(member):
                    return at
        raise TypeError(f"{union.text} has no member for a {kind.__name__}")

    members = {kind: member_for(kind) for kind in _kinds(values)}
    tags = [members.get(type(value), 0) for value in values]
    arrays = [
        _array([value if tag == at else None for value, tag in zip(values, tags, strict=True)], its)
        for at, (_, its) in enumerate(union.children)
    ]
    names = [name for name, _ in union.children]
    return pa.UnionArray.from_sparse(pa.array(tags, pa.int8()), arrays, names)


def _maps(dicts: list[Any], key_type: SqlType | None, value_type: SqlType | None) -> pa.Array:
    keys = _items(dicts)
    values = _items([each and each.values() for each in dicts])
    # Arrow allows no map whose keys have no type.
    key_array = _array(keys, key_type) if keys else pa.array([], pa.string())
    value_array = _array(values, value_type) if keys else pa.array([], pa.null())
    return pa.MapArray.from_arrays(_offsets(dicts), key_array, value_array, mask=_nulls(dicts))


def _is_sparse(dicts: list[Any]) -> bool:
    """Whether the dicts have no key, or many keys that few share. A struct suits neither."""
    keys = _items(dicts)
    distinct = len(set(keys))
    return not keys or (distinct > _MANY_KEYS and 10 * len(keys) < distinct * len(dicts))


def _structs(dicts: Sequence[Any], target: SqlType | None) -> pa.Array:
    types = {fold_case(name): child for name, child in target.children} if target else {}
    dicts = in_one_case(dicts)
    names = _keys(dicts)
    if target and target.id == "struct" and not types.keys() & set(map(fold_case, names)):
        names += [name for name, _ in target.children]  # DuckDB's cast needs a field in common
    fields = [
        _array([(each or {}).get(n) for each in dicts], types.get(fold_case(n))) for n in names
    ]
    return pa.StructArray.from_arrays(fields, names, mask=_nulls(dicts))


def _items(collections: list[Any]) -> list[Any]:
    """Return the items of all the lists, or the keys of all the dicts, as one list."""
    return [item for each in collections if each is not None for item in each]


def _offsets(collections: list[Any]) -> pa.Array:
    sizes = (0 if each is None else len(each) for each in collections)
    return pa.array(accumulate(sizes, initial=0), pa.int32())


def _nulls(values: Sequence[Any]) -> pa.Array:
    return pa.array([value is None for value in values], pa.bool_())


def _as_datetime(value: dt.date) -> dt.datetime:
    return value if isinstance(value, dt.datetime) else dt.datetime.combine(value, dt.time())


def _with_offset(time: dt.time) -> str:
    if time.tzinfo and time.utcoffset() is None:
        raise ValueError(f"{time} in {time.tzinfo} has no fixed offset")
    return str(time)


def _converted(
    values: list[Any], convert: Callable[[Any], Any], type_: pa.DataType | None = None
) -> pa.Array:
    return pa.array([None if value is None else convert(value) for value in values], type_)


def _kinds(values: list[Any]) -> set[type]:
    return set(map(type, values)) - {type(None)}


def _family(kind: type) -> str:
    found = (name for name, (kinds, _) in _FAMILIES.items() if issubclass(kind, kinds))
    return next(found, kind.__name__)


def _families(kinds: set[type]) -> set[str]:
    return set(map(_family, kinds))


def _is_float(kind: type) -> bool:
    return issubclass(kind, float | np.floating)


def _without_marks(values: list[Any], kinds: set[type]) -> list[Any]:
    """Return the values with None for each one of these types that marks a missing value."""
    kinds = {kind for kind in kinds - _NEVER_MISSING if kind.__name__ != "Timestamp"}
    if kinds == {float}:  # the commonest case, without a call for each value
        return [None if type(value) is float and value != value else value for value in values]
    if not kinds:
        return values
    return [None if type(value) in kinds and is_missing(value) else value for value in values]


def _is_integer(type_: SqlType) -> bool:
    return type_.id.endswith(("int", "integer"))


def _has_nanoseconds(duration: Any) -> bool:
    if isinstance(duration, np.timedelta64):
        return bool(duration != duration.astype("m8[us]"))
    return bool(getattr(duration, "nanoseconds", 0))


def _bits(packed: bytes) -> str:
    """Return the text of a BIT as `df()` gives it: a count of padding ones, those, and the bits."""
    bits = "".join(f"{byte:08b}" for byte in packed[1:])
    if not bits or packed[0] > 7 or "0" in bits[: packed[0]]:
        raise ValueError("give bits as text, such as '0101'")
    return bits[packed[0] :]


def _json(value: Any) -> str:
    """Return the value as JSON, with every digit of a decimal."""
    with suppress(TypeError, ValueError):
        return json.dumps(value, allow_nan=False)
    if is_missing(value):
        return "null"
    match _family(type(value)):
        case "dict":
            pairs = (f"{json.dumps(str(key))}: {_json(each)}" for key, each in value.items())
            return f"{{{', '.join(pairs)}}}"
        case "list":
            return f"[{', '.join(map(_json, value))}]"
        case "timestamp" | "time" | "uuid":
            return json.dumps(str(value))
        case "number" if isinstance(value, Decimal):
            return str(value)
    return json.dumps(value.item() if isinstance(value, np.generic) else value)
