"""Writes the Iceberg metadata files through which other engines read a published table.

Each PUBLISH TABLE records a publication, one Iceberg snapshot, in the catalog. The files' contents
follow from the catalog alone, so the next call repairs a write that was lost.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from skipstone.catalog.db.connection import CatalogConnection
from skipstone.catalog.versions import publications
from skipstone.model.schema.iceberg_publication import Json, Publication
from skipstone.store.backend.base import ICEBERG
from skipstone.table.lake import Lake

_TABLE_ID = re.compile("[0-9a-f]{32}")
_HINT = "version-hint.text"


def metadata_path(publication: Publication) -> str:
    return f"{ICEBERG}/{publication.table_id}/metadata/v{publication.number}.metadata.json"


def write_metadata_files(lake: Lake) -> None:
    """Bring the metadata files of all published tables into line with the catalog.

    A table's latest file lists just the retained snapshots. The metadata files of expired snapshots
    are deleted, and so is the Iceberg folder of a table that is no longer published.
    """
    backend = lake.store.backend

    def write(connection: CatalogConnection) -> None:
        """Run under the catalog's write lock, so that an older state is never written last."""
        found = publications.read(connection)
        for table_id, retained in found.items():
            folder = f"{ICEBERG}/{table_id}/metadata"
            metadata = json.dumps(
                _metadata(backend.display_path(f"{ICEBERG}/{table_id}"), retained), indent=1
            )
            texts = {
                metadata_path(retained[-1]): metadata,
                f"{folder}/{_HINT}": str(retained[-1].number),
            }
            existing = backend.list_folders([folder])[folder].sizes
            for path, text in texts.items():
                if path not in existing or backend.get(path) != text.encode():
                    backend.put(path, len(text), [text.encode()])
            backend.delete_files(existing.keys() - {*texts, *map(metadata_path, retained)})
        unpublished = set(filter(_TABLE_ID.fullmatch, backend.list_names(ICEBERG))) - found.keys()
        backend.delete_folders(
            backend.list_folders([f"{ICEBERG}/{table_id}" for table_id in unpublished])
        )

    lake.catalog.database.write(write)


def _metadata(location: str, retained: Sequence[Publication]) -> Json:
    """Return Iceberg's table metadata for these publications, of which the last is current."""
    last, snapshots = retained[-1], [each.snapshot for each in retained]
    return {
        "format-version": 2,
        "table-uuid": last.uuid,
        "location": location,
        "last-sequence-number": last.number,
        "last-updated-ms": last.snapshot["timestamp-ms"],
        "last-column-id": last.last_column_id,
        "current-schema-id": last.schema["schema-id"],
        "schemas": list({each.schema["schema-id"]: each.schema for each in retained}.values()),
        "default-spec-id": last.spec["spec-id"],
        "partition-specs": list({each.spec["spec-id"]: each.spec for each in retained}.values()),
        "last-partition-id": last.last_partition_id,
        "default-sort-order-id": 0,
        "sort-orders": [{"order-id": 0, "fields": []}],
        # The files are the lake's, so no other engine may delete them.
        "properties": {"gc.enabled": "false"},
        "current-snapshot-id": last.snapshot["snapshot-id"],
        "refs": {"main": {"snapshot-id": last.snapshot["snapshot-id"], "type": "branch"}},
        "snapshots": snapshots,
        "snapshot-log": [
            {key: each[key] for key in ("snapshot-id", "timestamp-ms")} for each in snapshots
        ],
    }
