"""Edits SQL text in place, so that all else in it stays as it was written."""

from collections.abc import Iterable


def with_replacements(text: str, edits: Iterable[tuple[int, int, str]]) -> str:
    """Return the text with each span, given by its start and end, replaced. None may overlap."""
    parts, at = [], 0
    for start, end, new in sorted(edits):
        parts += [text[at:start], new]
        at = end
    return "".join([*parts, text[at:]])
