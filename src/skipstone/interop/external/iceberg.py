"""Lists an Iceberg table, through PyIceberg. The statistics in its manifests are not used.

`state` and `listing` implement `Format` in listing.py. A state names one metadata file, and the
listing is that file's current snapshot.
"""

from __future__ import annotations

from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
from pyroaring import BitMap64

from skipstone.errors import NotSupportedError, OperationalError, require
from skipstone.interop.external.field_mapping import field_id
from skipstone.interop.external.iceberg_deletes import DATA, ListedFile, deleted_positions
from skipstone.interop.external.listing import (
    FieldLocator,
    Listing,
    UnknownStateError,
    blob_text,
    logged_file,
    plain_path,
    read_file,
)
from skipstone.store.backend.external_files import ExternalFiles, FileInfo

_ENDING = ".metadata.json"


def state(external_files: ExternalFiles, location: str) -> str:
    """Identify the metadata file at `location`, or the one that the folder's version hint names."""
    current = external_files.file_info(location) or _hinted(external_files, location)
    return f"{current.modified}:{current.changed} {current.path}"


def _hinted(external_files: ExternalFiles, location: str) -> FileInfo:
    """Return the metadata file that a table's version-hint.text names.

    File names alone prove nothing: a failed commit leaves a file, and newer ones may lie elsewhere.
    """
    folder = f"{location}/metadata"
    if external_files.file_info(hint_path := f"{folder}/version-hint.text") is None:
        if not external_files.list_names(folder):
            raise OperationalError(f'There is no metadata file of Iceberg at "{location}".')
        raise UnknownStateError(
            f'The Iceberg table at "{location}" has no version-hint.text, so only its catalog '
            "knows its current state. Give the catalog, as in CREATE OR REPLACE EXTERNAL TABLE e "
            "FROM 'namespace.table' FORMAT iceberg WITH (catalog = 'name'), or give one metadata "
            f"file, as in FROM '{folder}/<name>{_ENDING}'."
        )
    hint = read_file(external_files, hint_path).decode().strip()
    stems = [f"v{hint}", f"v{hint}.gz", hint] if hint.isdigit() else [hint.removesuffix(_ENDING)]
    for stem in stems:
        if found := external_files.file_info(f"{folder}/{stem}{_ENDING}"):
            return found
    raise OperationalError(
        f'"{hint_path}" names "{stems[0][:200]}{_ENDING}", which is missing. '
        "Give the table's catalog, or one metadata file."
    )


def listing(external_files: ExternalFiles, location: str, state: str) -> Listing:
    require("iceberg")
    from pyiceberg.io.pyarrow import schema_to_pyarrow
    from pyiceberg.schema import index_name_by_id
    from pyiceberg.serializers import FromInputFile

    from skipstone.interop.iceberg_io import IcebergFileIO

    io = IcebergFileIO(read := partial(read_file, external_files))
    metadata = FromInputFile.table_metadata(io.new_input(state.partition(" ")[2]))
    schema, specs, files = metadata.schema(), metadata.specs(), []
    for id_, name in index_name_by_id(schema).items():
        if schema.find_field(id_).initial_default is not None:
            raise NotSupportedError(f'Column "{name}" of "{location}" has an initial default.')
    listed = list(_live_files(metadata.current_snapshot(), io))
    deleted = deleted_positions(listed, read)
    for file in (each for each in listed if each.content == DATA):
        if file.format != "PARQUET":
            raise NotSupportedError(f'"{file.path}" is {file.format}, and not Parquet.')
        constants = dict(_constants(schema, specs[file.spec_id], file.partition))
        gone = deleted.get(file.path, BitMap64())
        files.append(logged_file(file.path, file.size, constants, gone))
    names = dict(_mapped(metadata.name_mapping() or ()))
    folders = filter(None, [metadata.location, metadata.properties.get("write.data.path")])
    paths = [plain_path(folder, is_encoded=False).rstrip("/") for folder in folders]
    # PyIceberg rounds a double to a float whenever it rewrites a manifest.
    overriding = frozenset(each.name for each in schema.fields if str(each.field_type) != "double")
    return Listing(files, schema_to_pyarrow(schema), partial(_locator, names), overriding, paths)


def _live_files(snapshot: Any, io: Any) -> Iterator[ListedFile]:
    """Yield a snapshot's data files and delete files, oldest first."""
    from pyiceberg import manifest as spec

    from skipstone.interop.iceberg_io import ExactAvroFile

    if snapshot is None:
        return
    # PyIceberg's own reader uses version 2's schema, which drops the place of a deletion vector.
    schema, names = spec.MANIFEST_ENTRY_SCHEMAS[3], [f.name for f in spec.DATA_FILE_TYPE[3].fields]
    types = {-1: spec.ManifestEntry, 2: spec.DataFile}  # by field id; -1 is the whole record
    for manifest in reversed(list(spec.read_manifest_list(io.new_input(snapshot.manifest_list)))):
        with ExactAvroFile(io.new_input(manifest.manifest_path), schema, types) as entries:
            live = [each for each in entries if each.status != spec.ManifestEntryStatus.DELETED]
        for entry in live:
            file = {name: entry.data_file[at] for at, name in enumerate(names)}
            number = entry.sequence_number
            yield ListedFile(
                plain_path(file["file_path"], is_encoded=False),
                file["content"],
                file["file_format"].upper(),
                file["file_size_in_bytes"],
                manifest.sequence_number if number is None else number,
                manifest.partition_spec_id,
                file["partition"],
                file["referenced_data_file"],
                file["content_offset"],
                file["content_size_in_bytes"],
            )


def _constants(schema: Any, spec: Any, values: Any) -> Iterator[tuple[str, str | None]]:
    """Yield the columns that a file's identity partitions fix, with their values as text."""
    columns = {column.field_id: column for column in schema.fields}
    for at, each in enumerate(spec.fields):
        if str(each.transform) == "identity" and (column := columns.get(each.source_id)):
            value = values[at]
            yield column.name, None if value is None else _text(each, column.field_type, value)


def _text(field: Any, type_: Any, value: Any) -> str:
    """Return a partition value as a text that DuckDB casts back to it."""
    if isinstance(value, bytes):
        return str(UUID(bytes=value)) if str(type_) == "uuid" else blob_text(value)
    if isinstance(value, Decimal):
        return f"{value:f}"
    if str(type_).endswith("_ns"):
        return f"{np.datetime64(value, 'ns')}{'Z' if 'tz' in str(type_) else ''}"
    return str(field.transform.to_human_string(type_, value))


def _mapped(fields: Any) -> Iterator[tuple[int, list[str]]]:
    """Yield each field id of a name mapping, with its names in files that have no ids."""
    for each in fields:
        yield each.field_id, each.names
        yield from _mapped(each.fields)


def _locator(names: dict[int, list[str]], field: pa.Field) -> FieldLocator:
    id_ = field_id(field)
    return FieldLocator(id_, names.get(id_ or 0, []))
