"""Ids for the fields inside a nested column, which have statistics of their own.

A field is a member of a STRUCT, or a path in a VARIANT. Its id is a string, made of the column's id
and the path, so it cannot be taken for a column's id, which is an integer.
"""

from __future__ import annotations

import json
from collections.abc import Sequence

from skipstone.model.values.types import SqlType

MAX_FIELDS = 64
"""The most fields of one column that get statistics. Later fields get none."""


def field_id(column_id: int, path: Sequence[str], type_text: str = "") -> str:
    """Return the id of the field at `path` within a column, such as `3["address","city"]`.

    A path in a VARIANT may have another type in each file, so its id ends with the type:
    `3["age"]BIGINT`.
    """
    return f"{column_id}{json.dumps(list(path), separators=(',', ':'))}{type_text}"


def shredded_type(id_: str) -> SqlType:
    """Return the type at the end of the id of a VARIANT's field."""
    text = id_.rpartition("]")[2]
    return SqlType(text.partition("(")[0].lower(), text)


def read_field_id(text: str) -> int | str:
    """Parse a stored id: a column's is a number, and a nested field's stays text."""
    return int(text) if text.isdecimal() else text
