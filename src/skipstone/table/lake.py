"""An open lake: the catalog, the files and the caches of one account, which is one tenant.

`SharedLake` has what all connections to the account can share. `Lake` is one connection's handle on
a `SharedLake`, with that connection's restrictions, and is what the layers above are given.
"""

from __future__ import annotations

import sys
import zlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import WeakKeyDictionary

import pyarrow as pa

from skipstone.catalog.admin.accounts import DEFAULT, Account
from skipstone.catalog.catalog import Catalog
from skipstone.catalog.db.bootstrap import open_database
from skipstone.common.lru import LruCache
from skipstone.common.memory_cache import CacheSection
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
from skipstone.plan.access_path import Damage
from skipstone.plan.pruning.zone_pruning import LoadManifest, RowGroupSelection
from skipstone.store.backend.base import DATA, SPILL
from skipstone.store.backend.external_files import is_remote
from skipstone.store.background import BackgroundThread
from skipstone.store.config import StorageContext
from skipstone.store.crypto.root_keys import RootKey, root_key
from skipstone.store.store import Store
from skipstone.table.caches.delete_positions import DeletePositions
from skipstone.table.caches.memtable import Memtables
from skipstone.table.caches.primary_key_cache import PrimaryKeyCache
from skipstone.table.caches.row_cache import RowCache
from skipstone.table.caches.summary_files import SummaryReader
from skipstone.table.duckdb_mounts import open_store
from skipstone.table.executor import Executor
from skipstone.table.file_context import FileContext, LakeFiles
from skipstone.table.file_reads import FileRead
from skipstone.table.format.manifest import entry_path, manifest_path, read_manifest
from skipstone.table.scan_cache.cache import ScanCache
from skipstone.table.scan_cache.demand import Demand

if TYPE_CHECKING:
    from skipstone.table.direct.block_cache import BlockCache

_OWN_PREFIXES = (f"{DATA}/", SPILL)
_LOOKUPS_BEFORE_IMPORTS = 20


class DamagedFolderError(CorruptionError):
    """A file or the manifest of one folder, such as a cube's, is missing or damaged."""

    folder_id = ""


class SharedLake(LakeFiles):
    """One account's catalog, files and caches, which all its connections in a process can share.

    It holds nothing that belongs to one connection or to one DuckDB, and it restricts nobody.
    Statements get a `Lake` instead.

    Args:
        storage: Where the account's files are, and the options with which it was opened.
        root: The root encryption key. By default, the one that the options name, if any.
            Every account but the default one has a root key of its own.

    Attributes:
        damage: The folders that have been found damaged, as `Damage`. Queries avoid them.
    """

    def __init__(
        self, storage: StorageContext, account: Account = DEFAULT, root: RootKey | None = None
    ) -> None:
        options = storage.options
        if root is None and options.key is not None:
            root = root_key(options.key, storage.external_files.settings)
        self.storage = storage
        self.account = account
        self.catalog = Catalog(
            open_database(storage.backend, options.catalog, root, options.read_only)
        )
        cache_bytes = storage.memory.cache_bytes
        super().__init__(open_store(storage, self.catalog.database.keyring), cache_bytes)
        self.memtables = Memtables(self.read_wal_entry, self.caches)
        self.summary_reader = SummaryReader(self.store, self.caches)
        self.row_cache = RowCache(self.store, self.caches)
        self.small_tables: CacheSection[Any] = self.caches.section("small tables")
        is_plain = self.catalog.database.keyring is None
        self.scan_cache = ScanCache(storage.cache_quota, storage.backend, self.caches, is_plain)
        self.cache_demand, self.cache_thread = Demand(), BackgroundThread("skipstone-cache")
        self.damage: dict[str, int] = {}
        self._findings, self._lookups = count(1), count(1)
        self._manifests: CacheSection[Manifest] = self.caches.section("manifests")

    def expects_lookups(self) -> bool:
        """Count a lookup that could be direct. Return whether that is worth importing its code."""
        return next(self._lookups) >= _LOOKUPS_BEFORE_IMPORTS or "pyarrow.compute" in sys.modules

    @cached_property
    def block_cache(self) -> BlockCache:
        from skipstone.table.direct.block_cache import BlockCache  # Parquet is slow to import

        return BlockCache(self.store, self.caches)

    def close(self) -> None:
        self.cache_thread.close()
        self.caches.close()
        self.catalog.close()

    def forget_what_was_read(self) -> None:
        """Drop the cached entries and the known damage, so that all is read from storage again."""
        self.caches.clear()
        self.damage.clear()

    def manifest(self, cube: Cube) -> Manifest:
        """Return the cube's list of files and their statistics, loading it on first use."""
        if (manifest := self._manifests.get(cube.id)) is None:
            self._manifests.put(cube.id, manifest := self._load_manifest(cube))
        return manifest

    def read_wal_entry(self, entry: WalEntry) -> pa.Table:
        """Return the rows of a write-ahead log entry, after checking its checksum.

        A small entry is stored in the catalog itself, and a larger one in a file.
        """
        body, location = entry.body or b"", "The catalog's log entry"
        if entry.folder_id:
            with self.reading(entry.folder_id):
                body = self.store.read(path := entry_path(entry.folder_id), entry.size)
            location = f'The log entry "{self.store.display_path(path)}"'
        if zlib.crc32(body) != entry.checksum:
            raise CorruptionError(f"{location} for row {entry.first_row} is damaged.")
        return pa.ipc.open_stream(body).read_all().combine_chunks()

    @contextmanager
    def reading(self, folder_id: str) -> Iterator[None]:
        """Within this, a CorruptionError is noted as damage of the folder.

        But if the catalog no longer lists the folder, VACUUM or ROLLBACK has removed its files on
        purpose. That is a conflict, and the statement can simply be run again.
        """
        try:
            yield
        except CorruptionError as error:
            if not self.catalog.has_folder(folder_id):
                raise ConflictError(
                    "The version that was being read is gone: VACUUM or ROLLBACK has removed "
                    "its files. Try again."
                ) from None
            self.damage[folder_id] = next(self._findings)
            found = DamagedFolderError(str(error))
            found.folder_id = folder_id
            raise found from None

    def _load_manifest(self, cube: Cube) -> Manifest:
        with self.reading(cube.id):
            inline, path = cube.manifest or self.catalog.manifest(cube.id), manifest_path(cube.id)
            try:
                return read_manifest(inline or self.store.read(path))
            except (pa.ArrowException, OSError, StopIteration, KeyError, ValueError) as error:
                location = self.catalog.database.name if inline else self.store.display_path(path)
                raise CorruptionError(
                    f'The manifest of cube {cube.id} in "{location}" is damaged.'
                ) from error


