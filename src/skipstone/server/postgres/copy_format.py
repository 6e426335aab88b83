"""The options of a COPY through the connection, and the lines that COPY TO STDOUT writes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.server.postgres.values import row_messages
from skipstone.server.postgres.values.row_messages import BYTES, data_of, joined
from skipstone.sql.lexer.tokenizer import TokenReader
from skipstone.sql.parser.copy import parse_copy_options

BINARY_SIGNATURE = b"PGCOPY\n\xff\r\n\0"
ESCAPES = {"\\": "\\", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t", "\v": "v"}
"""The characters that the text format writes as a backslash and another character."""


@dataclass(frozen=True)
class CopyFormat:
    """How the rows of a COPY are written. `name` is "text", "csv" or "binary"."""

    name: str
    delimiter: str
    null: str
    header: bool
    quote: str
    force_quote: bool

    @property
    def is_binary(self) -> bool:
        return self.name == "binary"

    def messages(self, columns: Sequence[pa.Array]) -> pa.Array:
        """Return a CopyData message for each row of these encoded values."""
        if self.is_binary:
            return row_messages.with_lengths(b"d", columns)
        protect = self._quoted if self.name == "csv" else self._escaped
        fields = [protect(each.cast(BYTES)) for each in columns]
        return row_messages.lines(joined(fields, self.delimiter.encode(), self.null.encode()))

    def _escaped(self, values: pa.Array) -> pa.Array:
        present = bytes(data_of(values))
        escapes = ESCAPES | {self.delimiter: ESCAPES.get(self.delimiter, self.delimiter)}
        for character, escape in escapes.items():
            if character.encode() in present:
                values = pc.replace_substring(values, character, f"\\{escape}")
        return values

    def _quoted(self, values: pa.Array) -> pa.Array:
        """Quote the values that could pass for NULL, for several values, or for the data's end."""
        special, present = f"{self.delimiter}{self.quote}\r\n", bytes(data_of(values))
        needs = pc.is_in(values, pa.array([self.null, "\\."], BYTES))
        if self.force_quote:
            needs = values.is_valid()
        elif any(each.encode() in present for each in special):
            has_special = pc.match_substring_regex(values, f"[{re.escape(special)}]")
            needs = pc.or_(needs, has_special.fill_null(False))
        if not pc.any(needs).as_py():
            return values
        doubled, quote = pc.replace_substring(values, self.quote, self.quote * 2), self.quote
        return pc.if_else(needs, joined([quote.encode(), doubled, quote.encode()]), values)


def parse_copy_format(reader: TokenReader) -> CopyFormat:
    """Read the options that follow STDIN or STDOUT, to the end of the statement."""
    options: dict[str, Any] = dict(parse_copy_options(reader))
    name = "binary" if options.pop("binary", False) else str(options.pop("format", "text")).lower()
    if name not in ("text", "csv", "binary"):
        raise NotSupportedError("Through the connection, COPY's format is text, csv or binary.")
    if header := str(options.get("header")).lower() in ("true", "on", "1"):
        del options["header"]
    found = CopyFormat(
        name,
        str(options.pop("delimiter", "," if name == "csv" else "\t")),
        str(options.pop("null", "" if name == "csv" else "\\N")),
        header and name != "binary",
        quote := str(options.pop("quote", '"')),
        options.get("force_quote") == "*",
    )
    harmless = {"escape": [quote], "encoding": ["utf8", "utf-8"], "force_quote": ["*"]}
    harmless["header"] = ["false", "off", "0"]
    for option, value in options.items():
        if option != "freeze" and str(value).lower() not in harmless.get(option, ()):
            raise NotSupportedError(f'COPY cannot take "{option}" with the value {value}.')
    marks = found.delimiter + found.quote
    if not re.fullmatch(r"(?a)([^\w\\.\r\n\0])(?!\1)[^\w\r\n\0]", marks) or not marks.isascii():
        raise ProgrammingError("The delimiter and the quote are two different ASCII symbols.")
    return found
