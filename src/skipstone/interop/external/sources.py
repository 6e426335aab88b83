"""Polls the sources of external tables, and checks the location of a new one.

A *source* is the Parquet folder, Delta table or Iceberg table that others write. A poll gets its
*state*, a text that changes whenever its rows do. Only if the catalog has another state are the
files listed, and compared with the catalog's to give a *diff*.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence

from skipstone.common.lru import LruCache
from skipstone.engine.engine import Engine
from skipstone.errors import NotSupportedError, OperationalError
from skipstone.interop import paths
from skipstone.interop.external import delta, iceberg, parquet_folder
from skipstone.interop.external.iceberg_catalogs import Catalogs
from skipstone.interop.external.listing import Format, plain_path, translate_errors
from skipstone.interop.external.source_diff import SourceDiff, find_diff, holds_lake
from skipstone.model.schema.definitions import ExternalLocation, Table
from skipstone.model.state.snapshot import Snapshot
from skipstone.store.backend.external_files import is_remote
from skipstone.table.duckdb_mounts import mount_s3
from skipstone.table.lake import Lake

FORMATS: Mapping[str, Format] = {"parquet": parquet_folder, "delta": delta, "iceberg": iceberg}
_KEPT_SNAPSHOTS = 8


class Sources:
    """One connection's access to the sources of external tables.

    It caches the latest diff of each table, so a source that has not changed again is not listed
    again.
    """

    def __init__(self, lake: Lake, engine: Engine) -> None:
        self._lake, self._engine = lake, engine
        self._diffs: dict[str, tuple[object, SourceDiff]] = {}
        self._seen = LruCache[tuple[SourceDiff, ...], tuple[Snapshot, Snapshot]](_KEPT_SNAPSHOTS)
        self._catalogs = Catalogs(lake.store.external_files)
        self._lock = threading.Lock()

    def locate(self, location: str, format: str | None, catalog: str | None) -> ExternalLocation:
        """Check the location of a new external table, and find its format."""
        if catalog is not None:
            return ExternalLocation(location, "iceberg", catalog=catalog)
        path, external_files = plain_path(location), self._lake.store.external_files
        path = path.rstrip("/") if is_remote(path) else os.path.abspath(os.path.expanduser(path))
        if not (location and paths.exists(external_files, path)):
            advice = " For a table in a catalog, add WITH (catalog = 'name')." * (
                format == "iceberg"
            )
            raise OperationalError(f'There is nothing at "{location}".{advice}')
        found = (
            "iceberg"
            if path.endswith(".metadata.json")
            else paths.table_format(external_files, path)
        )
        if found and format not in (None, found):
            raise NotSupportedError(f'"{location}" is a table of {found.capitalize()}.')
        if holds_lake(self._lake, paths.root_of(path)):
            raise NotSupportedError(f'"{location}" holds the lake itself. Name a folder beside it.')
        return ExternalLocation(path, format or found or "parquet")

    def diff(
        self, snapshot: Snapshot, table: Table, may_trust_times: bool = True
    ) -> SourceDiff | None:
        """Return how the source differs from the snapshot, or None if it does not."""
        assert table.external is not None
        location, source = table.external.location, FORMATS[table.external.format]
        external_files = self._lake.store.external_files
        with translate_errors(location, external_files):
            current = location
            if (catalog := table.external.catalog) is not None:
                named = self._catalogs.metadata_location(catalog, location)
                current = plain_path(named, is_encoded=False)
            state = source.state(external_files, current)
        if state == table.external.state:
            return None
        key = state, table, snapshot.state_of(table), may_trust_times
        with self._lock:
            if self._diffs.get(table.id, (None,))[0] != key:
                with translate_errors(location, external_files):
                    listing = source.listing(external_files, location, state)
                if any(is_remote(file.path) for file in listing.files):
                    mount_s3(self._engine, self._lake.storage)
                with self._engine.cursor() as cursor:
                    diff = find_diff(
                        self._lake, cursor, snapshot, table, listing, state, may_trust_times
                    )
                self._diffs[table.id] = key, diff
            return self._diffs[table.id][1]

    def with_diffs(self, snapshot: Snapshot, diffs: Sequence[SourceDiff]) -> Snapshot:
        """Return the snapshot with these diffs applied.

        A repeated call returns the same object while that is cached, since much else is cached by
        the identity of a snapshot's metadata.
        """
        base, seen = self._seen.get(key := tuple(diffs)) or (None, snapshot)
        if base is not snapshot:
            seen = snapshot
            for diff in diffs:
                seen = seen.after(diff.change(seen, is_stored=False), seen.version)
            self._seen.put(key, (snapshot, seen))
        return seen
