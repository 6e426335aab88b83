"""Connects a lake's store, and DuckDB, to the storage backend that has the lake's files.

DuckDB reads and writes a plain local lake directly. A lake that is in S3 or encrypted is *staged*:
DuckDB reaches its files through *mounts*, which are file systems that Skipstone registers. This
module also sandboxes DuckDB, which limits the paths that a remote user's SQL can open.
"""

from __future__ import annotations

from contextlib import suppress

from skipstone.common.identifiers import new_id
from skipstone.engine.engine import Engine
from skipstone.errors import NotSupportedError, require
from skipstone.model.state.snapshot import Definitions
from skipstone.store import staged_store
from skipstone.store.backend.base import DATA
from skipstone.store.backend.disk import DiskBackend
from skipstone.store.backend.external_files import VERSIONED_PREFIX, is_remote
from skipstone.store.backend.file_handles import Mount
from skipstone.store.backend.s3_client import SCHEME
from skipstone.store.config import StorageContext
from skipstone.store.crypto.encryption import KeyProvider
from skipstone.store.direct_store import DirectStore
from skipstone.store.spill import scratch_files
from skipstone.store.staged_store import LakeMount, StagedStore
from skipstone.store.store import Store


def open_store(storage: StorageContext, keys: KeyProvider | None) -> Store:
    """Return a store that DuckDB uses directly if it can, and else one that stages new files."""
    if isinstance(storage.backend, DiskBackend) and not storage.is_staged:
        return DirectStore(storage.backend, storage.external_files)
    return StagedStore(storage.backend, storage.external_files, storage.scratch, keys)


def mount_lake(engine: Engine, storage: StorageContext, store: Store) -> None:
    """Register with DuckDB the file systems that it needs to read and write this lake."""
    storage.external_files.on_hidden_rewrite(engine.stop_caching_footers)
    if isinstance(store, StagedStore):
        mounts: dict[str, Mount] = {
            staged_store.PREFIX: LakeMount(store),
            scratch_files.PREFIX: storage.scratch,
        }
        engine.mount(
            mounts | {SCHEME: storage.external_files}, f"{scratch_files.PREFIX}spill/{new_id()}"
        )
    if storage.backend.is_remote:
        mount_s3(engine, storage)


def mount_s3(engine: Engine, storage: StorageContext) -> None:
    """Let DuckDB read s3:// URLs. A local lake's connection pays for that only on first need."""
    if not (engine.has_async_reads or engine.is_sandboxed):
        with suppress(NotSupportedError):  # a read from S3 will say which extra to install
            require("s3")
            engine.mount({SCHEME: storage.external_files})
            engine.enable_async_reads()


def sandbox_engine(
    engine: Engine, storage: StorageContext, definitions: Definitions, cache_folder: str
) -> None:
    """Restrict DuckDB to the lake's data and scan cache, and the external tables defined so far."""
    folders = (
        [staged_store.PREFIX, scratch_files.PREFIX]
        if storage.is_staged
        else [storage.backend.display_path(DATA)]
    )
    for path in (
        p for table in definitions.external if table.external for p in table.external.data_paths
    ):
        if is_remote(path):
            mount_s3(engine, storage)
        folders.append(VERSIONED_PREFIX if is_remote(path) else path)
    engine.enter_sandbox([*folders, cache_folder])
