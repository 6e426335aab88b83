"""Writes one Iceberg snapshot of a table: its schema, partition spec and manifests.

files.py supplies the data files, and PyIceberg's writers encode the manifests. Each snapshot lists
all of the table's files, and marks which of them the last snapshot had too.
"""

from __future__ import annotations

import secrets
import time
import uuid
from collections.abc import Sequence
from typing import Any

from pyiceberg import manifest as mf
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.typedef import Record

from skipstone.engine.cursor import EngineCursor
from skipstone.interop import iceberg_io
from skipstone.interop.publishing import file_stats
from skipstone.interop.publishing.columns import IcebergColumn, published_columns
from skipstone.interop.publishing.files import DataFileExporter, ExportedFile
from skipstone.model.schema.definitions import Table
from skipstone.model.schema.iceberg_publication import Json, Publication
from skipstone.model.state.snapshot import TableData
from skipstone.plan.pruning.zone_pruning import select_blocks
from skipstone.sql.codegen.projection import Projection
from skipstone.table.lake import Lake
from skipstone.table.scan.scanner import Scanner

_VERSION = 2
_CODEC = "deflate"
_NO_PARTITION_ID = 999  # Iceberg numbers partition fields from 1000


class SnapshotWriter:
    """Writes one snapshot of a table, only to `folder`.

    `last` is the table's latest publication, if it has one.
    """

    def __init__(
        self, lake: Lake, cursor: EngineCursor, folder: str, last: Publication | None
    ) -> None:
        self._lake, self._cursor, self._folder, self._last = lake, cursor, folder, last
        self._io = iceberg_io.IcebergFileIO(lambda location: lake.store.read(self._own(location)))
        self._id = secrets.randbits(63)
        self._number = last.number + 1 if last else 1

    def write(self, table: Table, table_data: TableData) -> tuple[Publication, list[ExportedFile]]:
        """Write the snapshot, and return its record for the catalog with its data files."""
        lake, cursor, last = self._lake, self._cursor, self._last
        scanner, stored = Scanner(lake, cursor), Projection(table.columns, decoded=False)
        log = lake.memtables.slices(table, table_data.log)
        rows = scanner.scan(
            stored,
            table_data.deleted,
            select_blocks(table_data.own_cubes, None, lake.manifest),
            log,
        )
        columns, before = published_columns(cursor, table, rows), self._last_entries()
        exporter = DataFileExporter(lake, cursor, table, table_data, columns, self._folder)
        files = exporter.export(last.rewritten if last else {}, before)
        fields = file_stats.partition_fields(
            cursor, table, columns, (each.partition for each in files)
        )
        schema, spec = self._schema(columns), self._spec(fields)
        entries = [self._entry(each, columns, fields) for each in files]
        snapshot = self._snapshot(schema, spec, entries, before)
        for location, data in self._io.written.items():
            lake.store.write(self._own(location), data)
        partition_ids = [each["field-id"] for each in spec["fields"]]
        return Publication(
            table.id, self._number, snapshot["timestamp-ms"] * 1000, table.schema, table.name,
            last.uuid if last else str(uuid.uuid4()), schema, spec, snapshot,
            max(last.last_column_id if last else 0, *(each.last_id for each in columns)),
            max([last.last_partition_id if last else _NO_PARTITION_ID, *partition_ids]),
            exporter.rewritten,
        ), files  # fmt: skip

    def _own(self, location: str) -> str:
        """Return the path within the lake for a location that a manifest gives in full."""
        return location.removeprefix(self._lake.store.display_path(""))

    def _last_entries(self) -> dict[str, Any]:
        """Return the last snapshot's entries by path; none if the lake has moved."""
        listed = self._last.snapshot["manifest-list"] if self._last else ""
        if not listed.startswith(self._lake.store.display_path("")):
            return {}
        return {
            entry.data_file.file_path: entry
            for manifest in mf.read_manifest_list(self._io.new_input(listed))
            for entry in manifest.fetch_manifest_entry(self._io, discard_deleted=True)
        }

    def _schema(self, columns: Sequence[IcebergColumn]) -> Json:
        """Return the schema's JSON, with a new id only if its fields have changed."""
        fields, old = [each.field for each in columns], self._last and self._last.schema
        if old and old["fields"] == fields:
            return old
        return {"type": "struct", "schema-id": old["schema-id"] + 1 if old else 0, "fields": fields}

    def _spec(self, fields: Sequence[file_stats.IcebergPartitionField]) -> Json:
        """Return the partition spec's JSON. A field of the last spec keeps its id."""
        last, old = self._last, self._last.spec["fields"] if self._last else []
        ids = {(each["source-id"], each["transform"]): each["field-id"] for each in old}
        first = (last.last_partition_id if last else _NO_PARTITION_ID) + 1
        new = [
            {
                "source-id": each.source_id,
                "field-id": ids.get((each.source_id, each.transform), first + at),
                "name": each.name,
                "transform": each.transform,
            }
            for at, each in enumerate(fields)
        ]
        return {"spec-id": last.spec["spec-id"] + (new != old) if last else 0, "fields": new}

    def _entry(
        self,
        file: ExportedFile,
        columns: Sequence[IcebergColumn],
        fields: Sequence[file_stats.IcebergPartitionField],
    ) -> Any:
        bounds = list(file_stats.bounds(file.zone_map, columns)) if file.zone_map else []
        data_file = mf.DataFile.from_args(
            content=mf.DataFileContent.DATA,
            file_path=self._lake.store.display_path(file.path),
            file_format=mf.FileFormat.PARQUET,
            partition=Record(*(each.values[file.partition[each.position]] for each in fields)),
            record_count=file.rows,
            file_size_in_bytes=file.bytes,
            lower_bounds={id_: low for id_, low, _ in bounds},
            upper_bounds={id_: high for id_, _, high in bounds},
        )
        return mf.ManifestEntry.from_args(
            status=mf.ManifestEntryStatus.ADDED, snapshot_id=self._id, data_file=data_file
        )

    def _snapshot(
        self, schema: Json, spec: Json, entries: Sequence[Any], before: dict[str, Any]
    ) -> Json:
        """Write the manifests and their list, and return the snapshot's JSON.

        `before` has the last snapshot's entries, by path.
        """
        last, gone, added, manifests = self._last, dict(before), [], []
        if entries:
            with self._manifest("manifest", schema, spec) as writer:
                for entry in entries:
                    if old := gone.pop(entry.data_file.file_path, None):
                        old.data_file = entry.data_file  # which suits this spec
                        writer.existing(old)
                    else:
                        writer.add(entry)
                        added.append(entry.data_file.record_count)
            manifests.append(writer.to_manifest_file())
        if last and gone and last.spec == spec:  # an earlier spec expires with its snapshot
            with self._manifest("deleted", last.schema, last.spec) as writer:
                for entry in gone.values():
                    entry.data_file = _without_bounds(entry.data_file)
                    writer.delete(entry)
            manifests.append(writer.to_manifest_file())
        parent, listed = last.snapshot["snapshot-id"] if last else None, self._output("snapshot")
        with mf.write_manifest_list(
            _VERSION, listed, self._id, parent, self._number, _CODEC
        ) as out:
            out.add_manifests(manifests)
        counts = {
            "added-data-files": len(added),
            "added-records": sum(added),
            "deleted-data-files": len(gone),
            "total-data-files": len(entries),
            "total-records": sum(each.data_file.record_count for each in entries),
            "total-files-size": sum(each.data_file.file_size_in_bytes for each in entries),
            **{
                f"total-{each}": 0
                for each in ("delete-files", "position-deletes", "equality-deletes")
            },
        }
        operation = "overwrite" if gone or (last and not before and added) else "append"
        return {
            "snapshot-id": self._id,
            **({"parent-snapshot-id": parent} if last else {}),
            "sequence-number": self._number,
            "timestamp-ms": max(time.time_ns() // 1_000_000, last.time // 1000 if last else 0),
            "manifest-list": listed.location,
            "summary": {"operation": operation} | {name: str(n) for name, n in counts.items()},
            "schema-id": schema["schema-id"],
        }

    def _manifest(self, name: str, schema: Json, spec: Json) -> Any:
        parsed = PartitionSpec.model_validate(spec), Schema.model_validate(schema)
        return mf.write_manifest(_VERSION, *parsed, self._output(name), self._id, _CODEC)

    def _output(self, name: str) -> Any:
        return self._io.new_output(self._lake.store.display_path(f"{self._folder}/{name}.avro"))


def _without_bounds(data_file: Any) -> Any:
    """Return the record of a removed file without its bounds.

    They may be values of deleted rows, or of dropped columns.
    """
    kept = (
        "content",
        "file_path",
        "file_format",
        "partition",
        "record_count",
        "file_size_in_bytes",
    )
    return mf.DataFile.from_args(**{name: getattr(data_file, name) for name in kept})
