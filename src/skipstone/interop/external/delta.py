"""Lists a Delta table, through deltalake. The statistics in its log are not used.

`state` and `listing` implement `Format` in listing.py. A table that needs a reader feature outside
`_HONOURED` is refused.
"""

from __future__ import annotations

import json
import re
from functools import partial
from typing import Any

import pyarrow as pa

from skipstone.errors import NotSupportedError, OperationalError, require
from skipstone.interop.external.delta_deletes import deleted_positions, logged_path
from skipstone.interop.external.listing import (
    FieldLocator,
    Listing,
    blob_text,
    logged_file,
)
from skipstone.interop.paths import DELTA_LOG
from skipstone.store.backend.external_files import ExternalFiles, is_remote
from skipstone.store.forks import ForkUnsafe

_DELTALAKE = ForkUnsafe("The reader of Delta tables")
_VERSION_DIGITS = 20
_HONOURED = frozenset({
    "columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview",
    "v2Checkpoint", "vacuumProtocolCheck",
    # Writers turn these on for tables that have no such column. One that has is refused.
    "variantType", "variantType-preview", "variantShredding", "variantShredding-preview",
})  # fmt: skip
_ESCAPED_BYTES = re.compile(rb"(\\u00[0-9A-Fa-f]{2})+")


def state(external_files: ExternalFiles, location: str) -> str:
    """Return the latest version, with the time of its commit file.

    The time is needed because a table may be deleted and written anew.
    """
    log = f"{location}/{DELTA_LOG}"
    listed = (
        {each.path: each for each in external_files.walk(log, lambda *_: False)}
        if is_remote(log)
        else {}
    )
    names = [path.rpartition("/")[2] for path in listed] or external_files.list_names(log)
    last = max((name for name in names if name[_VERSION_DIGITS:] == ".json"), default="")
    if (commit := listed.get(path := f"{log}/{last}") or external_files.file_info(path)) is None:
        raise OperationalError(f'There is no commit of a Delta table in "{log}".')
    return f"{int(last[:_VERSION_DIGITS])} {commit.modified}:{commit.changed}"


def listing(external_files: ExternalFiles, location: str, state: str) -> Listing:
    require("delta")
    _DELTALAKE.use()
    from deltalake import DeltaTable

    options = {k: v for k, v in external_files.settings.items() if k != "kms_endpoint"}
    options = {"region": "us-east-1"} | options if is_remote(location) else {}
    table = DeltaTable(location, version=int(state.split()[0]), storage_options=options)
    if others := sorted(set(table.protocol().reader_features or ()) - _HONOURED):
        raise NotSupportedError(
            f'The Delta table "{location}" uses the feature {others[0]}, which is not supported.'
        )
    for column in json.loads(table.schema().to_json())["fields"]:
        if _has_variant(column["type"]):
            raise NotSupportedError(
                f'Column "{column["name"]}" of the Delta table "{location}" holds the type '
                "variant, which is not supported."
            )
    metadata, adds = table.metadata(), pa.table(table.get_add_actions())
    adds = adds.sort_by([("modification_time", "ascending"), ("path", "ascending")])
    texts = {
        name: _texts(adds["partition"].combine_chunks().field(name))
        for name in (metadata.partition_columns if len(adds) else ())
    }
    has_vectors = "deletion_vector" in adds.schema.names
    vectors = adds["deletion_vector"].to_pylist() if has_vectors else [None] * len(adds)
    deleted, files = deleted_positions(external_files, location, vectors), []
    for at, add in enumerate(adds.select(["path", "size_bytes"]).to_pylist()):
        path = logged_path(location, add["path"])
        constants = {name: values[at] for name, values in texts.items()}
        files.append(logged_file(path, add["size_bytes"], constants, deleted[at]))
    mode = metadata.configuration.get("delta.columnMapping.mode", "none").lower()
    schema = pa.schema(table.schema().to_arrow())
    return Listing(files, schema, partial(_locator, mode), frozenset(texts))


def _texts(values: pa.Array) -> list[str | None]:
    """Return partition values as texts that DuckDB casts back to them."""
    if pa.types.is_decimal(values.type):  # DuckDB refuses some that have an exponent
        return [each if each is None else f"{each:f}" for each in values.to_pylist()]
    if "binary" not in str(values.type):
        return list(values.cast(pa.string()).to_pylist())
    return [each if each is None else blob_text(_unescaped(each)) for each in values.to_pylist()]


def _unescaped(value: bytes) -> bytes:
    """Return the bytes of a binary partition value.

    Spark logs the bytes themselves, and deltalake an escape for each.
    """
    if _ESCAPED_BYTES.fullmatch(value):
        return value.decode("unicode_escape").encode("latin-1")
    return value


def _has_variant(type_: Any) -> bool:
    if isinstance(type_, str):
        return type_ == "variant"
    parts = [type_[key] for key in ("elementType", "keyType", "valueType") if key in type_]
    return any(map(_has_variant, [*parts, *(each["type"] for each in type_.get("fields", ()))]))


def _locator(mode: str, field: pa.Field) -> FieldLocator:
    """Return how a field is found in a file, under the table's column mapping `mode`."""
    known = field.metadata or {}
    if mode == "none":
        return FieldLocator(None, [field.name])
    name = known.get(b"delta.columnMapping.physicalName", field.name.encode()).decode()
    id_ = known.get(b"delta.columnMapping.id")
    return FieldLocator(int(id_) if id_ and mode == "id" else None, [name])
