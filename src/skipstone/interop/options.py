"""The options of a load, under COPY's names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from skipstone.errors import NotSupportedError, ProgrammingError, did_you_mean
from skipstone.model.definitions import Option

FORMATS = ("csv", "json", "parquet")
ENCODINGS = ("utf-8", "utf-16", "latin-1")

_SPELLINGS = {
    "delim": "delimiter",
    "sep": "delimiter",
    "separator": "delimiter",
    "nullstr": "null",
    "dateformat": "date_format",
    "timestampformat": "timestamp_format",
}
_TYPES = {"header": bool, "skip": int}


@dataclass(frozen=True)
class FileOptions:
    """None means that the file decides."""

    format: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    quote: str = '"'
    escape: str | None = None
    null: str | None = None
    skip: int = 0
    encoding: str = "utf-8"
    date_format: str | None = None
    timestamp_format: str | None = None

    @staticmethod
    def of(options: Mapping[str, Option]) -> FileOptions:
        known = FileOptions.__dataclass_fields__
        values: dict[str, Any] = {}
        for given, value in options.items():
            name = _SPELLINGS.get(given, given)
            if name in ("auto_detect", "array"):  # the file shows both
                continue
            if name not in known:
                raise NotSupportedError(
                    f'A load has no option "{given}".{did_you_mean(given, known)} '
                    "For DuckDB's other options, insert from read_csv(...) or read_json(...)."
                )
            kind = _TYPES.get(name, str)
            if kind is bool and str(value).lower() in ("0", "1", "true", "false"):
                value = str(value).lower() in ("1", "true")
            if type(value) is not kind or (kind is int and int(value) < 0):
                raise ProgrammingError(f'The option "{given}" cannot be {value!r}.')
            values[name] = value
        for name, choices in (("format", FORMATS), ("encoding", ENCODINGS)):
            if name in values:
                values[name] = values[name].lower()
                if values[name] not in choices:
                    raise ProgrammingError(f"The {name} must be one of {', '.join(choices)}.")
        if values.get("delimiter") == "\\t":
            values["delimiter"] = "\t"
        if any(len(values.get(name, "")) > 1 for name in ("quote", "escape")):
            raise ProgrammingError("A quote or an escape is one character.")
        return FileOptions(**values)
