"""The options of a load, under COPY's names, and the way to spell one in a message."""

from __future__ import annotations

import codecs
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from skipstone.errors import NotSupportedError, ProgrammingError, did_you_mean

FORMATS = ("csv", "tsv", "json", "jsonl", "parquet", "xlsx")
UTF_8 = "utf-8"

_SPELLINGS = {
    "delim": "delimiter",
    "sep": "delimiter",
    "separator": "delimiter",
    "nullstr": "null",
    "dateformat": "date_format",
    "timestampformat": "timestamp_format",
}
_TYPES = {
    "skip": int,
    **dict.fromkeys(("header", "all_varchar", "keep_empty_rows", "add_columns"), bool),
}
# The file shows the first of these, and the others only tune DuckDB's own reader.
_NEEDLESS = (
    "auto_detect", "array", "compression", "new_line",
    "buffer_size", "max_line_size", "maximum_line_size", "parallel", "sample_size",
)  # fmt: skip
_CHOICES = {"format": (*FORMATS, "ndjson"), "decimal_separator": (".", ",")}


@dataclass(frozen=True)
class FileOptions:
    """The options of one load. None means that the file's content decides.

    docs/reference/files.md describes each.
    """

    format: str | None = None
    sheet: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    quote: str | None = None
    escape: str | None = None
    null: tuple[str, ...] = ()
    skip: int = 0
    encoding: str = UTF_8
    date_format: str | None = None
    timestamp_format: str | None = None
    decimal_separator: str | None = None
    all_varchar: bool = False
    keep_empty_rows: bool = False
    add_columns: bool = False
    rejects: str | None = None

    @property
    def spells_null(self) -> bool:
        """Whether an empty field is an empty text, since NULL is written in some other way."""
        return bool(self.null) and "" not in self.null

    @property
    def quote_mark(self) -> str:
        """The character that encloses a CSV value, or "" for none."""
        return '"' if self.quote is None else self.quote

    @staticmethod
    def from_options(options: Mapping[str, object]) -> FileOptions:
        """Check the options as a user gave them, in any of DuckDB's spellings."""
        known = FileOptions.__dataclass_fields__
        values: dict[str, Any] = {}
        for given, value in options.items():
            name = _SPELLINGS.get(given, given)
            if name in _NEEDLESS:
                continue
            if name not in known:
                raise NotSupportedError(
                    f'A load has no option "{given}".{did_you_mean(given, known)} '
                    "For DuckDB's other options, insert from read_csv(...) or read_json(...)."
                )
            kind = _TYPES.get(name, str)
            if name == "null" and isinstance(
                texts := [value] if type(value) is str else value, list | tuple
            ):
                value, kind = (
                    tuple(texts),
                    tuple if all(type(each) is str for each in texts) else str,
                )
            if kind is bool and str(value).lower() in ("0", "1", "true", "false"):
                value = str(value).lower() in ("1", "true")
            if type(value) is not kind or (isinstance(value, int) and value < 0):
                raise ProgrammingError(f'The option "{given}" cannot be {value!r}.')
            values[name] = value
        for name in _CHOICES.keys() & values.keys():
            values[name] = values[name].lower()
            if values[name] not in _CHOICES[name]:
                raise ProgrammingError(f"The {name} must be one of {_CHOICES[name]}.")
        if "encoding" in values:
            values["encoding"] = _codec(values["encoding"])
        if values.get("delimiter") == "\\t":
            values["delimiter"] = "\t"
        if any(len(values.get(name, "")) > 1 for name in ("quote", "escape")):
            raise ProgrammingError("A quote or an escape is one character.")
        return FileOptions(**values)


def how_to_give(name: str, *values: str) -> str:
    """Return, for a message, an option as the command line spells it and as COPY does."""
    flag, quoted = f"--{name.replace('_', '-')}", [f" '{value}'" for value in values] or [""]
    return f"{flag}{' or'.join(quoted)}, which in COPY is ({name.upper()}{quoted[0]})"


def _codec(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ProgrammingError(
            f'There is no encoding "{name}". Usual ones are utf-8, cp1252, latin-1 and utf-16.'
        ) from None
    return codecs.lookup(name).name
