"""The SQL that tests one bit of a bitmap, by which scans leave deleted rows out."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Callable

import numpy as np

from skipstone.model.values.zone_maps import Mask
from skipstone.sql.quoting import BUILTIN

Blob = Callable[[bytes], str]
"""Returns an SQL expression for these bytes."""


def inline_blob(data: bytes) -> str:
    return f"{BUILTIN}from_base64('{b64encode(data).decode()}')"


def is_unset(bits: Mask, position: str, blob: Blob) -> str:
    return f"{BUILTIN}get_bit({blob(np.packbits(bits).tobytes())}::BIT, {position}::INTEGER) = 0"
