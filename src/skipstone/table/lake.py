"""A lake: its files and its catalog, opened together."""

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
from skipstone.table.caches.primary_key_cache import KeyIndex
from skipstone.table.caches.row_cache import RowIndex
from skipstone.table.caches.summary_files import Summaries
from skipstone.table.duckdb_mounts import open_store
from skipstone.table.executor import Executor
from skipstone.table.file_context import FileContext, LakeFiles
from skipstone.table.format.manifest import entry_path, manifest_path, read_manifest

_MIN_HELD_BYTES = 512 << 20
_MACHINE_SHARES = 10
_OWN_PREFIXES = (f"{DATA}/", SPILL)


def held_bytes(settings: ConnectOptions) -> int:
    """For the keys that upserts look up, and as many for the rows that views subtract."""
    share = 0 if settings.memory_limit else memory_bytes() // _MACHINE_SHARES
    return max(_MIN_HELD_BYTES, share)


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
        settings = storage.settings
        if root is None and settings.key is not None:
            root = root_key(settings.key, storage.external_files.settings)
        self.storage = storage
        self.account = account
        self.catalog = Catalog(
            open_database(storage.place, settings.catalog, root, settings.read_only)
        )
        held = held_bytes(settings)
        super().__init__(open_store(storage, self.catalog.database.keyring), held)
        self.memtables = Memtables(self.read_entry)
        self.summaries = Summaries(self.store)
        self.row_index = RowIndex(self.store, held)
        # A manifest stays for as long as some snapshot holds its cube.
        self._manifests: WeakKeyDictionary[Cube, Manifest] = WeakKeyDictionary()

    def close(self) -> None:
        self.catalog.close()

    def manifest(self, cube: Cube) -> Manifest:
        manifest = self._manifests.get(cube)
        if manifest is None:
            manifest = self._manifests[cube] = self._load_manifest(cube)
        return manifest

    def read_entry(self, entry: WalEntry) -> pa.Table:
        body, place = entry.body or b"", "The catalog's log entry"
        if entry.folder_id:
            with self.reading(entry.folder_id):
                body = self.store.read(path := entry_path(entry.folder_id), entry.size)
            place = f'The log entry "{self.store.show(path)}"'
        if zlib.crc32(body) != entry.checksum:
            raise CorruptionError(f"{place} for row {entry.first_row} is damaged.")
        return pa.ipc.open_stream(body).read_all().combine_chunks()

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


@dataclass(frozen=True, kw_only=True)
class Restrictions:
    """What one connection may not do or see. No field has a default, so none can be forgotten.

    Attributes:
        user_id: The remote user whose privileges apply, and whose DuckDB is sandboxed. None for
            the lake's owner, who could read the files anyway.
        read_only: Whether statements that write are refused.
        hides_place: Whether results must not reveal where the lake's files are.
    """

    user_id: str | None
    read_only: bool
    hides_place: bool

    @staticmethod
    def for_owner(*, read_only: bool) -> Restrictions:
        return Restrictions(user_id=None, read_only=read_only, hides_place=False)

    @staticmethod
    def for_remote_user(user_id: str, *, read_only: bool) -> Restrictions:
        return Restrictions(user_id=user_id, read_only=read_only, hides_place=True)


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
    def hides_place(self) -> bool:
        return self.restrictions.hides_place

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
    def key_index(self) -> KeyIndex:
        return self.shared.key_index

    @property
    def sieve(self) -> DeletePositions:
        return self.shared.sieve

    @property
    def memtables(self) -> Memtables:
        return self.shared.memtables

    @property
    def summaries(self) -> Summaries:
        return self.shared.summaries

    @property
    def row_index(self) -> RowIndex:
        return self.shared.row_index

    @property
    def manifest(self) -> LoadManifest:
        return self.shared.manifest

    def read_entry(self, entry: WalEntry) -> pa.Table:
        return self.shared.read_entry(entry)

    def reading(self, folder_id: str) -> AbstractContextManager[None]:
        return self.shared.reading(folder_id)

    def files(self, cube: Cube) -> Sequence[DataFile]:
        return self.manifest(cube).files if cube.files else ()

    def shown(self, path: str) -> str:
        """For a user. Where a lake lies is the server's own affair."""
        if self.hides_place:
            return path if path.startswith(_OWN_PREFIXES) else path.rpartition("/")[2]
        return self.store.show(path)

    def check_writable(self) -> None:
        if self.read_only:
            raise AccessError("This connection is read-only.")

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
