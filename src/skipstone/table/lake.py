"""A lake: its files and its catalog, opened together."""

from __future__ import annotations

import zlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn
from weakref import WeakKeyDictionary

import pyarrow as pa

from skipstone.catalog.catalog import Catalog
from skipstone.catalog.tables import FORMAT_VERSION
from skipstone.engine.link import Loan
from skipstone.errors import (
    AccessError,
    ConflictError,
    CorruptionError,
    Error,
    NotSupportedError,
    OperationalError,
)
from skipstone.model.cube import Cube, DataFile, Manifest
from skipstone.model.log import Entry
from skipstone.model.snapshot import Contents
from skipstone.plan.pruning import Selection
from skipstone.store.local import CATALOG_FILE, Identity, LocalStore, data_folder
from skipstone.table.key_index import KeyIndex
from skipstone.table.manifest_format import read_manifest
from skipstone.table.memtable import Memtables
from skipstone.table.sieve import Sieve
from skipstone.table.summaries import Summaries


def entry_path(folder_id: str) -> str:
    return f"{data_folder(folder_id)}/log.arrows"


def manifest_path(cube_id: str) -> str:
    return f"{data_folder(cube_id)}/manifest.arrows"


class Lake:
    def __init__(self, root: Path, read_only: bool) -> None:
        self.store = LocalStore(root)
        self.read_only = read_only
        self.catalog = self._open_catalog()
        self.memtables = Memtables(self.read_entry)
        self.key_index = KeyIndex(self.store)
        self.sieve = Sieve(self.store, self.key_index)
        self.summaries = Summaries(self.store)
        self.full_scans: WeakKeyDictionary[Contents, dict[Hashable, tuple[str, list[Loan]]]]
        self.full_scans = WeakKeyDictionary()
        # A manifest stays for as long as some snapshot holds its cube.
        self._manifests: WeakKeyDictionary[Cube, Manifest] = WeakKeyDictionary()

    def check_writable(self) -> None:
        if self.read_only:
            raise AccessError("This connection is read-only.")

    def manifest(self, cube: Cube) -> Manifest:
        manifest = self._manifests.get(cube)
        if manifest is None:
            manifest = self._manifests[cube] = self._load_manifest(cube)
        return manifest

    def files(self, cube: Cube) -> Sequence[DataFile]:
        return self.manifest(cube).files if cube.files else ()

    def read_entry(self, entry: Entry) -> pa.Table:
        body, place = entry.body or b"", "The catalog's log entry"
        if entry.folder_id:
            with self.reading(entry.folder_id):
                body = self.store.read(path := entry_path(entry.folder_id))
            place = f'The log entry "{self.store.locate(path)}"'
        if zlib.crc32(body) != entry.checksum:
            raise CorruptionError(f"{place} for row {entry.first_row} is damaged.")
        return pa.ipc.open_stream(body).read_all().combine_chunks()

    def blame(self, error: Error, selections: Iterable[Selection]) -> NoReturn:
        """Raise an error that came from reading these files or, if one is gone or damaged, that."""
        if not isinstance(error, CorruptionError | ConflictError):
            for selection in selections:
                for file in selection.files():
                    is_named = self.store.locate(file.path) in str(error)
                    with self.reading(selection.cube.id):
                        self.store.verify(file, content=is_named)
        raise error

    @contextmanager
    def reading(self, folder_id: str) -> Iterator[None]:
        """A missing file is no damage if the catalog has given its folder up."""
        try:
            yield
        except CorruptionError:
            if not self.catalog.folder(folder_id)[0]:
                raise ConflictError(
                    "The version that was being read is gone: VACUUM or ROLLBACK has removed "
                    "its files. Try again."
                ) from None
            raise

    def _load_manifest(self, cube: Cube) -> Manifest:
        inline = cube.manifest or self.catalog.folder(cube.id)[1]
        path = CATALOG_FILE if inline else manifest_path(cube.id)
        try:
            with self.reading(cube.id):
                return read_manifest(inline or self.store.read(path))
        except (pa.ArrowException, OSError, StopIteration, KeyError) as error:
            raise CorruptionError(
                f'The manifest of cube {cube.id} in "{self.store.locate(path)}" is damaged.'
            ) from error

    def _open_catalog(self) -> Catalog:
        root = self.store.root
        identity = self.store.identity()
        if identity is None and self.read_only:
            raise OperationalError(f'There is no lake at "{root}".')
        if identity is None:
            self.store.create_root()
        else:
            self._check_format(identity)
            if not (root / CATALOG_FILE).exists():
                raise CorruptionError(f'The catalog "{root / CATALOG_FILE}" is missing.')

        catalog = Catalog(root / CATALOG_FILE, self.read_only)
        try:
            # The marker comes last, so a creation that was cut short is simply done again.
            recorded = catalog.create() if identity is None else catalog.identity()
            self._check_format(recorded)
            if identity is None:
                self.store.write_identity(recorded)
            elif identity.uuid != recorded.uuid:
                raise CorruptionError(f'The catalog "{root / CATALOG_FILE}" is another lake\'s.')
        except BaseException:
            catalog.close()
            raise
        return catalog

    def _check_format(self, identity: Identity) -> None:
        if identity.format_version > FORMAT_VERSION:
            raise NotSupportedError(
                f'The lake "{self.store.root}" has format version {identity.format_version}, and '
                f"this Skipstone reads up to version {FORMAT_VERSION}. Upgrade Skipstone."
            )
