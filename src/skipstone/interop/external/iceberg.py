"""An Iceberg table, through pyiceberg. The statistics in its manifests are not used."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from skipstone.errors import NotSupportedError, OperationalError, require
from skipstone.interop.external.fields import field_id
from skipstone.interop.external.listing import Key, Listing, SourceFile, plain_path, unchanging
from skipstone.store.outside import Entry, Outside, is_remote

_METADATA = re.compile(r"/v?([0-9]+)(-[0-9a-f-]+)?(\.gz)?\.metadata\.json$")


def state(outside: Outside, location: str) -> str:
    """A folder's latest metadata file is the one with the highest number."""
    latest = outside.file(location) if location.endswith(".json") else _latest(outside, location)
    if latest is None:
        raise OperationalError(f'There is no metadata file of Iceberg at "{location}".')
    return f"{latest.modified} {latest.path}"


def _latest(outside: Outside, location: str) -> Entry | None:
    entries = outside.walk(f"{location}/metadata", lambda *_: False)
    matches = ((_METADATA.search(each.path), each) for each in entries)
    found = sorted((int(match[1]), each.modified, each) for match, each in matches if match)
    if len({number for number, *_ in found}) < len(found):
        # A commit has failed, or the table was dropped and made anew.
        tick = 10**9 if is_remote(location) else 1
        newest = max(found, key=lambda each: (each[1] // tick, each[0]))
        rival = newest if newest is not found[-1] else found[-2]
        if rival is newest or rival[0] == newest[0]:
            raise OperationalError(
                f'Only its catalog knows whether "{rival[2].path}" or "{found[-1][2].path}" '
                "is current. Remove the files that are not, or give that file as the location."
            )
    return found[-1][2] if found else None


def listing(outside: Outside, location: str, state: str) -> Listing:
    require("iceberg")
    from pyiceberg.io.pyarrow import schema_to_pyarrow
    from pyiceberg.serializers import FromInputFile

    from skipstone.interop.iceberg_io import Files

    io = Files(partial(_read, outside))
    metadata = FromInputFile.table_metadata(io.new_input(state.partition(" ")[2]))
    schema, specs, files = metadata.schema(), metadata.specs(), []
    for id_, name in schema._lazy_id_to_name.items():
        if schema.find_field(id_).initial_default is not None:
            raise NotSupportedError(f'Column "{name}" of "{location}" has an initial default.')
    for file in _data_files(location, metadata.current_snapshot(), io):
        path = plain_path(file.file_path, is_encoded=False)
        if file.file_format != "PARQUET":
            raise NotSupportedError(f'"{path}" is {file.file_format.name}, and not Parquet.')
        constants = dict(_constants(schema, specs[file.spec_id], file.partition))
        files.append(SourceFile(unchanging(path, file.file_size_in_bytes), constants))
    names = dict(_mapped(metadata.name_mapping() or ()))
    return Listing(files, schema_to_pyarrow(schema), partial(_key, names))


def _read(outside: Outside, location: str) -> bytes:
    if (entry := outside.file(plain_path(location, is_encoded=False))) is None:
        raise OperationalError(f'The file "{location}" of an Iceberg table is missing.')
    with outside.reader(entry) as file:
        return file.read()


def _data_files(location: str, snapshot: Any, io: Any) -> Iterator[Any]:
    """Oldest first."""
    if snapshot is None:
        return
    for manifest in reversed(snapshot.manifests(io)):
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
