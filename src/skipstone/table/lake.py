"""An open lake: the catalog, the files and the caches of one account, which is one tenant.

`SharedLake` has what all connections to the account can share. `Lake` is one connection's handle on
a `SharedLake`, with that connection's restrictions, and is what the layers above are given.
"""

from __future__ import annotations

import zlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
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
from skipstone.plan.pruning.zone_pruning import LoadManifest, RowGroupSelection
from skipstone.store.backend.base import DATA, SPILL
from skipstone.store.backend.external_files import is_remote
from skipstone.store.config import ConnectOptions, StorageContext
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
from skipstone.table.format.manifest import entry_path, manifest_path, read_manifest

_MIN_CACHE_BYTES = 512 << 20
_MACHINE_MEMORY_DIVISOR = 10
_OWN_PREFIXES = (f"{DATA}/", SPILL)


def key_cache_bytes(options: ConnectOptions) -> int:
    """Return the size limit of the primary key cache. The row cache gets as much again.

    The first serves the lookups of upserts. The second has the deleted rows that materialized views
    subtract. The limit is 512 MiB or, with no `memory_limit`, a tenth of the machine's memory if
    that is more.
    """
    share = 0 if options.memory_limit else memory_bytes() // _MACHINE_MEMORY_DIVISOR
    return max(_MIN_CACHE_BYTES, share)


class SharedLake(LakeFiles):
    """One account's catalog, files and caches, which all its connections in a process can share.

    It holds nothing that belongs to one connection or to one DuckDB, and it restricts nobody.
    Statements get a `Lake` instead.

    Args:
        storage: Where the account's files are, and the options with which it was opened.
        root: The root encryption key. By default, the one that the options name, if any.
            Every account but the default one has a root key of its own.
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
        cache_bytes = key_cache_bytes(options)
        super().__init__(open_store(storage, self.catalog.database.keyring), cache_bytes)
        self.memtables = Memtables(self.read_wal_entry)
        self.summary_reader = SummaryReader(self.store)
        self.row_cache = RowCache(self.store, cache_bytes)
        # A manifest stays for as long as some snapshot holds its cube.
        self._manifests: WeakKeyDictionary[Cube, Manifest] = WeakKeyDictionary()

    def close(self) -> None:
        self.catalog.close()

    def manifest(self, cube: Cube) -> Manifest:
        """Return the cube's list of files and their statistics, loading it on first use."""
        manifest = self._manifests.get(cube)
        if manifest is None:
            manifest = self._manifests[cube] = self._load_manifest(cube)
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
        """Within this, report a file that was removed on purpose as a conflict, not as damage.

        A missing file raises CorruptionError. If the catalog no longer lists its folder, VACUUM or
        ROLLBACK has removed it, and the statement can simply be run again.
        """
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
        location = self.catalog.database.name if inline else self.store.display_path(path)
        try:
            with self.reading(cube.id):
                return read_manifest(inline or self.store.read(path))
        except (pa.ArrowException, OSError, StopIteration, KeyError) as error:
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
    """

    shared: SharedLake
    restrictions: Restrictions
    executor: Executor
    full_scans: WeakKeyDictionary[
        TableData, LruCache[Hashable, tuple[str, list[RegisteredData]]]
    ] = field(default_factory=WeakKeyDictionary, init=False)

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
        for selection in () if isinstance(error, ConflictError) else selections:
            for file in selection.files():
                display_path = self.store.display_path(file.path)
                is_named = display_path in text or self.store.url(file) in text
                if is_named or not (is_remote(display_path) or isinstance(error, CorruptionError)):
                    with self.reading(selection.cube.id):
                        self.store.verify(file, content=is_named)
        raise error
