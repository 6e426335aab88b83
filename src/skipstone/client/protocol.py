"""The native protocol, which Skipstone's own client speaks to a server beside Flight SQL.

Unlike Flight SQL, it takes one round trip, preserves every type and every class of error, and
reports what was scanned. The server's side is `server/flight/native_protocol.py`.

- A call is a Flight action whose body is JSON: {"call": "sql", "text": ..., ...}.
- An *upload*, a call that carries rows, is a DoPut, whose command is `MARK` followed by that JSON.
- A response is a line of JSON, the header. A small result follows it as an Arrow stream. For a
  larger one, the header has a ticket for DoGet.

A server limits the size of a message, so a call with many rows or parameters is split: it becomes
an upload, each of whose rows is the JSON of one item of its list argument.

This module has what both sides share: the constants, the splitting, and the encoding of Python
values and of errors.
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
"""Starts the command of an upload and the details of an error, and marks the end of an upload."""

READ_ONLY_HEADER = "skipstone-read-only"

SPLIT = "split"
ITEMS = pa.schema({"item": pa.large_binary()})
_LIST_ARGUMENTS = ("rows", "runs", "params")
_ITEMS_PER_BATCH = 1024

_DECODERS: dict[str, Callable[[Any], Any]] = {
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
    """Import pandas, whose time objects are the only ones that hold nanoseconds."""
    try:
        import pandas
    except ImportError:
        raise errors.DataError(
            "A value has nanoseconds, and the server lacks pandas. Send it as text or in Arrow."
        ) from None
    return pandas


def dump(message: object) -> bytes:
    """Return a message as UTF-8 JSON. Only lone surrogates, which UTF-8 lacks, are escaped."""
    text = json.dumps(message, separators=(",", ":"), ensure_ascii=False)
    return text.encode(errors="backslashreplace")


def split(call: Mapping[str, Any]) -> tuple[dict[str, Any], Iterator[pa.RecordBatch]]:
    """Return the call with its list argument emptied, and that list's items as batches."""
    items, rest = [], dict(call)
    if (name := _list_argument(call)) and isinstance(items := call[name], dict):
        [(tag, items)] = items.items()  # `to_json` has made a tagged list of a dict or a tuple
        rest[name] = {tag: []}
    elif name:
        rest[name] = []
    parts = (items[at : at + _ITEMS_PER_BATCH] for at in range(0, len(items), _ITEMS_PER_BATCH))
    return rest, (pa.record_batch([list(map(dump, part))], schema=ITEMS) for part in parts)


def join_split(upload: Mapping[str, Any], rows: object) -> dict[str, Any]:
    """Reassemble the call that `split` turned into this upload and its rows."""
    call: dict[str, Any] = upload["rest"]
    if name := _list_argument(call):
        [items] = call[name].values() if isinstance(call[name], dict) else [call[name]]
        for batch in pa.RecordBatchReader.from_stream(rows):
            items.extend(map(json.loads, batch.column(0).to_pylist()))
    return call


def _list_argument(call: Mapping[str, Any]) -> str | None:
    return next((name for name in _LIST_ARGUMENTS if call.get(name) is not None), None)


def to_json(value: Any) -> Any:
    """Return a parameter, or a list of rows, in a form that JSON can hold.

    A value of a type that JSON lacks becomes a dict with one tag, such as {"date": "2020-01-31"}. A
    real dict is tagged too, so a tag can never be mistaken for data.
    """
    match value:
        case _ if type(value).__name__ in ("NaTType", "NAType", "MaskedConstant"):
            return None
        case np.ndarray() if type(value).__name__ == "MaskedArray":
            return [to_json(each) for each in value]
        case np.ndarray() | np.generic() if value.dtype.kind in "biufMm":
            plain = value.astype(np.int64) if value.dtype.kind in "Mm" else value
            return {"numpy": [value.dtype.str, plain.tolist()]}
        case None | str() | int() | float():
            return value
        case list() | np.ndarray():
            return [to_json(each) for each in value]
        case tuple():
            return {"tuple": [to_json(each) for each in value]}
        case Mapping():
            return {"dict": [[to_json(key), to_json(each)] for key, each in value.items()]}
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


def from_json(value: Any) -> Any:
    """Return the value that `to_json` encoded."""
    if isinstance(value, list):
        return [from_json(each) for each in value]
    if isinstance(value, dict):
        [(tag, content)] = value.items()
        return _DECODERS[tag](from_json(content))
    return value


def error_kind(error: errors.Error) -> str:
    """Return the name of the error's nearest public class, to send to the client."""
    return next(each.__name__ for each in type(error).__mro__ if each.__module__ == errors.__name__)


def error_from_kind(kind: str, message: str) -> errors.Error:
    """Rebuild an error that a server sent. An unknown kind becomes OperationalError."""
    found = getattr(errors, kind, None)
    is_ours = isinstance(found, type) and issubclass(found, errors.Error)
    error: errors.Error = (found if found and is_ours else errors.OperationalError)(message)
    return error
