"""Does a connection's large work with a warehouse, in one job for each piece of it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from ray.exceptions import RayError

from skipstone.cluster.query.optimizer import PlanExporter
from skipstone.cluster.scheduling.exchange import Exchange
from skipstone.cluster.scheduling.heartbeat import ClusterSession
from skipstone.cluster.scheduling.job import Job
from skipstone.cluster.tasks.fragments import Fragment, Split
from skipstone.cluster.tasks.shuffle_data import WireCodec
from skipstone.cluster.tasks.task_inputs import foreign_paths
from skipstone.cluster.tasks.tasks import ShuffleDataLostError, WorkerConfig
from skipstone.cluster.tasks.write_tasks import EachFile
from skipstone.engine.engine import Engine
from skipstone.errors import CorruptionError, OperationalError
from skipstone.model.schema.warehouse import JobOptions
from skipstone.plan.pruning.zone_pruning import RowGroupSelection
from skipstone.sql.quoting import literal
from skipstone.store.config import cache_folder
from skipstone.store.crypto.encryption import KEY_BYTES
from skipstone.table.executor import FileWork
from skipstone.table.lake import Lake

T = TypeVar("T")

_ATTEMPTS = 3
# Settings that are about the process, and not about what a query means.
_NOT_FOR_WORKERS = re.compile(
    "memory|thread|director|path|schema|progress|profil|log|explain|optimizer|allocator|http|secret"
)


class Coordinator:
    def __init__(self, lake: Lake, engine: Engine) -> None:
        self.lake, self.engine = lake, engine
        self._cache = cache_folder(lake.storage.settings.cache_dir)
        self.cluster_session = ClusterSession(
            None if lake.read_only else lake.catalog.database, self._cache
        )
        self._planning: tuple[Mapping[str, str], PlanExporter] | None = None
        self._seal = WireCodec(os.urandom(KEY_BYTES) if lake.catalog.database.keyring else None)

    @property
    def planning(self) -> PlanExporter:
        settings = self.engine.settings
        if self._planning is None or self._planning[0] is not settings:
            self._planning = settings, PlanExporter(self.lake, self.engine, self._statements())
        return self._planning[1]

    def run(
        self, job_options: JobOptions, work: Callable[[Exchange], T], can_repeat: bool = True
    ) -> T:
        """It starts over if stored rows are lost, or if a file has got a key meanwhile."""
        for attempt in range(_ATTEMPTS, 0, -1):
            secrets = self._secrets()
            try:
                with self._exchange(job_options, secrets) as exchange:
                    return work(exchange)
            except (ShuffleDataLostError, RayError, CorruptionError) as error:
                is_damage = isinstance(error, CorruptionError) and secrets == self._secrets()
                if is_damage:
                    raise
                if attempt == 1 or not can_repeat:
                    raise OperationalError(f"The warehouse has failed. {error}") from None
        raise AssertionError

    def each_file(
        self, job_options: JobOptions, work: FileWork[T], files: Sequence[RowGroupSelection]
    ) -> list[T]:
        def run(exchange: Exchange) -> list[T]:
            exchange.job.check_reach(foreign_paths(files))
            units = [Split(each.files()[0].path, each.rows(), {"": [each]}) for each in files]
            return exchange.job.run(Fragment("", (), units=units), EachFile(work), True).results

        return self.run(job_options, run)

    @contextmanager
    def _exchange(
        self, job_options: JobOptions, secrets: Mapping[str, bytes] | None
    ) -> Iterator[Exchange]:
        warehouse, may_steal = job_options
        pool, storage, planning = self.cluster_session.pool, self.lake.storage, self.planning
        is_own = pool.cluster.is_own
        if secrets is not None and not is_own:
            pool.check_private()
        settings = replace(
            storage.settings, location=storage.place.name, catalog="", threads=warehouse.threads,
            key=None if secrets is None else "", storage_options=storage.external_files.settings,
            cache_dir=str(self._cache) if is_own or storage.settings.cache_dir else None,
        )  # fmt: skip
        lake_id, neighbours = self.lake.catalog.database.lake_id, warehouse.workers * is_own
        setup = WorkerConfig(lake_id, settings, tuple(planning.statements), secrets, neighbours)
        job = Job(pool, warehouse, setup, self._seal, may_steal)
        with self.cluster_session.running(job), planning.cursor() as planner:
            exchange = Exchange(job, self.lake, self.engine, planner)
            try:
                yield exchange
            finally:
                exchange.overflow.clear(for_deleted_rows=job.repeated > 0)

    def _secrets(self) -> Mapping[str, bytes] | None:
        keyring = self.lake.catalog.database.keyring
        return keyring.table_secrets() if keyring else None

    def _statements(self) -> Sequence[str]:
        """By their values, since a statement may depend on where it runs."""
        names = [
            name
            for name in ("timezone", *self.engine.settings)
            if not _NOT_FOR_WORKERS.search(name)
        ]
        with self.engine.cursor() as cursor:
            values = (f"CAST(current_setting({literal(name)}) AS VARCHAR)" for name in names)
            found = zip(names, cursor.run(f"SELECT {', '.join(values)}")[0], strict=True)
        return [f"SET {name} = {literal(value)}" for name, value in found if value]