@dataclass(frozen=True, kw_only=True)
class Restrictions:
    """What one connection may not do or see. No field has a default, so none can be forgotten.

    Attributes:
        user_id: The remote user whose privileges apply, and whose DuckDB is sandboxed. None for
            the lake's owner, who could read the files anyway.
        read_only: Whether statements that write are refused.
        hides_location: Whether results must not reveal where the lake's files are.
    """

    user_id: str | None
    read_only: bool
    hides_location: bool

    @staticmethod
    def for_owner(*, read_only: bool) -> Restrictions:
        return Restrictions(user_id=None, read_only=read_only, hides_location=False)

    @staticmethod
    def for_remote_user(user_id: str, *, read_only: bool) -> Restrictions:
        return Restrictions(user_id=user_id, read_only=read_only, hides_location=True)


@dataclass(frozen=True, eq=False)
class Lake(FileContext):
    """One connection's handle on a lake: the shared part, and what is the connection's own.

    It never changes, so a connection is restricted from its first statement to its last.

    Attributes:
        executor: Decides whether large work runs in this process or on a warehouse.
        full_scans: The SQL of recent scans of whole tables, by table version. That SQL names data
            which is registered with this connection's DuckDB, so it cannot be shared.
        small_tables: The rows of small tables that this connection's DuckDB holds. The keys are
            entries of the shared cache, so evicting an entry frees its rows.
    """

    shared: SharedLake
    restrictions: Restrictions
    executor: Executor
    full_scans: WeakKeyDictionary[
        TableData, LruCache[Hashable, tuple[str, list[RegisteredData], list[FileRead]]]
    ] = field(default_factory=WeakKeyDictionary, init=False)
    small_tables: WeakKeyDictionary[object, RegisteredData] = field(
        default_factory=WeakKeyDictionary, init=False
    )

    @property
    def read_only(self) -> bool:
        return self.restrictions.read_only

    @property
    def hides_location(self) -> bool:
        return self.restrictions.hides_location

    @property
    def account(self) -> Account:
        return self.shared.account

    @property
    def catalog(self) -> Catalog:
        return self.shared.catalog

    @property
    def storage(self) -> StorageContext:
        return self.shared.storage

    @property
    def store(self) -> Store:
        return self.shared.store

    @property
    def primary_key_cache(self) -> PrimaryKeyCache:
        return self.shared.primary_key_cache

    @property
    def delete_positions(self) -> DeletePositions:
        return self.shared.delete_positions

    @property
    def damage(self) -> Damage:
        return self.shared.damage

    @property
    def memtables(self) -> Memtables:
        return self.shared.memtables

    @property
    def summary_reader(self) -> SummaryReader:
        return self.shared.summary_reader

    @property
    def row_cache(self) -> RowCache:
        return self.shared.row_cache

    @property
    def manifest(self) -> LoadManifest:
        return self.shared.manifest

    def read_wal_entry(self, entry: WalEntry) -> pa.Table:
        return self.shared.read_wal_entry(entry)

    def reading(self, folder_id: str) -> AbstractContextManager[None]:
        return self.shared.reading(folder_id)

    def files(self, cube: Cube) -> Sequence[DataFile]:
        return self.manifest(cube).files if cube.files else ()

    def display_path(self, path: str) -> str:
        """Return a file's path as this connection's user may see it.

        A remote user must not learn where the lake is. Such a user sees the lake's own files
        relative to its root, and only the names of external files.
        """
        if self.hides_location:
            return path if path.startswith(_OWN_PREFIXES) else path.rpartition("/")[2]
        return self.store.display_path(path)

    def check_writable(self) -> None:
        if self.read_only:
            raise AccessError("This connection is read-only.")

    def diagnose(self, error: Error, selections: Iterable[RowGroupSelection]) -> NoReturn:
        """Raise the real cause of an error that came from reading these row groups.

        If one of their files is missing or damaged, raise an error that says so. Otherwise raise
        `error` itself. Only the files that the error names have their contents verified.
        """
        text = str(error)
        for selection in (
            () if isinstance(error, ConflictError | DamagedFolderError) else selections
        ):
            for file in selection.files():
                display_path = self.store.display_path(file.path)
                is_named = display_path in text or self.store.url(file) in text
                if is_named or not (is_remote(display_path) or isinstance(error, CorruptionError)):
                    with self.reading(selection.cube.id):
                        self.store.verify(file, content=is_named)
        raise error
