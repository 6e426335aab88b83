"""A worker's own DuckDB and cache, for one lake under one set of settings."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from skipstone.cluster.tasks.fragments import merged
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
from skipstone.store.backend.external_files import is_remote
from skipstone.store.config import StorageContext, cache_folder
from skipstone.store.crypto.encryption import EncryptionKey
from skipstone.store.staged_store import StagedStore
from skipstone.table.duckdb_mounts import mount_lake, open_store, reach_s3
from skipstone.table.file_context import LakeFiles

# The joins have been ordered for the whole query. With a part in view, DuckDB would do worse.
_OWN_SETTINGS = (
    "SET disabled_optimizers = 'join_order,build_side_probe_side'",
    "SET enable_progress_bar = false",
)
_SHARE_OF_MEMORY = 0.6  # Ray's object store takes up to 0.3


class JobLease:
    """A job's time with a worker, which lasts `until` it is heard of again."""

    def __init__(self, job_id: str) -> None:
        self.job_id, self.until = job_id, 0.0
        self.is_over = False
        self.cursors: set[EngineCursor] = set()
        self.runtime: WorkerRuntime | None = None
        self.overflow: ShuffleSpill | None = None
        self.written: set[str] = set()

    def end(self, has_failed: bool) -> None:
        """It returns once all the job's work here has stopped."""
        self.is_over = True
        while cursors := self.cursors.copy():
            for cursor in cursors:
                cursor.raw.interrupt()
            time.sleep(0.005)
        if self.overflow:
            self.overflow.clear()
        if self.runtime and has_failed:
            with suppress(Error):  # VACUUM takes what is left
                self.runtime.place.delete(self.runtime.place.folders(self.written))


class _GivenKeys:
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
    """`cache_name` is the worker's own folder within the cache."""

    def __init__(self, setup: WorkerConfig, cache_name: Path) -> None:
        self.cache_folder = cache_folder(setup.settings.cache_dir) / cache_name
        settings = replace(setup.settings, cache_dir=str(self.cache_folder))
        self._storage = storage = StorageContext(settings)
        self.place = storage.place
        if (identity := self.place.identity()) is None or identity.uuid != setup.lake_id:
            raise OperationalError(
                f'A worker does not see the lake at "{self.place.name}". On several machines, a '
                "lake must be in S3 or on a file system that they share."
            )
        self._keys = _GivenKeys(setup.lake_id)
        store = open_store(storage, None if setup.secrets is None else self._keys)
        if isinstance(store, StagedStore):
            store.caches_writes = False  # the file's home is most likely another worker
        self._file_context = LakeFiles(store)
        spill = str(storage.spill_root / f"{SPILL}{new_id()}")
        sharers = max(setup.neighbours, (os.cpu_count() or 1) / (settings.threads or 1))
        memory = settings.memory_limit or f"{memory_bytes() * _SHARE_OF_MEMORY / sharers:.0f} B"
        self._engine = Engine(spill, memory, settings.threads)
        mount_lake(self._engine, storage, store)
        if not self._engine.waits_side_by_side:
            with (
                self._engine.cursor() as cursor
            ):  # or its reads would take the cores of other workers
                cursor.run("SET GLOBAL async_threads = 0")
        for statement in (*_OWN_SETTINGS, *setup.statements):
            self._engine.apply_setting(statement, statement)

    def do(self, task: Task, setup: WorkerConfig, seal: WireCodec, stay: JobLease) -> Iterator[Any]:
        """Yields parcels, and then a report."""
        started, units = time.perf_counter(), task.units
        self._keys.learn(setup.secrets or {})
        urls = set(map(self.place.show, task.paths(units)))
        if any(map(is_remote, urls)):
            reach_s3(self._engine, self._storage)
        stay.runtime, stay.overflow = (
            self,
            stay.overflow or ShuffleSpill(self._storage, stay.job_id),
        )
        packer = ShuffleWriter(seal, stay.overflow.take)
        runs = units if task.is_apart else {min(units): merged(list(units.values()))}
        watching = self._storage.remote.watching(map(self.place.show, task.paths(task.stolen)))
        with watching as fetched, self._engine.cursor() as cursor:
            stay.cursors.add(cursor)
            task_context = TaskContext(
                InputReader(self._file_context, cursor, seal), packer, stay.written
            )
            try:
                for number, unit in runs.items():
                    if stay.is_over:
                        raise ShuffleDataLostError("The workers have given the statement up.")
                    task_context.reading = InputReader(self._file_context, cursor, seal)
                    with task_context.reading.blamed():
                        yield from task.work(task_context, task, number, unit.parts)
                yield from packer.flush()
            finally:
                stay.cursors.discard(cursor)
        seconds = time.perf_counter() - started
        yield TaskResult(packer.pieces, task_context.results, seconds, len(urls & fetched))
