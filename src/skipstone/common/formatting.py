"""Formats text for people to read."""

import re

# Control characters but tab and newline, and the Unicode marks that change the text's direction.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Return the text with control characters escaped, so that data cannot steer a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 file" or "1,200 files"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
