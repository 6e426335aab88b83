"""Checks the values of query parameters before they reach DuckDB.

DuckDB would silently truncate some values, such as a time with nanoseconds, and the query would
then match other rows. Such a value is converted without loss, or else refused.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterable, Mapping, Sequence
from decimal import MAX_PREC, Context, Decimal
from typing import Any
from uuid import UUID

import numpy as np

from skipstone.errors import DataError, ProgrammingError
from skipstone.model.values.types import DECIMAL_DIGITS
from skipstone.sql.lexer.parameters import Params

Parameters = Sequence[Any] | Mapping[str, Any]

_ALWAYS_EXACT = frozenset({str, float, bool, bytes, type(None), dt.date, dt.datetime, UUID})
_MAX_BITS = 128


def checked_parameters(params: Parameters | None) -> Params:
    """Return the parameters as a list or dict that DuckDB binds exactly, or None if empty."""
    if params is None:
        return None
    if type(params) is list:  # the commonest, and quicker to tell than the others
        return list(map(_checked_value, params)) or None
    if isinstance(params, Mapping):
        return {name: _checked_value(each) for name, each in params.items()} or None
    if isinstance(params, str | bytes) or not isinstance(params, Iterable):
        raise ProgrammingError(f"Parameters go in a list or a dict, not a {type(params).__name__}.")
    return list(map(_checked_value, params)) or None


def _checked_value(value: Any) -> Any:
    if (kind := type(value)) in _ALWAYS_EXACT:
        return value
    if kind is list or kind is tuple:
        return kind(map(_checked_value, value))
    if isinstance(value, dict):
        return {key: _checked_value(each) for key, each in value.items()}
    if isinstance(value, np.generic):
        return _from_numpy(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "mM":
        return list(map(_checked_value, value))
    if isinstance(value, Decimal) and value.is_finite() and _digits(value) > DECIMAL_DIGITS:
        return _from_long_decimal(value)
    if isinstance(value, int) and value.bit_length() > _MAX_BITS:
        raise _inexact(f"an integer of over {_MAX_BITS} bits", "BIGNUM")
    # pandas' Timestamp and Timedelta. Timestamp.min and .max stand for "no limit", so they pass.
    if getattr(value, "nanosecond", 0) > 0 and value not in (value.min, value.max):
        raise _too_precise()
    if getattr(value, "nanoseconds", 0) > 0:
        raise _too_precise()
    return value


def _from_numpy(value: Any) -> Any:
    if isinstance(value, np.datetime64 | np.timedelta64) and isinstance(value.item(), int):
        if np.datetime_data(value.dtype)[0] != "ns" or value.item() % 1000:
            raise _too_precise()
        return value.astype(f"{value.dtype.kind}8[us]").item()
    return value.item()


def _from_long_decimal(value: Decimal) -> Decimal | float:
    """Return an equal Decimal that fits DECIMAL, or else an equal float, or else raise."""
    if _digits(shorter := value.normalize(Context(prec=MAX_PREC))) <= DECIMAL_DIGITS:
        return shorter
    if float(value) != value:
        raise _inexact(f"a Decimal of over {DECIMAL_DIGITS} digits", "DOUBLE")
    return float(value)


def _digits(value: Decimal) -> int:
    """Return the precision that a DECIMAL needs for this value: 3 for 1.50, and for 0.001."""
    _, digits, exponent = value.as_tuple()
    return max(len(digits) + max(int(exponent), 0), -int(exponent))


def _too_precise() -> DataError:
    return _inexact("a time that Python's own cannot hold, as with nanoseconds", "TIMESTAMP_NS")


def _inexact(what: str, type_: str) -> DataError:
    return DataError(f"A parameter cannot be {what}. Give it as text, and cast it: ?::{type_}.")
