"""Deletion vectors: bitmaps of a data file's deleted rows, which Delta and Iceberg store alike.

length (4 bytes) | magic number (4 bytes), a 64-bit Roaring bitmap | CRC-32 (4 bytes)
"""

from __future__ import annotations

import struct
import zlib
from contextlib import suppress

from pyroaring import BitMap64

from skipstone.errors import OperationalError

FRAME_BYTES = 8
"""The size of the length and the checksum together."""

_MAGIC = bytes.fromhex("d1d33964")


def framed_vector(blob: bytes, path: str) -> BitMap64:
    """Parse a vector with its length and checksum. `path` is for the error."""
    body = blob[4:-4]
    if blob[:4] + blob[-4:] != struct.pack(">II", len(body), zlib.crc32(body)):
        raise damaged(path)
    return bare_vector(body, path)


def bare_vector(body: bytes, path: str) -> BitMap64:
    """Parse a magic number and a bitmap."""
    if body.startswith(_MAGIC):
        with suppress(ValueError):
            return BitMap64.deserialize(body[len(_MAGIC) :])
    raise damaged(path)


def damaged(path: str) -> OperationalError:
    return OperationalError(f'A deletion vector in "{path}" is damaged.')
