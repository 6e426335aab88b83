"""A lake: its files and its catalog, opened together."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn
from weakref import WeakKeyDictionary

import pyarrow as pa

from skipstone.catalog.admin.accounts import DEFAULT, Account
from skipstone.catalog.catalog import Catalog
from skipstone.catalog.db.bootstrap import open_database
from skipstone.common.lru import LruCache
from skipstone.common.system import memory_bytes
from skipstone.engine.cursor import RegisteredData
from skipstone.errors import (
    AccessError,
    ConflictError,
    CorruptionError,
    Error,
)
from skipstone.model.state.cube import Cube, DataFile, Manifest
from skipstone.model.state.snapshot import TableData
from skipstone.model.state.wal import WalEntry
from skipstone.plan.pruning.zone_pruning import RowGroupSelection
from skipstone.store.backend.base import DATA, SPILL
from skipstone.store.backend.external_files import is_remote
from skipstone.store.config import ConnectOptions, StorageContext
from skipstone.store.crypto.root_keys import RootKey, root_key
from skipstone.table.caches.memtable import Memtables
from skipstone.table.caches.row_cache import RowIndex
from skipstone.table.caches.summary_files import Summaries
from skipstone.table.duckdb_mounts import open_store
from skipstone.table.executor import Executor
from skipstone.table.file_context import FileContext
from skipstone.table.format.manifest import entry_path, manifest_path, read_manifest

_MIN_HELD_BYTES = 512 << 20
_MACHINE_SHARES = 10
_OWN_PREFIXES = (f"{DATA}/", SPILL)


def held_bytes(settings: ConnectOptions) -> int:
    """For the keys that upserts look up, and as many for the rows that views subtract."""
    share = 0 if settings.memory_limit else memory_bytes() // _MACHINE_SHARES
    return max(_MIN_HELD_BYTES, share)


class Lake(FileContext):
    """One account's part of it: another than the default `account` has a `root` of its own."""

    def __init__(
        self, storage: StorageContext, account: Account = DEFAULT, root: RootKey | None = None
    ) -> None:
        settings = storage.settings
        if root is None and settings.key is not None:
            root = root_key(settings.key, storage.external_files.settings)
        self.read_only = settings.read_only
        self.storage = storage
        self.account = account
        self.hides_place = self._is_shared = False
        self.catalog = Catalog(open_database(storage.place, settings.catalog, root, self.read_only))
        held = held_bytes(settings)
        super().__init__(open_store(storage, self.catalog.database.keyring), held)
        self.executor = Executor()
        self.memtables = Memtables(self.read_entry)
        self.summaries = Summaries(self.store)
        self.row_index = RowIndex(self.store, held)
        self.full_scans: WeakKeyDictionary[
            TableData, LruCache[Hashable, tuple[str, list[RegisteredData]]]
        ]
        self.full_scans = WeakKeyDictionary()
        # A manifest stays for as long as some snapshot holds its cube.
        self._manifests: WeakKeyDictionary[Cube, Manifest] = WeakKeyDictionary()

    def shared(self) -> Lake:
        """For another connection of this process. What belongs to one DuckDB is not shared."""
        other = copy.copy(self)
        other.executor, other.full_scans = Executor(), WeakKeyDictionary()
        other._is_shared = True
        return other

    def close(self) -> None:
        self.executor = Executor()  # which refers to it, and to an engine
        self.release()

    def release(self) -> None:
        """Close the catalog's connections, unless they are another's."""
        if not self._is_shared:
            self.catalog.close()

    def shown(self, path: str) -> str:
        """For a user. Where a lake lies is the server's own affair."""
        if self.hides_place:
            return path if path.startswith(_OWN_PREFIXES) else path.rpartition("/")[2]
        return self.store.show(path)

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

    def read_entry(self, entry: WalEntry) -> pa.Table:
        body, place = entry.body or b"", "The catalog's log entry"
        if entry.folder_id:
            with self.reading(entry.folder_id):
                body = self.store.read(path := entry_path(entry.folder_id), entry.size)
            place = f'The log entry "{self.store.show(path)}"'
        if zlib.crc32(body) != entry.checksum:
            raise CorruptionError(f"{place} for row {entry.first_row} is damaged.")
        return pa.ipc.open_stream(body).read_all().combine_chunks()

    def blame(self, error: Error, selections: Iterable[RowGroupSelection]) -> NoReturn:
        """Raise an error that came from reading these files or, if one is gone or damaged, that."""
        text = str(error)
        for selection in () if isinstance(error, ConflictError) else selections:
            for file in selection.files():
                shown = self.store.show(file.path)
                is_named = shown in text or self.store.url(file) in text
                if is_named or not (is_remote(shown) or isinstance(error, CorruptionError)):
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
        path = manifest_path(cube.id)
        place = self.catalog.database.name if inline else self.store.show(path)
        try:
            with self.reading(cube.id):
                return read_manifest(inline or self.store.read(path))
        except (pa.ArrowException, OSError, StopIteration, KeyError) as error:
            raise CorruptionError(
                f'The manifest of cube {cube.id} in "{place}" is damaged.'
            ) from error
