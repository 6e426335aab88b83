"""Skipstone's own calls, beside those of Flight SQL.

They take one round trip, keep every type and kind of error, and tell what was scanned. A message
is JSON; after a line end, an answer may have its rows, as a stream of Arrow.

A server limits the size of a message, so a call with many rows or parameters is split: it becomes
an upload, each of whose rows is the JSON of one item.
"""

from __future__ import annotations

import base64
import datetime as dt
import json
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa

from skipstone import errors

ACTION = "skipstone"
MARK = b"skipstone "
"""It starts the command of an upload and the details of an error, and it ends an upload."""

READ_ONLY_HEADER = "skipstone-read-only"

SPLIT = "split"
ITEMS = pa.schema({"item": pa.large_binary()})
_LISTS = ("rows", "runs", "params")
_ITEMS_AT_ONCE = 1024

_READERS: dict[str, Callable[[Any], Any]] = {
    "bytes": base64.b64decode,
    "date": dt.date.fromisoformat,
    "datetime": dt.datetime.fromisoformat,
    "decimal": Decimal,
    "dict": dict,
    "time": dt.time.fromisoformat,
    "timedelta": lambda parts: dt.timedelta(*parts),
    "tuple": tuple,
    "uuid": UUID,
    "numpy": lambda parts: np.array(parts[1], parts[0])[()],
    "Timestamp": lambda text: _pandas().Timestamp(text),
    "Timedelta": lambda text: _pandas().Timedelta(text),
}


def _pandas() -> Any:
    """Only its objects hold nanoseconds."""
    try:
        import pandas
    except ImportError:
        raise errors.DataError(
            "A value has nanoseconds, and the server lacks pandas. Send it as text or in Arrow."
        ) from None
    return pandas


def dump(message: object) -> bytes:
    """As UTF-8. Only a lone surrogate, which that cannot hold, becomes an escape."""
    text = json.dumps(message, separators=(",", ":"), ensure_ascii=False)
    return text.encode(errors="backslashreplace")


def split(call: Mapping[str, Any]) -> tuple[dict[str, Any], Iterator[pa.RecordBatch]]:
    """Return the call with its list emptied, and that list's items as batches."""
    items, rest = [], dict(call)
    if (name := _list_in(call)) and isinstance(items := call[name], dict):
        [(tag, items)] = items.items()
        rest[name] = {tag: []}
    elif name:
        rest[name] = []
    parts = (items[at : at + _ITEMS_AT_ONCE] for at in range(0, len(items), _ITEMS_AT_ONCE))
    return rest, (pa.record_batch([list(map(dump, part))], schema=ITEMS) for part in parts)


def joined(upload: Mapping[str, Any], rows: object) -> dict[str, Any]:
    """Return the call that was `split` into this upload and its rows."""
    call: dict[str, Any] = upload["rest"]
    if name := _list_in(call):
        [items] = call[name].values() if isinstance(call[name], dict) else [call[name]]
        for batch in pa.RecordBatchReader.from_stream(rows):
            items.extend(map(json.loads, batch.column(0).to_pylist()))
    return call


def _list_in(call: Mapping[str, Any]) -> str | None:
    return next((name for name in _LISTS if call.get(name) is not None), None)


def tagged(value: Any) -> Any:
    """A parameter, or a list of rows, as JSON can hold it. No dict stands for itself."""
    match value:
        case _ if type(value).__name__ in ("NaTType", "NAType", "MaskedConstant"):
            return None
        case np.ndarray() if type(value).__name__ == "MaskedArray":
            return [tagged(each) for each in value]
        case np.ndarray() | np.generic() if value.dtype.kind in "biufMm":
            plain = value.astype(np.int64) if value.dtype.kind in "Mm" else value
            return {"numpy": [value.dtype.str, plain.tolist()]}
        case None | str() | int() | float():
            return value
        case list() | np.ndarray():
            return [tagged(each) for each in value]
        case tuple():
            return {"tuple": [tagged(each) for each in value]}
        case Mapping():
            return {"dict": [[tagged(key), tagged(each)] for key, each in value.items()]}
        case bytes() | bytearray() | memoryview():
            return {"bytes": base64.b64encode(value).decode()}
        case dt.datetime() if getattr(value, "nanosecond", 0):
            return {"Timestamp": value.isoformat()}
        case dt.timedelta() if getattr(value, "nanoseconds", 0):
            return {"Timedelta": str(value)}
        case dt.datetime() | dt.date() | dt.time():
            kind = next(each for each in (dt.datetime, dt.date, dt.time) if isinstance(value, each))
            return {kind.__name__: value.isoformat()}
        case dt.timedelta():
            return {"timedelta": [value.days, value.seconds, value.microseconds]}
        case Decimal() | UUID():
            return {"decimal" if isinstance(value, Decimal) else "uuid": str(value)}
    raise errors.NotSupportedError(f"A {type(value).__name__} cannot be sent to a server.")


def untagged(value: Any) -> Any:
    if isinstance(value, list):
        return [untagged(each) for each in value]
    if isinstance(value, dict):
        [(tag, content)] = value.items()
        return _READERS[tag](untagged(content))
    return value


def kind_of(error: errors.Error) -> str:
    """The name of its nearest public class."""
    return next(each.__name__ for each in type(error).__mro__ if each.__module__ == errors.__name__)


def error_of(kind: str, message: str) -> errors.Error:
    found = getattr(errors, kind, None)
    is_ours = isinstance(found, type) and issubclass(found, errors.Error)
    error: errors.Error = (found if found and is_ours else errors.OperationalError)(message)
    return error
