"""The values of parameters. DuckDB would cut some of them short, and so match other rows."""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterable, Mapping, Sequence
from decimal import MAX_PREC, Context, Decimal
from typing import Any

import numpy as np

from skipstone.engine.private_api import Params
from skipstone.errors import DataError, ProgrammingError
from skipstone.model.values.types import DECIMAL_DIGITS

Parameters = Sequence[Any] | Mapping[str, Any]

_ALWAYS_EXACT = frozenset({str, float, bool, bytes, type(None), dt.date, dt.datetime})
_MAX_BITS = 128


def exact(params: Parameters | None) -> Params:
    if params is None:
        return None
    if isinstance(params, Mapping):
        return {name: _value(each) for name, each in params.items()} or None
    if isinstance(params, str | bytes) or not isinstance(params, Iterable):
        raise ProgrammingError(f"Parameters go in a list or a dict, not a {type(params).__name__}.")
    return list(map(_value, params)) or None


def _value(value: Any) -> Any:
    if (kind := type(value)) in _ALWAYS_EXACT:
        return value
    if kind is list or kind is tuple:
        return kind(map(_value, value))
    if isinstance(value, dict):
        return {key: _value(each) for key, each in value.items()}
    if isinstance(value, np.generic):
        return _of_numpy(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "mM":
        return list(map(_value, value))
    if isinstance(value, Decimal) and value.is_finite() and _digits(value) > DECIMAL_DIGITS:
        return _of_long_decimal(value)
    if isinstance(value, int) and value.bit_length() > _MAX_BITS:
        raise _inexact(f"an integer of over {_MAX_BITS} bits", "BIGNUM")
    # Those of pandas. Its least and greatest times stand for no limit.
    if getattr(value, "nanosecond", 0) > 0 and value not in (value.min, value.max):
        raise _too_fine()
    if getattr(value, "nanoseconds", 0) > 0:
        raise _too_fine()
    return value


def _of_numpy(value: Any) -> Any:
    if isinstance(value, np.datetime64 | np.timedelta64) and isinstance(value.item(), int):
        if np.datetime_data(value.dtype)[0] != "ns" or value.item() % 1000:
            raise _too_fine()
        return value.astype(f"{value.dtype.kind}8[us]").item()
    return value.item()


def _of_long_decimal(value: Decimal) -> Decimal | float:
    if _digits(shorter := value.normalize(Context(prec=MAX_PREC))) <= DECIMAL_DIGITS:
        return shorter
    if float(value) != value:
        raise _inexact(f"a Decimal of over {DECIMAL_DIGITS} digits", "DOUBLE")
    return float(value)


def _digits(value: Decimal) -> int:
    _, digits, exponent = value.as_tuple()
    return max(len(digits) + max(int(exponent), 0), -int(exponent))


def _too_fine() -> DataError:
    return _inexact("a time that Python's own cannot hold, as with nanoseconds", "TIMESTAMP_NS")


def _inexact(what: str, type_: str) -> DataError:
    return DataError(f"A parameter cannot be {what}. Give it as text, and cast it: ?::{type_}.")
