"""Reads the deletion vectors of a Delta table: bitmaps of each data file's deleted rows.

deltalake reads them only for tables that it could scan, which leaves out those with the feature
`variantShredding`.
"""

from __future__ import annotations

import base64
import os
import string
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any
from urllib.parse import unquote
from uuid import UUID

from pyroaring import BitMap64

from skipstone.errors import NotSupportedError
from skipstone.interop.external.deletion_vectors import (
    FRAME_BYTES,
    bare_vector,
    damaged,
    framed_vector,
)
from skipstone.interop.external.listing import plain_path, read_file
from skipstone.interop.paths import DELTA_LOG
from skipstone.store.backend.external_files import ExternalFiles

# Delta encodes bytes in Z85, which is Python's Base85 with another alphabet.
_Z85_AS_BASE85 = str.maketrans(
    f"{string.ascii_lowercase}{string.ascii_uppercase}.-:+=^!/*?&<>()[]{{}}@%$#",
    f"{string.ascii_uppercase}{string.ascii_lowercase}!#$%&()*+-;<=>?@^_`{{|}}~",
)
_UUID_CHARACTERS = 20
_FIRST_OFFSET = 1  # after the file's version


def deleted_positions(
    external_files: ExternalFiles, location: str, descriptors: Sequence[Mapping[str, Any] | None]
) -> list[BitMap64]:
    """Return the deleted row positions for each add action's `deletionVector`."""
    deleted = [BitMap64() for _ in descriptors]
    read = lru_cache(1)(partial(read_file, external_files))  # one file holds many vectors
    given = [(at, each) for at, each in enumerate(descriptors) if each]
    for at, vector in sorted(given, key=lambda each: each[1]["pathOrInlineDv"]):
        text, size = vector["pathOrInlineDv"], vector["sizeInBytes"]
        if vector["storageType"] == "i":
            path = f"{location}/{DELTA_LOG}"
            deleted[at] = bare_vector(_from_z85(text)[:size], path)
        else:
            path = _vector_file(location, vector["storageType"], text)
            start = vector["offset"] or _FIRST_OFFSET
            deleted[at] = framed_vector(read(path)[start : start + size + FRAME_BYTES], path)
        if len(deleted[at]) != vector["cardinality"]:
            raise damaged(path)
    return deleted


def logged_path(location: str, logged: str) -> str:
    """Return the path of a file that the log names by a URI, perhaps relative to the table."""
    path = unquote(logged)
    return plain_path(path, is_encoded=False) if ":/" in logged else os.path.join(location, path)


def _vector_file(location: str, storage_type: str, text: str) -> str:
    """Return the file of a vector, whose `text` is a path ("p"), or a folder and UUID ("u")."""
    if storage_type == "p":
        return logged_path(location, text)
    if storage_type != "u":
        raise NotSupportedError(
            f'The Delta table "{location}" has a deletion vector of the storage type '
            f"{storage_type!r}, which is not supported."
        )
    folder, uuid = text[:-_UUID_CHARACTERS], UUID(bytes=_from_z85(text[-_UUID_CHARACTERS:]))
    return os.path.join(location, folder, f"deletion_vector_{uuid}.bin")


def _from_z85(text: str) -> bytes:
    return base64.b85decode(text.translate(_Z85_AS_BASE85))
