"""A lake: its files and its catalog, opened together."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn
from weakref import WeakKeyDictionary

import pyarrow as pa

from skipstone.catalog.catalog import Catalog
from skipstone.catalog.tables import FORMAT_VERSION
from skipstone.errors import (
    AccessError,
    CorruptionError,
    Error,
    NotSupportedError,
    OperationalError,
)
from skipstone.model.cube import Cube, Manifest
from skipstone.plan.pruning import Selection
from skipstone.store.local import CATALOG_FILE, DATA, Identity, LocalStore
from skipstone.table.manifest_format import read_manifest


def cube_folder(cube_id: str) -> str:
    return f"{DATA}/{cube_id}"


def manifest_path(cube_id: str) -> str:
    return f"{cube_folder(cube_id)}/manifest.arrows"


class Lake:
    def __init__(self, root: Path, read_only: bool) -> None:
        self.store = LocalStore(root)
        self.read_only = read_only
        self.catalog = self._open_catalog()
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

    def blame(self, error: Error, selections: Iterable[Selection]) -> NoReturn:
        """Raise an error that came from reading these files or, if one is damaged, that."""
        if not isinstance(error, CorruptionError):
            files = [file for selection in selections for file in selection.files()]
            self.store.verify(files)
            for path in (self.store.locate(file.path) for file in files):
                if path in str(error):
                    raise CorruptionError(f'The data file "{path}" is damaged: {error}') from None
        raise error

    def _load_manifest(self, cube: Cube) -> Manifest:
        inline = self.catalog.manifest(cube.id)
        path = CATALOG_FILE if inline else manifest_path(cube.id)
        try:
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
