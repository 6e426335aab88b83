"""Iceberg's metadata files. They follow from the catalog, so a lost write of one is made good."""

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


def expose(lake: Lake) -> None:
    """Each table's latest file lists just the snapshots that are kept. Expired files go."""
    place = lake.store.place

    def write(connection: CatalogConnection) -> None:
        """Under the lock, so that no older state is written last."""
        found = publications.read(connection)
        for table_id, kept in found.items():
            folder = f"{ICEBERG}/{table_id}/metadata"
            metadata = json.dumps(_metadata(place.show(f"{ICEBERG}/{table_id}"), kept), indent=1)
            texts = {metadata_path(kept[-1]): metadata, f"{folder}/{_HINT}": str(kept[-1].number)}
            there = place.folders([folder])[folder].sizes
            for path, text in texts.items():
                if path not in there or place.get(path) != text.encode():
                    place.put(path, len(text), [text.encode()])
            place.delete_files(there.keys() - {*texts, *map(metadata_path, kept)})
        unpublished = set(filter(_TABLE_ID.fullmatch, place.names(ICEBERG))) - found.keys()
        place.delete(place.folders([f"{ICEBERG}/{table_id}" for table_id in unpublished]))

    lake.catalog.database.write(write)


def _metadata(location: str, kept: Sequence[Publication]) -> Json:
    last, snapshots = kept[-1], [each.snapshot for each in kept]
    return {
        "format-version": 2,
        "table-uuid": last.uuid,
        "location": location,
        "last-sequence-number": last.number,
        "last-updated-ms": last.snapshot["timestamp-ms"],
        "last-column-id": last.last_column_id,
        "current-schema-id": last.schema["schema-id"],
        "schemas": list({each.schema["schema-id"]: each.schema for each in kept}.values()),
        "default-spec-id": last.spec["spec-id"],
        "partition-specs": list({each.spec["spec-id"]: each.spec for each in kept}.values()),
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
