"""Reads the position delete files and deletion vectors of an Iceberg table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyroaring import BitMap64

from skipstone.errors import NotSupportedError, OperationalError
from skipstone.interop.external.deletion_vectors import damaged, framed_vector
from skipstone.interop.external.listing import plain_path
from skipstone.model.state.deletion_vectors import id_set

DATA, POSITION_DELETES, EQUALITY_DELETES = range(3)
_POSITION_COLUMNS = pa.schema(
    [
        pa.field("file_path", pa.dictionary(pa.int32(), pa.string()), nullable=False),
        pa.field("pos", pa.int64(), nullable=False),
    ]
)


class ListedFile(NamedTuple):
    """A live entry of a manifest.

    A delete file with a `data_file` applies to that one alone. `offset` and `length` locate a
    deletion vector.
    """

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
    """Return the deleted row positions of each data file, by its path.

    A delete applies only to data files that are no newer than itself. A deletion vector replaces
    all position delete files for its data file.
    """
    data_files = _by_path(file for file in files if file.content == DATA)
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
        only = file.data_file and plain_path(file.data_file, is_encoded=False)
        if only and only not in data_files:
            continue
        parse, found = (_vectors, vectors) if file.format == "PUFFIN" else (_positions, positions)
        for location, deleted in parse(file, read(file.path)):
            target = data_files.get(path := plain_path(location, is_encoded=False))
            if target and only in (None, path) and target.sequence_number <= file.sequence_number:
                _check_partition(file, target)
                found[path] |= deleted
    return {**positions, **vectors}


def _by_path(files: Iterable[ListedFile]) -> dict[str, ListedFile]:
    """Return the data files by path. Refuse a repeated one, whose rows Iceberg leaves undefined."""
    found: dict[str, ListedFile] = {}
    for file in files:
        if found.setdefault(file.path, file) is not file:
            raise OperationalError(f'The Iceberg table lists the data file "{file.path}" twice.')
    return found


def _check_partition(deletes: ListedFile, target: ListedFile) -> None:
    """Refuse a delete from another partition.

    The specification ignores such a delete, but some engines apply it.
    """
    if _partition_key(deletes) != _partition_key(target):
        raise OperationalError(
            f'The delete file "{deletes.path}" names "{target.path}", which is in another '
            "partition, so engines differ on its rows. Have the table's writer rewrite both."
        )


def _partition_key(file: ListedFile) -> list[object]:
    return [file.spec_id, *(_comparable(file.partition[at]) for at in range(len(file.partition)))]


def _comparable(value: object) -> object:
    """Return a partition value in a form for comparing.

    NaN equals itself, and a double equals the float that PyIceberg may have rounded it to.
    """
    if isinstance(value, float):
        with np.errstate(over="ignore"):
            return str(np.float32(value))
    return value.bytes if isinstance(value, UUID) else value


def _positions(file: ListedFile, data: bytes) -> Iterator[tuple[str, BitMap64]]:
    try:
        rows = pq.ParquetFile(
            pa.BufferReader(data), read_dictionary=["file_path"], page_checksum_verification=True
        ).read(_POSITION_COLUMNS.names)
        rows = rows.select(_POSITION_COLUMNS.names).cast(_POSITION_COLUMNS).unify_dictionaries()
        groups = rows.group_by("file_path").aggregate([("pos", "list"), ("pos", "min")])
        if (least := min(groups["pos_min"].to_pylist(), default=0)) < 0:
            raise ValueError(f"it has the position {least}.")
    except (OSError, KeyError, ValueError, pa.ArrowException) as error:
        raise OperationalError(f'Cannot read the delete file "{file.path}": {error}') from None
    for path, positions in zip(groups["file_path"].to_pylist(), groups["pos_list"], strict=True):
        yield path, id_set(positions.values.to_numpy())


def _vectors(file: ListedFile, data: bytes) -> Iterator[tuple[str, BitMap64]]:
    """Yield the vector that the entry points at. Others in its file may be outdated."""
    if file.data_file is None or file.offset is None or file.length is None:
        places = _vectors_in_footer(file, data)
    else:
        places = [(file.data_file, file.offset, file.length)]
    for data_file, offset, length in places:
        yield data_file, framed_vector(data[offset : offset + length], file.path)


def _vectors_in_footer(file: ListedFile, data: bytes) -> list[tuple[str, int, int]]:
    """Return the data file, offset and length of each vector in a Puffin file.

    It serves an entry that has lost its offset, as in a manifest that was rewritten for version 2.
    """
    from pyiceberg.table.puffin import PuffinFile

    try:
        blobs = [b for b in PuffinFile(data).footer.blobs if b.type == "deletion-vector-v1"]
        return [(b.properties["referenced-data-file"], b.offset, b.length) for b in blobs]
    except (KeyError, ValueError):
        raise damaged(file.path) from None
