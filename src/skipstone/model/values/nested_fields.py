"""The parts of a nested column that have bounds of their own."""

from __future__ import annotations

import json
from collections.abc import Sequence

from skipstone.model.values.types import SqlType

MAX_FIELDS = 64
"""Of one column. Later ones get no bounds."""


def field_id(column_id: int, path: Sequence[str], type_text: str = "") -> str:
    """A VARIANT's path may have another type in each file, so its id names the type too."""
    return f"{column_id}{json.dumps(list(path), separators=(',', ':'))}{type_text}"


def shredded_type(id_: str) -> SqlType:
    """The type that the id of a VARIANT's path names."""
    text = id_.rpartition("]")[2]
    return SqlType(text.partition("(")[0].lower(), text)


def read_field_id(text: str) -> int | str:
    return int(text) if text.isdecimal() else text
