"""An Iceberg table, through pyiceberg. The statistics in its manifests are not used."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from skipstone.errors import NotSupportedError, OperationalError
from skipstone.interop.external.fields import field_id
from skipstone.interop.external.listing import Key, Listing, SourceFile, local_path
from skipstone.interop.extras import require

_METADATA = re.compile(r"v?([0-9]+)(-[0-9a-f-]+)?(\.gz)?\.metadata\.json")


def state(location: str) -> str:
    """A folder's latest metadata file is the one with the highest number."""
    path = location
    if not os.path.isfile(location):
        folder = os.path.join(location, "metadata")
        matches = filter(None, map(_METADATA.fullmatch, os.listdir(folder)))
        found = sorted((int(match[1]), match[0]) for match in matches)
        if not found:
            raise OperationalError(f'"{folder}" has no metadata file of Iceberg.')
        if len(found) > 1 and found[-1][0] == found[-2][0]:
            raise OperationalError(
                f'Only the catalog of "{location}" knows whether {found[-2][1]} or {found[-1][1]} '
                "is current. Remove the other, or give that file as the location."
            )
        path = os.path.join(folder, found[-1][1])
    return f"{os.stat(path).st_mtime_ns} {path}"


def listing(location: str, state: str) -> Listing:
    require("iceberg")
    from pyiceberg.io.pyarrow import PyArrowFileIO, schema_to_pyarrow
    from pyiceberg.serializers import FromInputFile

    io = PyArrowFileIO()
    metadata = FromInputFile.table_metadata(io.new_input(state.partition(" ")[2]))
    schema, specs, files = metadata.schema(), metadata.specs(), []
    for id_, name in schema._lazy_id_to_name.items():
        if schema.find_field(id_).initial_default is not None:
            raise NotSupportedError(f'Column "{name}" of "{location}" has an initial default.')
    for file in _data_files(location, metadata.current_snapshot(), io):
        path = local_path(file.file_path, is_encoded=False)
        if file.file_format != "PARQUET":
            raise NotSupportedError(f'"{path}" is {file.file_format.name}, and not Parquet.')
        constants = dict(_constants(schema, specs[file.spec_id], file.partition))
        files.append(SourceFile(path, os.stat(path), constants))
    names = dict(_mapped(metadata.name_mapping() or ()))
    return Listing(files, schema_to_pyarrow(schema), partial(_key, names))


def _data_files(location: str, snapshot: Any, io: Any) -> Iterator[Any]:
    """Oldest first. No path is opened unless it is local."""
    if snapshot is None:
        return
    local_path(snapshot.manifest_list)
    for manifest in reversed(snapshot.manifests(io)):
        local_path(manifest.manifest_path)
        for entry in manifest.fetch_manifest_entry(io, discard_deleted=True):
            if entry.data_file.content.name != "DATA":
                raise NotSupportedError(
                    f'The Iceberg table "{location}" has delete files, such as '
                    f'"{entry.data_file.file_path}". Have its writer rewrite its data files.'
                )
            yield entry.data_file


def _constants(schema: Any, spec: Any, values: Any) -> Iterator[tuple[str, str | None]]:
    """Files that were moved in from Hive lack their partition's columns."""
    columns = {column.field_id: column for column in schema.fields}
    for at, each in enumerate(spec.fields):
        if str(each.transform) == "identity" and (column := columns.get(each.source_id)):
            value = values[at]
            text = each.transform.to_human_string(column.field_type, value)
            yield column.name, None if value is None else text


def _mapped(fields: Any) -> Iterator[tuple[int, list[str]]]:
    for each in fields:
        yield each.field_id, each.names
        yield from _mapped(each.fields)


def _key(names: dict[int, list[str]], field: pa.Field) -> Key:
    id_ = field_id(field)
    return Key(id_, names.get(id_ or 0, []))
