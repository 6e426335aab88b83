"""A Delta table, through deltalake. The statistics in its log are not used."""

from __future__ import annotations

import os
from functools import partial
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from pyroaring import BitMap64

from skipstone.errors import NotSupportedError, OperationalError
from skipstone.interop.external.listing import Key, Listing, SourceFile, local_path
from skipstone.interop.extras import require
from skipstone.model.deaths import id_set

_VERSION_DIGITS = 20
_HONOURED = frozenset({
    "columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview",
    "v2Checkpoint", "vacuumProtocolCheck",
})  # fmt: skip


def state(location: str) -> str:
    """With the time of the last commit, since a table may be deleted and written anew."""
    log = os.path.join(location, "_delta_log")
    names = (name for name in os.listdir(log) if name[_VERSION_DIGITS:] == ".json")
    if (last := max(names, default=None)) is None:
        raise OperationalError(f'The Delta table "{location}" has no commit.')
    return f"{int(last[:_VERSION_DIGITS])} {os.stat(os.path.join(log, last)).st_mtime_ns}"


def listing(location: str, state: str) -> Listing:
    require("delta")
    from deltalake import DeltaTable

    table = DeltaTable(location, version=int(state.split()[0]))
    if others := sorted(set(table.protocol().reader_features or ()) - _HONOURED):
        raise NotSupportedError(
            f'The Delta table "{location}" uses the feature {others[0]}, which is not supported.'
        )
    metadata, adds = table.metadata(), pa.table(table.get_add_actions())
    texts = {
        name: adds["partition"].combine_chunks().field(name).cast(pa.string()).to_pylist()
        for name in (metadata.partition_columns if len(adds) else ())
    }
    paths = [_path(location, each) for each in adds["path"].to_pylist()] if len(adds) else []
    deleted = _deleted_rows(table) if "deletion_vector" in adds.schema.names else {}
    files = []
    for at, path in enumerate(paths):
        constants = {name: values[at] for name, values in texts.items()}
        gone = deleted.pop(os.path.realpath(path), BitMap64()) if deleted else BitMap64()
        files.append(SourceFile(path, os.stat(path), constants, gone))
    for path in deleted:
        raise NotSupportedError(f'The deletion vector of "{path}" matches no file of its table.')
    mode = metadata.configuration.get("delta.columnMapping.mode", "none").lower()
    schema = pa.schema(table.schema().to_arrow())
    return Listing(sorted(files, key=_by_age), schema, partial(_key, mode))


def _path(location: str, logged: str) -> str:
    return os.path.join(location, local_path(logged) if ":/" in logged else unquote(logged))


def _by_age(file: SourceFile) -> tuple[int, str]:
    return file.stat.st_mtime_ns, file.path


def _deleted_rows(table: Any) -> dict[str, BitMap64]:
    deleted = {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for uri, kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
            positions = np.flatnonzero(~np.asarray(kept.values, bool))
            deleted[os.path.realpath(local_path(uri))] = id_set(positions)
    return deleted


def _key(mode: str, field: pa.Field) -> Key:
    known = field.metadata or {}
    if mode == "none":
        return Key(None, [field.name])
    name = known.get(b"delta.columnMapping.physicalName", field.name.encode()).decode()
    id_ = known.get(b"delta.columnMapping.id")
    return Key(int(id_) if id_ and mode == "id" else None, [name])
