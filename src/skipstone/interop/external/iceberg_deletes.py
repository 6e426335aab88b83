"""The rows that an Iceberg table's position delete files and deletion vectors remove."""

from __future__ import annotations

import struct
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pyroaring import BitMap64

from skipstone.errors import NotSupportedError, OperationalError
from skipstone.interop.external.listing import plain_path
from skipstone.model.deaths import id_set

DATA, POSITION_DELETES, EQUALITY_DELETES = range(3)
_VECTOR_MAGIC = bytes.fromhex("d1d33964")


class ListedFile(NamedTuple):
    """A live entry of a manifest. The last three fields locate a deletion vector."""

    path: str
    content: int
    format: str
    size: int
    sequence_number: int
    spec_id: int
    partition: Any
    data_file: str | None
    offset: int | None
    length: int | None


def deleted_positions(
    files: Sequence[ListedFile], read: Callable[[str], bytes]
) -> dict[str, BitMap64]:
    """The deleted positions of each data file, by its path.

    A delete applies only to data files that are no newer than itself. A deletion vector replaces
    all position delete files for its data file.
    """
    added = {file.path: file.sequence_number for file in files if file.content == DATA}
    positions, vectors = defaultdict[str, BitMap64](BitMap64), defaultdict[str, BitMap64](BitMap64)
    read = lru_cache(1)(read)  # one Puffin file holds many vectors
    for file in sorted((each for each in files if each.content != DATA), key=lambda f: f.path):
        if file.content != POSITION_DELETES:
            raise NotSupportedError(
                f'"{file.path}" holds equality deletes, which are not supported. '
                "Have the table's writer rewrite its data files, and drop these deletes."
            )
        if file.format not in ("PARQUET", "PUFFIN"):
            raise NotSupportedError(f'"{file.path}" is {file.format}, and not Parquet.')
        parse, found = (_vectors, vectors) if file.format == "PUFFIN" else (_positions, positions)
        for location, deleted in parse(file, read(file.path)):
            path = plain_path(location, is_encoded=False)
            if path in added and added[path] <= file.sequence_number:
                found[path] |= deleted
    return {**positions, **vectors}


def _positions(file: ListedFile, data: bytes) -> Iterator[tuple[str, BitMap64]]:
    try:
        rows = pq.ParquetFile(pa.BufferReader(data), read_dictionary=["file_path"])
        rows = rows.read(["file_path", "pos"]).unify_dictionaries()
        groups = rows.group_by("file_path").aggregate([("pos", "list")])
    except (OSError, KeyError, pa.ArrowException) as error:
        raise OperationalError(f'Cannot read the delete file "{file.path}": {error}') from None
    for path, positions in zip(groups["file_path"].to_pylist(), groups["pos_list"], strict=True):
        yield path, id_set(positions.values.cast(pa.int64()).to_numpy())


def _vectors(file: ListedFile, data: bytes) -> Iterator[tuple[str, BitMap64]]:
    """Only the vector that the entry points at, since others in the file may be outdated."""
    if file.data_file is None or file.offset is None or file.length is None:
        from pyiceberg.table.puffin import PuffinFile

        blobs = PuffinFile(data).footer.blobs
        places = [(b.properties["referenced-data-file"], b.offset, b.length) for b in blobs]
    else:
        places = [(file.data_file, file.offset, file.length)]
    for data_file, offset, length in places:
        blob = data[offset : offset + length]
        body = blob[4:-4]  # between its length and its checksum
        if not body.startswith(_VECTOR_MAGIC) or blob[-4:] != struct.pack(">I", zlib.crc32(body)):
            raise OperationalError(f'A deletion vector in "{file.path}" is damaged.')
        yield data_file, BitMap64.deserialize(body[len(_VECTOR_MAGIC) :])
