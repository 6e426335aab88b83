"""Reads a text file in chunks of whole lines, and stops at damage that DuckDB would miss.

DuckDB drops a last line that outgrows its buffer, and takes a tail of NUL bytes for text. Memory is
bounded by the longest line allowed, so a decompression bomb is refused as it is unpacked.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from skipstone.errors import DataError
from skipstone.interop.load.options import how_to_give

MAX_LINE_BYTES = 16 << 20
CHUNK_BYTES = 120 << 10  # small enough for the processor's cache
DELIMITERS = (",", "\t", ";", "|")
HOW_TO_UNQUOTE = f"If quotes are plain text in this file, give {how_to_give('quote', '')}"
HOW_TO_QUOTE = "If quotes enclose values in this file, give " + how_to_give("quote", '"')
LINE = re.compile(rb"(?!\Z)[^\r\n]*+(?:\r\n|\n|\r|\Z)")

_NEAR_BYTES = 4096
_MAX_AT_ONCE = 2 << 20
_LINE_END = re.compile(rb"[\r\n]")


class UnclosedQuoteError(DataError):
    """A quoted field goes on for longer than a line may."""


def line_chunks(
    name: str, chunks: Iterable[bytes], quote: str, delimiter: str | None, skip: int = 0
) -> Iterator[bytes]:
    """Yield all the bytes of `chunks`, cut at line ends that are outside quotes.

    Quotes in the first `skip` lines do not count, and a `quote` of "" means that none does. With no
    `delimiter`, a field may end at any of DELIMITERS. `name` is for errors.
    """
    ends = tuple(
        each.encode() for each in ("\r", "\n", *([delimiter] if delimiter else DELIMITERS))
    )
    rest, lines, stream = b"", 0, iter(chunks)
    for chunk in stream:
        # What is held is searched again each time, so the steps grow with it.
        more = islice(stream, min(len(rest), _MAX_AT_ONCE) // CHUNK_BYTES)
        text = b"".join((rest, chunk, *more))
        if len(text) > MAX_LINE_BYTES and not _LINE_END.search(text, 0, MAX_LINE_BYTES + 1):
            raise DataError(
                f'"{name}", line {lines + 1}: It is longer than {MAX_LINE_BYTES >> 20} MB. '
                "The file may be damaged or cut off."
            )
        # A carriage return at the very end may be half of a line end.
        cut = _line_start(text, len(text) - text.endswith(b"\r"))
        opening = _open_quote(text, cut, quote.encode(), ends) if quote else None
        if opening is not None and lines + count_lines(text[:opening]) >= skip:
            cut = _line_start(text, opening)
            if len(text) - opening > MAX_LINE_BYTES:
                raise UnclosedQuoteError(
                    f'"{name}", line {lines + count_lines(text[:cut]) + 1}: A quote is not closed '
                    f"within {MAX_LINE_BYTES >> 20} MB. {HOW_TO_UNQUOTE}."
                )
        whole_lines, rest = text[:cut], text[cut:]
        lines += count_lines(whole_lines)
        if whole_lines:
            yield whole_lines
    if rest.endswith(b"\0"):
        raise DataError(
            f'"{name}", line {lines + count_lines(rest) + 1}: The file ends in NUL bytes, '
            "so it was not written to its end, or is an archive such as tar, and not text."
        )
    if rest:
        yield rest


def count_lines(text: bytes) -> int:
    """Count the line feeds or, if there are none, the carriage returns."""
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n"))) or text.count(b"\r")


def _line_start(text: bytes, at: int) -> int:
    feed = text.rfind(b"\n", 0, at)
    return max(feed, text.rfind(b"\r", feed + 1, at)) + 1


def _last_single(text: bytes, end: int, quote: bytes) -> int:
    """Return where the last run of an odd number of quotes starts, or -1. Pairs are text."""
    for size in (_NEAR_BYTES, end):
        start = _line_start(text, max(end - size, 0))
        if quote in (part := text[start:end]):
            at = part.replace(quote * 2, b"__" * len(quote)).rfind(quote)
            if at >= 0:
                return start + len(part[:at].rstrip(quote))
    return -1


def _open_quote(text: bytes, end: int, quote: bytes, ends: tuple[bytes, ...]) -> int | None:
    """Return the position of the last unpaired quote before `end`, if it opens a field.

    `ends` are the delimiters and line ends, after which a field starts.
    """
    at = _last_single(text, end, quote)
    if at < 0 or (at and not text.endswith((*ends, *(each + b" " for each in ends)), 0, at)):
        return None
    # The quote of "a," stands where one would open, but it closes.
    may_close = text.startswith((*ends, b" "), at + len(quote))
    return None if may_close and text.count(quote, 0, at) % 2 else at
