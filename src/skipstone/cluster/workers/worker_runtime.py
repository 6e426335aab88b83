"""Runs tasks inside a worker, and tracks what each job has in progress there.

A job is one distributed query or build, and a task is a share of it: SQL over some of its input. A
worker has no catalog. All that it knows of the lake, including the encryption keys, comes with its
tasks.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from skipstone.cluster.tasks.fragments import merge_splits
from skipstone.cluster.tasks.shuffle_data import ShuffleWriter, WireCodec
from skipstone.cluster.tasks.shuffle_spill import ShuffleSpill
from skipstone.cluster.tasks.task_inputs import InputReader
from skipstone.cluster.tasks.tasks import (
    ShuffleDataLostError,
    Task,
    TaskContext,
    TaskResult,
    WorkerConfig,
)
from skipstone.common.identifiers import new_id
from skipstone.common.system import memory_bytes
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.engine import Engine
from skipstone.errors import Error, InternalError, OperationalError
from skipstone.store.backend.base import SPILL
from skipstone.store.backend.cache_quota import CacheQuota
from skipstone.store.backend.external_files import is_remote
from skipstone.store.config import StorageContext, cache_folder
from skipstone.store.crypto.encryption import EncryptionKey
from skipstone.store.memory_budget import MemoryBudget
from skipstone.store.staged_store import StagedStore
from skipstone.table.duckdb_mounts import mount_lake, mount_s3, open_store
from skipstone.table.file_context import LakeFiles
from skipstone.table.scan_cache.cache import ScanCache

# The joins were ordered for the whole query. Seeing only one task's rows, DuckDB would do worse.
_OWN_SETTINGS = (
    "SET disabled_optimizers = 'join_order,build_side_probe_side'",
    "SET enable_progress_bar = false",
)
_SHARE_OF_MEMORY = 0.6  # for all of a machine's workers; Ray's object store takes up to 0.3


class JobLease:
    """One job's state on one worker. It expires at the time `until`, unless it is renewed.

    Attributes:
        cursors: The cursors that are running the job's tasks.
        written: The folders of the cubes that the job has written files into.
    """

    def __init__(self, job_id: str) -> None:
        self.job_id, self.until = job_id, 0.0
        self.is_over = False
        self.cursors: set[EngineCursor] = set()
        self.runtime: WorkerRuntime | None = None
        self.spill: ShuffleSpill | None = None
        self.written: set[str] = set()

    def end(self, has_failed: bool) -> None:
        """Interrupt the job's tasks, wait for them, and delete the job's spill.

        If the job has failed, the folders that it has written to are deleted too.
        """
        self.is_over = True
        while cursors := self.cursors.copy():
            for cursor in cursors:
                cursor.raw.interrupt()
            time.sleep(0.005)
        if self.spill:
            self.spill.clear()
        if self.runtime and has_failed:
            with suppress(Error):  # VACUUM deletes what is left
                self.runtime.place.delete_folders(self.runtime.place.list_folders(self.written))


class _ReceivedKeys:
    """A worker's stand-in for the keyring: the encryption keys that came with its tasks."""

    def __init__(self, lake_id: str) -> None:
        self.lake_id = lake_id
        self._keys: dict[str, EncryptionKey] = {}

    def learn(self, secrets: Mapping[str, bytes]) -> None:
        self._keys |= {
            id_: EncryptionKey(id_, secrets[id_]) for id_ in secrets.keys() - self._keys.keys()
        }

    def active(self, owner_id: str) -> EncryptionKey:
        raise InternalError("A worker was not told which key to write with.")

    def find(self, key_id: str) -> EncryptionKey | None:
        return self._keys.get(key_id)


class WorkerRuntime:
    """A worker's DuckDB, store and file cache, for one lake under one set of settings.

    Args:
        cache_name: The worker's own folder within the machine's cache.
    """

    def __init__(self, config: WorkerConfig, cache_name: Path) -> None:
        self.cache_folder = cache_folder(config.settings.cache_dir) / cache_name
        settings = replace(config.settings, cache_dir=str(self.cache_folder))
        self._storage = storage = StorageContext(settings)
        self.place = storage.backend
        if (identity := self.place.read_marker()) is None or identity.uuid != config.lake_id:
            raise OperationalError(
                f'A worker does not see the lake at "{self.place.name}". On several machines, a '
                "lake must be in S3 or on a file system that they share."
            )
        self._keys = _ReceivedKeys(config.lake_id)
        store = open_store(storage, None if config.secrets is None else self._keys)
        if isinstance(store, StagedStore):
            store.caches_writes = False  # most likely, another worker will read the file
        spill = str(storage.spill_root / f"{SPILL}{new_id()}")
        sharers = max(config.workers_per_machine, (os.cpu_count() or 1) / (settings.threads or 1))
        memory = storage.memory
        if not (settings.memory_limit or settings.memory):
            memory = MemoryBudget.from_limit(int(memory_bytes() * _SHARE_OF_MEMORY / sharers))
        self._file_context = LakeFiles(store, memory.cache_bytes)
        # The scan cache is the machine's. Workers only read it.
        quota = CacheQuota(cache_folder(config.settings.cache_dir), storage.cache_quota.capacity)
        caches = self._file_context.caches
        self._scan_cache = ScanCache(quota, self.place, caches, config.secrets is None)
        self._engine = Engine(spill, memory.engine_bytes, settings.threads)
        mount_lake(self._engine, storage, store)
        if not self._engine.has_async_reads:
            # DuckDB's threads for reading would take the cores of other workers.
            with self._engine.cursor() as cursor:
                cursor.run("SET GLOBAL async_threads = 0")
        for statement in (*_OWN_SETTINGS, *config.statements):
            self._engine.apply_setting(statement, statement)

    def run_task(
        self, task: Task, config: WorkerConfig, codec: WireCodec, lease: JobLease
    ) -> Iterator[Any]:
        """Run a task, and yield its shuffle objects and then its TaskResult."""
        started, splits = time.perf_counter(), task.splits
        self._keys.learn(config.secrets or {})
        urls = set(map(self.place.display_path, task.paths(splits)))
        if any(map(is_remote, urls)):
            mount_s3(self._engine, self._storage)
        lease.runtime = self
        lease.spill = lease.spill or ShuffleSpill(self._storage, lease.job_id)
        shuffle_writer = ShuffleWriter(codec, lease.spill.spill_if_full)
        runs = splits if task.per_split else {min(splits): merge_splits(list(splits.values()))}
        watching = self._storage.s3_reader.tracking_fetches(
            map(self.place.display_path, task.paths(task.stolen))
        )
        with watching as fetched, self._engine.cursor() as cursor:
            lease.cursors.add(cursor)
            context = TaskContext(
                InputReader(self._file_context, cursor, codec), shuffle_writer, lease.written
            )
            try:
                for number, split in runs.items():
                    if lease.is_over:
                        raise ShuffleDataLostError("The workers have given the statement up.")
                    context.reader = InputReader(
                        self._file_context, cursor, codec, self._scan_cache
                    )
                    with context.reader.original_errors():
                        yield from task.sink(context, task, number, split.parts)
                yield from shuffle_writer.flush()
            finally:
                lease.cursors.discard(cursor)
        seconds = time.perf_counter() - started
        yield TaskResult(
            shuffle_writer.shuffle_blocks, context.results, seconds, len(urls & fetched)
        )
