"""Iceberg's metadata files. They follow from the catalog, so a lost write of one is made good."""

from __future__ import annotations

import json
from collections.abc import Sequence

from skipstone.catalog import publications
from skipstone.model.publication import Json, Publication
from skipstone.table.lake import Lake

_ROOT = "iceberg"
_HINT = "version-hint.text"


def metadata_path(publication: Publication) -> str:
    return f"{_ROOT}/{publication.table_id}/metadata/v{publication.number}.metadata.json"


def expose(lake: Lake) -> None:
    """Each table's latest file lists just the snapshots that are kept. Expired files go."""
    store = lake.store
    with lake.catalog.database.writing() as connection:  # so that no older state is written last
        found = publications.read(connection)
        for table_id, kept in found.items():
            folder = f"{_ROOT}/{table_id}/metadata"
            metadata = _metadata(store.locate(f"{_ROOT}/{table_id}"), kept)
            store.replace(metadata_path(kept[-1]), json.dumps(metadata, indent=1).encode())
            store.replace(f"{folder}/{_HINT}", str(kept[-1].number).encode())
            wanted = {f"{folder}/{_HINT}", *map(metadata_path, kept)}
            for path in store.sizes(folder).keys() - wanted:
                store.discard(path)
        for table_id in set(store.names(_ROOT)) - found.keys():
            if len(table_id) == 32:
                store.delete(f"{_ROOT}/{table_id}")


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
